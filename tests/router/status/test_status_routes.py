"""Tests the health, info, load, flush and metrics routes and the time limits, on a worker and on a router."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, read_metric, read_samples, wait_until
from twostroke.common.protocol.engine import Failure, Import

REQUEST = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture(params=["worker", "router"])
def start(request, servers):
    """Gives a server, the engine that answers for it, and all its engines."""

    def start(**settings):
        if request.param == "worker":
            server = servers.worker("decode", settings=settings)
            engines = server.engines
        else:
            prefill, decode = servers.worker("prefill"), servers.worker("decode")
            strict = {"disable_retries": True, "disable_single_role_fallback": True}
            server = servers.router([prefill], [decode], local_prefill_tokens=None, **strict | settings)
            engines = [prefill.engine, decode.engine]
        return SimpleNamespace(server=server.wait_ready(), engine=engines[-1], engines=engines)

    return start


def test_health_generate_passes_only_if_a_token_is_generated(start):
    it = start(health_generate_timeout=1)
    assert [it.server.call(method, "/health_generate")[0] for method in ("GET", "POST")] == [200, 200]
    assert [isinstance(each.handoff, Import) for each in it.engine.submits] == [len(it.engines) == 2] * 2
    it.engine.failure = Failure(500, "no kernel")
    status, body = it.server.call("GET", "/health_generate")
    assert (status, body["error"]["message"]) == (503, "no kernel")
    it.engine.failure = it.engine.script = None
    status, body = it.server.call("GET", "/health_generate")
    assert status == 503 and "no token came" in body["error"]["message"]
    wait_until(lambda: not it.engine.live)
    it.engine.close()
    wait_until(lambda: it.server.call("GET", "/ready")[0] == 503)
    assert [it.server.call("GET", path)[0] for path in ("/health_generate", "/liveness")] == [503, 200]


def test_a_full_server_that_makes_progress_is_healthy_and_callers_share_a_probe(start):
    it = start()
    it.engine.failure = Failure(429, "the queue is full")
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(it.server.call, "GET", "/health_generate") for _ in range(4)]
        counts = itertools.count(1)

        def all_answered():
            it.engine.stats.generation_tokens_total = next(counts)
            return all(call.done() for call in calls)

        wait_until(all_answered)
    assert [call.result()[0] for call in calls] == [200] * 4
    assert len(it.engine.submits) < 4


def test_a_router_that_already_knows_its_workers_to_be_full_is_healthy(servers, monkeypatch):
    monkeypatch.setattr("twostroke.router.routing.placement.QUEUE_FULL_S", 60)
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    decode.engine.failure = Failure(429, "the queue is full")
    router, counts = servers.router([prefill], [decode]).wait_ready(), itertools.count(1)
    assert router.post("/v1/completions", REQUEST)[0] == 429
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(router.call, "GET", "/health_generate")
        wait_until(
            lambda: setattr(decode.engine.stats, "generation_tokens_total", next(counts)) or call.done()
        )
    assert call.result()[0] == 200


def test_the_info_routes_have_sglangs_fields_and_no_secret(start):
    it = start(api_key="user-secret", admin_api_key="admin-secret")
    for name in ("model_info", "server_info"):
        first, second = (
            it.server.call("GET", f"/{prefix}{name}", key="user-secret") for prefix in ("", "get_")
        )
        assert first == second and first[0] == 200
        assert "secret" not in json.dumps(first)
    info = first[1]
    assert (info["log_level"], info["internal_states"]) == ("info", [{"last_gen_throughput": 0}])
    worker = info["decode"][0] if "decode" in info else info
    assert (worker["max_total_num_tokens"], worker["disaggregation_mode"]) == (4096, "decode")
    model = it.server.call("GET", "/model_info", key="user-secret")[1]
    assert (model["model_path"], model["served_model_name"], model["is_generation"]) == ("tiny", "tiny", True)


def test_every_load_route_returns_current_values(start):
    it = start()
    stats = it.engine.stats
    stats.kv_pages_held, stats.num_running_reqs, stats.num_queue_reqs = 64, 2, 3
    loads = get_json(f"{it.server.url}/get_load")
    assert (len(loads), sum(load["num_tokens"] for load in loads)) == (len(it.engines), 1024)
    load = get_json(f"{it.server.url}/v1/loads")["loads"][-1]
    assert (load["num_running_reqs"], load["num_waiting_reqs"], load["token_usage"]) == (2, 3, 0.25)
    assert get_json(f"{it.server.url}/get_loads")["workers"][-1]["load"] == 1024


def test_a_flush_waits_for_idle_engines_and_says_which_were_not(start):
    it = start()
    assert [it.server.call(method, "/flush_cache")[0] for method in ("GET", "POST")] == [200, 200]
    assert {it.server.call("POST", f"/flush_cache?timeout={bad}")[0] for bad in ("x", -1, "nan", 601)} == {
        400
    }
    it.engine.stats.kv_pages_held = 1
    with it.server.begin("/flush_cache?timeout=60", b"") as patient:
        status, body = it.server.call("POST", "/flush_cache")
        assert status == (400 if len(it.engines) == 1 else 206) and "requests hold pages" in str(body)
        it.engine.stats.kv_pages_held = 0
        assert patient.response.status == 200


def test_requests_are_counted_under_sglangs_names(start):
    it = start()
    assert it.server.post("/v1/completions", REQUEST)[0] == 200
    wait_until(lambda: read_samples(it.server.url, "sglang:num_requests_total"))
    for name in ("time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"):
        assert read_samples(it.server.url, f"sglang:{name}") == {'model_name="tiny"': 1}
    assert read_metric(it.server.url, "sglang:num_aborted_requests_total") == 0


def test_engines_are_measured_under_sglangs_names(servers):
    worker = servers.worker().wait_ready()
    stats = worker.engine.stats
    stats.prompt_tokens_computed_total, stats.prompt_tokens_cached_total, stats.kv_pages_held = 30, 10, 128
    stats.generation_tokens_total = 7
    expected = {
        "prompt_tokens_total": 40,
        "cache_hit_rate": 0.25,
        "num_used_tokens": 2048,
        "token_usage": 0.5,
    }
    for name, value in expected.items():
        assert read_samples(worker.url, f"sglang:{name}") == {'dp_rank="0",model_name="tiny"': value}
    wait_until(lambda: get_json(f"{worker.url}/server_info")["internal_states"][0]["last_gen_throughput"])


def test_time_limits_end_a_request_and_free_its_engine(start):
    it = start(first_token_timeout_secs=1, request_timeout_secs=1.2)
    assert it.server.post("/v1/completions", REQUEST | {"n": 2})[0] == 200
    it.engine.script = None
    with it.server.begin("/v1/completions", REQUEST | {"stream": True}) as begun:
        it.engine.emit(next_submit(it.engine, 1), 64)
        status, body = it.server.post("/v1/completions", REQUEST)
        assert status == 504 and "--first-token-timeout-secs 1" in body["error"]["message"]
        assert begun.next_event()["choices"][0]["text"] == "a"
        assert "--request-timeout-secs 1.2" in begun.next_event()["error"]["message"]
    wait_until(lambda: not it.engine.live)


def test_prefill_replicas_refuse_an_outside_routers_hand_off(servers):
    prefill = servers.worker("prefill", dp_size=2).wait_ready()
    status, body = prefill.post(
        "/v1/completions", REQUEST | {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
    )
    assert status == 400 and "--dp-size 2" in body["error"]["message"]
    assert not any(engine.submits for engine in prefill.engines)
