"""`--mini-lb` relays the Responses and Messages APIs, each with its own errors and stream ending."""

import asyncio
import json

import anthropic
import pytest
from aiohttp import web

from support.servers.fake_servers import next_submit
from support.servers.responses import RESPONSES, create, read_events

MESSAGES = "/v1/messages"
HI = {"role": "user", "content": "Hi"}
ASK = {"model": "tiny", "max_tokens": 3, "messages": [HI]}
ANSWER = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": []}
SGLANG_RESPONSE = {
    "id": "resp_0123abcd",
    "object": "response",
    "created_at": 1,
    "model": "tiny",
    "status": "in_progress",
    "output": [],
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
    "previous_response_id": None,
}
OPENING = [
    {"type": "response.created", "sequence_number": 0, "response": SGLANG_RESPONSE},
    {"type": "response.in_progress", "sequence_number": 1, "response": SGLANG_RESPONSE},
    {"type": "response.output_item.done", "sequence_number": 2, "output_index": 0, "item": ANSWER},
]


def streaming(events):
    """Returns an answer that streams named events, and ends without `[DONE]`, as SGLang does."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await response.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(0)
        return response

    return answer


@pytest.fixture
def sglang(servers):
    prefill, decode = servers.sglang_worker(), servers.sglang_worker()
    prefill.answer = streaming(OPENING[:1])
    return servers.router([prefill], [decode], mini_lb=True).wait_ready(), prefill, decode


def test_sglangs_workers_get_the_history_and_store_nothing(sglang):
    router, prefill, decode = sglang
    completed = SGLANG_RESPONSE | {"status": "completed", "output": [ANSWER]}
    decode.answer = streaming(
        [*OPENING, {"type": "response.completed", "sequence_number": 3, "response": completed}]
    )
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    with router.begin(RESPONSES, {"input": [image], "stream": True, "request_id": "mine"}) as request:
        *_, last = read_events(request.response)
    assert last["response"] == completed | {"store": True}
    assert "request_id" not in json.loads(decode.posts[-1].body)

    async def whole(_):
        return web.json_response(completed | {"id": "resp_next"})

    prefill.answer = decode.answer = whole
    second = create(router, {"input": "Hi", "previous_response_id": completed["id"]})
    assert second["previous_response_id"] == completed["id"]
    sent = json.loads(decode.posts[-1].body)
    assert sent["input"] == [image, ANSWER, {"type": "message"} | HI]
    assert (sent["store"], "previous_response_id" in sent, "bootstrap_room" in sent) == (False, False, True)


def test_a_lost_worker_ends_each_apis_stream_with_that_apis_error(sglang):
    router, _, decode = sglang
    decode.answer = streaming(OPENING)
    with router.begin(RESPONSES, {"input": "Hi", "stream": True}) as request:
        *_, error, failed = read_events(request.response)
    assert "its stream ended early" in error["message"]
    assert (failed["response"]["id"], failed["response"]["status"]) == (SGLANG_RESPONSE["id"], "failed")
    assert router.call("GET", f"{RESPONSES}/{SGLANG_RESPONSE['id']}")[0] == 404

    decode.answer = streaming([{"type": "ping"}])
    with router.begin(MESSAGES, ASK | {"stream": True}) as request:
        name, data = request.response.read().strip().split(b"\n")[-2:]
    error = json.loads(data.removeprefix(b"data: "))
    assert (name, error["type"], set(error["error"])) == (b"event: error", "error", {"type", "message"})


def test_the_anthropic_client_works_with_its_own_key_header(servers):
    prefill, decode = (servers.worker(role, settings={"api_key": "k"}) for role in ("prefill", "decode"))
    router = servers.router([prefill], [decode], mini_lb=True, api_key="k").wait_ready()
    with anthropic.Anthropic(base_url=router.url, api_key="k", max_retries=0) as client:
        message = client.messages.create(**ASK)
        with client.messages.stream(**ASK) as stream:
            assert stream.get_final_text() == message.content[0].text == "aaa"
        assert decode.engine.submits[1].handoff.room == next_submit(prefill.engine, 1).handoff.room
        count = client.messages.count_tokens(model="tiny", messages=[HI])
        assert count.input_tokens == len(decode.engine.submits[-1].prompt)

        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens") as caught:
            client.messages.create(**ASK | {"messages": [{"role": "user", "content": "é" * 150}]})
        assert caught.value.body["error"]["type"] == "invalid_request_error"
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(**ASK)
    with router.begin(MESSAGES, ASK | {"stream": True}, {"x-api-key": "k"}) as request:
        assert request.response.read().endswith(b'{"type":"message_stop"}\n\n')
