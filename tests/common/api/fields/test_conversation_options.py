"""Options that chat, Responses and Messages share are honoured or refused in the same way on all three."""

import http.client
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from support.models.real_templates import real_template
from support.models.tiny_models import EOS
from support.servers.replies import CHAT, COMPLETIONS, assert_error
from support.servers.responses import RESPONSES
from twostroke.common.api import generation

MESSAGES = "/v1/messages"
USER = {"role": "user", "content": "Hi"}
HELLO = {
    CHAT: {"messages": [USER], "max_tokens": 4},
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    MESSAGES: {"messages": [USER], "max_tokens": 4},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
}
EFFORT_PARAMS = {CHAT: "reasoning_effort", RESPONSES: "reasoning.effort", MESSAGES: "output_config.effort"}
CHAT_TOOL = {"type": "function", "function": {"name": "f"}}
RESPONSES_TOOL = {"type": "function", "name": "f"}
MESSAGES_TOOL = {"name": "f", "input_schema": {"type": "object"}}
TAG = {"structures": [{"begin": "<f>", "end": "</f>"}], "triggers": ["<f"]}
OWN_TEMPLATE = (
    "{{ reasoning_effort }}{% if reasoning_effort == 'ultra' %} and more{% endif %}\n"
    "{% for each in documents or [] %}{{ each.text }}{% endfor %}\n"
    "{% for m in messages %}{{ 'user' if m.role == 'user' }}{{ m.content }}{% endfor %}"
)

three_apis = pytest.mark.parametrize("route", EFFORT_PARAMS)


@pytest.fixture(scope="module")
def qwen3(start_front):
    with start_front(context_length=4096, chat_template=real_template("qwen3")) as front:
        front.engine.script = [64]
        yield front


@pytest.fixture(scope="module")
def own_template(start_front):
    with start_front(chat_template=OWN_TEMPLATE) as front:
        front.engine.script = [64]
        yield front


def post(front, route, fields):
    return front.router.post(route, HELLO[route] | fields)


def submit_of(front, route, fields):
    status, body = post(front, route, fields)
    assert status == 200, body
    return front.engine.submits[-1]


def assert_refused(front, route, fields, *words):
    status, body = post(front, route, fields)
    assert status == 400 and all(each in body["error"]["message"] for each in words), body


def prefill(route, text):
    messages = {"messages": [USER, {"role": "assistant", "content": text}]}
    return messages | ({"continue_final_message": True} if route == CHAT else {})


def effort(route, value):
    outer, _, inner = EFFORT_PARAMS[route].partition(".")
    return {outer: {inner: value} if inner else value}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"guided_regex": "[{]a"}, "guided_regex"),
        (CHAT, {"tools": [CHAT_TOOL], "tool_choice": "required"}, "tool_choice"),
        (MESSAGES, {"output_format": {"type": "json_schema", "schema": {}}}, "output_format.schema"),
        (MESSAGES, {"tools": [MESSAGES_TOOL], "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
    ],
)
def test_a_constraint_refuses_a_prefill_that_has_begun_the_answer(qwen3, route, fields, param):
    for text in ("{", "<think>Hm</think>{"):
        assert_refused(qwen3, route, prefill(route, text) | fields, f"`{param}`", "prefill in `messages[1]")
    for text in ("<think>Hm", "<think>Hm</think>"):
        assert submit_of(qwen3, route, prefill(route, text) | fields).sampling.grammar


def test_a_structural_tag_accepts_a_prefill_of_free_text(qwen3):
    assert submit_of(qwen3, CHAT, prefill(CHAT, "So") | {"structural_tag": TAG}).sampling.grammar
    assert_refused(qwen3, CHAT, prefill(CHAT, "So <f>") | {"structural_tag": TAG}, "prefill")


def test_an_empty_schema_is_not_dropped(qwen3):
    name, same, empty = "guided_json", "json_schema", {}
    for route in (CHAT, COMPLETIONS):
        grammar = submit_of(qwen3, route, {name: empty}).sampling.grammar
        assert grammar and grammar == submit_of(qwen3, route, {same: empty}).sampling.grammar
    for route in (RESPONSES, MESSAGES):
        assert_refused(qwen3, route, {name: empty}, f"`{name}` is not supported")


def test_documents_are_shown_or_refused(qwen3, own_template):
    fields = {"documents": [{"text": "Oslo"}]}
    assert submit_of(own_template, CHAT, fields).prompt == own_template.encode("OslouserHi")
    for route in EFFORT_PARAMS:
        assert_refused(qwen3, route, fields, "`documents` is not supported")


@three_apis
def test_an_effort_must_be_a_usual_one_or_the_templates_own(qwen3, own_template, route):
    for front, value in ((qwen3, "None"), (qwen3, "ultra"), (own_template, "zz"), (own_template, "user")):
        assert_refused(front, route, effort(route, value), f"`{EFFORT_PARAMS[route]}` is {value!r}", "xhigh")
    prompt = submit_of(own_template, route, effort(route, "ultra")).prompt
    assert prompt == own_template.encode("ultra and moreuserHi")


@three_apis
@pytest.mark.parametrize("name", ["enable_thinking", "thinking", "think"])
def test_the_error_for_another_servers_reasoning_switch_names_a_field_that_works(qwen3, route, name):
    status, body = post(qwen3, route, {name: False})
    assert status == 400
    advised = json.loads("{" + body["error"]["message"].split("`")[3] + "}")
    switched_off = submit_of(qwen3, route, {"chat_template_kwargs": {"enable_thinking": False}})
    assert submit_of(qwen3, route, advised).prompt == switched_off.prompt


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_a_reasoning_budget_of_0_turns_reasoning_off(qwen3, route):
    prompt = submit_of(qwen3, route, {"thinking": {"type": "enabled", "budget_tokens": 0}}).prompt
    assert prompt == submit_of(qwen3, route, {"thinking": {"type": "disabled"}}).prompt
    assert prompt != submit_of(qwen3, route, {}).prompt


@three_apis
@pytest.mark.parametrize(("text", "place"), [("{", "ends at position 1"), ('{"a" 1}', "(byte 5)")])
def test_a_schema_that_is_not_json_is_refused_with_the_position(qwen3, route, text, place):
    name = "guided_json" if route == CHAT else "json_schema"
    assert_refused(qwen3, route, {name: text}, f"`{name}`", "not valid JSON", place)


@pytest.mark.parametrize(
    ("route", "tool", "allowed"),
    [
        (CHAT, CHAT_TOOL, {"allowed_tools": {"mode": "auto", "tools": []}}),
        (RESPONSES, RESPONSES_TOOL, {"mode": "none", "tools": [RESPONSES_TOOL]}),
    ],
)
def test_allowing_no_tool_keeps_the_prompt_and_forbids_calls(qwen3, chat_tokenizer, route, tool, allowed):
    submit = submit_of(qwen3, route, {"tools": [tool], "tool_choice": {"type": "allowed_tools"} | allowed})
    assert submit.prompt == submit_of(qwen3, route, {"tools": [tool]}).prompt
    tokenizer = LLTokenizer(f"{chat_tokenizer}/tokenizer.json", eos_token=EOS)
    for answer, is_allowed in (("<think>Hm</think>a < b", True), ("So", True), ("So<tool_call>", False)):
        matcher = LLMatcher(tokenizer, submit.sampling.grammar, log_level=0)
        tokens = [*qwen3.encode(answer), EOS]
        steps = (matcher.compute_logit_bias()[each] and matcher.consume_token(each) for each in tokens)
        assert all(steps) == is_allowed


@three_apis
def test_a_500_says_that_it_closes_the_connection(qwen3, monkeypatch, route):
    monkeypatch.setattr(generation, "prepare_turn", lambda *_, **__: 1 / 0)
    connection = http.client.HTTPConnection(qwen3.router.url.removeprefix("http://"))
    connection.request("POST", route, json.dumps(HELLO[route]))
    with connection.getresponse() as response:
        assert (response.status, response.getheader("Connection")) == (500, "close")


def test_the_error_for_a_missing_response_says_how_routers_share_a_store(qwen3):
    result = post(qwen3, RESPONSES, {"previous_response_id": "resp_1"})
    assert_error(result, 400, "belongs to one router", "previous_response_id")
    assert "--response-store-url" in result[1]["error"]["message"]
