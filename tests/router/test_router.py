"""A real router in front of fake engines: discovery, pairing, and workers that fail."""

import contextlib
import json
import logging
import select

import pytest

from support.servers.fake_servers import AppServer, next_submit
from support.servers.processes import get_json, open_request, read_metric, status_of, wait_until
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys
from twostroke.common.config.router import RouterSettings, WorkerUrl
from twostroke.common.errors import SetupError
from twostroke.common.net.address import ANY_PORT, Address, listen
from twostroke.common.protocol.engine import Export, Failure, Import
from twostroke.deploy.server.http import still_loading
from twostroke.router.app import create_router_app

ROUTE, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 2}
STREAM = REQUEST | {"stream": True}
ROLES = ("prefill", "decode")
OLD, NEW = "the-old-cluster-key", "the-new-cluster-key"


@pytest.fixture
def pair(servers):
    return {role: servers.worker(role) for role in ROLES}


def router_for(servers, pair, **settings):
    strict = {"disable_retries": True, "disable_single_role_fallback": True}
    return servers.router([pair["prefill"]], [pair["decode"]], **strict | settings)


def silence(pair):
    for worker in pair.values():
        worker.engine.script = None


def loads(router):
    return [worker["load"] for worker in get_json(f"{router.url}/workers")["workers"]]


def wait_for_refusal(router, *causes):
    """Both the probe and a request must name every cause."""

    def names_causes():
        with open_request(f"{router.url}/readiness") as response:
            body = json.load(response)
        return response.status == 503 and all(cause in body["error"]["message"] for cause in causes)

    wait_until(names_causes, 20, f"a 503 naming {causes}")
    status, body = router.post(ROUTE, STREAM)
    assert status == 503
    assert all(cause in body["error"]["message"] for cause in causes)
    assert status_of(f"{router.url}/health") == 200


def router_warnings(caplog):
    return [
        text for name, level, text in caplog.record_tuples if "router" in name and level >= logging.WARNING
    ]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_a_request_goes_to_both_workers_and_only_decodes_tokens_are_returned(servers, host):
    prefill, decode = (servers.worker(role, host) for role in ROLES)
    prefill.engine.script = [90]
    router = servers.router([prefill], [decode], host).wait_ready()
    assert router.post(ROUTE, REQUEST)[1]["choices"][0]["text"] == "aa"
    exported, imported = next_submit(prefill.engine), next_submit(decode.engine)
    assert isinstance(exported.handoff, Export)
    assert imported.handoff == Import(
        exported.handoff.room, Address(host, 8998), boot_id=prefill.engine.boot_id
    )
    assert (exported.prompt, exported.sampling) == (imported.prompt, imported.sampling)
    router.post(ROUTE, REQUEST)
    assert decode.engine.submits[1].handoff.room != imported.handoff.room
    assert prefill.engine.cancels == decode.engine.cancels == []


def test_a_wildcard_host_and_a_given_bootstrap_port(servers, caplog):
    prefill, decode = servers.worker("prefill", advertise_host="0.0.0.0"), servers.worker("decode")
    given = WorkerUrl(url=f"localhost:{prefill.address.port}/", bootstrap_port=9001)
    assert servers.router([given], [decode]).wait_ready().post(ROUTE, REQUEST)[0] == 200
    assert decode.engine.submits[0].handoff.bootstrap == Address("localhost", 9001)
    assert "bootstrap port 9001, but listens on 8998" in router_warnings(caplog)[0]


def test_workers_are_listed_with_their_load(servers, pair):
    silence(pair)
    router = router_for(servers, pair).wait_ready()
    with router.begin(ROUTE, REQUEST) as request:
        submit = next_submit(pair["prefill"].engine)
        listing = get_json(f"{router.url}/workers")
        assert len({worker.pop("id") for worker in listing["workers"]}) == 2
        common = {"dp_rank": 0, "model_id": "tiny", "is_healthy": True, "load": 1, "problem": None}
        common |= {"is_cordoned": False, "adapters": {}}
        assert listing == {
            "workers": [
                {"url": pair["prefill"].url, "worker_type": "prefill", "bootstrap_port": 8998, **common},
                {"url": pair["decode"].url, "worker_type": "decode", "bootstrap_port": None, **common},
            ],
            "total": 2,
            "stats": {"prefill_count": 1, "decode_count": 1, "regular_count": 0},
        }
        pair["prefill"].engine.emit(submit, 64, finish="length")
        wait_until(lambda: loads(router) == [0, 1])
        assert read_metric(router.url, "twostroke_worker_load") == 1
        assert read_metric(router.url, "twostroke_worker_healthy") == 2
        pair["decode"].engine.emit(next_submit(pair["decode"].engine), 64, finish="length")
        assert request.result()[0] == 200
    assert loads(router) == [0, 0]


@pytest.mark.parametrize("role", ROLES)
def test_a_worker_may_come_late_and_restart(servers, pair, role):
    port = pair[role].address.port
    pair[role].close()
    router = router_for(servers, pair)
    for _ in range(2):
        wait_for_refusal(router, f"{role} worker {pair[role].url}", "cannot be reached")
        pair[role] = servers.worker(role, port=port)
        assert router.wait_ready().post(ROUTE, REQUEST)[0] == 200
        next_submit(pair[role].engine)
        pair[role].close()


@pytest.mark.parametrize(
    ("decode", "causes"),
    [
        ({"role": "prefill"}, ["given as --decode", "role is prefill"]),
        ({"role": "null"}, ["given as --decode", "role is null"]),
        ({"fingerprint": "f2", "page_size": 32}, ["fingerprints differ", "f1", "f2", "size 16", "size 32"]),
        (
            {"fingerprint": "f2", "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
            ["float32, page size", "float32, quantization fp8, KV cache fp8_e4m3, page size"],
        ),
        ({"disaggregation_transfer_backend": "cuda-ipc"}, ["backends differ", "tcp", "cuda-ipc"]),
    ],
)
def test_workers_that_cannot_pair_are_named_in_the_error(servers, decode, causes, caplog):
    pair = {"prefill": servers.worker("prefill"), "decode": servers.worker(**{"role": "decode"} | decode)}
    wait_for_refusal(router_for(servers, pair), *causes)
    assert not any(worker.engine.submits for worker in pair.values())
    assert any(all(cause in warning for cause in causes) for warning in router_warnings(caplog))


def test_a_worker_that_has_yet_to_start_is_no_cause_for_a_warning(servers, caplog):
    loading = servers.enter_context(contextlib.closing(AppServer(still_loading)))
    wait_for_refusal(servers.router([servers.worker("prefill")], [loading]), "still loading")
    assert not router_warnings(caplog)
    assert loading.post(ROUTE, REQUEST)[1]["error"]["code"] == 503


@pytest.mark.parametrize(
    ("routers", "strangers", "cause"),
    [
        (OLD, "", "it has no cluster key"),
        (OLD, NEW, "its cluster key differs"),
        ("", OLD, "it has a cluster key, and this process has none"),
    ],
)
def test_a_worker_without_the_routers_key_is_refused_and_the_rest_serve(
    servers, routers, strangers, cause, caplog
):
    cluster_keys = ClusterKeys.parse(routers)
    prefill, decode = (servers.worker(role, cluster_keys=cluster_keys) for role in ROLES)
    stranger = servers.worker("decode", cluster_keys=ClusterKeys.parse(strangers)).wait_ready()
    router = servers.router(
        [prefill], [stranger, decode], cluster_keys=cluster_keys, policy="round_robin"
    ).wait_ready()
    wait_until(lambda: any(stranger.url in text and cause in text for text in router_warnings(caplog)))
    assert [router.post(ROUTE, REQUEST)[0] for _ in range(4)] == [200] * 4
    assert (len(decode.engine.submits), len(stranger.engine.submits)) == (4, 0)
    listed = get_json(f"{router.url}/workers")["workers"]
    assert [(each["url"], each["is_healthy"]) for each in listed] == [
        (prefill.url, True),
        (stranger.url, False),
        (decode.url, True),
    ]
    assert cause in listed[1]["problem"]
    assert not any(key in caplog.text + json.dumps(listed) for key in (OLD, NEW))


@pytest.mark.parametrize("routers", [f"{OLD},{NEW}", f"{NEW},{OLD}"])
def test_a_router_with_two_keys_takes_workers_with_either(servers, routers):
    pair = {
        role: servers.worker(role, cluster_keys=ClusterKeys.parse(key))
        for role, key in zip(ROLES, (OLD, NEW), strict=True)
    }
    assert (
        router_for(servers, pair, cluster_keys=ClusterKeys.parse(routers))
        .wait_ready()
        .post(ROUTE, REQUEST)[0]
        == 200
    )


def test_a_router_with_one_key_takes_workers_with_two_in_any_order(servers):
    keys = f"{OLD},{NEW}", f"{NEW},{OLD}"
    pair = {
        role: servers.worker(role, cluster_keys=ClusterKeys.parse(key))
        for role, key in zip(ROLES, keys, strict=True)
    }
    assert (
        router_for(servers, pair, cluster_keys=ClusterKeys.parse(NEW)).wait_ready().post(ROUTE, REQUEST)[0]
        == 200
    )


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (ROUTE, REQUEST),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 2}}),
    ],
)
def test_a_client_cannot_name_a_peer(servers, pair, route, body):
    router = router_for(servers, pair).wait_ready()
    with listen("127.0.0.1", ANY_PORT, "") as bait:
        host, port = bait.getsockname()
        headers = dict.fromkeys(("Host", "X-Prefiller-Host-Port", "X-Forwarded-Host"), f"{host}:{port}")
        with router.begin(route, body, headers) as request:
            assert request.result()[0] == 200
        fields = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": 7}
        status, answer = router.post(route, body | fields)
        assert status == 400 and "bootstrap_" in answer["error"]["message"]
        assert select.select([bait], [], [], 0)[0] == []
    assert [submit.handoff.bootstrap for submit in pair["decode"].engine.submits] == [Address(host, 8998)]


def healthy_replicas(router):
    listed = get_json(f"{router.url}/workers")["workers"]
    return [(each["worker_type"], each["dp_rank"]) if each["is_healthy"] else None for each in listed]


def test_each_replica_is_a_worker_and_decode_is_sent_to_the_right_one(servers):
    prefill, decode = (servers.worker(role, dp_size=2, cluster_keys=ClusterKeys.parse(OLD)) for role in ROLES)
    router = servers.router([prefill], [decode], cluster_keys=ClusterKeys.parse(OLD), policy="round_robin")
    wait_until(lambda: healthy_replicas(router) == [(role, rank) for role in ROLES for rank in (0, 1)])
    assert len({each["id"] for each in get_json(f"{router.url}/workers")["workers"]}) == 4
    assert read_metric(router.url, "twostroke_worker_healthy") == 4
    assert [router.post(ROUTE, REQUEST)[0] for _ in range(4)] == [200] * 4
    wait_until(lambda: [len(engine.submits) for engine in prefill.engines + decode.engines] == [2] * 4)
    ports = {s.handoff.room: s.handoff.bootstrap.port for engine in decode.engines for s in engine.submits}
    for engine in prefill.engines:
        assert {ports[s.handoff.room] for s in engine.submits} == {engine.info.disaggregation_bootstrap_port}


def test_a_worker_may_come_back_with_more_replicas_or_fewer(servers, pair):
    router, decode = router_for(servers, pair, policy="round_robin").wait_ready(), pair["decode"]
    for count in (3, 2):
        decode.close()
        decode = servers.worker("decode", port=decode.address.port, dp_size=count)
        expected = [("prefill", 0), *(("decode", rank) for rank in range(count))]
        wait_until(lambda expected=expected: healthy_replicas(router) == expected)
        assert [router.post(ROUTE, REQUEST)[0] for _ in range(count)] == [200] * count
        assert [len(engine.submits) for engine in decode.engines] == [1] * count


def test_one_bootstrap_port_cannot_stand_for_several_replicas(servers):
    given = WorkerUrl(url=servers.worker("prefill", dp_size=2).url, bootstrap_port=8998)
    wait_for_refusal(servers.router([given], [servers.worker("decode")]), "2 replicas", "leave 8998 out")


def test_a_tokenizer_too_large_for_the_model_is_refused(servers, pair):
    router = router_for(servers, pair, tokenizer_path="HuggingFaceTB/SmolLM2-135M-Instruct")
    wait_for_refusal(router, "has 49152 tokens", "--tokenizer-path")


def test_a_router_without_workers_says_so(servers):
    wait_for_refusal(servers.router([], []), "no prefill worker", "no decode worker")


def test_a_server_that_is_no_worker_is_named_in_the_error(servers):
    wait_for_refusal(servers.router([servers.router([], [])], []), "not that of a Twostroke worker")


@pytest.mark.parametrize(
    "urls",
    [
        *([url] for url in ("ftp://a:1", "http://", "http://a:port", "http://[::1", "http://a:1/v1")),
        *([url] for url in ("30000", "http://2", "a:0")),
        ["a:1", "a:1"],
    ],
)
def test_bad_urls_stop_the_start(urls):
    with pytest.raises(SetupError, match=r"needs a URL|more than once"):
        create_router_app(RouterSettings(decode=tuple(WorkerUrl(url=url) for url in urls)), NO_KEY)


@pytest.mark.parametrize(("role", "other"), [ROLES, ROLES[::-1]])
def test_a_failure_on_one_worker_cancels_the_request_on_the_other(servers, pair, role, other):
    silence(pair)
    pair[role].engine.failure = Failure(429, "the queue is full")
    router = router_for(servers, pair).wait_ready()
    status, body = router.post(ROUTE, STREAM)
    assert (status, body["error"]["message"]) == (429, "the queue is full")
    wait_until(lambda: pair[other].engine.cancels)
    assert loads(router) == [0, 0]
    assert status_of(f"{router.url}/readiness") == 200


@pytest.mark.parametrize("body", [REQUEST, STREAM])
def test_a_client_disconnect_frees_both_workers(servers, pair, body):
    silence(pair)
    router = router_for(servers, pair).wait_ready()
    with router.begin(ROUTE, body):
        wait_until(lambda: all(worker.engine.live for worker in pair.values()))
    wait_until(lambda: not any(worker.engine.live for worker in pair.values()))
    assert loads(router) == [0, 0]


@pytest.mark.parametrize(("role", "other"), [ROLES, ROLES[::-1]])
def test_a_killed_worker_is_noticed_without_a_time_out(servers, pair, role, other):
    silence(pair)
    router = router_for(servers, pair, health_check_timeout_secs=600).wait_ready()
    with router.begin(ROUTE, STREAM) as request:
        next_submit(pair[role].engine)
        pair[role].engine.close()
        status, body = request.result()
    assert status == 503
    assert f"{role} worker {pair[role].url} was lost" in body["error"]["message"]
    wait_until(lambda: pair[other].engine.cancels)
    wait_for_refusal(router, "cannot connect to the engine")
    assert loads(router) == [0, 0]


def test_a_request_with_a_first_token_survives_the_loss_of_its_prefill_worker(servers, pair):
    silence(pair)
    router, decode = router_for(servers, pair).wait_ready(), pair["decode"].engine
    with router.begin(ROUTE, STREAM) as request:
        decode.emit(next_submit(decode), 64)
        request.next_event()
        pair["prefill"].close()
        wait_for_refusal(router, "prefill worker")
        decode.emit(next_submit(decode), 65, finish="length")
        assert request.next_event()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("frozen", True, "silent for 2 s"), ("stepping", False, "stuck"), ("boot_id", "new", "restarted")],
)
def test_a_stuck_or_frozen_worker_loses_its_requests_and_returns_without_them(
    servers, pair, field, value, cause
):
    silence(pair)
    router = router_for(servers, pair, health_check_timeout_secs=2).wait_ready()
    decode = pair["decode"].engine
    healthy_value = getattr(decode, field)
    with router.begin(ROUTE, STREAM) as request:
        decode.emit(next_submit(decode), 64)
        request.next_event()
        setattr(decode, field, value)
        assert cause in request.next_event()["error"]["message"]
        assert request.next_event() is None
    assert status_of(f"{router.url}/readiness") == 503
    setattr(decode, field, healthy_value)
    wait_until(lambda: not any(worker.engine.live for worker in pair.values()))
    decode.script = [64]
    assert router.wait_ready().post(ROUTE, REQUEST)[0] == 200
