"""A real 1P1D cluster recovers from clients that disconnect, links that fail and workers that die."""

import contextlib
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from support.models.tiny_models import random_prompts, reference_tokens, write_model
from support.servers.clusters import (
    CPU,
    NO_HANDOFF_TIMEOUT,
    STRICT,
    generate,
    generate_together,
    greedy,
    info_of,
    kv_bytes,
    relayed_cluster,
    send_and_hold,
    stream,
    wait_until_empty,
    workers_of,
)
from support.servers.processes import get_json, run, start, status_of, wait_until
from support.servers.relay import Relay

LONG_ANSWER = 15_000  # outlasts any test


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), "mistral", max_position_embeddings=16_384)


@pytest.fixture(scope="module")
def cluster(model):
    flags = ("--max-total-tokens", 16_384, "--chunked-prefill-size", 128, "--max-running-requests", 8)
    with relayed_cluster(model, *CPU, *NO_HANDOFF_TIMEOUT, *flags) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def ends_clean(cluster, model, request):
    """Checks after each test that no KV page is held, and that the next answers are right."""
    yield
    cluster.kv_relay.resume()
    for server in (cluster.prefill, cluster.decode, cluster.router):
        server.wait_ready()
    wait_until_empty(cluster.prefill, cluster.decode)
    prompts = random_prompts(200, 90, seed=request.node.name)
    assert generate_together(cluster.router, prompts, 12) == [reference_tokens(model, p, 12) for p in prompts]
    wait_until(lambda: all(worker["load"] == 0 for worker in workers_of(cluster.router)))


def test_one_zeroed_page_changes_the_answer(cluster, model):
    """The other tests rely on this: equal tokens mean that the KV pages arrived intact."""
    (prompt,) = random_prompts(96, seed=1)
    page = info_of(cluster.decode)["kv_page_bytes"]
    start_of_third = cluster.kv_relay.forwarded + 2 * page + 32  # after the write's header and its one range
    cluster.kv_relay.zeroed = range(start_of_third, start_of_third + page)
    answer, expected = generate(cluster.router, prompt, 30), reference_tokens(model, prompt, 30)
    assert answer[0] == expected[0]
    assert answer != expected


def test_the_doctors_checksum_finds_pages_that_were_corrupted_in_transit(cluster):
    first = cluster.kv_relay.forwarded + 1000
    cluster.kv_relay.zeroed = range(first, first + 4)
    result = run("doctor", "--prefill", cluster.prefill.url, "--decode", cluster.decode.url)
    assert result.returncode == 1 and "FAIL  Test pages     KV pages were damaged on the way" in result.stdout


def test_pages_are_sent_while_later_chunks_are_still_computed(cluster):
    (prompt,) = random_prompts(12_000, seed=2)
    received = cluster.kv_relay.forwarded
    computed = cluster.prefill.metric("twostroke_prompt_tokens_computed_total")
    with send_and_hold(cluster.router, greedy(prompt, 1)):
        wait_until(lambda: cluster.kv_relay.forwarded > received)
        assert cluster.prefill.metric("twostroke_prompt_tokens_computed_total") < computed + len(prompt)


def test_finished_and_abandoned_requests_leave_no_page_held(cluster):
    def client(seed):
        rng = random.Random(seed)
        (prompt,) = random_prompts(rng.choice([1, 50, 700, 2000]), seed=100 + seed % 20)
        if rng.random() < 0.3:
            assert len(generate(cluster.router, prompt, 10)) == 10
            return
        with send_and_hold(cluster.router, greedy(prompt, 10_000) | {"stream": rng.random() < 0.5}):
            time.sleep(rng.choice([0, 0.002, 0.02, 0.2]))  # varies the moment of the disconnect

    def failures():
        return [w.metric("twostroke_kv_transfers_failed_total") for w in (cluster.prefill, cluster.decode)]

    before = failures()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(client, range(150)))
    assert cluster.kv_relay.connections == 1
    assert failures() == before


def test_a_late_write_for_an_abandoned_request_corrupts_no_other_request(cluster):
    cluster.kv_relay.stall_after(20_000)
    with send_and_hold(cluster.router, greedy(random_prompts(900, seed=3)[0], 10)):
        wait_until(lambda: cluster.kv_relay.stalled)
    wait_until_empty(cluster.decode)
    assert cluster.prefill.metric("twostroke_kv_pages_held") > 0  # its writes in flight hold them

    (prompt,) = random_prompts(900, seed=4)
    undisturbed = generate(cluster.prefill, prompt, 300)
    with stream(cluster.decode, prompt, 300) as events:  # colocated, in the pages just freed
        next(events)
        cluster.kv_relay.resume()
        assert list(events)[-1]["output_ids"] == undisturbed


def test_a_link_cut_during_a_transfer_never_gives_a_wrong_answer(cluster, model):
    (prompt,) = random_prompts(400, seed=5)
    cluster.kv_relay.stall_after(20_000)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(generate, cluster.router, prompt, 12)
        wait_until(lambda: cluster.kv_relay.stalled)
        cluster.kv_relay.cut()
        assert answer.result() == reference_tokens(model, prompt, 12)


def test_junk_on_every_port_is_dropped(cluster):
    info = info_of(cluster.prefill)
    for name in ("token_port", "disaggregation_control_port", "disaggregation_bootstrap_port"):
        with socket.create_connection(("127.0.0.1", info[name])) as sock:
            sock.sendall(b"junk\r\n\r\n" * 20)
    for name, where in (("token_port", "token"), ("disaggregation_control_port", "control")):
        with zmq.Context.instance().socket(zmq.DEALER) as sock:
            sock.connect(f"tcp://127.0.0.1:{info[name]}")
            sock.send(b"\xc1 not a message")
            cluster.prefill.wait_for_log(f"dropped a message on the {where} socket")


def test_the_bootstrap_server_answers(cluster):
    info = info_of(cluster.prefill)
    url = f"http://127.0.0.1:{info['disaggregation_bootstrap_port']}"
    route = get_json(f"{url}/route")
    assert (route["rank_ip"], route["rank_port"]) == ("127.0.0.1", info["disaggregation_control_port"])
    assert route["boot_id"] == info["boot_id"]
    assert status_of(f"{url}/health") == 200


def test_a_dead_router_leaves_nothing_running(cluster):
    with start("router", "--prefill", cluster.prefill.url, "--decode", cluster.decode.url, *STRICT) as router:
        with stream(router.wait_ready(), [1, 2, 3], LONG_ANSWER) as events:
            next(events)
            router.kill()
        wait_until_empty(cluster.decode)


def test_one_prefill_worker_may_be_known_by_two_bootstrap_addresses(cluster):
    port = info_of(cluster.prefill)["disaggregation_bootstrap_port"]
    with (
        contextlib.closing(Relay(("127.0.0.1", port))) as alias,
        start(
            "router", "--prefill", cluster.prefill.url, alias.port, "--decode", cluster.decode.url, *STRICT
        ) as other,
    ):
        routers = [other.wait_ready(), cluster.router] * 2
        received = kv_bytes(cluster.decode)
        assert len({tuple(generate(router, [4, 5, 6], 5)) for router in routers}) == 1
        assert kv_bytes(cluster.decode) - received == 4 * info_of(cluster.decode)["kv_page_bytes"]


def test_a_frozen_prefill_worker_fails_its_requests_and_recovers(cluster):
    os.kill(engine := cluster.prefill.engine_pid, signal.SIGSTOP)
    try:
        status, answer = cluster.router.post("/generate", greedy([1, 2, 3], 5))
        assert status >= 500, answer
        wait_until_empty(cluster.decode)
        wait_until(lambda: status_of(f"{cluster.prefill.url}/health") == 503)
    finally:
        os.kill(engine, signal.SIGCONT)


def test_a_killed_prefill_worker_fails_only_the_requests_that_need_it(cluster):
    with stream(cluster.router, [1, 2, 3], LONG_ANSWER) as decoding, ThreadPoolExecutor(1) as thread:
        next(decoding)
        cluster.kv_relay.stall_after(20_000)
        body = greedy(random_prompts(400, seed=6)[0], 5)
        waiting = thread.submit(cluster.router.post, "/generate", body)
        wait_until(lambda: cluster.kv_relay.stalled)
        cluster.prefill.kill()
        status, answer = waiting.result()
        assert status >= 500 and "prefill" in answer["error"]["message"]
        assert cluster.decode.metric("twostroke_num_running_reqs") == 1
    cluster.kv_relay.cut()
    wait_until_empty(cluster.decode)
    cluster.restart("prefill")


def test_a_killed_decode_worker_ends_its_streams_with_an_error(cluster):
    with stream(cluster.router, [1, 2, 3], LONG_ANSWER) as events, ThreadPoolExecutor(1) as thread:
        next(events)
        rest = thread.submit(list, events)
        cluster.decode.kill()
        assert "decode" in rest.result()[-1]["error"]["message"]
    wait_until_empty(cluster.prefill)
    cluster.restart("decode")
