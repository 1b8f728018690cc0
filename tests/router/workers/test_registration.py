"""Tests how workers join and leave, on the router and on `--mini-lb`."""

import asyncio
import json
import select

import pytest
from aiohttp import web

from support.servers.clusters import free_port
from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, wait_until
from twostroke.common.auth.allowed_peers import AllowedPeers
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys
from twostroke.common.auth.signed_http import Challenge
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.router import WorkerUrl
from twostroke.common.config.server import WorkerSettings
from twostroke.common.net.address import ANY_PORT, Address, PortRange, listen
from twostroke.common.protocol import registration
from twostroke.router.workers import registration as membership

ROUTE, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 2}
KEY, OTHER_KEY = ClusterKeys.parse("the-cluster-key-1"), ClusterKeys.parse("the-cluster-key-2")


@pytest.fixture(autouse=True)
def quick_repeats(monkeypatch):
    monkeypatch.setattr(registration, "REPEAT_S", 0.02)


def listed(router, field="url"):
    return [worker[field] for worker in get_json(f"{router.url}/workers")["workers"]]


def add(router, worker, key=None, **fields):
    body = {"url": worker.url, "worker_type": worker.engine.info.disaggregation_mode} | fields
    return router.call("POST", "/workers", body, key)


def register_until(condition, worker, router_url, cluster_keys=NO_KEY, **settings):
    """Does what the worker's --pdlb-url does. Returns whether that ended by itself."""
    info, port = worker.engine.info, worker.address.port
    settings = WorkerSettings(
        engine=EngineSettings(model_path="tiny"),
        disaggregation_mode=info.disaggregation_mode,
        port=PortRange(port, port),
        pdlb_url=router_url,
        **settings,
    )

    async def run():
        task = asyncio.create_task(registration.stay_registered(settings, info, cluster_keys))
        await asyncio.to_thread(wait_until, lambda: task.done() or condition(), 20)
        return task.done() and task.result() is None

    return asyncio.run(run())


def test_a_router_starts_empty_and_adding_twice_is_harmless(servers, mini_lb):
    router, prefill, decode = (
        servers.router([], [], mini_lb=mini_lb),
        *map(servers.worker, ("prefill", "decode")),
    )
    status, body = router.post(ROUTE, REQUEST)
    assert status == 503 and "no prefill worker" in body["error"]["message"]
    for _ in range(2):
        status, body = add(router, prefill)
        assert (status, body["status"], body["url"]) == (202, "accepted", prefill.url)
        assert (
            router.call("POST", "/register", {"mode": "decode", "registry_url": decode.url + "/"})[0] == 200
        )
    assert listed(router) == [prefill.url, decode.url]
    assert router.wait_ready().post(ROUTE, REQUEST)[0] == 200
    assert router.call("GET", body["location"])[1]["bootstrap_port"] == 8998


def test_a_removed_worker_finishes_its_requests_and_gets_no_more(servers, mini_lb):
    prefill, leaving, staying = map(servers.worker, ("prefill", "decode", "decode"))
    settings = {"mini_lb": mini_lb, "policy": "round_robin", "disable_single_role_fallback": True}
    router = servers.router([prefill], [leaving], **settings).wait_ready()
    leaving.engine.script = None
    with router.begin(ROUTE, REQUEST) as request:
        submit = next_submit(leaving.engine)
        location = f"/workers/{listed(router, 'id')[1]}"
        assert [router.call("DELETE", location)[0] for _ in range(2)] == [202, 202]
        assert listed(router, "problem") == [None, "it is leaving"]
        assert router.post(ROUTE, REQUEST)[0] == 503
        add(router, staying)
        assert [router.wait_ready().post(ROUTE, REQUEST)[0] for _ in range(2)] == [200, 200]
        leaving.engine.emit(submit, 64, 65, finish="length")
        assert request.result()[1]["choices"][0]["text"] == "ab"
    wait_until(lambda: listed(router) == [prefill.url, staying.url])
    assert (router.call("DELETE", location)[0], len(leaving.engine.submits)) == (404, 1)


def test_replicas_join_and_leave_together(servers):
    router, prefill = servers.router([], []), servers.worker("prefill", dp_size=2)
    register_until(lambda: listed(router, "is_healthy") == [True, True], prefill, router.url)
    assert listed(router, "bootstrap_port") == [8998, 8999]
    router.call("DELETE", f"/workers/{listed(router, 'id')[1]}")
    assert listed(router) == []


def test_a_worker_finds_a_router_that_comes_late_and_again_after_its_restart(servers, mini_lb):
    worker, port, routers = servers.worker("decode", cluster_keys=KEY), free_port(), []

    def two_routers_learned():
        for _ in range(2):
            routers.append(servers.router([], [], cluster_keys=KEY, port=port, mini_lb=mini_lb))
            wait_until(lambda: listed(routers[-1]) == [worker.url])
            routers[-1].close()
        return True

    register_until(two_routers_learned, worker, f"http://127.0.0.1:{port}", KEY, host="0.0.0.0")
    assert len(routers) == 2


def test_repeated_registrations_do_not_undo_a_removal_but_a_restart_does(servers, caplog):
    router, worker = servers.router([], []), servers.worker("decode")
    register_until(lambda: listed(router), worker, router.url)
    router.call("DELETE", f"/workers/{listed(router, 'id')[0]}")
    register_until(lambda: "status 410" in caplog.text, worker, router.url)
    assert listed(router) == []
    worker.close()
    register_until(lambda: listed(router), servers.worker("decode", port=worker.address.port), router.url)


def test_a_worker_registers_only_once_with_sglangs_balancer(servers):
    async def accept(_):
        return web.Response()

    balancer, worker = servers.sglang_worker(), servers.worker("prefill")
    balancer.answer = accept
    assert register_until(lambda: len(balancer.posts) > 1, worker, balancer.url)
    (body,) = (json.loads(post.body) for post in balancer.posts)
    assert (body["mode"], body["registry_url"], body["bootstrap_port"]) == ("prefill", worker.url, 8998)


def test_a_worker_without_the_key_is_refused_and_logged(servers, mini_lb, caplog):
    router = servers.router([], [], cluster_keys=KEY, mini_lb=mini_lb)
    for cluster_keys, cause in ((NO_KEY, "no cluster key"), (OTHER_KEY, "another cluster key")):
        worker = servers.worker("decode", cluster_keys=cluster_keys)
        expected = f"refused POST /register from 127.0.0.1: the caller has {cause}"
        register_until(lambda expected=expected: expected in caplog.text, worker, router.url, cluster_keys)
        assert add(router, worker)[0] == 403
    body = {"mode": "decode", "registry_url": worker.url}
    with router.begin("/register", body, Challenge(KEY, "/register", b"another body").headers) as request:
        assert request.result()[0] == 403
    assert listed(router) == []


def test_the_admin_key_does_not_bring_in_a_worker_without_the_cluster_key(servers):
    router = servers.router([], [], cluster_keys=KEY, admin_api_key="admin")
    status, body = add(router, servers.worker("decode", cluster_keys=OTHER_KEY), "admin")
    assert (status, listed(router)) == (400, []) and "cluster key differs" in body["error"]["message"]
    assert add(router, servers.worker("decode", cluster_keys=KEY), "admin")[0] == 202


def test_only_allowed_addresses_are_dialled(servers, mini_lb):
    with listen("127.0.0.2", ANY_PORT, "") as bait:
        outside = WorkerUrl(url=Address(*bait.getsockname()).url)
        router = servers.router([outside], [], mini_lb=mini_lb, allowed_peers=AllowedPeers.parse("127.0.0.1"))
        wait_until(lambda: "not among --allowed-peers" in listed(router, "problem")[0])
        status, body = router.call("POST", "/workers", {"url": outside.url, "worker_type": "decode"})
        assert status == 400 and "not among --allowed-peers" in body["error"]["message"]
        assert select.select([bait], [], [], 0)[0] == []


def test_a_token_socket_outside_the_allowed_addresses_is_not_dialled(servers):
    worker = servers.worker("decode", advertise_host="127.0.0.2")
    router = servers.router([], [worker], allowed_peers=AllowedPeers.parse("127.0.0.1"))
    wait_until(lambda: "127.0.0.2 is not among --allowed-peers" in listed(router, "problem")[0])


def test_bad_bodies_are_refused_and_the_list_is_bounded(servers, mini_lb, monkeypatch):
    monkeypatch.setattr(membership, "MAX_WORKERS", 1)
    router, first, second = (
        servers.router([], [], mini_lb=mini_lb),
        *map(servers.worker, ("decode", "decode")),
    )
    for fields in (
        {"url": "ftp://127.0.0.1:1"},
        {"url": first.url.replace("//", "//user:password@")},
        {"url": first.url + "/path"},
        {"url": "http://a\u202e b:1"},
        {"url": 7},
        {"worker_type": "regular"},
        {"bootstrap_port": 8998},
        {"api_key": "two\nlines"},
    ):
        status, body = add(router, first, **fields)
        assert status == 400 and "password" not in body["error"]["message"], fields
    assert [router.call("POST", "/register", body)[0] for body in (b"{", b"\xff", b" " * 20_000)] == [
        400,
        400,
        413,
    ]
    assert [add(router, worker)[0] for worker in (first, second, first)] == [202, 409, 202]


def test_a_worker_that_registered_itself_and_stays_down_is_forgotten(servers, monkeypatch):
    monkeypatch.setattr(membership, "FORGET_AFTER_S", 0)
    given, gone, new = (servers.worker("decode") for _ in range(3))
    router = servers.router([], [given])
    register_until(lambda: listed(router, "is_healthy") == [True, True], gone, router.url)
    given.close()
    gone.close()
    wait_until(lambda: listed(router, "is_healthy") == [False, False])
    add(router, new)
    assert listed(router) == [given.url, new.url]
