"""Overload, time-outs and failures on a real 2P2D cluster cause no deadlock, page leak or lost request.

With FULL_STRESS=1, the loads that are cut short to keep the tests quick last up to a minute.
"""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts, write_model
from support.servers.clusters import (
    generate,
    generate_together,
    greedy,
    send_and_hold,
    stream,
    wait_until_empty,
    wait_until_healthy,
    workers_of,
)
from support.servers.fake_servers import FakeServers
from support.servers.four_workers import (
    DECODES,
    HANDOFF_TIMEOUT_S,
    NARROW_BATCH_SIZE,
    POOL_TOKENS,
    PREFILLS,
    FourWorkers,
)
from support.servers.processes import read_metric, readiness_of, status_of, wait_until
from support.servers.replies import CHAT, COMPLETIONS, ask

pytestmark = pytest.mark.slow

LONG = 1200  # a pool holds one such prompt
IS_FULL = bool(os.environ.get("FULL_STRESS"))
FAILED, RETRACTED = "twostroke_kv_transfers_failed_total", "twostroke_num_retractions_total"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("stress"), "llama", max_position_embeddings=POOL_TOKENS)


@pytest.fixture(scope="module")
def workers(model):
    with FourWorkers(model) as workers:
        yield workers


@pytest.fixture
def start_router(workers, model):
    """Yields a function that starts a router over the named workers. It only retries if `recovers` is set."""

    def start_router(*names, recovers=False, **settings):
        pools = ([workers[name] for name in names if name in role] for role in (PREFILLS, DECODES))
        settings = {"disable_retries": not recovers, "disable_single_role_fallback": not recovers} | settings
        router = servers.router(*pools, policy="round_robin", **settings)
        wait_until_healthy(router)
        return router

    workers.revive()
    with FakeServers(model) as servers:
        yield start_router
        workers.kv_relay.resume()
        wait_until_empty(*(worker.wait_ready() for worker in workers if worker.process.poll() is None))


def total(workers, metric):
    return sum(worker.metric(metric) for worker in workers)


def rounds(full_length_s):
    """Yields round numbers: one by default, and for `full_length_s` seconds with FULL_STRESS=1."""
    end, number = time.monotonic() + full_length_s * IS_FULL, 0
    while not number or time.monotonic() < end:
        yield (number := number + 1)


def assert_served(router, model, prompts, count):
    for prompt, answer in zip(prompts, generate_together(router, prompts, count), strict=True):
        assert len(answer) == count and is_greedy_answer(model, prompt, answer)


def test_a_first_token_that_matches_a_stop_condition_ends_the_request(start_router, workers):
    router, body = (
        start_router("p0", "narrow"),
        {"prompt": "Hello", "temperature": 0, "logit_bias": {"64": 100}},
    )
    for stop in ({"stop_token_ids": [64]}, {"stop": ["a"]}):
        expected = ask(workers["p1"], COMPLETIONS, body | stop)
        assert expected["choices"][0]["finish_reason"] == "stop"
        assert [ask(router, COMPLETIONS, body | stop) for _ in range(20)] == [expected] * 20


def test_retracted_requests_finish_with_the_same_tokens(start_router, workers, model):
    before = workers["relayed"].metric(RETRACTED)
    assert_served(start_router("p0", "relayed"), model, random_prompts(*[100] * 16, seed=1), 600)
    assert workers["relayed"].metric(RETRACTED) > before


def test_a_burst_of_time_outs_leaves_no_backlog(start_router, workers, model):
    impatient = start_router("p0", "relayed", first_token_timeout_secs=0.05)
    with ThreadPoolExecutor(32) as threads:
        for number in rounds(30):
            prompts = random_prompts(*[LONG] * 200, seed=f"burst {number}")
            statuses = [*threads.map(lambda each: impatient.post("/generate", greedy(each, 1))[0], prompts)]
            assert set(statuses) <= {200, 504} and statuses.count(504) > 100
    wait_until_empty(*workers)
    assert_served(start_router("p0", "relayed"), model, prompts[:1], 2)


@pytest.mark.parametrize("names", [("p0", "narrow"), PREFILLS + DECODES], ids=["1P1D", "2P2D"])
def test_kv_pools_that_hold_one_prompt_each_do_not_deadlock(start_router, workers, names):
    router, before = start_router(*names), total(workers, FAILED)
    for round_ in range(20):
        generate_together(router, random_prompts(*[LONG] * 8, seed=f"{names} {round_}"), 2)
    assert total(workers, FAILED) == before


def test_waiting_for_a_busy_decode_worker_does_not_time_out(start_router, workers, model):
    """Another request fills the decode batch for longer than the hand-off time-out, on any machine."""
    router, before = start_router("p0", "narrow"), total(workers, FAILED)
    prompts = random_prompts(*[30] * 32, seed=3)
    with ThreadPoolExecutor(1) as thread:
        with send_and_hold(workers["narrow"], greedy([1], POOL_TOKENS - 1, n=64)):
            wait_until(lambda: workers["narrow"].metric("twostroke_num_running_reqs"))
            answers = thread.submit(assert_served, router, model, prompts, 8)
            wait_until(lambda: workers_of(router)[1]["load"] == len(prompts))
            with pytest.raises(TimeoutError):
                answers.result(HANDOFF_TIMEOUT_S + 1)
        answers.result()
    assert total(workers, FAILED) == before


def test_a_burst_of_long_prompts_retracts_no_running_request(start_router, workers, model):
    router, before = start_router("p0", "narrow"), workers["narrow"].metric(RETRACTED)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(assert_served, router, model, random_prompts(*[20] * 3, seed=4), 400)
        wait_until(lambda: workers["narrow"].metric("twostroke_num_running_reqs") == 3)
        generate_together(router, random_prompts(*[600] * 64, seed=5), 2)
        running.result()
    assert workers["narrow"].metric(RETRACTED) == before


def test_reservations_do_not_starve_a_request_that_needs_the_whole_pool(start_router, model):
    router, count = start_router("p0", "relayed"), POOL_TOKENS - 32
    with stream(router, [1, 2, 3], count) as events, ThreadPoolExecutor(1) as thread:
        next(events)
        whole = thread.submit(lambda: [*events][-1]["output_ids"])
        assert_served(router, model, random_prompts(*[900] * 6, seed=6), 100)
        assert len(whole.result()) == count and is_greedy_answer(model, [1, 2, 3], whole.result())


def test_clients_that_disconnect_from_a_full_decode_worker_leak_no_page(start_router, workers, model):
    router = start_router("p0", "narrow")

    def disconnect(number):
        body = greedy(random_prompts(300, seed=f"leaves {number}")[0], 1000) | {"stream": number % 2 == 0}
        with send_and_hold(router, body):
            time.sleep(number / 500)  # varies the moment of the disconnect

    with ThreadPoolExecutor(4 * NARROW_BATCH_SIZE) as threads:
        list(threads.map(disconnect, range(100)))
    wait_until_empty(*workers)
    assert [each["load"] for each in workers_of(router)] == [0, 0]
    assert_served(router, model, random_prompts(POOL_TOKENS - 17, seed=7), 1)


def test_requests_open_no_sockets_between_the_workers(start_router, workers):
    def descriptors():
        return [psutil.Process(workers[name].engine_pid).num_fds() for name in ("p0", "relayed")]

    router = start_router("p0", "relayed")
    generate(router, [1], 1)
    before, connections = descriptors(), workers.kv_relay.connections
    with ThreadPoolExecutor(64) as threads:
        prompts = random_prompts(*[20] * (5000 if IS_FULL else 1000), seed=8)
        list(threads.map(lambda prompt: generate(router, prompt, 1), prompts))
    assert workers.kv_relay.connections == connections
    wait_until(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)))


def test_a_full_cluster_sends_retry_after_and_serves_by_priority(start_router, workers):
    router, finished = start_router("p0", "narrow"), []

    def request(priority):
        finished.append((priority, router.post("/generate", greedy([1], 20) | {"priority": priority})[0]))

    def queued():
        return workers["narrow"].metric("twostroke_num_queue_reqs")

    blocker = greedy([1], POOL_TOKENS - 1, n=64)
    with ThreadPoolExecutor(60) as threads, send_and_hold(workers["narrow"], blocker):
        wait_until(queued)
        for priority, load in ((0, 30), (5, 60)):
            for _ in range(30):
                threads.submit(request, priority)
            wait_until(lambda load=load: workers_of(router)[1]["load"] == load)
        with router.begin("/generate", greedy([1], 1, n=64)) as refused:
            assert (refused.response.status, refused.response.headers["Retry-After"]) == (429, "1")
    assert {status for _, status in finished} == {200}
    assert 15 < [priority for priority, _ in finished[:30]].count(5) < 30


def test_a_busy_worker_is_healthy_and_a_frozen_one_is_not(start_router, workers):
    router, prefill = start_router("p0", "narrow", health_check_timeout_secs=2), workers["p0"]
    with ThreadPoolExecutor(1) as thread:
        for number in rounds(60):
            prompts = random_prompts(*[POOL_TOKENS - 17] * 48, seed=f"busy {number}")
            load = thread.submit(generate_together, router, prompts, 1)
            while not load.done():
                assert status_of(f"{prefill.url}/health") == 200 and readiness_of(router.url) == "ready"
                time.sleep(0.1)
            load.result()
    os.kill(prefill.engine_pid, signal.SIGSTOP)
    try:
        wait_until(lambda: status_of(f"{prefill.url}/health") == status_of(f"{router.url}/readiness") == 503)
    finally:
        os.kill(prefill.engine_pid, signal.SIGCONT)


def test_a_pairs_circuit_breaker_opens_while_its_kv_port_refuses_and_then_closes(
    start_router, workers, model
):
    router, prompts = (
        start_router("p0", "relayed", recovers=True),
        iter(random_prompts(*[40] * 2000, seed=10)),
    )
    workers.kv_relay.close()
    try:
        for _ in range(5):
            assert_served(router, model, [next(prompts)], 4)
        assert read_metric(router.url, "twostroke_pairs_benched") == 1
        assert read_metric(router.url, "twostroke_unsplit_requests_total") >= 4
    finally:
        workers.open_kv_port()
    wait_until(lambda: assert_served(router, model, [next(prompts)], 4) or workers.kv_relay.forwarded)
    assert read_metric(router.url, "twostroke_pairs_benched") == 0


def test_one_reset_of_a_kv_connection_causes_no_retry(start_router, workers, model):
    def assert_both_pairs_carry_pages(moment):
        for prefill in PREFILLS:
            before = workers.kv_relay.forwarded
            assert_served(
                start_router(prefill, "relayed"), model, random_prompts(40, seed=prefill + moment), 4
            )
            assert workers.kv_relay.forwarded > before

    assert_both_pairs_carry_pages("before")  # a write reconnects only once, so start connected
    router = start_router(*PREFILLS, *DECODES, recovers=True)
    with ThreadPoolExecutor(1) as thread:
        workers.kv_relay.stall_after(20_000)
        both = thread.submit(assert_served, router, model, random_prompts(400, 400, seed="reset"), 8)
        wait_until(lambda: workers.kv_relay.stalled)
        workers.kv_relay.cut()
        both.result()
    for number in rounds(60):
        assert_served(router, model, random_prompts(*[40] * 8, seed=f"after the reset {number}"), 4)
    assert read_metric(router.url, "twostroke_retries_total") == 0  # prefill has written the pages again
    assert_both_pairs_carry_pages("after")


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_prefill_worker_lost_during_a_transfer_disturbs_nothing_else(start_router, workers, model, fault):
    router = start_router(*PREFILLS, "relayed", recovers=True, disable_single_role_fallback=True)
    engine, prompts = workers["p0"].engine_pid, random_prompts(400, seed=f"{fault}")
    with stream(workers["relayed"], [1, 2, 3], 900) as events, ThreadPoolExecutor(2) as threads:
        workers.kv_relay.stall_after(20_000)
        moved = threads.submit(assert_served, router, model, prompts, 8)
        wait_until(lambda: workers.kv_relay.stalled)
        os.kill(engine, fault)
        try:
            workers.kv_relay.cut()
            running = threads.submit(lambda: [*events][-1]["output_ids"])
            while not moved.done():
                assert status_of(f"{workers['relayed'].url}/health") == 200
                time.sleep(0.1)
        finally:
            os.kill(engine, signal.SIGCONT) if fault == signal.SIGSTOP else workers["p0"].wait_exit()
        moved.result()
        assert is_greedy_answer(model, [1, 2, 3], running.result())
    assert read_metric(router.url, "twostroke_retries_total") > 0


def test_a_constrained_request_fails_over_and_both_roles_restart_at_their_addresses(start_router, workers):
    router = start_router("p1", *DECODES, recovers=True)
    schema = {"type": "array", "items": {"enum": ["x", "yz", 1, None]}, "minItems": 150, "maxItems": 150}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}},
        "n": 2,
        "seed": 3,
        "temperature": 1,
        "frequency_penalty": 0.01,
        "max_tokens": 1500,
    }
    expected, sampled = ask(workers["narrow"], CHAT, body), "twostroke_generation_tokens_total"
    assert [len(json.loads(choice["text"])) for choice in expected["choices"]] == [150, 150]
    with ThreadPoolExecutor(1) as thread:
        before = workers["narrow"].metric(sampled)
        answer = thread.submit(ask, router, CHAT, body, stream=True)
        wait_until(lambda: workers["narrow"].metric(sampled) > before + 20)
        workers["narrow"].kill()
        assert answer.result() == expected
    assert read_metric(router.url, "twostroke_retries_total") == 1

    workers["p1"].kill()
    wait_until(lambda: readiness_of(router.url) == "degraded")
    assert ask(router, COMPLETIONS, plain := {"prompt": "Hi", "seed": 1}) == ask(
        workers["p0"], COMPLETIONS, plain
    )
    workers.revive()
    strict = start_router("p1", *DECODES)
    assert [ask(strict, COMPLETIONS, plain) for _ in DECODES] == [ask(workers["p0"], COMPLETIONS, plain)] * 2
    router.wait_ready()
