"""`--mini-lb` passes a large reply on as it arrives, instead of holding or decoding all of it."""

import asyncio
import http.client
import json
import threading

import pytest
from aiohttp import web

from twostroke.common.api.http.response import MAX_BUFFERED_BYTES

START = b'{"text": "' + b"a" * 2 * MAX_BUFFERED_BYTES
END = b'z"}'
DONE = b"data: [DONE]\n\n"


@pytest.fixture
def workers(servers):
    async def first_token(_):
        return web.json_response({"text": "a", "meta_info": {"input_token_logprobs": []}})

    prefill, decode = servers.sglang_worker(), servers.sglang_worker()
    prefill.answer = first_token
    return prefill, decode, servers.router([prefill], [decode], mini_lb=True).wait_ready()


def in_two_parts(content_type, start, end, may_end):
    """An `end` of None stands for a worker that dies."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(request)
        await response.write(start)
        await asyncio.to_thread(may_end.wait, 60)
        if end is None:
            request.transport.abort()
        else:
            await response.write(end)
        return response

    return answer


@pytest.mark.parametrize(
    ("path", "content_type", "start", "end"),
    [
        ("/generate", "application/json", START, END),
        ("/v1/embeddings", "application/json", START, END),
        ("/generate", "text/event-stream", b"data: " + START, END + b"\n\n" + DONE),
    ],
    ids=["generate", "embeddings", "event"],
)
def test_the_client_gets_the_start_before_the_worker_has_sent_the_end(
    workers, path, content_type, start, end
):
    (prefill, decode, proxy), may_end = workers, threading.Event()
    (decode if path == "/generate" else prefill).answer = in_two_parts(content_type, start, end, may_end)
    with proxy.begin(path, {"text": "Hi", "return_logprob": True}) as request:
        received = request.response.read(MAX_BUFFERED_BYTES)
        may_end.set()
        assert received + request.response.read() == start + end


def test_a_reply_that_breaks_off_does_not_look_complete(workers):
    (_, decode, proxy), may_end = workers, threading.Event()
    decode.answer = in_two_parts("application/json", START, None, may_end)
    with proxy.begin("/generate", {"text": "Hi"}) as request:
        request.response.read(MAX_BUFFERED_BYTES)
        may_end.set()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            request.response.read()


def test_an_error_after_half_an_event_is_an_event_of_its_own(workers):
    (_, decode, proxy), may_end = workers, threading.Event()
    decode.answer = in_two_parts("text/event-stream", b"data: " + START, None, may_end)
    with proxy.begin("/generate", {"text": "Hi"}) as request:
        request.response.read(MAX_BUFFERED_BYTES)
        may_end.set()
        *_, error, done, _ = request.response.read().split(b"\n\n")
    assert json.loads(error.removeprefix(b"data: "))["code"] >= 500 and done == b"data: [DONE]"
