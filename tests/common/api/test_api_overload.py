"""Tests `priority` and `Retry-After`, which matter when workers are busy."""

import itertools
from types import SimpleNamespace

import pytest

from support.servers.fake_servers import FakeServers, next_submit
from support.servers.processes import wait_until
from support.servers.replies import CHAT, COMPLETIONS, GENERATE, assert_error
from twostroke.common.protocol.engine import Failure

EMBEDDINGS = "/v1/embeddings"
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": ["Hi", "Ho"], "max_tokens": 1},
    GENERATE: {"text": ["Hi", "Ho"], "sampling_params": {"max_new_tokens": 1}},
    EMBEDDINGS: {"input": ["Hi", "Ho"]},
}
WAYS = [*BODIES.items(), *((r, BODIES[r] | {"stream": True}) for r in (CHAT, COMPLETIONS, GENERATE))]


@pytest.fixture(params=["worker", "router"])
def it(request, tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        roles = ["null"] if request.param == "worker" else ["prefill", "decode"]
        workers = [servers.worker(role) for role in roles]
        front = servers.router(workers[:1], workers[1:], retry_max_retries=2) if workers[1:] else workers[0]
        yield SimpleNamespace(server=front.wait_ready(), engines=[worker.engine for worker in workers])


@pytest.mark.parametrize("route", BODIES)
def test_a_priority_reaches_every_engine_with_every_prompt(it, route):
    engines, prompts = it.engines[:1] if route == EMBEDDINGS else it.engines, 1 if route == CHAT else 2
    cases = [(5, 5), (-3, -3), (7.0, 7), (2**63 - 1, 2**63 - 1), (-(2**63), -(2**63)), (None, 0)]
    for given, _ in cases:
        assert it.server.post(route, BODIES[route] | {"priority": given})[0] == 200
    assert it.server.post(route, BODIES[route])[0] == 200
    expected = [value for _, value in [*cases, (None, 0)] for _ in range(prompts)]
    for engine in engines:
        next_submit(engine, len(expected) - 1)
        assert [submit.priority for submit in engine.submits] == expected


def test_a_bad_priority_is_a_400(it):
    for route, bad in itertools.product(BODIES, ("high", "1", 1.5, True, [1], 2**63, -(2**63) - 1, 1e30)):
        assert_error(it.server.post(route, BODIES[route] | {"priority": bad}), 400, "priority", "priority")
    assert not any(engine.submits for engine in it.engines)


def assert_replies(server, status, retry_after):
    for route, body in WAYS:
        with server.begin(route, body) as request:
            assert_error(request.result(), status, "")
            assert request.response.headers.get("Retry-After") == retry_after, (route, body)


@pytest.mark.parametrize(("status", "retry_after"), [(400, None), (429, "1"), (500, None), (503, "1")])
def test_an_engines_error_has_retry_after_if_a_retry_can_help(it, status, retry_after):
    for engine in it.engines:
        engine.failure = Failure(status, "not now")
    assert_replies(it.server, status, retry_after)


def test_a_server_without_usable_engines_sends_retry_after(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        worker = servers.worker().wait_ready()
        worker.engine.close()
        wait_until(lambda: worker.call("GET", "/readiness")[0] == 503)
        for server in (worker, servers.router([], [])):
            assert_replies(server, 503, "1")
