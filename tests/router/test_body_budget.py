"""Large bodies share a budget of bytes, on the router and on `--mini-lb`."""

import contextlib
import gc
import http.client
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.servers.processes import wait_until
from twostroke.common.api.http import body_budget
from twostroke.common.api.http.body_budget import LARGE_BODY_BYTES, BodyBudget
from twostroke.common.api.http.json_decoding import MAX_CONTAINERS

ROUTE, SMALL = "/v1/completions", {"prompt": "Hi", "max_tokens": 1}
MIB = 2**20


def body_of(num_bytes):
    return json.dumps(SMALL).encode().ljust(num_bytes)


@pytest.fixture
def cluster(servers, mini_lb, monkeypatch):
    """The budget has room for two bodies of 1 MiB. `usage` follows the router's budget."""
    monkeypatch.setattr(body_budget, "MAX_BODY_BYTES", 2 * MIB)
    monkeypatch.setattr(body_budget, "MAX_UNPARSED_BYTES", 2 * MIB)
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    budgets, usage, create, add = [], [0], BodyBudget.__init__, BodyBudget.add

    def record_budget(budget, *arguments):
        create(budget, *arguments)
        budgets.append(budget)

    def record_usage(budget, *, unparsed_bytes, held_bytes):
        add(budget, unparsed_bytes=unparsed_bytes, held_bytes=held_bytes)
        if budget in budgets:
            usage.append(usage[-1] + unparsed_bytes)

    monkeypatch.setattr(BodyBudget, "__init__", record_budget)
    monkeypatch.setattr(BodyBudget, "add", record_usage)
    router = servers.router([prefill], [decode], mini_lb=mini_lb).wait_ready()
    with ThreadPoolExecutor(20) as threads:
        yield SimpleNamespace(
            router=router, engine=decode.engine, budget=budgets[0], usage=usage, threads=threads
        )


def post(cluster, body):
    """Gives a future of the status. A list is sent with chunked encoding."""

    def send():
        address = cluster.router.address
        with contextlib.closing(http.client.HTTPConnection(address.host, address.port, timeout=60)) as client:
            client.request("POST", ROUTE, body)
            return client.getresponse().status

    return cluster.threads.submit(send)


@contextlib.contextmanager
def stalled_bodies(cluster):
    """Starts two bodies that lack only their last byte, and leave a quarter of a MiB of the budget."""
    before = cluster.usage[-1]
    with contextlib.ExitStack() as stack:
        headers = {"Content-Length": str(MIB + 1)}
        requests = [stack.enter_context(cluster.router.begin(ROUTE, body_of(MIB), headers)) for _ in range(2)]
        wait_until(lambda: cluster.usage[-1] == before + 2 * (MIB - LARGE_BODY_BYTES))
        yield requests


def test_many_large_bodies_are_all_served_within_the_budget(cluster):
    body = body_of(MIB)
    answers = [post(cluster, [body[:99], body[99:]] if index % 2 else body) for index in range(20)]
    assert [each.result() for each in answers] == [200] * 20
    assert MIB - LARGE_BODY_BYTES <= max(cluster.usage) <= 2 * MIB and cluster.usage[-1] == 0


def test_smaller_bodies_overtake_large_ones_that_wait_for_the_budget(cluster, monkeypatch):
    monkeypatch.setattr(body_budget, "RATE_WINDOW_S", 600)
    with stalled_bodies(cluster):
        waiting = [post(cluster, body) for body in (body_of(MIB), [body_of(MIB)])]
        wait_until(lambda: cluster.budget.num_waiting == 2)
        for body in (body_of(99), [body_of(99)], body_of(2 * LARGE_BODY_BYTES)):
            assert post(cluster, body).result() == 200
        assert cluster.budget.num_waiting == 2
    assert [each.result() for each in waiting] == [200, 200]


def test_a_slow_sender_loses_its_budget_to_a_body_that_waits(cluster, monkeypatch):
    monkeypatch.setattr(body_budget, "RATE_WINDOW_S", 0.5)
    with stalled_bodies(cluster) as (first, _):
        assert post(cluster, body_of(2 * MIB)).result() == 200
        status, body = first.result()
        assert status == 408 and "other large bodies wait" in body["message"]


def test_a_large_content_length_alone_uses_no_budget(cluster):
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(cluster.router.begin(ROUTE, b"{", {"Content-Length": str(2 * MIB)}))
        assert post(cluster, body_of(2 * MIB)).result() == 200


def test_running_requests_count_until_they_end(cluster, monkeypatch):
    monkeypatch.setattr(body_budget, "MAX_HELD_BYTES", MIB)
    cluster.engine.script = None
    running = post(cluster, body_of(MIB))
    (submit,) = wait_until(lambda: cluster.engine.submits)
    waiting = post(cluster, body_of(MIB))
    wait_until(lambda: cluster.budget.num_waiting == 1)
    monkeypatch.setattr(body_budget, "BODY_TIMEOUT_S", 0.5)
    assert post(cluster, body_of(MIB)).result() == 429
    monkeypatch.setattr(body_budget, "BODY_TIMEOUT_S", 120)
    cluster.engine.script = [64]
    cluster.engine.emit(submit, 64, finish="length")
    assert (running.result(), waiting.result()) == (200, 200)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"input_ids":[' + b"[]," * MAX_CONTAINERS + b"[]]}", f"{MAX_CONTAINERS} arrays"),
        (b'{"text":[1,2]}', "`text"),
        (b'{"input_ids":[[1],2]}', "`input_ids"),
    ],
    ids=["arrays", "numbers as texts", "numbers as prompts"],
)
def test_the_plain_proxy_limits_the_json_that_it_parses(servers, body, cause):
    router = servers.router(
        [servers.worker("prefill")], [servers.worker("decode")], mini_lb=True
    ).wait_ready()
    status, answer = router.call("POST", "/generate", body)
    assert status == 400 and cause in answer["message"]


def test_the_plain_proxy_passes_large_fields_on_unchanged(servers):
    workers = servers.sglang_worker(), servers.sglang_worker()
    router = servers.router(workers[:1], workers[1:], mini_lb=True).wait_ready()
    body = {"text": "é" * MIB, 'a "key"': [1] * LARGE_BODY_BYTES, "stream": False}
    router.call("POST", "/generate", body | {"bootstrap_host": "x" * MIB})
    posted = json.loads(wait_until(lambda: workers[0].posts + workers[1].posts)[0].body)
    assert posted.pop("bootstrap_host") == "127.0.0.1"
    assert {name: value for name, value in posted.items() if not name.startswith("bootstrap")} == body


@pytest.mark.parametrize("route", [ROUTE, "/tokenize"])
def test_a_refused_body_is_freed_without_a_garbage_collection(cluster, route):
    body = json.dumps({"prompt": "a", "unknown": "a" * MIB}).encode()
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        assert cluster.router.call("POST", route, body)[0] == 400
        wait_until(lambda: all(each.size < MIB for each in tracemalloc.take_snapshot().traces))
