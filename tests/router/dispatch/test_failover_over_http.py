"""Tests what a client of a real router sees when its fake engines fail."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, read_metric, read_samples, readiness_of, status_of, wait_until
from support.servers.replies import COMPLETIONS, ask
from twostroke.common.protocol.engine import Failure

ROLES = ("prefill", "decode")
REQUEST = {"prompt": "Hi", "max_tokens": 9}
LETTERS = list(range(64, 74))  # from "a" on


def listed(router):
    return get_json(f"{router.url}/workers")["workers"]


def ready_router(servers, prefills, decodes, **settings):
    router = servers.router(prefills, decodes, **{"policy": "round_robin"} | settings)
    wait_until(lambda: all(each["is_healthy"] for each in listed(router)))
    return router


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_logprobs_and_usage_survive_a_failover(servers, stream):
    prefill, first, second = map(servers.worker, ("prefill", "decode", "decode"))
    first.engine.script, second.engine.script = None, LETTERS
    first.engine.cached_tokens = second.engine.cached_tokens = 1
    body = REQUEST | {"stop": ["cde"], "logprobs": 2}
    expected = ask(second.wait_ready(), COMPLETIONS, body, stream)
    assert expected["choices"][0]["text"] == "ab"
    router, second.engine.cached_tokens = ready_router(servers, [prefill], [first, second]), 5
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, router, COMPLETIONS, body, stream)
        first.engine.emit(next_submit(first.engine), *LETTERS[:4])
        wait_until(first.engine._outbox.empty)
        first.close()
        assert answer.result() == expected
    assert read_samples(router.url, "twostroke_retries_total")['cause="worker_lost"'] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_the_decode_worker_prefills_a_prompt_that_failed_on_prefill_with_a_500(servers, stream):
    prefill, decode = map(servers.worker, ROLES)
    prefill.engine.failure, decode.engine.script = Failure(500, "broken"), None
    router = ready_router(servers, [prefill], [decode])
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, router, COMPLETIONS, REQUEST, stream)
        whole = next_submit(decode.engine, 2)
        assert whole.handoff is None and list(decode.engine.live) == [whole.request_id]
        decode.engine.emit(whole, 64, finish="length")
        assert answer.result()["choices"][0]["text"] == "a"
    assert read_metric(router.url, "twostroke_unsplit_requests_total") == 1


@pytest.mark.parametrize("gone", ROLES)
def test_a_router_with_one_role_serves_and_says_that_it_is_degraded(servers, gone):
    pair = {role: servers.worker(role) for role in ROLES}
    router = ready_router(servers, [pair["prefill"]], [pair["decode"]])
    pair[gone].close()
    wait_until(lambda: readiness_of(router.url) == "degraded")
    assert router.post(COMPLETIONS, REQUEST)[0] == status_of(f"{router.url}/health_generate") == 200
    assert read_metric(router.url, "twostroke_degraded") == 1
    servers.worker(gone, port=pair[gone].address.port)
    assert read_metric(router.wait_ready().url, "twostroke_degraded") == 0


def test_a_stream_with_no_worker_left_ends_in_an_error_event(servers):
    prefill, decode = map(servers.worker, ROLES)
    decode.engine.script = None
    router = ready_router(servers, [prefill], [decode])
    with router.begin(COMPLETIONS, REQUEST | {"stream": True}) as request:
        decode.engine.emit(next_submit(decode.engine), 64)
        request.next_event()
        prefill.close(), decode.close()
        error = request.next_event()["error"]
        assert error["code"] == 503 and f"decode worker {decode.url} was lost" in error["message"]
        assert request.next_event() is None
    assert router.post(COMPLETIONS, REQUEST)[0] == 503


def test_disconnected_clients_add_no_load(servers):
    prefills, decodes = ([servers.worker(role) for _ in range(2)] for role in ROLES)
    for each in prefills + decodes:
        each.engine.script = None
    router = ready_router(servers, prefills, decodes, policy="power_of_two")

    def loads_while_holding(count):
        with contextlib.ExitStack() as clients:
            for _ in range(count):
                clients.enter_context(router.begin(COMPLETIONS, REQUEST))
            wait_until(lambda: sum(each["load"] for each in listed(router)) == 2 * count)
            return [each["load"] for each in listed(router)]

    loads_while_holding(200)
    wait_until(lambda: [each["load"] for each in listed(router)] == [0] * 4)
    decodes[0].close()
    wait_until(lambda: not listed(router)[2]["is_healthy"])
    servers.worker("decode", port=decodes[0].address.port).engine.script = None
    wait_until(lambda: listed(router)[2]["is_healthy"])
    assert loads_while_holding(100) == [50] * 4
