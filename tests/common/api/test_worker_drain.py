"""Tests a draining worker's API over fake engines, both directly and behind `--mini-lb`."""

import concurrent.futures
import json

import pytest

from support.servers.clusters import greedy
from support.servers.fake_servers import FakeServers
from support.servers.processes import get_json, wait_until
from twostroke.common.protocol.engine import Export
from twostroke.router.mini_lb import pool

BODY = greedy([1, 2, 3], 2)


@pytest.fixture
def servers(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        yield servers


def assert_goes_on(drain):
    assert not concurrent.futures.wait([drain], timeout=0.6).done


def test_a_drain_waits_for_every_live_replica_but_not_for_a_dead_one(servers):
    worker = servers.worker(dp_size=3)
    wait_until(lambda: worker.call("GET", "/health")[0] == 200)
    _, busy, dying = worker.engines
    busy.live["of a router"] = dying.live["of a router"] = b"router"
    drain = worker.drain()
    wait_until(lambda: all(engine.draining for engine in worker.engines))
    dying.close()
    assert_goes_on(drain)
    busy.live.clear()
    drain.result(30)


def test_a_request_whose_body_was_still_arriving_is_served(servers):
    worker = servers.worker().wait_ready()
    body = json.dumps(BODY).encode()
    with worker.begin("/generate", b"", {"Content-Length": len(body)}) as request:
        wait_until(lambda: worker._app.state.drainer.open_requests)
        drain = worker.drain()
        assert_goes_on(drain)
        request._connection.send(body)
        assert request.result()[1]["output_ids"] == [64, 64]
    drain.result(30)


def test_the_peer_is_told_of_a_hand_off_that_a_draining_worker_refuses(servers):
    worker = servers.worker("prefill").wait_ready()
    worker.drain().result(30)
    assert worker.post("/generate", BODY | {"bootstrap_room": 7})[0] == 503
    (refusal,) = wait_until(lambda: worker.engine.refusals)
    assert (refusal.handoff, refusal.failure.status) == (Export(7), 503)
    assert not worker.engine.submits


@pytest.mark.parametrize(
    ("role", "path", "body"),
    [
        ("prefill", "/generate", BODY),
        ("decode", "/generate", BODY),
        ("prefill", "/v1/embeddings", {"input": "A"}),
    ],
)
def test_the_proxy_retries_a_request_that_a_draining_worker_refused(servers, monkeypatch, role, path, body):
    monkeypatch.setattr(pool, "_PROBE_INTERVAL_S", 3600)
    workers = {each: [servers.worker(each).wait_ready() for _ in range(2)] for each in ("prefill", "decode")}
    proxy = servers.router(*workers.values(), mini_lb=True, policy="round_robin")
    wait_until(lambda: problems(proxy) == [None] * 4)

    def script_after_the_prompt():
        wait_until(lambda: workers["prefill"][1].engine.submits)
        yield 64

    # Like a real one, the decode worker emits nothing until its prefill worker has the prompt.
    if role == "prefill":
        workers["decode"][0].engine.script = None
        workers["decode"][1].engine.script = script_after_the_prompt()
    workers[role][0].drain().result(30)
    assert proxy.post(path, body)[0] == 200
    assert not workers[role][0].engine.submits and workers[role][1].engine.submits
    assert [problem for problem in problems(proxy) if problem] == ["it is draining"]


def test_the_proxys_health_probe_finds_a_draining_worker(servers):
    prefill, decode = (servers.worker(role).wait_ready() for role in ("prefill", "decode"))
    decode.drain().result(30)
    proxy = servers.router([prefill], [decode], mini_lb=True)
    wait_until(lambda: problems(proxy) == [None, "it is draining"])


def problems(proxy):
    return [worker["problem"] for worker in get_json(f"{proxy.url}/workers")["workers"]]
