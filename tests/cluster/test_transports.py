"""Real clusters on each transport, over IPv4, IPv6 and a link between two network namespaces.

Starting a cluster is slow, so each test starts one and runs several `check_*` functions on it.
"""

import contextlib
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import pytest
import zmq

from support.models.tiny_models import random_prompts, reference_tokens, write_model
from support.servers.clusters import (
    CPU,
    STRICT,
    generate,
    generate_together,
    greedy,
    info_of,
    send_and_hold,
    stream,
    wait_until_empty,
    workers_of,
)
from support.servers.processes import run, start, status_of, wait_until
from support.system import namespaces
from support.system.valkey import PASSWORD, PORT, valkey
from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Assign, decode_from_engine, encode

pytestmark = pytest.mark.system  # network namespaces, Mooncake and NIXL

BACKENDS = ["tcp", "mooncake", "nixl"]
TIMEOUT_S = 3
POOL_PAGES = 64
SENT, RANGES = "twostroke_kv_transfer_bytes_total", "twostroke_kv_transfer_ranges_total"
QUARANTINED = "twostroke_kv_pages_quarantined"
AN_HOUR_AHEAD = """
import import_shortcuts, time
for name in ("time", "monotonic", "perf_counter"):
    setattr(time, name, lambda real=getattr(time, name): real() + 3600)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Writes a model with 64 KiB pages, so that a rate-limited link can hold one back."""
    return write_model(tmp_path_factory.mktemp("wide"), "mistral", head_dim=128)


@contextlib.contextmanager
def cluster_on(model, backend, near, far, decode=(), prefill=(), env=None):
    """Runs prefill on the host `near`, and decode, the router and the test on `far`.

    `env` is keyed by role.
    """
    flags = ("--model", model, *CPU, "--max-total-tokens", POOL_PAGES * 16, "--chunked-prefill-size", 100)
    flags += ("--disaggregation-transfer-backend", backend, "--disaggregation-timeout", TIMEOUT_S)
    with far.entered(), contextlib.ExitStack() as stack:

        def launch(host, role, port, *own):
            common = ("--host", host.host, "--port", port, "--allow-unauthenticated")
            with host.entered():
                return stack.enter_context(start(role, *common, *own, env=(env or {}).get(role)))

        urls = ("--prefill", Address(near.host, 81).url, "--decode", Address(far.host, 82).url)
        cluster = SimpleNamespace(
            prefill=launch(near, "prefill", 81, *flags, *prefill),
            decode=launch(far, "decode", 82, *flags, *decode),
            router=launch(far, "router", 80, *urls, *STRICT),
        )
        for server in vars(cluster).values():
            server.wait_ready()
        assert info_of(cluster.decode)["disaggregation_transfer_backend"] == backend
        assert cluster.decode.metric("twostroke_kv_transfer_path") == 1
        yield cluster
        wait_until_empty(cluster.prefill, cluster.decode)


def check_tokens(cluster, model, seed=0):
    prompts = random_prompts(1, 16, 17, 230, 99, seed=seed)
    expected = [reference_tokens(model, p, 10) for p in prompts]
    name = "twostroke_prompt_tokens_computed_total"
    before = cluster.decode.metric(name)
    for _cold_then_cached in range(2):
        assert generate_together(cluster.router, prompts, 10) == expected
    assert cluster.decode.metric(name) == before


def growth(cluster, name, prompt, count=1):
    """Sends one request. Returns how much one of the prefill worker's counters grew, and the answer."""
    wait_until_empty(cluster.prefill)
    before, answer = cluster.prefill.metric(name), generate(cluster.router, prompt, count)
    return cluster.prefill.metric(name) - before, answer


def check_that_a_second_turn_sends_only_its_new_pages(cluster, model):
    page, (question, follow_up) = info_of(cluster.decode)["kv_page_bytes"], random_prompts(150, 30, seed=1)
    sent, answer = growth(cluster, SENT, question, 60)
    assert sent == 10 * page
    conversation = question + answer + follow_up  # decode has cached 13 of these 15 pages
    assert growth(cluster, SENT, conversation, 5) == (2 * page, reference_tokens(model, conversation, 5))


def check_that_fragmentation_leaves_few_byte_ranges(cluster):
    rng = random.Random(0)
    fresh, _ = growth(cluster, RANGES, random_prompts(800, seed=2)[0])
    for round_ in range(25):
        generate_together(
            cluster.router, random_prompts(*rng.choices(range(1, 90), k=8), seed=10 + round_), 2
        )
    churned, _ = growth(cluster, RANGES, random_prompts(800, seed=3)[0])
    assert fresh < churned <= 50 * 2  # on a slow link, the two layers are sent separately


def in_room(cluster, number, prompt, count):
    """Returns a request body with bootstrap fields, as an external router sends it to both workers."""
    info = info_of(cluster.prefill)
    place = {
        "bootstrap_host": info["advertise_host"],
        "bootstrap_port": info["disaggregation_bootstrap_port"],
    }
    return greedy(prompt, count) | place | {"bootstrap_room": number}


def check_that_an_abandoned_room_expires(cluster):
    with ThreadPoolExecutor(2) as threads:
        began = time.monotonic()
        answers = [
            threads.submit(worker.post, "/generate", in_room(cluster, number, [1] * 40, 2))
            for number, worker in enumerate((cluster.prefill, cluster.decode))
        ]
        for answer in as_completed(answers):
            assert answer.result()[0] == 504 and time.monotonic() - began >= TIMEOUT_S


@pytest.mark.parametrize(("backend", "ahead"), [("mooncake", "prefill"), ("nixl", "decode")])
def test_over_ipv4_loopback_with_clocks_an_hour_apart(model, backend, ahead, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AN_HOUR_AHEAD)
    env = {ahead: {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}}
    with namespaces.private() as host, cluster_on(model, backend, host, host, env=env) as cluster:
        check_tokens(cluster, model)
        check_that_a_second_turn_sends_only_its_new_pages(cluster, model)
        check_that_an_abandoned_room_expires(cluster)
        check_that_a_frozen_decode_worker_gets_no_other_prompts_pages(cluster, model)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_over_ipv6_loopback_with_a_fragmented_pool(model, backend):
    with namespaces.private() as host:
        host.host = "::1"
        with cluster_on(
            model, backend, host, host, prefill=("--disaggregation-enable-kv-checksum",)
        ) as cluster:
            check_that_fragmentation_leaves_few_byte_ranges(cluster)
            check_tokens(cluster, model)


@pytest.mark.parametrize(("backend", "split_role"), [("mooncake", "prefill"), ("nixl", "decode")])
def test_recurrent_state_crosses_between_unequal_tp_and_resumes_from_redis(tiny_model, backend, split_role):
    model = tiny_model("qwen3_5_text")
    store = ("--enable-hierarchical-cache", "--hicache-storage-prefetch-policy", "wait_complete")
    store += ("--hicache-storage-backend", "redis", "--hicache-storage-path", f"redis://127.0.0.1:{PORT}")
    pool = ("--max-total-tokens", 8192, "--max-running-requests", 8)
    flags = {"prefill": (*pool, *store), "decode": pool}
    flags[split_role] += ("--tp-size", 2)
    env = {"prefill": {"TWOSTROKE_REDIS_PASSWORD": PASSWORD}}
    with (
        namespaces.private() as host,
        valkey(host),
        cluster_on(model, backend, host, host, env=env, **flags) as cluster,
    ):
        check_tokens(cluster, model)
        (prompt,) = random_prompts(420, seed=3)  # its checkpoint is after 384 tokens
        expected = reference_tokens(model, prompt, 10)

        def is_resumed_from_redis():
            """A write to the store ends some time after its request, so this may take a few tries."""
            for worker in (cluster.prefill, cluster.decode):
                assert status_of(f"{worker.url}/flush_cache?timeout=60") == 200
            computed, answer = growth(cluster, "twostroke_prompt_tokens_computed_total", prompt, 10)
            assert answer == expected
            return computed == 420 - 384

        assert not is_resumed_from_redis()
        wait_until(is_resumed_from_redis)


def check_that_the_doctor_measures_the_link(cluster, link):
    link.shape(20e6)
    result = run("doctor", "--prefill", cluster.prefill.url, "--decode", cluster.decode.url)
    link.shape(10**9)
    assert result.returncode == 0 and "arrived with the right checksum" in result.stdout, result
    assert 0 < float(re.search(r"(\S+) GB/s: 895 tokens, 3.5 MiB", result.stdout)[1]) < 0.04


def check_that_a_prompt_too_long_for_prefill_gets_a_400(cluster):
    generate(cluster.router, [7] * 100, 2)
    for streamed in (False, True):
        status, answer = cluster.router.post("/generate", greedy([1] * 900, 5) | {"stream": streamed})
        assert status == 400 and "limit of 896" in answer["error"]["message"]
    for worker in (cluster.prefill, cluster.decode):  # as behind a proxy that relays only decode's reply
        status, answer = worker.post("/generate", in_room(cluster, 9, [1] * 900, 5))
        assert status == 400 and "896 tokens" in answer["error"]["message"]
    assert len(generate(cluster.router, [1] * 895, 100)) == 100  # only the prompt is limited


def switch_role(worker, role):
    """Switches a worker's role over its token socket, because the router refuses to leave a role empty."""
    info = info_of(worker)
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:  # new, for this namespace
        sock.rcvtimeo, sock.ipv6 = 60_000, True
        sock.connect(f"tcp://{Address(info['advertise_host'], info['token_port'])}")
        sock.send(encode(Assign(1, role)))
        assert decode_from_engine(sock.recv()).duty.role == role


def check_that_handoffs_work_with_swapped_roles(cluster, model):
    def listed():
        workers = workers_of(cluster.router)
        return [(each["worker_type"], each["is_healthy"]) for each in workers]

    wait_until(lambda: listed() == [("decode", True), ("prefill", True)])
    check_tokens(SimpleNamespace(router=cluster.router, decode=cluster.prefill), model, seed=9)
    switch_role(cluster.decode, "decode")
    switch_role(cluster.prefill, "prefill")
    wait_until(lambda: listed() == [("prefill", True), ("decode", True)])


def check_that_a_write_stalled_past_every_time_out_lands_in_no_other_request(
    cluster, model, link, can_revoke
):
    """Blocks all that prefill sends, both KV pages and the fence, while the two workers swap roles."""
    prefill, decode = cluster.prefill, cluster.decode
    link.shape(1)
    with send_and_hold(cluster.router, greedy(random_prompts(200, seed=4)[0], 5)):
        wait_until(lambda: decode.metric("twostroke_kv_pages_held") == 13)
        with link.entered():
            wait_until(
                lambda: (
                    prefill.metric("twostroke_num_queue_reqs")
                    == 0
                    < prefill.metric("twostroke_kv_pages_held")
                )
            )
    stalled_until = time.monotonic() + 2 * TIMEOUT_S
    wait_until(lambda: decode.metric("twostroke_num_queue_reqs") == 0)
    switch_role(decode, "prefill")
    with link.entered():
        switch_role(prefill, "decode")
    while time.monotonic() < stalled_until:
        assert decode.metric(QUARANTINED) == (0 if can_revoke else 13)
        time.sleep(0.2)

    (prompt,) = random_prompts(16 * (POOL_PAGES - 13) - 200, seed=5)
    expected = reference_tokens(model, prompt, 200)
    with link.entered():
        assert generate(prefill, prompt, 200) == expected
    with stream(decode, prompt, 200) as events:
        next(events)
        link.shape(10**9)
        assert list(events)[-1]["output_ids"] == expected
    wait_until_empty(decode, prefill)
    for worker in (prefill, decode):  # from the cache, which a late write would have corrupted
        assert generate(worker, prompt + expected[:190], 10) == expected[190:]


def check_that_a_frozen_decode_worker_gets_no_other_prompts_pages(cluster, model):
    (prompt,) = random_prompts(200, seed=6)
    body, engine = in_room(cluster, 3, prompt, 8), cluster.decode.engine_pid
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(cluster.decode.post, "/generate", body)
        wait_until(lambda: cluster.decode.metric("twostroke_kv_pages_held"))
        os.kill(engine, signal.SIGSTOP)
        try:
            cluster.prefill.post("/generate", body)
            cluster.prefill.wait_for_log("lost the decode worker")
            generate(cluster.prefill, random_prompts(600, seed=7)[0], 1)
        finally:
            os.kill(engine, signal.SIGCONT)
        status, answer = answer.result()
    assert status >= 500 or answer["output_ids"] == reference_tokens(model, prompt, 8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_between_two_hosts_from_tp1_to_tp2(model, backend):
    flags = {"prefill": ("--context-length", 896), "decode": ("--tp-size", 2)}
    with namespaces.linked_pair() as (near, far), cluster_on(model, backend, near, far, **flags) as cluster:
        check_tokens(cluster, model)
        check_that_the_doctor_measures_the_link(cluster, near)
        check_that_a_prompt_too_long_for_prefill_gets_a_400(cluster)
        check_that_a_write_stalled_past_every_time_out_lands_in_no_other_request(
            cluster, model, near, can_revoke=backend == "tcp"
        )
        check_that_handoffs_work_with_swapped_roles(cluster, model)
        check_tokens(cluster, model, seed=8)
