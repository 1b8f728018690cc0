"""A Messages request gives the same prompt as the chat that it stands for, or is refused by name."""

import json
import re

import anthropic
import pytest
from llguidance import LLMatcher, LLTokenizer

from support.models.tiny_models import EOS
from support.servers.replies import CHAT
from twostroke.common.api.anthropic.body import CountTokensBody
from twostroke.common.api.http.body import parse

CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "f", "description": "Finds.", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "f", "description": "Finds.", "parameters": SCHEMA}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"city": "Bern"}}
CALL = {"id": "a", "function": {"name": "f", "arguments": '{"city": "Bern"}'}}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(value):
    return {"type": "text", "text": value}


def message(role):
    return lambda content, **fields: {"role": role, "content": content} | fields


user, assistant, system = map(message, ("user", "assistant", "system"))
HI = user("Hi")


def thought(value):
    return {"type": "thinking", "thinking": value, "signature": "from another server"}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "a", "content": content} | fields


def after_call(*blocks):
    return {"messages": [HI, assistant([USE]), user(list(blocks))]}


def chat_after_call(content, *more):
    reply = {"role": "tool", "tool_call_id": "a", "content": content}
    return {"messages": [HI, assistant(None, tool_calls=[CALL]), reply, *more]}


def create(api, **fields):
    """Sends the fields as they are, since the client's signature lacks those that it does not know."""
    return api.client.beta.messages.create(
        model="claude-haiku-5", max_tokens=50, messages=[HI], betas=["any-2030-01-01"], extra_body=fields
    )


SAME_PROMPTS = {
    "system text": ({"system": "Be brief."}, {"messages": [system("Be brief."), HI]}),
    "system blocks": (
        {"system": [text(BILLING), text("One.") | CACHED, text("Two.")]} | CACHED,
        {"messages": [system("One.\nTwo."), HI]},
    ),
    "only the billing header": ({"system": [text(BILLING)]}, {}),
    "joined billing header": ({"system": f"{BILLING}\nOne."}, {"messages": [system("One."), HI]}),
    "later system messages": (
        {
            "messages": [
                HI,
                system("Gone.", clear_at="next_user_message"),
                assistant("A"),
                HI,
                system([text("B")]),
            ]
        },
        {"messages": [HI, assistant("A"), HI, system("B")]},
    ),
    "tool loop": (
        {
            "tools": [TOOL | CACHED | {"type": "custom", "eager_input_streaming": True}],
            "messages": [
                HI,
                assistant(
                    [{"type": "redacted_thinking", "data": "x"}, thought("Hm."), text("So."), USE | CACHED]
                ),
                user([result([text("Sunny"), text("Warm")])]),
            ],
        },
        {
            "tools": [FUNCTION],
            "messages": [
                HI,
                assistant("So.", reasoning_content="Hm.", tool_calls=[CALL]),
                {"role": "tool", "tool_call_id": "a", "content": "Sunny\nWarm"},
            ],
        },
    ),
    "result and text": (after_call(result("Sunny"), text("And?")), chat_after_call("Sunny", user("And?"))),
    "empty result": (after_call(result(None)), chat_after_call("")),
    "is_error": (after_call(result("No city", is_error=True)), chat_after_call("Error: No city")),
    "failed status": (after_call(result("No city", status="failed")), chat_after_call("Error: No city")),
    "search result": (
        after_call(result([{"type": "search_result", "source": "s", "title": "t", "content": [text("A")]}])),
        chat_after_call("Title: t\nSource: s\nA"),
    ),
    "document": (
        {"messages": [user([{"type": "document", "title": "t", "source": {"type": "text", "data": "A"}}])]},
        {"messages": [user("Title: t\nA")]},
    ),
    "input examples": (
        {"tools": [TOOL | {"input_examples": [{"city": "Bern"}]}]},
        {
            "tools": [
                {"function": FUNCTION["function"] | {"description": 'Finds.\nExample input: {"city":"Bern"}'}}
            ]
        },
    ),
    "deferred tool": ({"tools": [TOOL, TOOL | {"name": "g", "defer_loading": True}]}, {"tools": [FUNCTION]}),
    "loaded tool": (
        after_call(result([{"type": "tool_reference", "tool_name": "g"}]))
        | {"tools": [TOOL | {"name": "g", "defer_loading": True}]},
        chat_after_call("The tool g is now available.")
        | {"tools": [{"function": FUNCTION["function"] | {"name": "g"}}]},
    ),
    "strict tool": (
        {"tools": [TOOL | {"strict": True}]},
        {"tools": [{"function": FUNCTION["function"] | {"strict": True}}]},
    ),
    "one call at most": (
        {"tools": [TOOL], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"tools": [FUNCTION], "parallel_tool_calls": False},
    ),
    "any tool": (
        {"tools": [TOOL], "tool_choice": {"type": "any"}},
        {"tools": [FUNCTION], "tool_choice": "required"},
    ),
    "named tool": (
        {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}},
        {"tools": [FUNCTION], "tool_choice": {"function": {"name": "f"}}},
    ),
    "no tool": (
        {"tools": [TOOL], "tool_choice": {"type": "none"}},
        {"tools": [FUNCTION], "tool_choice": "none"},
    ),
    "prefill": (
        {"messages": [HI, assistant("The answer is")]},
        {"messages": [HI, assistant("The answer is")], "continue_final_message": True},
    ),
    "empty prefill": ({"messages": [HI, assistant([])]}, {}),
    "thinking off": (
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    "what Claude Code sends": (
        {
            "max_tokens": 32_000,
            "thinking": {"type": "enabled", "budget_tokens": 31_999, "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "u"},
        },
        {"reasoning_effort": "high"},
    ),
    "structured output": (
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
    ),
    "older structured output": (
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
    ),
}


@pytest.mark.parametrize(("fields", "chat_fields"), SAME_PROMPTS.values(), ids=SAME_PROMPTS)
def test_the_prompt_and_the_grammar_are_those_of_chat_and_the_count_agrees(api, fields, chat_fields):
    usage = create(api, **fields).usage
    prompt = api.prompt()
    status, reply = api.router.call("POST", CHAT, {"messages": [HI]} | chat_fields, key="user")
    assert status == 200, reply
    assert prompt == api.prompt()
    ours, chats = api.engine.submits
    assert (ours.prompt, ours.sampling.grammar) == (chats.prompt, chats.sampling.grammar)
    count = api.client.messages.count_tokens(model="m", messages=[HI], extra_body=fields)
    assert count.input_tokens == usage.input_tokens == len(ours.prompt)


def test_sampling_fields_reach_the_engine(api):
    create(api, temperature=0.5, top_k=7, top_p=0.25, seed=3)
    sampling = api.engine.submits[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0.5, 7, 0.25, 3)
    assert sampling.max_new_tokens == 50


@pytest.mark.parametrize(
    ("answer", "fields", "is_allowed"),
    [
        ("<think>zzzz</think>\n\nzzzzzzzz<tool_call>z</tool_call>", {}, True),
        ("<think></think>z", {}, True),
        ("zzzzzzzz", {}, True),
        ("<think>zzzzz</think>z", {}, False),
        ("<think>zz</think><think>zzzzz</think>z", {}, False),
        ("<think>zzzz</think>a", {"regex": "a"}, True),
        ("<think>zzzzz</think>a", {"regex": "a"}, False),
        ("<think>zz</think>b", {"regex": "a"}, False),
    ],
)
def test_the_thinking_budget_binds(api, chat_tokenizer, answer, fields, is_allowed):
    create(api, thinking={"type": "enabled", "budget_tokens": 4}, **fields)
    tokenizer = LLTokenizer(f"{chat_tokenizer}/tokenizer.json", eos_token=EOS)
    matcher = LLMatcher(tokenizer, api.engine.submits[0].sampling.grammar, log_level=0)
    tokens = [*api.encode(answer), EOS]
    assert (
        all(matcher.compute_logit_bias()[each] and matcher.consume_token(each) for each in tokens)
        == is_allowed
    )


@pytest.mark.parametrize(("keep", "kept"), [("all", "ABC"), (None, "BC"), ({"type": "all"}, "ABC")])
def test_clearing_thinking_keeps_whole_turns(keep, kept):
    messages = [HI, assistant([thought("A"), text("a")]), HI]
    for name in "BC":
        messages += [assistant([thought(name), USE]), user([result("r")])]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    body = {"messages": messages, "context_management": {"edits": edits}}
    conversation = parse(json.dumps(body).encode(), CountTokensBody).conversation()
    assert "".join(each.reasoning or "" for each in conversation.messages) == kept


def test_the_last_effort_applies():
    messages = [HI, system(None, output_config={"effort": "low"})]
    body = {"messages": messages, "output_config": {"effort": "max"}}
    conversation = parse(json.dumps(body).encode(), CountTokensBody).conversation()
    assert (conversation.reasoning_effort, len(conversation.messages)) == ("low", 1)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
CITED = {"type": "document", "source": {"type": "text", "data": "A"}, "citations": {"enabled": True}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": [user([IMAGE])]}, "Could not process image: `messages[0].content[0]`: the model"),
        (
            after_call(result([IMAGE])),
            "Could not process image: `messages[2].content[0].content[0]`: the model",
        ),
        (
            {"messages": [user([PDF])]},
            'Could not process PDF: `messages[0].content[0].source.type` is "base64"',
        ),
        ({"messages": [user([CITED])]}, "`messages[0].content[0].citations.enabled` is not supported"),
        ({"messages": [user([USE])]}, '`messages[0].content[0].type` is "tool_use"'),
        ({"messages": [user(None)]}, "`messages[0].content` is required"),
        ({"messages": [user("A", clear_at="never")]}, "`messages[0].clear_at` is supported only"),
        ({"messages": [assistant("")]}, "`messages` has no content"),
        ({"system": [IMAGE]}, 'Could not process image: `system[0].type` is "image"'),
        (
            {"tools": [{"type": "web_search_20250305", "name": "w"}]},
            '`tools[0].type` is "web_search_20250305"',
        ),
        ({"tools": [TOOL | {"name": "a b"}]}, "`tools[0].name` is invalid"),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "`tools[0].allowed_callers`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "`tool_choice.name` is required"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "`tool_choice` is invalid"),
        ({"output_config": {"task_budget": {"total": 1}}}, "`output_config.task_budget` is not supported"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "`output_config.format.schema` and"),
        (
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            '`context_management.edits[0].type` is "compact_20260112"',
        ),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
        ({"container": "c"}, "`container` is not supported"),
        ({"stop_sequences": ["a" * 257]}, "`stop_sequences[0]` is invalid"),
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"n": 2}, "`n` is invalid"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, fields, start):
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(api, **fields)
    assert raised.value.body["error"]["message"].startswith(start)


@pytest.mark.parametrize("repeats", [5000, 10**6])
def test_a_prompt_beyond_the_context_is_counted_and_refused_in_anthropics_words(api, repeats):
    messages = [user("z" * repeats)]
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(api, messages=messages)
    found = re.match(
        r"prompt is too long: (\d+) tokens > 4095 maximum", raised.value.body["error"]["message"]
    )
    assert 4096 <= int(found[1]) <= repeats + 100
    if repeats == 5000:
        assert api.client.messages.count_tokens(model="m", messages=messages).input_tokens == int(found[1])
