"""Tests how routers switch a worker's role and cordon it, and how other routers follow."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers.fake_engine import SWITCHED_BOOTSTRAP_PORT
from support.servers.fake_servers import PendingRequest, next_submit
from support.servers.processes import get_json, wait_until
from support.servers.replies import assert_error
from twostroke.common.protocol.engine import Export, Import

ROUTE, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 2}
STRICT = {"disable_retries": True, "disable_single_role_fallback": True, "policy": "round_robin"}


def listed(router, field):
    return [worker[field] for worker in get_json(f"{router.url}/workers")["workers"]]


def router_for(servers, prefill, decode, **settings):
    router = servers.router(prefill, decode, **settings)
    count = sum(len(worker.engines) for worker in (*prefill, *decode))
    wait_until(lambda: listed(router, "is_healthy") == [True] * count)
    return router


def order(router, worker, action, role=None, key=None):
    return router.call("POST", f"/workers/{worker.url}/{action}", role and {"role": role}, key)


def serve(router, count=4):
    assert [router.post(ROUTE, REQUEST)[0] for _ in range(count)] == [200] * count


@pytest.fixture
def trio(servers):
    return tuple(map(servers.worker, ("prefill", "decode", "decode")))


def test_every_router_follows_a_switch_and_a_running_request_goes_on(servers, trio):
    prefill, turning, decode = trio
    routers = [router_for(servers, [prefill], [turning, decode], **STRICT) for _ in range(2)]
    turning.engine.script = None
    with routers[1].begin(ROUTE, REQUEST) as request:
        running = next_submit(turning.engine)
        turning.engine.script = [64]
        for _repeated in range(2):
            status, reply = order(routers[0], turning, "role", "prefill")
            assert (status, reply["degraded"], reply["workers"][0]["worker_type"]) == (200, None, "prefill")
        wait_until(lambda: listed(routers[1], "worker_type") == ["prefill", "prefill", "decode"])
        for router in routers:
            serve(router)
        turning.engine.emit(running, 64, 65, finish="length")
        assert request.result()[1]["choices"][0]["text"] == "ab"
    assert [type(each.handoff) for each in turning.engine.submits] == [Import] + [Export] * 4
    assert {each.handoff.bootstrap.port for each in decode.engine.submits} == {8998, SWITCHED_BOOTSTRAP_PORT}
    assert [each["role"] for each in get_json(f"{routers[0].url}/server_info")["prefill"]][1] == "prefill"


def test_a_switched_worker_may_be_listed_under_either_role_and_restarts_in_its_first(servers, trio):
    prefill, turning, decode = trio
    first = router_for(servers, [prefill], [turning, decode])
    assert order(first, turning, "role", "prefill")[0] == 200
    wait_until(lambda: get_json(f"{turning.url}/server_info")["role"] == "prefill")
    routers = [first, router_for(servers, [prefill], [turning]), router_for(servers, [prefill, turning], [])]
    for role in ("decode", "prefill"):  # as its own registration goes on saying, and as an operator might
        assert first.call("POST", "/register", {"mode": role, "registry_url": turning.url})[0] == 200
    assert listed(first, "problem") == [None] * 3
    assert [listed(router, "worker_type")[1] for router in routers] == ["prefill"] * 3

    assert order(first, turning, "cordon")[0] == 200
    turning.close()
    servers.worker("decode", port=turning.address.port)
    for router in routers:
        wait_until(
            lambda r=router: (listed(r, "worker_type")[1], listed(r, "problem")[1]) == ("decode", None)
        )


def test_a_cordon_holds_on_every_kind_of_router(servers, trio):
    prefill, resting, decode = trio
    routers = [router_for(servers, [prefill], [resting, decode], mini_lb=m, **STRICT) for m in (False, True)]
    assert order(routers[0], resting, "cordon")[1]["workers"][0]["is_cordoned"]
    for router in routers:
        wait_until(lambda r=router: listed(r, "problem") == [None, "it is cordoned", None])
        serve(router)
    assert not resting.engine.submits and get_json(f"{resting.url}/readiness")["status"] == "ready"
    assert order(routers[0], resting, "uncordon")[0] == 200
    serve(routers[0])
    assert len(resting.engine.submits) == 2
    wait_until(lambda: listed(routers[1], "is_cordoned") == [False] * 3)


def test_the_proxy_cannot_switch_roles_but_follows_a_switch_both_ways(servers, trio):
    prefill, turning, decode = trio
    router = router_for(servers, [prefill], [turning, decode])
    proxy = router_for(servers, [prefill], [turning, decode], mini_lb=True, **STRICT)
    for action in ("role", "cordon", "uncordon"):
        assert_error(order(proxy, turning, action, "decode"), 501, f"`{action}` needs a router without it")
    for role, side in ("prefill", Export), ("decode", Import):
        assert order(router, turning, "role", role)[0] == 200
        wait_until(lambda role=role: listed(proxy, "worker_type")[1] == role)
        seen = len(turning.engine.submits)
        serve(proxy, 2)
        assert isinstance(next_submit(turning.engine, seen).handoff, side)
    assert SWITCHED_BOOTSTRAP_PORT in [each.handoff.bootstrap.port for each in decode.engine.submits]


def test_a_switched_worker_plays_its_first_role_unless_a_header_names_the_other(servers, trio):
    prefill, turning, decode = trio
    assert order(router_for(servers, [prefill], [turning, decode]), turning, "role", "prefill")[0] == 200
    body = {"input_ids": [1], "bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
    body["sampling_params"] = {"max_new_tokens": 1}
    assert turning.post("/generate", body)[0] == 200
    assert isinstance(next_submit(turning.engine).handoff, Import)
    with PendingRequest(turning.address, "/generate", body, {"X-Twostroke-Role": "both"}) as request:
        assert_error(request.result(), 400, "X-Twostroke-Role must be prefill or decode")


def test_replicas_switch_together_or_not_at_all(servers):
    prefill, wide, decode = (
        servers.worker("prefill"),
        servers.worker("decode", dp_size=2),
        servers.worker("decode"),
    )
    router = router_for(servers, [prefill], [wide, decode])
    wide.engines[1].switch_refusal = "port 7003 is in use"
    assert_error(order(router, wide, "role", "prefill"), 409, "@1 refuses: port 7003 is in use")
    assert listed(router, "worker_type") == ["prefill", "decode", "decode", "decode"]
    wide.engines[1].switch_refusal = None
    status, reply = router.call("POST", f"/workers/{listed(router, 'id')[2]}/role", {"role": "prefill"})
    assert status == 200 and [each["worker_type"] for each in reply["workers"]] == ["prefill"] * 2


def test_concurrent_role_changes_cannot_leave_a_model_without_workers(servers, trio):
    prefill, *decodes = trio
    router = router_for(servers, [prefill], decodes, **STRICT)
    assert_error(order(router, prefill, "role", "decode"), 409, "the router has no prefill worker")
    with ThreadPoolExecutor(2) as threads:
        orders = (decodes[0], "role", "prefill"), (decodes[1], "cordon")
        assert sorted(threads.map(lambda each: order(router, *each)[0], orders)) == [200, 409]
    serve(router)


def test_a_role_may_be_emptied_where_the_other_serves_whole_requests(servers):
    prefill, decode = map(servers.worker, ("prefill", "decode"))
    router = router_for(servers, [prefill], [decode])
    assert "only decode workers" in order(router, prefill, "role", "decode")[1]["degraded"]
    serve(router)
    assert order(router, decode, "role", "prefill")[1]["degraded"] is None
    assert order(router, decode, "cordon")[0] == 200
    assert_error(order(router, prefill, "cordon"), 409, "is needed as it is")


def test_invalid_role_changes_are_refused(servers, trio):
    prefill, decode, gone = trio
    router = servers.router([prefill], [decode, gone], api_key="user", admin_api_key="admin")
    for action in ("role", "cordon", "uncordon"):
        assert [order(router, decode, action, "prefill", key)[0] for key in (None, "user")] == [401, 403]
    for body in (b"", b"\xff", {}, {"role": "null"}, {"role": "decode", "force": True}):
        result = router.call("POST", f"/workers/{decode.url}/role", body, "admin")
        assert_error(result, 400, "the body must be", "role")
    assert_error(router.call("POST", "/workers/nobody/cordon", key="admin"), 404, "no worker has the id")
    gone.close()
    assert_error(order(router, gone, "cordon", key="admin"), 503, gone.url)
    assert decode.engine.duty.role == "decode" and not decode.engine.duty.is_cordoned
