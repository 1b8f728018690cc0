"""Tests `--mini-lb` in front of fake SGLang workers."""

import asyncio
import http.client
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from support.servers.processes import get_json, read_samples, status_of, wait_until
from twostroke.common.config.router import WorkerUrl

ROLES = ("prefill", "decode")
SIDES = [ROLES, ROLES[::-1]]
DONE = b"data: [DONE]\n\n"
BODY = {"text": "Hi"}


def event(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def whole(value, status=200):
    async def answer(_):
        return web.json_response(value, status=status)

    return answer


def stream(*pieces, then=None):
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.005)  # so that the pieces tend to arrive apart
        if then:
            await then(request)
        return response

    return answer


async def never(_):
    await asyncio.Future()


async def cut(request):
    request.transport.abort()


def once(condition, answer):
    async def later(request):
        await asyncio.to_thread(wait_until, condition)
        return await answer(request)

    return later


@pytest.fixture
def start(servers):
    def start(host="127.0.0.1", bootstrap_port=None, **settings):
        prefill, decode = servers.sglang_worker(host), servers.sglang_worker(host)
        prefill.answer, decode.answer = whole({"text": "prefill"}), whole({"text": "decode"})
        given = WorkerUrl(url=prefill.url, bootstrap_port=bootstrap_port)
        proxy = servers.router([given], [decode], mini_lb=True, **settings).wait_ready()
        return SimpleNamespace(prefill=prefill, decode=decode, proxy=proxy)

    return start


def wait_until_idle(proxy):
    wait_until(lambda: not any(worker["load"] for worker in get_json(f"{proxy.url}/get_loads")["workers"]))


def test_both_workers_get_the_clients_body_with_only_the_bootstrap_fields_changed(start):
    it = start("::1", 9000)
    written = b'"temperature":0.70,"unknown":{"seed":18446744073709551617}'
    body = b'{%s,"bootstrap_host":"127.0.0.2","bootstrap_\\u0070ort":1,"bootstrap_room":7}' % written
    headers = {"Authorization": "Bearer key", "X-Request-ID": "7", "Cookie": "a=b"}
    for count, route in enumerate(("/generate", "/v1/completions", "/v1/chat/completions"), 1):
        with it.proxy.begin(route, body, headers) as request:
            assert request.result() == (200, {"text": "decode"})
            wait_until_idle(it.proxy)
        sent, same = it.prefill.posts[-1], it.decode.posts[-1]
        assert (sent.path, sent.body) == (route, same.body) and written in sent.body
        assert [same.headers.get(name) for name in headers] == ["Bearer key", "7", None]
        fields = json.loads(sent.body)
        assert (fields["bootstrap_host"], fields["bootstrap_port"]) == ("[::1]", 9000)
        assert sent.body.count(b"bootstrap_") == 3
        assert len({json.loads(post.body)["bootstrap_room"] for post in it.decode.posts} - {7}) == count
    for worker in (it.prefill, it.decode):
        assert len({post.peer for post in worker.posts}) < 3  # a probe may have taken the connection once


def test_a_batch_gets_a_room_for_each_prompt_and_invalid_bodies_reach_no_worker(start):
    it = start()
    for body, size in (({"text": ["a", "b"]}, 2), ({"text": None, "input_ids": [[1], [2], [3]]}, 3)):
        it.proxy.post("/generate", body)
        sent = json.loads(it.decode.posts[-1].body)
        assert (sent["bootstrap_host"], sent["bootstrap_port"]) == (["127.0.0.1"] * size, [None] * size)
        assert len(set(sent["bootstrap_room"])) == size
    for ids in ([1, 2], []):
        it.proxy.post("/generate", {"input_ids": ids})
        assert isinstance(json.loads(it.decode.posts[-1].body)["bootstrap_room"], int)
    deep = b'{"a":' + b"[" * 100_000
    for body in (b"", b"[]", b'{"\xff":1}', deep, json.dumps({"text": [""] * 20_000}).encode()):
        assert it.proxy.call("POST", "/generate", body)[0] == 400
    assert it.proxy.call("GET", "/generate")[1]["error"]["code"] == 405
    assert len(it.decode.posts) == 4


@pytest.mark.parametrize(("role", "other"), SIDES)
def test_an_error_of_either_worker_ends_the_request_at_once(start, role, other):
    it = start()
    failing, waiting = getattr(it, role), getattr(it, other)
    waiting.answer = never
    abort = {"meta_info": {"finish_reason": {"type": "abort", "message": "no", "status_code": 503}}}
    errors = [
        (400, whole({"error": {"message": "no"}}, 400)),
        (400, whole({"error": "no"}, 400)),
        (429, whole({"object": "error", "message": "no", "code": 429}, 429)),
        (400, stream(event({"error": {"message": "no", "code": 400}}), DONE)),
        (503, stream(event(abort), DONE)),
    ]
    for count, (expected, answer) in enumerate(errors, 1):
        failing.answer = once(lambda count=count: len(waiting.posts) == count, answer)
        status, body = it.proxy.post("/generate", BODY | {"stream": True})
        assert (status, body["error"]["message"]) == (expected, "no")
        wait_until(lambda count=count: waiting.disconnects == count)
    assert status_of(f"{it.proxy.url}/readiness") == 200
    assert read_samples(it.proxy.url, "twostroke_requests_total")['route="/generate",status="400"'] == 3


@pytest.mark.parametrize("fault", ["decode dies", "decode stops short", "prefill fails", "it takes too long"])
def test_a_stream_that_breaks_ends_with_an_error_event_and_done(start, fault):
    it, heard = start(request_timeout_secs=1 if fault == "it takes too long" else None), []
    ending = {"decode dies": cut, "decode stops short": whole(None)}.get(fault, never)
    it.decode.answer = stream(event({"text": "a"}), b'data: {"te', then=once(lambda: heard, ending))
    if fault == "prefill fails":
        it.prefill.answer = once(lambda: heard, whole({"error": "no"}, 500))
    with it.proxy.begin("/generate", BODY | {"stream": True}) as request:
        heard.append(request.next_event())
        assert heard == [{"text": "a"}]
        assert request.next_event()["error"]["code"] == {"prefill fails": 500, "it takes too long": 504}.get(
            fault, 503
        )
        assert (request.next_event(), request.response.read()) == (None, b"\n")
    assert len(it.decode.posts) == 1
    wait_until_idle(it.proxy)


def test_a_disconnect_reaches_both_workers(start):
    it = start()
    it.prefill.answer = never
    for count, answer in enumerate((never, stream(event({}), then=never)), 1):
        it.decode.answer = answer
        with it.proxy.begin("/generate", BODY) as request:
            wait_until(lambda count=count: len(it.prefill.posts) == len(it.decode.posts) == count)
            assert answer is never or request.next_event() == {}
            if answer is not never:
                request.response.close()
        wait_until(lambda count=count: it.prefill.disconnects == it.decode.disconnects == count)
    wait_until_idle(it.proxy)


@pytest.mark.parametrize(
    ("route", "streams"), [("/generate", True), ("/generate", False), ("/tokenize", False)]
)
def test_a_client_that_stops_reading_is_dropped(start, monkeypatch, caplog, route, streams):
    it, large = start(), "a" * 2**24  # more than the kernel's buffers hold
    answer = stream(event(large), DONE) if streams else whole(large)
    (it.prefill if route == "/tokenize" else it.decode).answer = answer
    assert (it.proxy.stream(route, BODY)[0] if streams else it.proxy.post(route, BODY)[1]) == large
    monkeypatch.setattr("twostroke.router.mini_lb.client_io.WRITE_TIMEOUT_S", 0.1)
    with it.proxy.begin(route, BODY) as request:
        wait_until(lambda: "dropped a client" in caplog.text)
        wait_until_idle(it.proxy)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            request.response.read()
    if route == "/generate":
        counts = read_samples(it.proxy.url, "twostroke_requests_total")
        assert counts == {f'route="/generate",status="{status}"': 1 for status in (200, 499)}


def scored(tokens, **fields):
    entries = [[-0.5, token, None] for token in tokens]
    return {
        "meta_info": {"input_token_logprobs": entries, "input_top_logprobs": [[each] for each in entries]}
    } | fields


def test_prompt_logprobs_are_merged_for_each_prompt_whatever_form_the_replies_have(start):
    it, long = start(), list(range(40_000))
    body = {"text": ["a", "b"], "return_logprob": True}
    for prefill in (
        whole([scored(long), scored([2])]),
        stream(event(scored([2], index=1)), event(scored(long, index=0)), DONE),
    ):
        it.prefill.answer, it.decode.answer = prefill, whole([scored([7]), {"meta_info": {"id": "b"}}])
        first, second = it.proxy.post("/generate", body)[1]
        assert (first, second["meta_info"]) == (scored([*long, 7]), scored([2])["meta_info"] | {"id": "b"})
        events = event(scored([8], index=1)) + event(scored([7], index=0)) + DONE
        it.decode.answer = stream(events[:20], events[20:-1], events[-1:])
        assert it.proxy.stream("/generate", body) == [scored([2, 8], index=1), scored([*long, 7], index=0)]


def test_a_dead_worker_fails_no_request_and_is_used_again_after_its_restart(servers):
    prefill, dying, decode = (servers.sglang_worker() for _ in range(3))
    prefill.answer = dying.answer = decode.answer = whole({})
    proxy = servers.router([dying, prefill], [decode], mini_lb=True, policy="round_robin")
    wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{proxy.url}/workers")["workers"]))
    dying.close()
    assert [proxy.post("/generate", BODY)[0] for _ in range(4)] == [200] * 4
    prefill.close()
    wait_until(lambda: proxy.post("/generate", BODY)[0] == status_of(f"{proxy.url}/readiness") == 503)
    status, body = proxy.post("/generate", BODY | {"text": "never forwarded"})
    assert status == 503 and prefill.url in body["error"]["message"]
    assert "never forwarded" not in str(decode.posts)
    servers.sglang_worker(port=dying.address.port).answer = whole({})
    assert proxy.wait_ready().post("/generate", BODY)[0] == 200


def test_a_frozen_worker_loses_its_requests(start, monkeypatch):
    monkeypatch.setattr("twostroke.router.mini_lb.pool._SILENT_PROBES", 1)
    monkeypatch.setattr("twostroke.router.mini_lb.pool._PROBE_INTERVAL_S", 0.2)
    it = start(health_check_timeout_secs=1)
    it.decode.answer = stream(event({}), then=never)
    with it.proxy.begin("/generate", BODY) as request:
        request.next_event()
        it.decode.health = None
        assert "does not answer" in request.next_event()["error"]["message"]
    assert status_of(f"{it.proxy.url}/readiness") == 503


def test_routes_that_go_to_all_workers_report_their_errors(start):
    it = start()
    routes = [("GET", "/health_generate"), ("POST", "/flush_cache"), ("POST", "/abort_request")]
    assert [it.proxy.call(*route)[0] for route in routes] == [200, 200, 200]
    it.decode.answer = whole({"error": "busy"}, 503)
    assert [it.proxy.call(*route)[0] for route in routes] == [503, 206, 503]

    async def old_names(request):
        info = {"model_path": "m", "api_key": "secret", "internal_states": [{"api_key": "secret", "n": 1}]}
        return web.json_response(info) if request.path.startswith("/get_") else web.Response(status=404)

    it.prefill.answer = it.decode.answer = old_names
    assert get_json(f"{it.proxy.url}/model_info")["model_path"] == "m"
    info = get_json(f"{it.proxy.url}/server_info")
    assert (len(info["prefill"]), info["internal_states"]) == (1, [{"n": 1}]) and "secret" not in str(info)


def test_a_models_name_cannot_lead_to_another_route(start):
    async def echo(request):
        return web.json_response(request.path)

    it = start()
    it.prefill.answer = echo
    for name in ("org/model", "../../flush_cache"):
        assert it.proxy.call("GET", f"/v1/models/{name}") == (200, f"/v1/models/{name}")
    assert it.proxy.call("GET", "/v1/models/%2e%2e/%2e%2e/flush_cache")[1] == "/v1/models/../../flush_cache"
