"""The replies and events of `/v1/messages`, as the real client reads them and sends them back."""

import json
import re

import anthropic
import jiter
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from support.servers.fake_servers import next_submit
from twostroke.common.api.anthropic.tool_input import MAX_INPUT_NESTING, ToolInput

HI = [{"role": "user", "content": "Hi"}]
REQUEST = {"model": "m", "messages": HI, "max_tokens": 500}
TOOLS = {"tools": [{"name": "f", "input_schema": {"type": "object"}}]}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
BLOCK_EVENTS = "content_block_start (content_block_delta )*content_block_stop "
EVENT_ORDER = f"message_start ({BLOCK_EVENTS})*message_delta message_stop"


def call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def nested(levels):
    return '{"a": ' * levels + "1" + "}" * levels


def assert_no_unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        assert not value.model_extra
        assert_no_unknown_fields(list(vars(value).values()))
    elif isinstance(value, list):
        for each in value:
            assert_no_unknown_fields(each)


def validated_events(api, request):
    """Returns a stream's events without pings, after checking their types, names and order."""
    with api.client.messages.with_streaming_response.create(**request, stream=True) as response:
        *texts, rest = response.text().split("\n\n")
    assert not rest
    events = []
    for text in texts:
        name, data = re.fullmatch("event: (.*)\ndata: (.*)", text).groups()
        assert json.loads(data)["type"] == name
        events += [EVENT.validate_json(data, strict=True)] if name != "ping" else []
    assert_no_unknown_fields(events)
    assert re.fullmatch(EVENT_ORDER, " ".join(event.type for event in events))
    return events


def without_ids(message):
    fields = message.model_dump(exclude_none=True, exclude={"id"})
    return fields | {"content": [block | {"id": None} for block in fields["content"]]}


def summary(block):
    return block.type, getattr(block, {"tool_use": "input"}.get(block.type, block.type))


FAILED = "schema_enforcement_failed"
ANSWERS = {
    "text": ("100% 日本", {}, [("text", "100% 日本")], "end_turn"),
    "nothing": ("", {}, [], "end_turn"),
    "no tokens": ("ok", {"max_tokens": 0}, [], "max_tokens"),
    "token limit": ("zzzz", {"max_tokens": 2}, [("text", "zz")], "max_tokens"),
    "stop sequence": ("one;two", {"stop_sequences": [";"]}, [("text", "one")], "stop_sequence"),
    "thinking": ("<think>hm</think>ok", {}, [("thinking", "hm"), ("text", "ok")], "end_turn"),
    "cut thinking": ("<think>zzzz", {"max_tokens": 3}, [("thinking", "zz")], "max_tokens"),
    "omitted thinking": (
        "<think>hm</think>ok",
        {"thinking": {"type": "adaptive", "display": "omitted"}},
        [("thinking", ""), ("text", "ok")],
        "end_turn",
    ),
    "calls": (
        "<think>hm</think>So" + call('{"x": [1.5, "é\\n", null]}') + call("{}"),
        TOOLS,
        [("thinking", "hm"), ("text", "So"), ("tool_use", {"x": [1.5, "é\n", None]}), ("tool_use", {})],
        "tool_use",
    ),
    "raw newline": (call('{"x": "a\nb"}'), TOOLS, [("tool_use", {"x": "a\nb"})], "tool_use"),
    "cut call": (
        call('{"x": 1, "y": "' + "z" * 99 + '"}'),
        TOOLS | {"max_tokens": 80},
        [("tool_use", {"x": 1})],
        "max_tokens",
    ),
    "invalid call": (
        call('{"x": 1, "y": True}') + call("{}"),
        TOOLS,
        [("tool_use", {"x": 1}), ("tool_use", {})],
        FAILED,
    ),
    "lone surrogate": (call('{"x": "\\ud800 and more text"}'), TOOLS, [("tool_use", {})], FAILED),
    "deepest call": (
        call(nested(MAX_INPUT_NESTING)),
        TOOLS,
        [("tool_use", json.loads(nested(MAX_INPUT_NESTING)))],
        "tool_use",
    ),
}


@pytest.mark.parametrize(("script", "fields", "content", "stop_reason"), ANSWERS.values(), ids=ANSWERS)
def test_a_reply_equals_its_stream_and_is_accepted_back(api, script, fields, content, stop_reason):
    api.say(script)
    request = REQUEST | fields
    raw = api.client.messages.with_raw_response.create(**request)
    reply = Message.model_validate_json(raw.http_response.text, strict=True)
    assert_no_unknown_fields(reply)
    assert (list(map(summary, reply.content)), reply.stop_reason) == (content, stop_reason)
    assert reply.stop_sequence == (";" if stop_reason == "stop_sequence" else None)
    assert all(block.signature for block in reply.content if block.type == "thinking")

    with api.client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed) == without_ids(reply)

    events = validated_events(api, request)
    first_call = next((i for i, block in enumerate(reply.content) if block.type == "tool_use"), None)
    deltas = [
        each.delta for each in events if each.type == "content_block_delta" and each.index == first_call
    ]
    if deltas and stop_reason != "tool_use":
        with pytest.raises(json.JSONDecodeError):
            json.loads("".join(delta.partial_json for delta in deltas))

    for blocks in (streamed.content, streamed.model_dump()["content"]):
        history = [*HI, {"role": "assistant", "content": blocks}, *HI]
        assert api.client.messages.count_tokens(model="m", messages=history).input_tokens


def test_omitted_reasoning_returns_to_the_prompt_through_its_signature(api):
    api.say("<think>my plan</think>" + call("{}"))
    request = REQUEST | TOOLS | {"thinking": {"type": "adaptive", "display": "omitted"}}
    reply = api.client.messages.create(**request)
    result = {"type": "tool_result", "tool_use_id": reply.content[1].id, "content": "done"}
    history = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    api.client.messages.create(**request | {"messages": history})
    assert "my plan" in api.prompt()


def test_usage_counts_cached_tokens_apart(api):
    api.say("<think>z</think>z")
    api.engine.cached_tokens = 16
    usage = api.client.messages.create(**REQUEST).usage
    first = validated_events(api, REQUEST)[0].message.usage
    for each in (usage, first):
        assert (each.input_tokens, each.cache_read_input_tokens) == (
            len(api.engine.submits[0].prompt) - 16,
            16,
        )
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (5, 3)


def test_a_token_limit_beyond_the_context_shrinks(api):
    api.engine.script = api.encode("z")
    messages = [{"role": "user", "content": "z" * 4000}]
    reply = api.client.messages.create(**REQUEST | {"messages": messages, "max_tokens": 8000})
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens == 4096


def test_arguments_stream_as_they_come_and_a_later_failure_is_an_error_event(api):
    api.engine.script = None
    with api.router.begin(
        "/v1/messages", REQUEST | TOOLS | {"stream": True}, {"x-api-key": "user"}
    ) as pending:
        submit = next_submit(api.engine)
        api.engine.emit(submit, *api.encode('<tool_call>\n{"name": "f", "arguments": {"x": "Ω'))
        while "Ω" not in (line := pending.response.readline().decode()):
            assert line
        api.engine.fail(submit, 400, "the grammar is too complex")
        name, data = pending.response.read().decode().strip().split("\n")
    error = {"type": "invalid_request_error", "message": "the grammar is too complex"}
    assert (name, json.loads(data.removeprefix("data: "))) == (
        "event: error",
        {"type": "error", "error": error},
    )


def test_workers_take_the_bootstrap_fields(api):
    handoff = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": 7}
    replies = []
    for worker in (api.prefill, api.decode):
        with anthropic.Anthropic(base_url=worker.url, api_key="none", max_retries=0) as client:
            replies.append(client.messages.create(**REQUEST, extra_body=handoff))
        assert worker.engine.submits[0].handoff.room == 7
    assert (replies[0].usage.output_tokens, replies[0].stop_reason) == (1, "max_tokens")
    assert replies[1].content[0].text == "ok"


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    JSON_VALUES,
    st.booleans(),
    st.randoms(use_true_random=False),
    st.sampled_from(["", "", *'{}[]",:\\-e.0 x']),
)
def test_tool_input_passes_on_only_what_the_clients_parser_reads(value, is_ascii, rng, inserted):
    text = json.dumps({"k": value}, ensure_ascii=is_ascii)
    position = rng.randint(1, len(text))
    text = text[:position] + inserted + text[position:]
    whole, by_character, sent = ToolInput(), ToolInput(), ""
    for character in text:
        sent += by_character.add(character)
        assert jiter.from_json(sent.encode(), partial_mode=True) == json.loads(by_character.object_json())
    assert (whole.add(text), whole.is_valid) == (sent, by_character.is_valid)
    try:
        expected = jiter.from_json(text.encode())
        json.dumps(expected, allow_nan=False)
    except ValueError:
        assert not whole.is_valid
    else:
        assert json.loads(sent + whole.finish()) == json.loads(whole.object_json()) == expected
