"""`/v1/responses` gives chat's prompt and answer, in objects and events that the `openai` client accepts."""

import openai
import pydantic
import pytest

from support.servers.fake_servers import next_submit
from support.servers.replies import CHAT, assert_error
from support.servers.responses import RESPONSES, create, read_events, stream_events, text_of

A, B = 64, 65  # the tokens of "ab"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
TOOL = {"type": "function", **FUNCTION}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
OTHER_TOOL = {"type": "function", "name": "clock"}
ARGUMENTS = '{"city": "Oslo"}'
CALL = f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS}}}</tool_call>'
HI = {"role": "user", "content": "Hi"}


class Place(pydantic.BaseModel):
    city: str


def outline(response):
    return [(item["type"], item["status"], text_of(item)) for item in response["output"]]


def chat_submit(pair, **body):
    """Returns what the engine is asked for by a chat request."""
    status, reply = pair.fronts["router"].post(CHAT, body)
    assert status == 200, reply
    return pair.engine.submits[-1]


def test_reasoning_text_and_calls_are_items_with_usage(pair, server, stream):
    pair.say(f"<think>Why é?</think>100% sure.{CALL}{CALL}")
    pair.engine.cached_tokens = 16
    response = create(server, {"input": "Hi", "tools": [TOOL], "metadata": {"a": "%s"}}, stream)
    assert outline(response) == [
        ("reasoning", "completed", "Why é?"),
        ("message", "completed", "100% sure."),
        *[("function_call", "completed", ARGUMENTS)] * 2,
    ]
    assert len({item["id"] for item in response["output"]}) == 4
    assert (response["status"], response["metadata"]) == ("completed", {"a": "%s"})
    assert response["tools"] == [TOOL | {"strict": False}]
    usage, reasoning = response["usage"], pair.encode("<think>Why é?</think>", add_special_tokens=False)
    assert (usage["input_tokens"], usage["output_tokens"]) == (
        len(pair.last_prompt()),
        len(pair.engine.script),
    )
    assert usage["input_tokens_details"]["cached_tokens"] == 16
    assert usage["output_tokens_details"] == {"reasoning_tokens": len(reasoning)}


def test_a_message_streams_in_openais_order(pair, router):
    pair.say("ab")
    assert [event["type"].removeprefix("response.") for event in stream_events(router, {"input": "Hi"})] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * (len(pair.engine.script) - 1),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_a_model_without_parsers_streams_plain_text(start_pair):
    with start_pair(reasoning_parser="none") as pair:
        pair.say('é "%d" 日本')
        response = create(pair.decode, {"input": "Hi"}, stream=True)
    assert outline(response) == [("message", "completed", 'é "%d" 日本')]


@pytest.mark.parametrize(
    ("said", "num_cut", "expected"),
    [
        ("", 0, [("message", "completed", "")]),
        ("<think>a</think>", 0, [("reasoning", "completed", "a"), ("message", "completed", "")]),
        ("<think>a</think>", 2, [("reasoning", "incomplete", "a")]),
        ("a", 1, [("message", "incomplete", "a")]),
        (CALL.replace('Oslo"}}', "O"), 2, [("function_call", "incomplete", '{"city": "O')]),
    ],
)
def test_empty_and_cut_answers_are_valid_and_are_accepted_back(pair, router, stream, said, num_cut, expected):
    pair.say(said)
    limit = len(pair.engine.script) - num_cut
    response = create(router, {"input": "Hi", "tools": [TOOL], "max_output_tokens": limit}, stream)
    assert outline(response) == expected
    assert response["status"] == ("incomplete" if num_cut else "completed")
    assert response["incomplete_details"] == ({"reason": "max_output_tokens"} if num_cut else None)
    create(router, {"input": [HI, *response["output"], HI]})


def test_a_conversation_has_the_same_prompt_as_in_chat(pair, server):
    def call(number):
        return {"type": "function_call", "call_id": f"c{number}", "name": "weather", "arguments": ARGUMENTS}

    def chat_call(number):
        return {"id": f"c{number}", "function": {"name": "weather", "arguments": ARGUMENTS}}

    parts = [{"type": "input_text", "text": "One"}, {"type": "text", "text": "Two"}]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": parts, "status": None},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "phase": "commentary", "content": [{"type": "output_text", "text": "Wait."}]},
        *map(call, (1, 2)),
        {"type": "function_call_output", "call_id": "c1", "output": "Sun"},
        {"type": "function_call_output", "call_id": "c2", "output": parts},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "content": "Yes."},
        HI,
    ]
    messages = [
        {"role": "system", "content": "Help."},
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait."}
        | {"tool_calls": list(map(chat_call, (1, 2)))},
        {"role": "tool", "tool_call_id": "c1", "content": "Sun"},
        {"role": "tool", "tool_call_id": "c2", "content": "One\nTwo"},
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "content": "Yes."},
        HI,
    ]
    expected = chat_submit(pair, messages=messages, tools=[CHAT_TOOL], reasoning_effort="low")
    body = {"instructions": "Help.", "input": items, "tools": [TOOL], "reasoning": {"effort": "low"}}
    create(server, body)
    assert pair.last_prompt() == expected.prompt
    assert pair.engine.submits[-1].sampling.grammar is None  # a tool without `strict` is not strict
    count = server.post(f"{RESPONSES}/input_tokens", body)
    assert count == (200, {"object": "response.input_tokens", "input_tokens": len(expected.prompt)})


def test_encrypted_content_alone_carries_the_reasoning_back(pair, server, stream):
    pair.say("<think>Why é?</think>So.")
    body = {"input": "Hi", "store": False, "include": ["reasoning.encrypted_content"]}
    reasoning, message = create(server, body, stream)["output"]
    stripped = {"type": "reasoning", "summary": [], "content": None} | {
        "encrypted_content": reasoning["encrypted_content"]
    }
    create(server, body | {"input": [HI, stripped, message]})
    prompt = pair.last_prompt()
    reply = {"role": "assistant", "reasoning_content": "Why é?", "content": "So."}
    assert prompt == chat_submit(pair, messages=[HI, reply]).prompt


def test_the_clients_helpers_parse_answers_and_their_output_is_accepted_back(pair, server, client_of):
    client, question = client_of(server), {"model": "tiny", "input": "Hi"}
    pair.say(f"<think>Hm</think>{ARGUMENTS}")
    parsed = client.responses.parse(**question, text_format=Place)
    assert parsed.output_parsed == Place(city="Oslo")
    assert "city" in pair.engine.submits[-1].sampling.grammar

    pair.say(f"<think>Hm</think>Wait.{CALL}")
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with client.responses.stream(**question, tools=tools) as events:
        streamed = events.get_final_response()
    assert streamed.output[-1].parsed_arguments == Place(city="Oslo")

    output = [*parsed.output, *streamed.output]
    client.responses.create(model="tiny", input=[HI, *output])
    create(server, {"input": [HI, *(item.model_dump(mode="json", warnings=False) for item in output)]})
    assert pair.engine.submits[-1].prompt == pair.engine.submits[-2].prompt


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        (
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "p", "schema": SCHEMA, "strict": True}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
        ),
        ({"text": {"verbosity": "low"}}, {"verbosity": "low"}),
        ({"temperature": 0.5, "top_p": 0.9, "top_k": 3}, {"temperature": 0.5, "top_p": 0.9, "top_k": 3}),
    ],
)
def test_options_reach_the_engine_as_in_chat(pair, router, fields, chat_fields):
    create(router, {"input": "Hi", "tools": [TOOL], "seed": 1} | fields)
    submit = pair.engine.submits[-1]
    expected = chat_submit(pair, messages=[HI], tools=[CHAT_TOOL], seed=1, **chat_fields)
    assert (submit.prompt, submit.sampling) == (expected.prompt, expected.sampling)


def test_allowed_tools_narrow_the_grammar_and_keep_the_prompt(pair, router):
    body = {"input": "Hi", "tools": [TOOL, OTHER_TOOL]}
    create(router, body)
    choice = {"type": "allowed_tools", "mode": "required", "tools": [OTHER_TOOL]}
    assert create(router, body | {"tool_choice": choice})["tool_choice"] == choice
    free, narrowed = pair.engine.submits
    assert narrowed.prompt == free.prompt
    assert "clock" in narrowed.sampling.grammar
    assert "weather" not in narrowed.sampling.grammar


def test_a_schemas_numbers_are_not_rounded(pair, router):
    schema = '{"type": "number", "minimum": 0.1234567890123456789012, "maximum": 0.1234567890123456789012}'
    body = f'{{"input": "Hi", "text": {{"format": {{"type": "json_schema", "schema": {schema}}}}}}}'
    with router.begin(RESPONSES, body.encode()) as request:
        assert b'"minimum":0.1234567890123456789012' in request.response.read()


def test_a_function_in_a_namespace_is_called_under_both_names(pair, router):
    pair.say(CALL.replace("weather", "maps.weather"))
    tools = [{"type": "namespace", "name": "maps", "description": "Places.", "tools": [TOOL]}]
    (call,) = create(router, {"input": "Hi", "tools": tools})["output"]
    assert (call["namespace"], call["name"]) == ("maps", "weather")
    create(router, {"input": [HI, call], "tools": tools})
    function = FUNCTION | {"name": "maps.weather", "description": "Places.\n\nLooks it up."}
    chat_call = {"id": call["call_id"], "function": {"name": "maps.weather", "arguments": ARGUMENTS}}
    messages = [HI, {"role": "assistant", "tool_calls": [chat_call]}]
    assert pair.last_prompt() == chat_submit(pair, messages=messages, tools=[{"function": function}]).prompt


def test_logprobs_are_those_of_the_messages_own_tokens(pair, server, stream):
    pair.say(f"<think>a</think>ab{CALL}")
    body = {"input": "Hi", "tools": [TOOL], "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    logprobs = create(server, body, stream)["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs) == "ab"
    assert [-entry["logprob"] for entry in logprobs] == pair.encode("ab", add_special_tokens=False)
    assert [each["token"] for each in logprobs[0]["top_logprobs"]] == ["a", "b"]


def test_many_logprobs_are_encoded_in_slices_and_are_not_stored(pair, server, stream):
    pair.engine.script = [A, B]
    response = create(server, {"input": "Hi", "top_logprobs": 100, "max_output_tokens": 24}, stream)
    (part,) = response["output"][0]["content"]
    assert [len(entry["top_logprobs"]) for entry in part["logprobs"]] == [100] * 24
    part["logprobs"] = []
    assert server.call("GET", f"{RESPONSES}/{response['id']}") == (200, response)


def test_a_large_request_is_repeated_whole_in_the_response(server, stream):
    metadata = {"note": "é" * 2**17}
    response = create(server, {"input": "Hi", "metadata": metadata}, stream)
    assert (response["metadata"], outline(response)) == (metadata, [("message", "completed", "Hello")])


def test_fields_that_agents_send_and_that_change_nothing_are_accepted(pair, router):
    create(router, {"input": "Hi"})
    extras = {
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "reasoning": {"summary": "auto"},
        "client_metadata": {"installation": "1"},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "implicit"},
        "stream_options": {"include_obfuscation": False},
        "service_tier": "auto",
        "max_tool_calls": 3,
        "background": False,
        "user": "u",
        "n": 1,
    }
    response = create(router, {"input": "Hi"} | extras)
    assert (response["prompt_cache_key"], response["reasoning"]["summary"]) == ("k", "auto")
    assert pair.engine.submits[0].prompt == pair.engine.submits[1].prompt


def with_part(kind):
    return {"input": [{"role": "user", "content": [{"type": kind}]}]}


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"tools": [TOOL, {"type": "web_search"}]}, '"web_search", which is not supported', "tools[1].type"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, '"custom"', "tools[0].type"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "not supported", "tools[0].defer_loading"),
        ({"tools": [TOOL | {"name": "a b"}]}, "a name has", "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, '"file_search"', "tool_choice.type"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "no tool is named 'f'", "tool_choice"),
        (with_part("input_audio"), '"input_audio"', "input[0].content[0].type"),
        (with_part("input_file"), '"input_file"', "input[0].content[0].type"),
        ({"input": [{"type": "web_search_call"}]}, '"web_search_call"', "input[0].type"),
        (
            {"input": [HI, {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}]},
            "cannot be read",
            "input[1].encrypted_content",
        ),
        ({"input": []}, "is required", "input"),
        ({"input": 3}, "is invalid", "input"),
        ({"background": True}, "except as false", "background"),
        ({"conversation": "conv_1"}, "not supported", "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "not supported", "prompt"),
        ({"n": 2}, "except as 1", "n"),
        ({"max_output_tokens": 0}, ">= 1", "max_output_tokens"),
        ({"max_output_tokens": 2**17}, "exceed the context length", "max_output_tokens"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "both constrain", "regex"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, cause, param):
    assert_error(server.post(RESPONSES, {"input": "Hi"} | fields), 400, cause, param)


def test_auto_truncation_drops_the_oldest_turns_and_then_the_oldest_replies(start_pair):
    def user(text):
        return {"role": "user", "content": text}

    def step(text):
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": text}]

    long, answer = "日" * 120, {"role": "assistant", "content": "Yes"}
    with start_pair(context_length=600) as pair:
        pair.say("Hello")

        def prompt(items, **fields):
            create(pair.decode, {"instructions": "Help.", "input": items, "max_output_tokens": 9} | fields)
            return pair.last_prompt()

        turns = [user(long), answer, user("a"), answer, user(long)]
        assert_error(pair.decode.post(RESPONSES, {"input": turns}), 400, "too long", "input")
        assert pair.decode.post(f"{RESPONSES}/input_tokens", {"input": turns})[1]["input_tokens"] > 600
        assert prompt(turns, truncation="auto") == prompt(turns[2:])
        assert prompt(turns[2:], truncation="auto") == prompt(turns[2:])
        loop = [user("a"), answer, user("b"), *step(long), *step(long)]
        assert prompt(loop, truncation="auto") == prompt([user("b"), *step(long)])
        too_long = {"input": [user("a"), answer, user(long * 2)], "truncation": "auto"}
        assert_error(pair.decode.post(RESPONSES, too_long), 400, "too long", "input")


def test_a_failure_in_mid_stream_is_an_error_event_and_a_failed_response(pair, server):
    pair.engine.script = None
    with server.begin(RESPONSES, {"input": "Hi", "stream": True}) as request:
        submit = next_submit(pair.engine)
        pair.engine.emit(submit, A)
        events = read_events(request.response)
        assert any(event.get("delta") == "a" for event in events)
        pair.engine.fail(submit, 400, "the grammar is stuck")
        error, failed = events
    assert "the grammar is stuck" in error["message"] == error["error"]["message"]
    response = failed["response"]
    assert (failed["type"], response["error"]["code"]) == ("response.failed", "invalid_prompt")
    assert outline(response) == [("message", "incomplete", "a")]
    assert server.call("GET", f"{RESPONSES}/{response['id']}")[0] == 404


@pytest.mark.parametrize("by_rid", [False, True])
def test_an_aborted_response_is_incomplete(pair, server, by_rid):
    pair.engine.script = None
    with server.begin(RESPONSES, {"input": "Hi", "stream": True, "rid": "mine"}) as request:
        pair.engine.emit(next_submit(pair.engine), A)
        events = read_events(request.response)
        rid = next(events)["response"]["id"]
        assert server.call("POST", "/abort_request", {"rid": "mine" if by_rid else rid})[0] == 200
        *_, last = events
    assert (last["type"], last["response"]["incomplete_details"]) == ("response.incomplete", None)
    assert outline(last["response"]) == [("message", "incomplete", "a")]
