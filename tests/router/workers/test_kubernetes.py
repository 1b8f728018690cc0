"""The router and `--mini-lb` discover pods through a fake API server, which can fail in many ways."""

import asyncio
import contextlib
import json
import sys

import pytest
from aiohttp import web
from kubernetes_asyncio.config import incluster_config

from support.servers.certificates import write_certificate
from support.servers.clusters import free_port
from support.servers.fake_servers import AppServer, next_submit
from support.servers.processes import get_json, wait_until
from twostroke.common.auth.allowed_peers import AllowedPeers
from twostroke.common.config.server import ServerSettings
from twostroke.common.errors import SetupError
from twostroke.deploy.cli.main import parse
from twostroke.router.workers import kubernetes

ROUTE, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 2}
EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}


class ApiServer(AppServer):
    def __init__(self, settings):
        self.pods, self.events = {}, []  # an event's version is its place, from 1
        self.calls = []
        self.refusal = None  # the status and body of every answer
        self.fault = None  # how the open watches end: these bytes, or "cut", or "silence"
        app = web.Application()
        app.router.add_get("/{path:.*}", self._answer)
        super().__init__(app, settings=settings)

    def put(self, name, role, ip, *, ready=True, phase="Running", **metadata):
        metadata |= {"name": name, "uid": name, "namespace": "serving", "labels": {"app": "m", "role": role}}
        status = {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
        self._tell("MODIFIED", self.pods.setdefault(name, {}), metadata=metadata, status=status)

    def delete(self, name):
        self._tell("DELETED", self.pods.pop(name))

    def watches(self):
        return [call for call in self.calls if "watch" in call.query]

    def _tell(self, kind, pod, **fields):
        pod |= fields
        pod["metadata"]["resourceVersion"] = str(len(self.events) + 1)
        self.events.append((pod["metadata"]["labels"], json.dumps({"type": kind, "object": pod})))

    async def _answer(self, request):
        wanted = {tuple(label.split("=")) for label in request.query["labelSelector"].split(",")}
        self.calls.append(request)
        if self.refusal:
            return web.Response(status=self.refusal[0], text=self.refusal[1])
        if "watch" not in request.query:
            version = str(len(self.events))
            pods = [pod for pod in list(self.pods.values()) if wanted <= pod["metadata"]["labels"].items()]
            return web.json_response({"metadata": {"resourceVersion": version}, "items": pods})
        response, sent = web.StreamResponse(), int(request.query["resourceVersion"])
        await response.prepare(request)
        while self.fault is None:
            for labels, event in self.events[sent:]:
                sent += 1
                if wanted <= labels.items():
                    await response.write(f"{event}\n".encode())
            await asyncio.sleep(0.01)
        if self.fault == "silence":
            await asyncio.Future()
        elif self.fault == "cut":
            request.transport.abort()
        else:
            await response.write(self.fault)
        return response


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("api-server"))


@pytest.fixture
def api(certificate, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the-token")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", certificate["ssl_certfile"])
    with contextlib.closing(ApiServer(ServerSettings(**certificate))) as server:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", server.address.host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.address.port))
        yield server


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start_router(api, servers, port):
    def start(*flags, **settings):
        selectors = ("--prefill-selector", "app=m", "role=p", "--decode-selector", "app=m role=d")
        line = ["router", "--service-discovery", "--service-discovery-port", str(port), *selectors, *flags]
        return servers.router([], [], discovery=parse(line)[1].discovery, **settings)

    return start


def listed(router, field="worker_type"):
    workers = get_json(f"{router.url}/workers")["workers"]
    return {each["url"].removeprefix("http://").rpartition(":")[0]: each[field] for each in workers}


def wait_for_list(router, workers):
    wait_until(lambda: listed(router) == workers, what=f"the workers {workers}")


def test_ready_pods_serve_and_others_wait(api, servers, port, start_router, mini_lb):
    servers.worker("prefill", "::1", port), servers.worker("decode", "127.0.0.2", port)
    api.put("p", "p", "::1")
    api.put("loading", "d", "127.0.0.3", ready=False)
    api.put("another-app", "x", "127.0.0.4")
    router = start_router("--service-discovery-namespace", "serving", mini_lb=mini_lb)
    wait_for_list(router, {"[::1]": "prefill"})
    api.put("d", "d", "127.0.0.2", annotations={"long": "x" * 200_000})
    assert router.wait_ready().post(ROUTE, REQUEST)[0] == 200
    assert listed(router) == {"[::1]": "prefill", "127.0.0.2": "decode"}
    assert {(call.path, call.headers["Authorization"].lower()) for call in api.calls} == {
        ("/api/v1/namespaces/serving/pods", "bearer the-token")
    }


def test_a_terminating_pod_finishes_its_requests(api, servers, port, start_router, mini_lb):
    servers.worker("prefill", "127.0.0.2", port)
    decode = servers.worker("decode", "127.0.0.3", port)
    api.put("p", "p", "127.0.0.2"), api.put("d", "d", "127.0.0.3")
    router = start_router(mini_lb=mini_lb).wait_ready()
    decode.engine.script = None
    with router.begin(ROUTE, REQUEST) as request:
        submit = next_submit(decode.engine)
        api.put("d", "d", "127.0.0.3", deletionTimestamp="2026-01-01T00:00:00Z")
        wait_until(lambda: listed(router, "problem")["127.0.0.3"] == "it is leaving")
        decode.engine.emit(submit, 64, 64, finish="length")
        assert request.result()[0] == 200
    wait_for_list(router, {"127.0.0.2": "prefill"})


def test_a_switched_pod_keeps_its_role_whatever_its_labels_say(api, servers, port, start_router):
    for number in (2, 3):
        servers.worker("decode", f"127.0.0.{number}", port)
        api.put(f"d{number}", "d", f"127.0.0.{number}")
    first = start_router()
    wait_until(lambda: list(listed(first, "is_healthy").values()) == [True, True])
    assert first.post(f"/workers/{listed(first, 'id')['127.0.0.2']}/role", {"role": "prefill"})[0] == 200
    api.put("d2", "d", "127.0.0.2", annotations={"touched": "yes"})
    for router in (start_router(), first):
        assert router.wait_ready().post(ROUTE, REQUEST)[0] == 200
        assert listed(router) == {"127.0.0.2": "prefill", "127.0.0.3": "decode"}


def test_which_changes_of_a_pod_change_the_list(api, start_router):
    for number, name in enumerate(("unready", "moved", "evicted", "replaced", "removed"), 2):
        api.put(name, "d", f"127.0.0.{number}")
    router = start_router()
    wait_until(lambda: len(listed(router)) == 5)
    assert router.call("DELETE", f"/workers/{listed(router, 'id')['127.0.0.6']}")[0] == 202
    api.put("removed", "d", "127.0.0.6")
    api.put("unready", "d", "127.0.0.2", ready=False)
    api.put("evicted", "d", "127.0.0.4", phase="Failed")
    api.put("successor", "d", "127.0.0.5"), api.delete("replaced")
    api.put("moved", "d", "127.0.0.7")
    wait_for_list(router, dict.fromkeys(("127.0.0.2", "127.0.0.5", "127.0.0.7"), "decode"))
    assert {call.path for call in api.calls} == {"/api/v1/pods"}


def test_the_annotation_gives_the_bootstrap_port(api, start_router, caplog):
    for number, text in enumerate(("9001", "none", "70000"), 2):
        api.put(f"p{number}", "p", f"127.0.0.{number}", annotations={"sglang.ai/bootstrap-port": text})
    router = start_router(mini_lb=True)
    wait_until(lambda: len(listed(router)) == 3)
    assert listed(router, "bootstrap_port") == {"127.0.0.2": 9001, "127.0.0.3": None, "127.0.0.4": None}
    assert "pod serving/p4 has sglang.ai/bootstrap-port: '70000', which is no port" in caplog.text


def test_a_pod_outside_the_allowed_peers_is_not_dialled(api, servers, port, start_router, mini_lb):
    servers.worker("decode", "127.0.0.3", port)
    api.put("d", "d", "127.0.0.3")
    router = start_router(mini_lb=mini_lb, allowed_peers=AllowedPeers.parse("127.0.0.2"))
    wait_until(lambda: "is not among --allowed-peers" in str(listed(router, "problem")))


@pytest.mark.parametrize(
    "fault", ["cut", "silence", json.dumps(EXPIRED).encode() + b"\n", b"<html>\n"], ids=lambda f: f[:7]
)
def test_what_changed_while_the_watch_was_broken_is_found(fault, api, start_router, monkeypatch):
    if fault == "silence":
        monkeypatch.setattr(kubernetes, "WATCH_S", 0), monkeypatch.setattr(kubernetes, "LATE_S", 1)
    api.put("stays", "p", "127.0.0.2"), api.put("goes", "d", "127.0.0.3")
    router = start_router()
    wait_for_list(router, {"127.0.0.2": "prefill", "127.0.0.3": "decode"})
    api.fault = fault
    api.delete("goes"), api.put("comes", "d", "127.0.0.4")
    wait_for_list(router, {"127.0.0.2": "prefill", "127.0.0.4": "decode"})
    api.fault = None
    api.delete("comes")
    wait_for_list(router, {"127.0.0.2": "prefill"})


def test_a_watch_that_ends_normally_continues_from_its_bookmark(api, start_router):
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "77"}}}
    api.fault = json.dumps(bookmark).encode() + b"\n"
    start_router("--selector", "tier=gold")
    wait_until(lambda: [call for call in api.watches() if call.query["resourceVersion"] == "77"][1:])
    lists = [call.query["labelSelector"] for call in list(api.calls) if "watch" not in call.query]
    assert sorted(lists) == ["app=m,role=d,tier=gold", "app=m,role=p,tier=gold"]


@pytest.mark.parametrize(
    ("refusal", "logged"),
    [
        ((403, json.dumps({"code": 403, "message": "pods is forbidden"})), "status 403: pods is forbidden"),
        ((502, "Bad Gateway"), "status 502: b'Bad Gateway'"),
    ],
)
def test_the_workers_stay_while_the_api_server_refuses(refusal, logged, api, start_router, caplog):
    api.put("p", "p", "127.0.0.2")
    router = start_router()
    wait_for_list(router, {"127.0.0.2": "prefill"})
    api.refusal, api.fault = refusal, "cut"
    wait_until(lambda: logged in caplog.text)
    assert listed(router) == {"127.0.0.2": "prefill"}
    api.put("d", "d", "127.0.0.3")
    api.refusal = api.fault = None
    wait_for_list(router, {"127.0.0.2": "prefill", "127.0.0.3": "decode"})


def test_without_a_cluster_or_the_client_it_does_not_start(start_router, mini_lb, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(SetupError, match="works only in a pod"):
        start_router(mini_lb=mini_lb)
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(SetupError, match="needs the extra `kubernetes`"):
        start_router(mini_lb=mini_lb)
