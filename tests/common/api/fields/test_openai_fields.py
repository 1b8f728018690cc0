"""What OpenAI's schema allows in a request, and what clients and gateways add to it."""

import openai
import pytest

from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ask, assert_error, body_of
from twostroke.common.api.conversation.messages import Message, ToolCall, ToolChoice
from twostroke.common.api.http.body import parse
from twostroke.common.api.http.json_encoding import to_json
from twostroke.common.api.openai.chat import ChatBody

USER = {"role": "user", "content": "Hi"}
HELLO = {"messages": [USER], "max_tokens": 2}
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
FUNCTION = {"name": "f", "arguments": '{"x": 1}'}


def conversation_of(**fields):
    return parse(to_json(HELLO | fields), ChatBody).conversation()


def prompt_of(servers, **fields):
    ask(servers.router, CHAT, HELLO | fields)
    return servers.tokenizer.decode(servers.engine.submits[-1].prompt)


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_bookkeeping_changes_no_prompt(servers):
    def fields(extra, **message):
        call = {"id": "call_1", "type": "function", "function": FUNCTION | extra} | extra
        return {
            "tools": [TOOLS[0] | extra],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi"} | extra]} | extra,
                {"role": "assistant", "content": None, "tool_calls": [call]} | extra | message,
                {"role": "tool", "content": "7", "tool_call_id": "call_1"} | extra,
            ],
        }

    extra = CACHED | {
        "provider_specific_fields": {"refusal": None},
        "extra_content": {"google": {"thought_signature": "c2ln"}},
        "prompt_cache_breakpoint": {"mode": "explicit"},
        "providerOptions": {"a": {"b": 1}},
        "index": 0,
    }
    citation = {"type": "url_citation", "url_citation": {"title": "a"}}
    message = {"id": "msg_1", "annotations": [citation], "audio": None, "images": [], "phase": "commentary"}
    assert prompt_of(servers, **fields(extra, **message)) == prompt_of(servers, **fields({}))


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "hm"},
        {"reasoning_content": "hm", "reasoning": "hm"},
        {"reasoning_content": "", "reasoning_text": "hm"},
        {"thinking": "hm"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "hm", "signature": "c2ln"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": each, "index": 0} for each in "hm"]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "eA"}, {"summary": "hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, "ok"]},
        {"content": [{"type": "reasoning", "text": "hm"}, {"type": "output_text", "text": "ok"}]},
        {"content": [{"type": "redacted_thinking", "data": "eA"}, {"text": "ok"}], "reasoning": "hm"},
    ],
)
def test_each_clients_name_for_reasoning_is_read(fields):
    messages = conversation_of(messages=[{"role": "assistant", "content": "ok"} | fields]).messages
    assert messages == [Message("assistant", "ok", "hm", [])]


def test_every_kind_of_text_message_reaches_the_prompt(servers):
    custom = {"id": "c", "type": "custom", "custom": {"name": "shell", "input": "ls -l"}}
    history = [
        {"role": "developer", "content": []},
        USER,
        {"role": "assistant", "refusal": "Never"},
        USER,
        {"role": "assistant", "content": ["Sorry", {"type": "refusal", "refusal": "Not that"}]},
        USER,
        {"role": "assistant", "function_call": FUNCTION},
        {"role": "function", "name": "f", "content": None},
        {"role": "assistant", "content": [], "tool_calls": [custom]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "two files"}]},
    ]
    assert conversation_of(messages=history).messages[6:9] == [
        Message("assistant", calls=[ToolCall("f", '{"x": 1}', "call_6")]),
        Message("tool", calls=[], call_id="call_6", name="f"),
        Message("assistant", calls=[ToolCall("shell", {"input": "ls -l"}, "c")]),
    ]
    prompt = prompt_of(servers, messages=history)
    assert all(text in prompt for text in ("Never", "Sorry\nNot that", '"x": 1', "ls -l", "two files"))


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_clients_dump_of_a_reply_is_accepted_back(servers, stream):
    script = 'hm</think><tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|end|>'
    servers.engine.script = servers.tokenizer.encode(script)
    body = {"model": "tiny", "tools": TOOLS, "extra_body": {"chat_template_kwargs": {"thinking": "on"}}}
    with openai.OpenAI(base_url=f"{servers.router.url}/v1", api_key="none", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(messages=[USER], **body) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(messages=[USER], **body)
    message = reply.choices[0].message.model_dump()
    assert message["reasoning"] == message["reasoning_content"] == "hm"
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "7"}
    assert '"x": 1' in prompt_of(servers, messages=[USER, message, result], tools=TOOLS)


SERVED = {
    "frequency_penalty": 1,
    "logit_bias": {"65": 1},
    "max_tokens": 2,
    "model": "tiny",
    "n": 1,
    "presence_penalty": 1,
    "seed": 1,
    "stop": ["", "z"],
    "stream_options": {"include_obfuscation": True},
    "temperature": 2,
    "top_p": 0,
    "user": "u",
}
SERVED_IN_CHAT = SERVED | {
    "logprobs": True,
    "max_completion_tokens": 2,
    "messages": [USER],
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "aa"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "low",
    "response_format": {"type": "text"},
    "safety_identifier": "s",
    "service_tier": "flex",
    "store": True,
    "tool_choice": "auto",
    "tools": TOOLS,
    "top_logprobs": 1,
    "verbosity": "low",
}
REFUSED_IN_CHAT = {
    "audio": {"format": "wav", "voice": "ash"},
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "moderation": {"model": "m"},
    "web_search_options": {},
}


@pytest.mark.parametrize(
    ("route", "served", "refused"),
    [
        (CHAT, SERVED_IN_CHAT, REFUSED_IN_CHAT),
        (
            COMPLETIONS,
            SERVED | {"prompt": "a", "best_of": 1, "echo": False, "logprobs": 1},
            {"suffix": "x"},
        ),
    ],
)
def test_each_field_of_the_openai_client_is_served_or_refused_by_name(servers, route, served, refused):
    assert ask(servers.router, route, served)["choices"][0]["text"] == "aa"
    for name, value in refused.items():
        assert_error(servers.router.post(route, served | {name: value}), 400, "not supported", name)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [USER | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [USER | {"content": [{"type": "file", "file": {}}]}]}, "messages[0].content[0].type"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "custom", "custom": {"name": "f"}}}, "tool_choice.type"),
        ({"reasoning": {"context": "all_turns"}}, "reasoning.context"),
    ],
)
def test_an_unsupported_field_within_another_is_refused_by_name(servers, fields, param):
    assert_error(servers.router.post(CHAT, HELLO | fields), 400, "not supported", param)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, GENERATE])
@pytest.mark.parametrize("stop", ["", [""], ["", "c"]])
def test_an_empty_stop_string_stops_nothing_and_top_p_of_0_keeps_one_token(servers, route, stop):
    servers.engine.script = servers.tokenizer.encode("abc")
    [choice] = ask(servers.router, route, body_of(route, prompt="a", max_tokens=4, stop=stop, top_p=0))[
        "choices"
    ]
    assert choice["text"] == ("ab" if "c" in stop else "abca")
    assert servers.engine.submits[0].sampling.top_k == 1


def test_completion_logprobs_of_0_list_each_token_itself(servers):
    body = {"prompt": "bc", "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = ask(servers.router, COMPLETIONS, body)["choices"]
    assert choice["logprobs"]["top_logprobs"] == [None, {"c": -66}, {"a": -64}]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_restrict_the_calls_and_keep_the_prompt(servers, mode):
    assert conversation_of(tool_choice=allowed(mode, "g")).tool_choice == ToolChoice(mode, ["g"])
    assert prompt_of(servers, tools=TOOLS, tool_choice=allowed(mode, "g")) == prompt_of(servers, tools=TOOLS)
    assert [each.sampling.grammar is None for each in servers.engine.submits] == [False, True]
    result = servers.router.post(CHAT, HELLO | {"tools": TOOLS, "tool_choice": allowed(mode, "h")})
    assert_error(result, 400, "no tool is named 'h'", "tool_choice")


def test_an_empty_list_of_allowed_tools_allows_no_call(servers):
    assert conversation_of(tool_choice=allowed("auto")).tool_choice.mode == "none"
    result = servers.router.post(CHAT, HELLO | {"tools": TOOLS, "tool_choice": allowed("required")})
    assert_error(result, 400, "is empty", "tool_choice.allowed_tools.tools")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning": {"effort": "high"}}, {"thinking": None, "reasoning_effort": "high"}),
        ({"reasoning": {"enabled": False}}, {"thinking": False}),
        ({"thinking": {"type": "enabled"}, "reasoning": {}}, {"thinking": True}),
        ({"verbosity": "low"}, {"template_variables": {"verbosity": "low"}}),
        ({"messages": [USER, {"role": "assistant", "content": "A", "prefix": True}]}, {"continues": True}),
    ],
)
def test_other_providers_options_reach_the_conversation(fields, expected):
    conversation = conversation_of(**fields)
    assert {name: getattr(conversation, name) for name in expected} == expected
