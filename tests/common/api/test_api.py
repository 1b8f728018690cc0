"""Tests the API over real HTTP. Every test runs against a worker's own port and against a router."""

import json
import math

import openai
import pytest

from support.models.tiny_models import EOS, VOCAB_SIZE
from support.servers.fake_engine import CONTEXT_LENGTH
from support.servers.fake_servers import FakeServers, cached_tokenizer, next_submit
from support.servers.processes import get_json, open_request, read_metric, wait_until
from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ROUTES, assert_error
from twostroke.common.api.http.body_budget import MAX_BODY_BYTES
from twostroke.common.api.http.json_decoding import MAX_NESTING
from twostroke.common.api.inputs.sampling_params import MAX_STOP_CHARS, MAX_STOP_STRINGS
from twostroke.common.protocol.engine import Failure, Sampling

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=["worker", "router"])
def deployment(request, tiny_tokenizer):
    """Yields the server that clients talk to, and the fake engine that generates their tokens."""
    with FakeServers(tiny_tokenizer) as servers:
        worker = servers.worker("null" if request.param == "worker" else "decode")
        front = worker
        if request.param == "router":
            front = servers.router([servers.worker("prefill")], [worker], disable_retries=True)
        yield front.wait_ready(), worker.engine


@pytest.fixture
def server(deployment):
    return deployment[0]


@pytest.fixture(autouse=True)
def engine(deployment):
    engine = deployment[1]
    engine.script, engine.failure, engine.cached_tokens = [64], None, 0
    engine.submits.clear()
    yield engine
    wait_until(lambda: not engine.live, what="the engine to be idle")


@pytest.fixture
def encode(tiny_tokenizer):
    return cached_tokenizer(tiny_tokenizer).encode


def body_for(route, limit=None, **sampling):
    if route == GENERATE:
        return {"text": "Hi", "sampling_params": {"max_new_tokens": limit, **sampling}}
    return {"max_tokens": limit, **sampling} | ({"messages": HELLO} if route == CHAT else {"prompt": "Hi"})


def outcome(server, route, body, stream):
    """Returns a response's text, finish reason, matched stop and number of tokens."""
    if not stream:
        status, last = server.post(route, body)
        assert status == 200, last
    elif route == GENERATE:
        *earlier, last = server.stream(route, body)
        assert all(last["text"].startswith(event["text"]) for event in earlier)
    else:
        *chunks, last = server.stream(route, body | {"stream_options": {"include_usage": True}})
        *earlier, choice = choices = [chunk["choices"][0] for chunk in chunks]
        assert all(each["finish_reason"] is None for each in earlier)
        text = "".join(each["delta"]["content"] if route == CHAT else each["text"] for each in choices)
        return text, choice["finish_reason"], choice["matched_stop"], last["usage"]["completion_tokens"]
    if route == GENERATE:
        finish = last["meta_info"]["finish_reason"]
        return last["text"], finish["type"], finish.get("matched"), last["meta_info"]["completion_tokens"]
    [choice] = last["choices"]
    text = choice["message"]["content"] if route == CHAT else choice["text"]
    return text, choice["finish_reason"], choice["matched_stop"], last["usage"]["completion_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("script", "limit", "sampling", "expected"),
    [
        ("abc", 1, {}, ("a", "length", None, 1)),
        ('5%b "\n\0', 7, {}, ('5%b "\n\0', "length", None, 7)),
        ("é日😀", 9, {}, ("é日😀", "length", None, 9)),
        ("é日", 4, {}, ("é\ufffd", "length", None, 4)),
        ("ab<|end|>", 9, {}, ("ab", "stop", EOS, 3)),
        ("<|end|>", 9, {}, ("", "stop", EOS, 1)),
        ("ab<|end|>", 5, {"ignore_eos": True}, ("abab", "length", None, 5)),
        ("abc", 9, {"stop_token_ids": [66], "ignore_eos": True}, ("ab", "stop", 66, 3)),
        ("a ST STOP b", 11, {"stop": "STOP"}, ("a ST ", "stop", "STOP", 9)),
        ("a STO", 5, {"stop": ["STOP"]}, ("a STO", "length", None, 5)),
        ("a ST<|end|>", 9, {"stop": ["STOP"]}, ("a ST", "stop", EOS, 5)),
        ("abc", 3, {"stop": ["no", "bc"]}, ("a", "stop", "bc", 3)),
    ],
)
def test_each_route_returns_the_generated_text(
    server, engine, encode, route, stream, script, limit, sampling, expected
):
    engine.script = encode(script)
    assert outcome(server, route, body_for(route, limit, **sampling), stream) == expected


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of its completions call
def test_the_openai_client_works(server, engine, encode):
    engine.script, engine.cached_tokens = encode("Héllo<|end|>"), 16
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
        reply = client.chat.completions.create(model="any name", messages=HELLO)
        assert (reply.model, reply.choices[0].message.content) == ("tiny", "Héllo")
        prompt_tokens = len(engine.submits[0].prompt)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt_tokens, prompt_tokens + 7)
        assert reply.usage.prompt_tokens_details.cached_tokens == 16
        history = [*HELLO, reply.choices[0].message.model_dump(), *HELLO]
        with client.chat.completions.stream(model="tiny", messages=history) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.role, message.content) == ("assistant", "Héllo")
        chunks = client.completions.create(model="tiny", prompt=[1, 2], stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "Héllo"
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model="tiny", messages=HELLO, n=0, stream=True)
        assert refusal.value.param == "n"


def test_generate_streams_a_cumulative_event_for_every_token(server, engine, encode):
    engine.script, engine.cached_tokens = encode("a日"), 1
    events = server.stream(GENERATE, {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 4}})
    assert [event["text"] for event in events] == ["a", "a", "a", "a日"]
    assert [event["output_ids"] for event in events] == [engine.script[:count] for count in (1, 2, 3, 4)]
    metas = [event["meta_info"] for event in events]
    assert [meta["completion_tokens"] for meta in metas] == [1, 2, 3, 4]
    assert [meta["finish_reason"] for meta in metas] == [None] * 3 + [{"type": "length", "length": 4}]
    assert {(meta["prompt_tokens"], meta["cached_tokens"]) for meta in metas} == {(2, 1)}
    assert engine.submits[0].prompt == [5, 6]


def test_chat_renders_the_template_and_may_fill_the_context(server, engine, encode):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    _, reply = server.post(CHAT, {"messages": messages})
    expected = "<|start|>system\nBe brief<|end|>\n<|start|>user\none\ntwo<|end|>\n<|start|>assistant\n"
    assert engine.submits[0].prompt == encode(expected)
    assert reply["usage"]["total_tokens"] == CONTEXT_LENGTH


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        (COMPLETIONS, {"prompt": "Hi"}, 16),
        (COMPLETIONS, {"prompt": [1] * (CONTEXT_LENGTH - 1)}, 1),
        (GENERATE, {"text": "Hi"}, 128),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 3}, 3),
    ],
)
def test_token_limits_follow_each_routes_defaults(server, engine, route, body, limit):
    assert server.post(route, body)[0] == 200
    assert engine.submits[0].sampling.max_new_tokens == limit


@pytest.mark.parametrize("route", ROUTES)
def test_sampling_reaches_the_engine(server, engine, route):
    seed = "sampling_seed" if route == GENERATE else "seed"
    fields = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "stop_token_ids": [3], seed: 7}
    for sampling in (fields, {seed: -1, "top_k": -1}, {seed: 2**64 - 2, "top_k": 2**40}, {}, {}):
        assert server.post(route, body_for(route, 2, **sampling))[0] == 200
    given, negative, large, unseeded, unseeded_again = (submit.sampling for submit in engine.submits)
    assert given == Sampling(2, 0.5, 7, 0.9, 0.1, 7, frozenset({3, EOS}))
    assert negative == Sampling(2, 1.0, 0, 1.0, 0.0, 2**63 - 1, frozenset({EOS}))
    assert (large.seed, large.top_k) == (2**63 - 2, 0)
    assert unseeded.seed != unseeded_again.seed


def test_fields_without_effect_are_accepted(server):
    idle = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "user": "u", "tools": [], "novel": None}
    assert server.post(CHAT, body_for(CHAT, 1, **idle, temperature=None, stop=None))[0] == 200
    assert server.post(GENERATE, body_for(GENERATE, 1, n=1) | {"return_logprob": False})[0] == 200


def test_other_spellings_of_a_request_mean_the_same(server, engine, encode):
    for prompt in (["Hi"], [encode("Hi")]):
        assert server.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 2.0, "top_k": 4e1})[0] == 200
        submit = engine.submits[-1]
        assert (submit.prompt, submit.sampling.max_new_tokens, submit.sampling.top_k) == (encode("Hi"), 2, 40)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": None}]}]
    for fields in ({}, {"messages": parts}, {"tool_choice": "auto"}, {"tool_choice": "none"}):
        assert server.post(CHAT, body_for(CHAT, 1) | fields)[0] == 200
    assert len({tuple(submit.prompt) for submit in engine.submits[2:]}) == 1


@pytest.mark.parametrize("size", [10_000, 40_000])
def test_a_body_that_goes_to_a_thread_gives_the_same_result(server, engine, size):
    """Both are tokenised on a thread, and the larger one is parsed there too."""
    padding = {"user": "u" * size}
    assert outcome(server, COMPLETIONS, body_for(COMPLETIONS, 2) | padding, False)[0] == "aa"
    assert_error(server.post(COMPLETIONS, {"prompt": ""} | padding), 400, "empty", "prompt")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "cause", "param"),
    [
        (CHAT, {"temperature": -1}, ">= 0", "temperature"),
        (CHAT, {"temperature": math.nan}, "temperature", "temperature"),
        (CHAT, {"temperature": math.inf}, "<= 100", "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature", "temperature"),
        (CHAT, {"top_p": -0.1}, ">= 0", "top_p"),
        (CHAT, {"top_p": math.nan}, "top_p", "top_p"),
        (CHAT, {"min_p": 1.5}, "<= 1", "min_p"),
        (CHAT, {"top_k": -2}, ">= -1", "top_k"),
        (CHAT, {"seed": 2**64}, "64 bits", "seed"),
        (CHAT, {"max_tokens": 0}, ">= 1", "max_tokens"),
        (CHAT, {"max_tokens": "3"}, "got `str`", "max_tokens"),
        (CHAT, {"max_tokens": 10**30}, f"context length of {CONTEXT_LENGTH}", "max_tokens"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ", "max_tokens"),
        (CHAT, {"max_tokens": 2.5}, "got `float`", "max_tokens"),
        (CHAT, {"seed": 1e18}, "got `float`", "seed"),
        (CHAT, {"max_new_tokens": 2}, "max_completion_tokens, max_tokens", "max_new_tokens"),
        (CHAT, {"messages": [{"role": "ai", "content": ""}]}, "assistant, developer", "messages[0].role"),
        (
            CHAT,
            {"messages": [{"role": "user", "text": "a"}]},
            "supported here: content, ",
            "messages[0].text",
        ),
        (GENERATE, {"temperature": 0}, "sampling_params", "temperature"),
        (GENERATE, {"sampling_params": {"seed": 1}}, "sampling_seed", "sampling_params.seed"),
        (CHAT, {"novel": 1}, "not supported", "novel"),
        (CHAT, {"stream_options": {"novel": 1}}, "not supported", "stream_options.novel"),
        (CHAT, {"stop": "x" * 257}, "length <= 256", "stop"),
        (CHAT, {"stop": ["a"] * (MAX_STOP_STRINGS + 1)}, str(MAX_STOP_STRINGS), "stop"),
        (CHAT, {"stop": ["a" * (MAX_STOP_CHARS + 1)]}, str(MAX_STOP_CHARS), "stop[0]"),
        (CHAT, {"stop_token_ids": [VOCAB_SIZE]}, "vocabulary", "stop_token_ids"),
        (CHAT, {"messages": []}, "length >= 1", "messages"),
        (CHAT, {"messages": ["Hi"]}, "Expected `object`", "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "required", "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a", "tool_calls": [{"function": {"name": "f"}}]}]},
            "only in a message with the role 'assistant'",
            "messages[0].tool_calls",
        ),
        (
            CHAT,
            {"messages": [{"role": "tool", "content": "a", "function_call": {"name": "f"}}]},
            "only in a message with the role 'assistant'",
            "messages[0].function_call",
        ),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "robot", "messages[0].role"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]},
            "video_url",
            "messages[0].content[0].type",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 300}]}, str(CONTEXT_LENGTH), "messages"),
        (COMPLETIONS, {"prompt": None}, "required", "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty", "prompt"),
        (COMPLETIONS, {"prompt": []}, "empty", "prompt"),
        (COMPLETIONS, {"prompt": "a\ud800"}, "surrogate", None),
        (COMPLETIONS, {"\ud800": 1}, "surrogate", None),
        (COMPLETIONS, {"prompt": [1, VOCAB_SIZE]}, f"token id {VOCAB_SIZE}", "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "token id -1", "prompt"),
        (COMPLETIONS, {"prompt": [1] * CONTEXT_LENGTH}, "too long", "prompt"),
        (COMPLETIONS, {"prompt": "a" * 100_000}, "100000 characters", "prompt"),
        (COMPLETIONS, {"max_tokens": CONTEXT_LENGTH - 1}, f"at most {CONTEXT_LENGTH - 2}", "max_tokens"),
        (COMPLETIONS, {"bootstrap_host": "127.0.0.1"}, "not supported", "bootstrap_host"),
        (GENERATE, {"bootstrap_room": 1}, "not supported", "bootstrap_room"),
        (GENERATE, {"input_ids": [1]}, "exactly one", "text"),
        (GENERATE, {"text": None}, "exactly one", "text"),
    ],
)
def test_invalid_requests_are_refused(server, engine, route, fields, cause, param, stream):
    assert_error(server.post(route, body_for(route) | fields | {"stream": stream}), 400, cause, param)
    assert not engine.submits


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        pytest.param(b"", 400, "not valid JSON", id="empty"),
        pytest.param(b'{"prompt": ', 400, "not valid JSON", id="cut"),
        pytest.param(b'{"prompt": "\xff"}', 400, "not valid JSON", id="not UTF-8"),
        pytest.param(b'{"seed": ' + b"1" * 5000 + b"}", 400, "not valid JSON", id="long number"),
        pytest.param(b"[]", 400, "JSON object", id="array"),
        pytest.param(b'{"user":' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", 400, "nested", id="deep"),
        pytest.param(b"[" * 100_000, 400, "nested", id="very deep"),
        pytest.param(b" " * (MAX_BODY_BYTES + 1), 413, str(MAX_BODY_BYTES), id="large"),
    ],
)
def test_malformed_bodies_are_refused(server, body, status, cause):
    with server.begin(COMPLETIONS, body) as request:
        assert_error(request.result(), status, cause)


def test_unknown_routes_and_methods(server):
    assert_error(server.post("/v1/nothing", {}), 404, "/v1/nothing")
    assert_error(server.post("/chat/completions", {}), 404, f"the routes are {CHAT}")
    with open_request(server.url + CHAT) as response:
        assert_error((response.status, json.load(response)), 405, f"GET {CHAT}; it takes POST")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_before_the_first_token_keeps_its_status(server, engine, stream):
    engine.failure = Failure(429, "the queue is full")
    assert_error(server.post(CHAT, body_for(CHAT) | {"stream": stream}), 429, "the queue is full")
    engine.failure = None
    # A router remembers a 429 for a moment.
    wait_until(lambda: server.post(CHAT, body_for(CHAT, 1))[0] == 200)


@pytest.mark.parametrize("route", ROUTES)
def test_a_later_failure_is_an_error_event(server, engine, route):
    engine.script = None
    with server.begin(route, body_for(route) | {"stream": True}) as request:
        submit = next_submit(engine)
        engine.emit(submit, 64)
        assert "error" not in request.next_event()
        engine.fail(submit, 500, "out of luck")
        assert_error((request.response.status, request.next_event()), 200, "out of luck")
        assert request.next_event() is None


def test_a_later_failure_discards_an_unstreamed_answer(server, engine):
    engine.script = None
    with server.begin(CHAT, body_for(CHAT)) as request:
        engine.emit(next_submit(engine), 64)
        engine.fail(next_submit(engine), 500, "out of luck")
        assert_error(request.result(), 500, "out of luck")


def test_a_stop_string_cancels_the_request(server, engine, encode):
    engine.script = None
    with server.begin(COMPLETIONS, body_for(COMPLETIONS, stop="b")) as request:
        submit = next_submit(engine)
        engine.emit(submit, *encode("abc"))
        assert request.result()[1]["choices"][0]["text"] == "a"
        wait_until(lambda: submit.request_id in engine.cancels)


@pytest.mark.parametrize(("stream", "tokens"), [(False, 0), (False, 1), (True, 0), (True, 1)])
def test_a_client_disconnect_cancels_the_request(server, engine, stream, tokens):
    engine.script = None
    with server.begin(CHAT, body_for(CHAT) | {"stream": stream}) as request:
        submit = next_submit(engine)
        if tokens:
            engine.emit(submit, 64)
        if tokens and stream:
            request.next_event()
    wait_until(lambda: submit.request_id in engine.cancels)
    wait_until(lambda: read_metric(server.url, "twostroke_requests_in_flight") == 0)


def test_concurrent_streams_keep_their_own_tokens(server, engine, encode):
    engine.script = None
    requests = [server.begin(COMPLETIONS, {"prompt": [index], "stream": True}) for index in range(50)]
    next_submit(engine, seen=49)
    for finish in (None, "length"):
        for submit in engine.submits:
            engine.emit(submit, *encode(f"{submit.prompt[0]},"), finish=finish)
    for index, request in enumerate(requests):
        with request:
            text = "".join(event["choices"][0]["text"] for event in iter(request.next_event, None))
        assert text == f"{index},{index},"


def test_requests_are_counted_and_timed(server):
    def figures():
        names = ("requests_total", "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count")
        return [read_metric(server.url, f"twostroke_{name}") for name in names]

    server.post(CHAT, {})
    before = figures()
    server.post(CHAT, body_for(CHAT, 2))
    server.post(CHAT, {})
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [2, 1, 1]


def test_health_and_models(server):
    assert get_json(f"{server.url}/health") == {"status": "ok"}
    assert get_json(f"{server.url}/v1/models")["data"][0]["max_model_len"] == CONTEXT_LENGTH
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
    assert client.models.retrieve("an/alias") == client.models.list().data[0]


def test_metrics_have_no_creation_times(server):
    with open_request(f"{server.url}/metrics") as response:
        assert b"_created" not in response.read()
