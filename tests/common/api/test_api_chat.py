"""Chat templates, reasoning, tool calls and structured output, from HTTP to the engine and back."""

import json

import pytest

from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ask, assert_error

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'


def chat(front, script, stream=False, thinking="off", **fields):
    front.engine.script = front.encode(script + "<|end|>")
    body = {"messages": HELLO, "chat_template_kwargs": {"thinking": thinking}} | fields
    reply = ask(front.router, CHAT, body, stream)
    return reply["choices"][0] | {
        "reasoning_tokens": reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("<think>hm</think>ok", {"thinking": "free"}, ("hm", "ok", [], "stop", 4)),
        ("ok", {"thinking": "free"}, ("", "ok", [], "stop", 0)),
        ("</think>ok", {"thinking": "on"}, ("", "ok", [], "stop", 1)),
        ("hmmm", {"thinking": "on", "max_tokens": 2, "stream_reasoning": False}, ("hm", "", [], "length", 2)),
        (
            "hm</think>ok",
            {"thinking": "on", "separate_reasoning": False},
            ("", "hm</think>ok", [], "stop", 3),
        ),
        (f"So {CALL}\n{CALL}", {"tools": TOOLS}, ("", "So", [["f", '{"x": 1}']] * 2, "tool_calls", 0)),
        (
            f"hm</think>{CALL}",
            {"tools": TOOLS, "thinking": "on"},
            ("hm", "", [["f", '{"x": 1}']], "tool_calls", 3),
        ),
        (CALL, {"tools": TOOLS, "max_tokens": 33}, ("", "", [["f", '{"x"']], "length", 0)),
        ("plain", {"tools": TOOLS}, ("", "plain", [], "stop", 0)),
        (CALL, {"tools": TOOLS, "tool_choice": "none"}, ("", CALL[11:-12], [], "stop", 0)),
    ],
)
def test_reasoning_and_tool_calls_are_separated_from_the_content(front, stream, script, fields, expected):
    choice = chat(front, script, stream, **fields)
    assert (
        tuple(map(choice.get, ("reasoning", "text", "calls", "finish_reason", "reasoning_tokens")))
        == expected
    )


@pytest.mark.parametrize(("streams", "pieces"), [(True, ["h", "m"]), (False, ["hm"])])
def test_reasoning_can_be_held_back_until_it_is_complete(front, streams, pieces):
    front.engine.script = front.encode("hm</think>ok<|end|>")
    body = {"messages": HELLO, "chat_template_kwargs": {"thinking": "on"}, "stream_reasoning": streams}
    deltas = [chunk["choices"][0]["delta"] for chunk in front.router.stream(CHAT, body)]
    assert [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta] == pieces


def test_tools_and_their_history_reach_the_template(front):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x":1.0}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "7"}]},
    ]
    history = (
        '<|start|>assistant\n<tool_call>{"name": "f", "arguments": {"x": 1.0}}</tool_call><|end|>\n'
        "<|start|>toolc1\n7<|end|>\n<|start|>assistant\n<think></think>"
    )
    named = {"type": "function", "function": {"name": "g"}}
    for choice, offered, is_forced in (
        ("auto", "f;g;", 0),
        ("none", "", 0),
        ("required", "f;g;", 1),
        (named, "g;", 1),
    ):
        chat(front, "", messages=messages, tools=TOOLS, tool_choice=choice)
        assert front.engine.submits[-1].prompt == front.encode(offered + history)
        assert bool(front.engine.submits[-1].sampling.grammar) == is_forced


def test_continuing_the_final_message(front):
    messages = [*HELLO, {"role": "assistant", "content": "<think>Well"}]
    choice = chat(front, "!</think>ok", messages=messages, continue_final_message=True)
    assert front.engine.submits[0].prompt == front.encode(
        "<|start|>user\nHi<|end|>\n<|start|>assistant\n<think>Well"
    )
    assert (choice["reasoning"], choice["text"]) == ("!", "ok")


def test_the_flags_choose_the_parsers(start_front):
    with start_front(tool_call_parser="llama3", reasoning_parser="deepseek-r1") as front:
        choice = chat(front, 'hm</think>{"name": "g", "parameters": {}}', thinking="free", tools=TOOLS)
        assert (choice["reasoning"], choice["calls"]) == ("hm", [["g", "{}"]])
    with start_front(context_length=1024, chat_template="{{ messages[0].content }}") as front:
        assert chat(front, "<think>hm</think>")["text"] == "hm"
        assert chat(front, CALL, tools=TOOLS)["calls"] == [["f", '{"x": 1}']]
    with start_front(tool_call_parser="none") as front:
        result = front.router.post(CHAT, {"messages": HELLO, "tools": TOOLS})
        assert_error(result, 400, "--tool-call-parser", "tools")
        assert chat(front, CALL, tools=TOOLS, tool_choice="required")["calls"] == [["f", '{"x": 1}']]


def test_every_spelling_of_a_schema_makes_the_same_grammar(front):
    schema = {"type": "object", "properties": {"unusual": {"type": "integer", "default": None}}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}
    for route, body in (
        (CHAT, {"messages": HELLO, "max_tokens": 1, "response_format": wrapped}),
        (COMPLETIONS, {"prompt": "a", "json_schema": json.dumps(schema)}),
        (GENERATE, {"text": "a", "sampling_params": {"json_schema": schema, "max_new_tokens": 1}}),
    ):
        ask(front.router, route, body)
    [grammar] = {submit.sampling.grammar for submit in front.engine.submits}
    assert "unusual" in grammar


def test_a_structural_tag_keeps_its_special_tokens_in_the_text(front):
    structure = {"begin": "<tool_call>", "schema": {}, "end": "</tool_call>"}
    wanted = {"type": "structural_tag", "structures": [structure], "triggers": ["<tool_call>"]}
    assert (
        chat(front, "<tool_call>1</tool_call>", response_format=wanted)["text"] == "<tool_call>1</tool_call>"
    )


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"tool_choice": "required"}, "at least one tool", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "h"}}}, "'h'", "tool_choice"),
        ({"tools": [{"type": "function"}]}, "required", "tools[0].function"),
        ({"tools": [{"type": "web_search"}]}, "web_search", "tools[0].type"),
        ({"regex": "("}, "invalid", "regex"),
        ({"ebnf": "nonsense"}, "invalid", "ebnf"),
        ({"json_schema": '{"type": "nothing"}'}, "invalid", "json_schema"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "give one", "regex"),
        ({"response_format": {"type": "json_schema"}}, "required", "response_format.json_schema"),
        (
            {"chat_template_kwargs": {"chat_template": "x"}},
            "not supported",
            "chat_template_kwargs.chat_template",
        ),
        ({"chat_template_kwargs": dict.fromkeys(map(str, range(1025)), 0)}, "1024", "chat_template_kwargs"),
        ({"top_logprobs": 1}, "needs `logprobs`", "top_logprobs"),
    ],
)
def test_invalid_requests_are_refused(front, fields, cause, param):
    assert_error(front.router.post(CHAT, {"messages": HELLO, "stream": True} | fields), 400, cause, param)
