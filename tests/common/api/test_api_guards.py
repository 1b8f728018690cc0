"""Tests body limits, clients that do not read, work that must stay off the event loop, and OpenAPI."""

import contextlib
import json
import socket
import threading

import pytest

from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, open_request, read_metric, wait_until
from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ask, assert_error
from twostroke.common.api.http import body_budget
from twostroke.common.api.http import response as http_response
from twostroke.common.api.http.body_budget import LARGE_BODY_BYTES, BodyLease
from twostroke.common.api.http.json_decoding import MAX_CONTAINERS, MAX_KEYS
from twostroke.common.api.inputs.prompt import MAX_BATCH, MAX_TEXT_BYTES
from twostroke.common.api.inputs.request import MAX_CHOICES, MAX_LOGPROB_VALUES
from twostroke.common.api.structured_output import grammar
from twostroke.common.api.structured_output.grammar import MAX_SCHEMA_CHARS
from twostroke.common.api.text.tokenizer import Tokenizer
from twostroke.common.protocol.engine import MAX_PROMPT_LOGPROBS, MAX_SAMPLES, MAX_TOP_LOGPROBS


@pytest.mark.parametrize(
    ("route", "fields", "cause", "param"),
    [
        (COMPLETIONS, {"n": MAX_SAMPLES + 1}, MAX_SAMPLES, "n"),
        (COMPLETIONS, {"prompt": ["a"] * (MAX_BATCH + 1)}, MAX_BATCH, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 33, "n": MAX_SAMPLES}, MAX_CHOICES, None),
        (COMPLETIONS, {"prompt": ["a", 1]}, "mixes", "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "empty", "prompt[1]"),
        (COMPLETIONS, {"logprobs": MAX_TOP_LOGPROBS + 1}, MAX_TOP_LOGPROBS, "logprobs"),
        (COMPLETIONS, {"logprobs": 128, "max_tokens": 70_000}, MAX_LOGPROB_VALUES, None),
        (COMPLETIONS, {"logprobs": 128, "echo": True, "prompt": "a" * 9000}, MAX_PROMPT_LOGPROBS, None),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "not a token id", "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"320": 1}}, "vocabulary", "logit_bias"),
        (COMPLETIONS, {"min_tokens": 17}, "limit of 16", "min_tokens"),
        (COMPLETIONS, {"best_of": 2}, "not supported", "best_of"),
        (COMPLETIONS, {"suffix": "x"}, "not supported", "suffix"),
        (COMPLETIONS, {"json_schema": " " * (MAX_SCHEMA_CHARS + 1)}, MAX_SCHEMA_CHARS, "json_schema"),
        (COMPLETIONS, {"stop_regex": "("}, "cannot be used", "stop_regex"),
        (COMPLETIONS, {"stop_regex": "a*"}, "empty text", "stop_regex"),
        (COMPLETIONS, {"stop_regex": "((a{999}){999}){999}"}, "limit of 1024", "stop_regex"),
        (GENERATE, {"sampling_params": [{}, {}]}, "2 entries for 1 prompts", "sampling_params"),
        (
            GENERATE,
            {"sampling_params": [{"custom_params": {"a": 1}}]},
            "not supported",
            "sampling_params[0].custom_params",
        ),
        (GENERATE, {"return_logprob": True, "logprob_start_len": 2}, "beyond", "logprob_start_len"),
        (GENERATE, {"token_ids_logprob": [1] * 129}, MAX_TOP_LOGPROBS, "token_ids_logprob"),
        (GENERATE, {"return_hidden_states": True}, "not supported", "return_hidden_states"),
        (GENERATE, {"novel": 0}, "not supported", "novel"),
        (GENERATE, {"add_special_tokens": False}, "not supported", "add_special_tokens"),
        (GENERATE, {"sampling_params": {"do_sample": False}}, "not supported", "sampling_params.do_sample"),
        (COMPLETIONS, {"stop": [[]] * MAX_CONTAINERS}, MAX_CONTAINERS, None),
        (COMPLETIONS, {"prompt": "\\", "stop": [{}] * MAX_CONTAINERS}, MAX_CONTAINERS, None),
        *(
            (GENERATE, {name: "x"}, "not supported", name)
            for name in ("audio_data", "video_data", "session_params")
        ),
    ],
)
def test_invalid_requests_are_refused(front, route, fields, cause, param):
    body = {"text" if route == GENERATE else "prompt": "a", "stream": True} | fields
    assert_error(front.router.post(route, body), 400, str(cause), param)
    assert not front.engine.submits


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_keys_are_limited(front, encoding):
    body = ("{" + '"a":0,' * MAX_KEYS + '"prompt":"a"}').encode(encoding)
    assert_error(front.router.call("POST", COMPLETIONS, body), 400, f"{MAX_KEYS} keys")


def test_brackets_in_a_string_are_text(front):
    body = {"prompt": "a", "user": 'x["k"]: {\\"[' * MAX_KEYS}
    assert ask(front.router, COMPLETIONS, body)["choices"][0]["text"] == "a" * 16


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, GENERATE])
def test_unknown_fields_with_empty_values_are_accepted(front, route):
    idle = {"require_reasoning": False, "image_data": [], "lora_path": "", "novel": {}, "modalities": []}
    body = {
        CHAT: {"messages": [{"role": "user", "content": "a"} | idle], "max_tokens": 2},
        COMPLETIONS: {"prompt": "a", "max_tokens": 2},
        GENERATE: {"text": "a", "sampling_params": {"max_new_tokens": 2} | idle},
    }[route]
    assert ask(front.router, route, body | idle)["choices"][0]["text"] == "aa"


def test_a_null_limit_is_the_rest_of_the_context(front):
    for params, expected in (({}, 128), ({"max_new_tokens": None}, 2**17 - 1)):
        ask(front.router, GENERATE, {"text": "a", "sampling_params": params | {"stop_token_ids": [64]}})
        assert front.engine.submits[-1].sampling.max_new_tokens == expected


@pytest.mark.parametrize("route", [COMPLETIONS, "/tokenize"])
def test_a_text_is_limited_in_bytes(front, route):
    result = front.router.post(route, {"prompt": "日" * (MAX_TEXT_BYTES // 3 + 1)})
    assert_error(result, 400, f"bytes, and the limit is {MAX_TEXT_BYTES}", "prompt")


def test_large_bodies_are_parsed_one_at_a_time_and_small_ones_do_not_wait(front, monkeypatch):
    arrived, begun, may_end, encode = [], [], threading.Event(), Tokenizer.encode

    wait_for_turn = BodyLease.acquire_parse_lock

    async def counted(lease):
        arrived.append(lease)
        await wait_for_turn(lease)

    def held(tokenizer, text, **options):
        if text == "large":
            begun.append(text)
            assert may_end.wait(60)
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(BodyLease, "acquire_parse_lock", counted)
    monkeypatch.setattr(Tokenizer, "encode", held)
    # More than the loop's default executor has threads.
    body, count = {"prompt": "large", "model": " " * LARGE_BODY_BYTES}, 40
    with contextlib.ExitStack() as stack:
        stack.callback(may_end.set)
        large = [stack.enter_context(front.router.begin("/tokenize", body)) for _ in range(count)]
        wait_until(lambda: begun and len(arrived) == count)
        assert ask(front.router, COMPLETIONS, {"prompt": "a" * 9000})["choices"][0]["text"] == "a" * 16
        assert len(begun) == 1
        may_end.set()
        assert [each.result()[0] for each in large] == [200] * count


def test_a_large_body_releases_the_parse_lock_before_generation(front):
    front.engine.script, body = None, {"prompt": "a", "model": " " * LARGE_BODY_BYTES}
    assert front.router.post(COMPLETIONS, body | {"n": 0})[0] == 400
    with front.router.begin(COMPLETIONS, body):
        next_submit(front.engine)
        assert front.router.post("/tokenize", body)[0] == 200


def test_a_body_that_never_ends_is_refused(front, monkeypatch):
    monkeypatch.setattr(body_budget, "BODY_TIMEOUT_S", 0.05)
    with front.router.begin(GENERATE, b"{", {"Content-Length": "9"}) as request:
        assert_error(request.result(), 408, "did not arrive")


def test_a_client_that_never_reads_is_dropped(front, monkeypatch):
    monkeypatch.setattr(http_response, "WRITE_TIMEOUT_S", 0.2)
    front.engine.script = None
    body = json.dumps({"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 10**5}}).encode()
    with socket.create_connection((front.router.address.host, front.router.address.port)) as client:
        client.sendall(
            b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        submit = next_submit(front.engine)
        front.engine.emit(submit, *[64] * 20_000)  # all their cumulative events would be 800 MB
        wait_until(lambda: submit.request_id in front.engine.cancels)
        wait_until(lambda: read_metric(front.router.url, "twostroke_requests_in_flight") == 0)


def test_a_client_that_falls_behind_token_by_token_gets_every_event_once(front, monkeypatch):
    waited, begin_write = threading.Event(), http_response.ResponseWriter.begin_write

    def watched(self, data):
        if not (is_done := begin_write(self, data)):
            waited.set()
        return is_done

    monkeypatch.setattr(http_response.ResponseWriter, "begin_write", watched)
    front.engine.script = None
    body = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 10**5}}
    with front.router.begin(GENERATE, body) as request:
        submit = next_submit(front.engine)
        count = 0
        while not waited.wait(0.0001):
            assert (count := count + 1) < 10**5
            front.engine.emit(submit, 64)
        front.engine.emit(submit, 64, finish="length")
        assert [len(event["text"]) for event in iter(request.next_event, None)] == [*range(1, count + 2)]


@pytest.mark.parametrize(
    ("owner", "name", "fields"),
    [
        (Tokenizer, "encode", {"prompt": "a" * 100_000}),
        (grammar, "build_grammar", {"prompt": [1], "regex": "a"}),
    ],
)
def test_slow_tokenising_or_grammar_building_does_not_delay_other_requests(
    front, monkeypatch, owner, name, fields
):
    begun, may_end, work = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*args, **kwargs):
        begun.set()
        assert may_end.wait(60)
        return work(*args, **kwargs)

    monkeypatch.setattr(owner, name, held)
    with front.router.begin(COMPLETIONS, fields) as slow:
        assert begun.wait(60)
        assert ask(front.router, COMPLETIONS, {"prompt": [1]}, stream=True)["choices"][0]["text"] == "a" * 16
        may_end.set()
        assert slow.result()[0] == 200


@pytest.mark.parametrize("side", ["router", "decode"])
def test_the_openapi_document_has_schemas_and_examples_that_work(front, side):
    server = getattr(front, side)
    paths = get_json(f"{server.url}/openapi.json")["paths"]
    for path in (CHAT, COMPLETIONS, GENERATE, "/v1/embeddings", "/tokenize", "/detokenize", "/abort_request"):
        described = paths[path]["post"]["requestBody"]["content"]["application/json"]
        assert described["example"].keys() <= described["schema"]["properties"].keys()
        assert '"$ref"' not in json.dumps(described)
        with open_request(server.url + path, described["example"]) as response:
            assert response.status == 200, response.read()
    with open_request(f"{server.url}/docs") as response:
        assert b"/openapi.json" in response.read()
