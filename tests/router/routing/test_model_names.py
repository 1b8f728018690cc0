"""Several models behind one router, with fake engines. Each model answers with a token of its own."""

import pytest
from aiohttp import web

from support.harness.dispatcher import DispatchHarness, worker
from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, read_samples, wait_until
from twostroke.common.api.errors import ApiError
from twostroke.common.config.api import ApiOptions, SamplingDefaults
from twostroke.common.protocol.engine import Duty, Submit
from twostroke.router.dispatch.failover import NO_WORKER_TIMEOUT_S
from twostroke.router.routing.placement import COLD_START_S

ROLES = ("prefill", "decode")
ONE_TOKEN = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
ROUTES = {
    "/generate": ONE_TOKEN,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/v1/detokenize": {"tokens": [64]},
}
CHAT, CODER = 64, 65


def named(name, **fields):
    """Unless a test says otherwise, all names have the same weights, so only the name tells them apart."""
    return {"served_model_name": name} | fields


def at_path(path, **fields):
    return {"served_model_name": path, "model_path": path, "fingerprint": path} | fields


def start_pair(servers, token, info, **keywords):
    pair = [servers.worker(role, **info, **keywords) for role in ROLES]
    for each in pair:
        each.engine.script = [token]
    return pair


def start_router(servers, *pairs, **settings):
    router = servers.router(*zip(*pairs, strict=True), **settings)
    wait_until(lambda: count_healthy(router) == 2 * len(pairs))
    return router


def count_healthy(router):
    return sum(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"])


def ask(router, name):
    """Returns the generated token, which identifies the model, or else the error's status."""
    status, body = router.post("/generate", ONE_TOKEN | {"model": name})
    return body["output_ids"][0] if status == 200 else status


def answers(router, *names):
    return [{ask(router, name) for _ in range(4)} for name in names]


def listed(router):
    return [card["id"] for card in get_json(f"{router.url}/v1/models")["data"]]


def remove(router, pair):
    for each in pair:
        assert router.call("DELETE", f"/workers/{each.url}")[0] == 202


def test_every_route_selects_workers_by_model_name(servers, mini_lb):
    chat = start_pair(servers, CHAT, named("chat", context_length=100))
    coder = start_pair(servers, CODER, named("coder", context_length=200))
    router = start_router(servers, chat, coder, mini_lb=mini_lb)
    for name, own, decoded in ("coder", coder, [0, 3]), ("chat", chat, [3, 3]):
        for route, body in ROUTES.items():
            status, reply = router.post(route, body | {"model": name})
            assert (status, reply.get("model", name)) == (200, name)
        assert [len(decode.engine.submits) for _, decode in (chat, coder)] == decoded
        assert sum(submit.embed for submit in own[0].engine.submits) == 1
        assert bool(chat[0].engine.submits) == (name == "chat")
        length = own[0].engine.info.context_length
        assert router.post("/tokenize", {"prompt": "", "model": name})[1]["max_model_len"] == length
        assert get_json(f"{router.url}/v1/models/{name}")["max_model_len"] == length
        assert get_json(f"{router.url}/model_info?model={name}")["served_model_name"] == name
    assert listed(router) == ["chat", "coder"]
    assert get_json(f"{router.url}/model_info")["served_model_name"] == "chat"
    assert get_json(f"{router.url}/status.json")["model"] == "chat, coder"
    for route, body in ROUTES.items():
        for name, expected in ("chta", 404), (None, 400), ("default", 400):
            status, reply = router.post(route, body | {"model": name})
            assert (status, reply["param"]) == (expected, "model") and "'chat', 'coder'" in reply["message"]
    assert router.call("GET", "/v1/models/chta")[0] == 404
    assert ask(router, 7) == 400


def test_a_model_that_is_down_gets_a_503_and_leaves_the_other_ready(servers, mini_lb):
    chat, coder = start_pair(servers, CHAT, named("chat")), start_pair(servers, CODER, named("coder"))
    router = start_router(servers, chat, coder, mini_lb=mini_lb, disable_retries=True)
    for each in chat:
        each.close()
    assert ask(router, "chat") == 503
    wait_until(lambda: count_healthy(router) == 2)
    readiness = get_json(f"{router.url}/readiness")
    assert readiness["status"] == "degraded" and "'chat'" in readiness["cause"]
    for route in ("/readiness", "/health_generate"):
        statuses = [router.call("GET", route + query)[0] for query in ("", "?model=coder", "?model=chat")]
        assert statuses == [200, 200, 503]
    remove(router, chat)
    assert answers(router, "chat", "coder", "other", None) == [{503}, {CODER}, {404}, {CODER}]
    assert {router.post(route, body | {"model": "chat"})[0] for route, body in ROUTES.items()} == {503}
    assert listed(router) == ["coder"] and get_json(f"{router.url}/readiness") == {"status": "ready"}


def test_the_new_path_answers_for_the_old_one_once_that_has_left(servers, mini_lb):
    old = start_pair(servers, CHAT, at_path("/old"))
    new = start_pair(servers, CODER, at_path("/new", adapters={"sql": "d1"}))
    router = start_router(servers, old, new, mini_lb=mini_lb, policy="round_robin")
    assert answers(router, "/old", "/new", None, "other") == [{CHAT}, {CODER}, {CHAT, CODER}, {404}]
    remove(router, old)
    assert answers(router, "/old", "/new", None) == [{CODER}] * 3
    assert router.post("/v1/embeddings", {"input": "Hi", "model": "/old"})[1]["model"] == "/new"
    assert listed(router) == ["/new", "sql"]


def test_an_explicit_name_that_equals_the_path_is_not_taken_over_by_other_workers(servers, mini_lb):
    old = start_pair(servers, CHAT, at_path("/old", has_explicit_name=True))
    router = start_router(servers, old, start_pair(servers, CODER, at_path("/new")), mini_lb=mini_lb)
    remove(router, old)
    assert answers(router, "/old", "/new") == [{503}, {CODER}]


def test_one_model_at_two_paths_pairs_and_answers_for_any_name(servers, mini_lb):
    pair = [servers.worker(role, **at_path(f"/{role}", fingerprint="f1")) for role in ROLES]
    router = start_router(servers, pair, mini_lb=mini_lb)
    assert answers(router, "/prefill", "/decode", "gpt-4", None) == [{CHAT}] * 4
    assert [submit.handoff is not None for submit in pair[1].engine.submits] == [True] * 16
    assert listed(router) == ["/prefill"]


def test_an_adapters_name_leads_to_its_own_model(servers, mini_lb):
    chat = start_pair(servers, CHAT, named("chat", adapters={"poet": "d1", "sql": "d2"}))
    coder = start_pair(servers, CODER, named("org:coder", adapters={"chat": "d3", "sql": "d4"}))
    router = start_router(servers, chat, coder, mini_lb=mini_lb)
    names = ["chat", "poet", "chat:sql", "org:coder", "org:coder:chat", "org:coder:sql"]
    assert listed(router) == names
    assert [ask(router, name) for name in names] == [CHAT] * 3 + [CODER] * 3
    assert [each.adapter for each in coder[1].engine.submits] == [None, "d3", "d4"]
    assert [ask(router, name) for name in ("sql", "org:coder:poet", "other:poet")] == [400, 404, 404]
    remove(router, chat)
    assert [ask(router, name) for name in ("sql", "poet", "chat:sql")] == [400, 503, 503]


def test_a_proxy_without_the_workers_key_still_routes_by_name(servers):
    pairs = [start_pair(servers, token, named(str(token)), settings={"api_key": "k"}) for token in (64, 65)]
    router = start_router(servers, *pairs, mini_lb=True)
    for token in (64, 64, 65, 65):
        reply = router.call("POST", "/generate", ONE_TOKEN | {"model": str(token)}, key="k")[1]
        assert reply["output_ids"] == [token]


@pytest.mark.parametrize("sets_names", [True, False])
def test_a_proxy_routes_sglangs_workers_by_name_or_path(servers, sets_names):
    def start_stand_in(path):
        async def answer(request):
            if request.path == "/get_server_info":
                info = {"model_path": path, "served_model_name": names[path]}
                return web.json_response(info | {"disaggregation_bootstrap_port": 1 + (path == "/b")})
            return web.json_response({"output_ids": [path]}, status=200 if request.method == "POST" else 404)

        stand_in = servers.sglang_worker()
        stand_in.answer = answer
        return stand_in

    names = {"/a": "chat", "/b": "coder"} if sets_names else {"/a": None, "/b": None}
    pairs = [[start_stand_in(path) for _ in ROLES] for path in names]
    router = start_router(servers, *pairs, mini_lb=True)
    asked = [name or path for path, name in names.items()]
    assert answers(router, *asked, "other") == [{"/a"}, {"/b"}, {404}]
    pairs[0][1].health = 503
    wait_until(lambda: count_healthy(router) == 3)
    assert answers(router, asked[0]) == [{503 if sets_names else "/b"}]
    bodies = [post.body for post in pairs[1][1].posts]
    assert all(b'"bootstrap_port":2' in body for body in bodies)  # that of its own prefill worker


def test_defaults_eos_ids_metrics_and_cordons_are_each_models_own(servers):
    cold = ApiOptions(sampling_defaults=SamplingDefaults(temperature=0.25))
    chat = start_pair(servers, CHAT, named("chat", api=cold, eos_token_ids=[7]))
    coder = start_pair(servers, CODER, named("coder", eos_token_ids=[8]))
    router = start_router(servers, chat, coder, disable_single_role_fallback=True)
    for name in ("chat", "coder", "coder"):
        assert router.post("/v1/completions", ROUTES["/v1/completions"] | {"model": name})[0] == 200
    samplings = [next_submit(pair[1].engine).sampling for pair in (chat, coder)]
    assert [(each.temperature, each.stop_token_ids) for each in samplings] == [(0.25, {7}), (1, {8})]
    counts = {'model_name="chat"': 1, 'model_name="coder"': 2}
    wait_until(lambda: read_samples(router.url, "sglang:e2e_request_latency_seconds_count") == counts)
    assert router.call("POST", f"/workers/{chat[1].url}/cordon")[0] == 409
    remove(router, chat)
    assert read_samples(router.url, "twostroke_model") == {'model_name="chat"': 0, 'model_name="coder"': 1}


def pair_named(name, **fields):
    return [worker(role, **named(name, **fields)) for role in ROLES]


def submit_to(harness, name):
    return harness.submit(model=harness.dispatcher.choose_model(name))


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("lost", [(0,), (1,), (0, 1)], ids=["prefill", "decode", "both"])
def test_failover_and_fallback_stay_within_the_named_model(lost, has_begun):
    chat, coder = pair_named("chat"), pair_named("coder")
    harness = DispatchHarness(coder + chat)
    assert submit_to(harness, "chat") == tuple(chat)
    if has_begun:
        harness.emit(chat[1])
    for index in lost:
        harness.lose(chat[index])
    harness.wait(NO_WORKER_TIMEOUT_S + 1)
    if len(lost) == 1:
        assert harness.latest()[1] is chat[1 - lost[0]] and not harness.failures
        assert submit_to(harness, "chat") == (None, chat[1 - lost[0]])
    else:
        assert [each.status for each in harness.failures] == [503]
    assert not set(coder) & set(harness.receivers(Submit))


def test_local_prefill_and_a_switched_role_stay_within_the_named_model():
    chat, coder = pair_named("chat"), pair_named("coder")
    harness = DispatchHarness(coder + chat, "cache_aware", local_prefill_tokens=128)
    assert {submit_to(harness, "chat") for _ in range(4)} == {(None, chat[1])}
    harness.report(chat[1], duty=Duty("prefill", False, 8998))
    assert {submit_to(harness, "chat") for _ in range(16)} == {(None, chat[0]), (None, chat[1])}


def test_a_prefill_worker_of_one_name_never_pairs_with_a_decode_worker_of_another():
    prefill, decode = worker("prefill", **named("chat")), worker("decode", **named("coder"))
    harness = DispatchHarness([prefill, decode])
    for name in ("chat", "coder"):
        with pytest.raises(ApiError, match=f"for the model '{name}', no pair"):
            submit_to(harness, name)
    harness.wait(COLD_START_S)
    assert [submit_to(harness, name) for name in ("chat", "coder")] == [(None, prefill), (None, decode)]


def test_the_old_path_does_not_answer_for_a_new_one_that_is_starting():
    old, new = ([worker(role, **at_path(path)) for role in ROLES] for path in ("/old", "/new"))
    new[1].problem = "it is still loading"
    harness = DispatchHarness(old + new)
    harness.wait(COLD_START_S)
    with pytest.raises(ApiError, match="still loading"):
        submit_to(harness, "/new")
    assert submit_to(harness, "gpt-4") == tuple(old)


def test_the_role_that_is_left_of_a_pair_at_two_paths_serves_at_once():
    prefill, decode = (worker(role, **at_path(f"/{role}", fingerprint="f1")) for role in ROLES)
    prefill.problem = "it is still loading"
    harness = DispatchHarness([prefill, decode])
    for problem in (None, "gone"):
        harness.dispatcher.on_health(prefill, problem)
    assert [model.name for model in harness.dispatcher.models()] == ["/decode"]
    assert {submit_to(harness, name) for name in ("/prefill", "/decode")} == {(None, decode)}


def test_a_worker_of_another_model_is_no_spare_for_a_request_that_may_crash_workers():
    chat, coder = pair_named("chat"), pair_named("coder")
    last = worker("decode", **named("chat"))
    harness = DispatchHarness([*coder, *chat, last])
    submit_to(harness, "chat")
    for _ in range(2):
        harness.lose(harness.latest()[1])
    harness.wait(1)
    assert len({submit.request_id for _, submit in harness.submits()}) == 2
    assert harness.dispatcher.count_unplaced() == 1


def test_a_stream_moves_to_the_same_weights_at_another_path():
    old, new = ([worker(role, **at_path(path, fingerprint="f1")) for role in ROLES] for path in ("/a", "/b"))
    harness = DispatchHarness(new + old)
    assert submit_to(harness, "/a") == tuple(old)
    harness.emit(old[1])
    for each in old:
        harness.dispatcher.on_health(each, "gone")
    harness.wait(1)
    assert harness.latest() == tuple(new)
