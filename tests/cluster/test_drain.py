"""Workers drain after SIGTERM without failing a request, and drop the requests of a router that dies.

The tests share one cluster. Each starts the extra worker or router that it then stops.
"""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.models.tiny_models import random_prompts, reference_tokens, write_model
from support.servers.clusters import (
    CPU,
    SPLIT,
    generate,
    greedy,
    relayed_cluster,
    stream,
    wait_until_empty,
    workers_of,
)
from support.servers.processes import open_request, read_samples, start, status_of, wait_until

pytestmark = pytest.mark.slow

LONG_ANSWER = 15_000  # outlasts any test
FLAGS = (*CPU, "--max-total-tokens", 32_768, "--disaggregation-timeout", 120)
LONGER_THAN_AN_IDLE_DRAIN_S = 1.5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), "mistral", max_position_embeddings=16_384)


@pytest.fixture(scope="module")
def cluster(model):
    router = ("--policy", "round_robin", "--disable-single-role-fallback", *SPLIT)
    with relayed_cluster(model, *FLAGS, router=router) as cluster:
        yield cluster


@pytest.fixture
def add_worker(cluster, model):
    """Yields a function that starts a self-registering worker, which gets one of the next two requests."""
    with contextlib.ExitStack() as stack:

        def add_worker(role, *flags):
            arguments = (role, "--model", model, *FLAGS, "--pdlb-url", cluster.router.url, *flags)
            worker = stack.enter_context(start(*arguments))
            wait_until(lambda: problem_of(cluster.router, worker) is None)
            return worker

        yield add_worker
    cluster.kv_relay.resume()
    wait_until_empty(cluster.prefill, cluster.decode)


def problem_of(router, worker):
    listed = {each["url"]: each["problem"] for each in workers_of(router)}
    return listed.get(worker.url, "it is not listed")


def retries(router):
    return read_samples(router.url, "twostroke_retries_total")


def terminate_every_process(router, worker):
    """Sends SIGTERM to all of the worker's processes, as systemd does, and waits for the drain to begin."""
    for process in (psutil.Process(worker.pid), *worker.descendants()):
        process.terminate()
    wait_until(lambda: problem_of(router, worker) == "it is draining")


def assert_keeps_running(worker):
    with pytest.raises(subprocess.TimeoutExpired):
        worker.process.wait(LONGER_THAN_AN_IDLE_DRAIN_S)


def test_a_draining_prefill_worker_waits_for_its_transfers(cluster, model, add_worker):
    victim, router = add_worker("prefill", "--shutdown-grace-period-secs", 120), cluster.router
    prompts, before = random_prompts(300, 300, 200, 200, seed=1), retries(router)
    cluster.kv_relay.stall_after(0)
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(generate, router, prompt, 12) for prompt in prompts[:2]]
        wait_until(lambda: victim.metric("twostroke_prompt_tokens_computed_total") == 300)
        terminate_every_process(router, victim)
        answers += [threads.submit(generate, router, prompt, 12) for prompt in prompts[2:]]
        assert_keeps_running(victim)
        assert not any(answer.done() for answer in answers)
        assert victim.metric("twostroke_prompt_tokens_computed_total") == 300
        cluster.kv_relay.resume()
        assert [each.result() for each in answers] == [reference_tokens(model, each, 12) for each in prompts]
    assert victim.wait_exit() == 0
    assert retries(router) == before
    assert cluster.decode.metric("twostroke_kv_transfers_failed_total") == 0


def test_a_draining_decode_worker_finishes_its_running_and_its_queued_requests(cluster, model, add_worker):
    victim = add_worker("decode", "--shutdown-grace-period-secs", 120, "--max-running-requests", 1)
    router, prompts = cluster.router, random_prompts(40, 50, 60, 70, seed=2)
    expected, before = [reference_tokens(model, prompt, 20) for prompt in prompts], retries(router)
    with ThreadPoolExecutor(2) as threads, stream(victim, [1, 2, 3], LONG_ANSWER) as running:
        next(running)
        earlier = [threads.submit(generate, router, prompt, 20) for prompt in prompts[:2]]
        wait_until(lambda: victim.metric("twostroke_num_queue_reqs") == 1)
        terminate_every_process(router, victim)

        assert [status_of(f"{victim.url}/{route}") for route in ("health", "readiness")] == [200, 503]
        with open_request(f"{victim.url}/generate", greedy([1], 1)) as refusal:
            assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
        assert [generate(router, prompt, 20) for prompt in prompts[2:]] == expected[2:]
        assert_keeps_running(victim)
        assert victim.metric("twostroke_num_queue_reqs") == 1

        with open_request(f"{victim.url}/abort_request", {"abort_all": True}):
            *_, last = running
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        assert [each.result() for each in earlier] == expected[:2]
    assert victim.wait_exit() == 0
    assert retries(router) == before


def test_a_request_that_outlasts_the_grace_period_continues_on_another_worker(cluster, add_worker):
    (prompt,), router, count = random_prompts(30, seed=3), cluster.router, 1200
    expected, before = generate(router, prompt, count), retries(router)
    victim = add_worker("decode", "--shutdown-grace-period-secs", 0)
    with (
        stream(victim, prompt, LONG_ANSWER) as direct,
        stream(router, prompt, count) as first,
        stream(router, prompt, count) as second,
    ):
        victim.process.terminate()
        assert [list(events)[-1]["output_ids"] for events in (first, second)] == [expected] * 2
        error = list(direct)[-1]["error"]
    assert error["code"] == 503 and "has stopped before the answer was complete" in error["message"]
    assert victim.wait_exit() == 0
    drained = 'cause="worker_drained"'
    assert retries(router) == before | {drained: before[drained] + 1}


def test_workers_drop_a_dead_routers_requests_and_keep_serving_the_other_router(cluster, model):
    prefill, decode, (prompt,) = cluster.prefill, cluster.decode, random_prompts(30, seed=4)
    with (
        start("router", "--prefill", prefill.url, "--decode", decode.url, *SPLIT) as victim,
        stream(victim.wait_ready(), [1, 2, 3], LONG_ANSWER),
        stream(cluster.router, prompt, LONG_ANSWER) as surviving,
    ):
        wait_until(lambda: decode.metric("twostroke_num_running_reqs") == 2)
        os.kill(victim.pid, signal.SIGKILL)
        wait_until(lambda: decode.metric("twostroke_num_running_reqs") == 1, timeout_s=10)
        generated = decode.metric("twostroke_generation_tokens_total")
        wait_until(lambda: decode.metric("twostroke_generation_tokens_total") > generated + 20)
        tokens = next(event["output_ids"] for event in surviving if len(event["output_ids"]) >= 100)
        assert tokens[:30] == reference_tokens(model, prompt, 30)
        assert decode.metric("twostroke_num_running_reqs") == 1
    wait_until_empty(prefill, decode)
