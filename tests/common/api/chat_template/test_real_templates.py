"""Conversations render with the publishers' own chat templates, and the prompt loses nothing."""

import dataclasses
import json
import re

import pytest

from support.models.random_conversations import RandomConversation
from support.models.real_templates import FAMILIES, real_template
from support.models.sentencepiece_tokenizers import pretrained_sentencepiece
from twostroke.common.api.backend import ServedModel
from twostroke.common.api.chat_template import deepseek_v32
from twostroke.common.api.conversation.messages import Conversation, Message, Tool, ToolCall
from twostroke.common.api.conversation.turn import render_prompt
from twostroke.common.api.errors import ApiError
from twostroke.common.api.text.tokenizer import Tokenizer
from twostroke.common.config.api import ApiOptions

PRETRAINED = pretrained_sentencepiece()
PRETRAINED.bos_token, PRETRAINED.eos_token = "<s>", "</s>"
TOKENIZER = Tokenizer(PRETRAINED)
TEMPLATES = {family: real_template(family) for family in FAMILIES} | {"deepseek-v3.2": deepseek_v32.TEMPLATE}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
WEATHER = Tool("weather", SCHEMA, description="Gives the weather.")
QUESTION = Message("user", "Question")


def render(family, messages, tools=(), tokenizer=TOKENIZER, **fields):
    """`family` may also be a template's source, or None for the tokenizer's own."""
    options = ApiOptions(chat_template=TEMPLATES.get(family, family))
    model = ServedModel("model", tokenizer, 1000, 2**20, frozenset(), options)
    return render_prompt(Conversation(messages=messages, tools=tools, **fields), model)


def calling(*cities, text="", reasoning=None):
    calls = [ToolCall("weather", json.dumps({"city": city}), f"call_{city}") for city in cities]
    return Message("assistant", text, reasoning, calls)


def result(city):
    return Message("tool", f"Sun over {city}", call_id=f"call_{city}")


def is_in_order(prompt, *texts):
    return re.search(".*".join(map(re.escape, texts)), prompt, re.DOTALL) is not None


@pytest.mark.parametrize("family", TEMPLATES)
def test_every_field_of_a_random_conversation_is_in_the_prompt(family):
    first_seed = 1000 * list(TEMPLATES).index(family)
    for seed in range(first_seed, first_seed + 50):
        sample = RandomConversation(seed)
        fields = {
            field.name: getattr(sample.conversation, field.name) for field in dataclasses.fields(Conversation)
        }
        prompt = render(family, **fields)
        assert [marker for marker in sample.markers if marker not in prompt] == [], f"seed {seed}"
        assert not re.search("[0-9a-f]{16}", prompt), f"seed {seed} left a placeholder"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_that_the_template_shows_whole_gives_the_prompt_of_transformers(family):
    def reference(messages, tools=None):
        options = {"chat_template": TEMPLATES[family], "tokenize": False, "add_generation_prompt": True}
        return PRETRAINED.apply_chat_template(messages, tools=tools, **options)

    texts = [("system", " Be brief. "), ("user", "a <b> [c]"), ("assistant", "<i>Yes</i>\n"), ("user", "So?")]
    texts = texts[family == "gemma2" :]  # which has no system role
    expected = reference([{"role": role, "content": text} for role, text in texts])
    assert render(family, [Message(role, text) for role, text in texts]) == expected

    if not family.startswith(("deepseek", "gemma2", "gemma3", "smollm2")):  # which show no tools
        function = {"name": "weather", "description": WEATHER.description, "parameters": SCHEMA}
        call = {
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": "Oslo"}},
            "id": "a1b2c3d4e",
        }
        expected = reference(
            [
                {"role": "user", "content": "Question"},
                {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
                {"role": "tool", "content": "Sun", "tool_call_id": "a1b2c3d4e"},
            ],
            [{"type": "function", "function": function}],
        )
        reply = Message("assistant", "", "Hm.", [ToolCall("weather", '{"city":"Oslo"}', "a1b2c3d4e")])
        assert (
            render(family, [QUESTION, reply, Message("tool", "Sun", call_id="a1b2c3d4e")], [WEATHER])
            == expected
        )


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_tool_loop_keeps_its_order_and_each_prompt_begins_with_the_previous_one(family):
    messages, previous = [Message("system", "Be brief."), QUESTION], None
    for turn in range(20):
        first, second = f"A{turn}a", f"B{turn}b"
        messages += [calling(first, second, text=f"Step {turn}."), result(second), result(first)]
        prompt = render(family, messages, [WEATHER])
        assert is_in_order(prompt, f"Step {turn}.", first, second)
        if family not in ("mistral-v0.3", "mistral-nemo"):  # which pair results with calls by id
            assert is_in_order(prompt, f"Sun over {first}", f"Sun over {second}")
        # A template may write the start of a finished reply differently from that of the next reply.
        assert previous is None or prompt.startswith(previous[: -len("<｜tool▁outputs▁end｜>")])
        previous = prompt


@pytest.mark.parametrize(
    "family", ["deepseek-v3", "deepseek-r1", "deepseek-v3.1", "gemma3", "llama3.1", "smollm2"]
)
def test_a_new_question_or_system_message_keeps_the_prefix(family):
    messages = [Message("system", "Be brief."), QUESTION, calling("Oslo", text="Wait."), result("Oslo")]
    more = [Message("assistant", "Sunny."), Message("user", "And Rome?"), calling("Rome"), result("Rome")]
    if not family.startswith("deepseek"):  # whose templates move every system message to the start
        more.insert(1, Message("system", "Use Celsius."))
    assert render(family, messages + more, [WEATHER]).startswith(render(family, messages, [WEATHER]))


def test_a_template_without_tools_gets_definitions_calls_and_results_as_text():
    prompt = render("gemma3", [QUESTION, calling("Oslo", "Rome"), result("Oslo"), result("Rome")], [WEATHER])
    instructions, _, history = prompt.partition("\n\nQuestion")
    assert (
        json.dumps({"name": "weather", "description": WEATHER.description, "parameters": SCHEMA})
        in instructions
    )
    assert '<tool_call>\n{"name": "function_name"' in instructions
    assert history == (
        "<end_of_turn>\n<start_of_turn>model\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><end_of_turn>\n'
        "<start_of_turn>user\n<tool_response>\nSun over Oslo\n</tool_response>\n\n"
        "<tool_response>\nSun over Rome\n</tool_response><end_of_turn>\n<start_of_turn>model\n"
    )


def test_a_template_that_takes_one_call_gets_each_call_with_its_own_result():
    history = [QUESTION, calling("Oslo", "Rome", "Bern"), result("Bern"), result("Oslo"), result("Rome")]
    expected = [
        text for city in ("Oslo", "Rome", "Bern") for text in (f'{{"city": "{city}"}}', f"Sun over {city}")
    ]
    assert is_in_order(render("llama3.1", history, [WEATHER]), *expected)
    assert is_in_order(render("gpt-oss", history, [WEATHER]), *expected)


def test_a_missing_or_stray_result_does_not_take_the_place_of_another():
    history = [QUESTION, calling("Oslo", "Rome"), result("Bern"), result("Rome"), QUESTION, result("Oslo")]
    prompt = render("qwen2.5", history)
    assert is_in_order(
        prompt, "has no result", "Sun over Rome", "not shown.)\nSun over Bern", "Sun over Oslo"
    )


def test_mistral_gets_ids_of_nine_characters_and_keeps_its_system_prompt_in_a_tool_loop():
    prompt = render(
        "mistral-nemo", [Message("system", "Be brief."), QUESTION, calling("Oslo"), result("Oslo")]
    )
    assert prompt == (
        "<s>[INST]Be brief.\n\nQuestion[/INST]"
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "000000000"}]</s>'
        '[TOOL_RESULTS]{"content": Sun over Oslo, "call_id": "000000000"}[/TOOL_RESULTS]'
    )


def test_gpt_oss_gets_both_the_reasoning_and_the_text_of_a_reply_with_a_call():
    prompt = render("gpt-oss", [QUESTION, calling("Oslo", text="Wait.", reasoning="Hm."), result("Oslo")])
    assert (
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>"
    ) in prompt


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4"])
def test_a_keyword_that_the_template_drops_is_shown_in_the_description(family):
    schema = {"type": "object", "properties": {"days": {"type": "integer", "maximum": 14}}}
    prompt = render(family, [QUESTION], [WEATHER, Tool("forecast", schema)])
    assert prompt.count("The full JSON Schema") == prompt.count(json.dumps(schema)) == 1


@pytest.mark.parametrize(
    ("family", "text", "shown"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nEnd with </think>, yes.", "End with </think>, yes."),
        ("qwen3", "Say</think>now", "Say</think>now"),
        ("deepseek-r1", "Hm.\n</think>Yes", "Yes"),  # the prompt had opened the section
        ("deepseek-r1", "Write `</think>`.", "Write `</think>`."),
    ],
)
def test_only_the_reasoning_at_the_start_of_an_earlier_reply_is_dropped(family, text, shown):
    prompt = render(family, [QUESTION, Message("assistant", text), QUESTION])
    assert shown in prompt
    assert "Hm." not in prompt


@pytest.mark.parametrize("family", ["qwen3", "deepseek-r1", "glm4.7"])
def test_a_reply_with_finished_reasoning_can_be_continued(family):
    history = [QUESTION, Message("assistant", "<think>Hm.</think>It is")]
    prompt = render(family, history, continue_final_message=True)
    assert prompt.endswith("<think>Hm.</think>It is")
    assert prompt.count("<think>") == 1


def test_a_message_that_cannot_be_shown_is_refused_by_name():
    history = [QUESTION, Message("assistant", "Answer", param="input[1]")]
    with pytest.raises(ApiError, match=r"cannot show `input\[1\]`"):
        render("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", history)


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        ("qwen3", {"reasoning_effort": "none"}, r"assistant\n<think>\n\n</think>\n\n$"),
        (
            "qwen3",
            {"reasoning_effort": "none", "template_variables": {"enable_thinking": True}},
            r"assistant\n$",
        ),
        ("qwen3.5-small", {"reasoning_effort": "low"}, r"assistant\n<think>\n$"),
        ("qwen3.8", {"reasoning_effort": "high"}, "set to xhigh"),
        ("qwen3.8", {"reasoning_effort": "none"}, r"</think>\n\n$"),
        ("qwen3-thinking-2507", {"thinking": False}, r"assistant\n<think>\n\n</think>\n\n$"),
        ("qwen2.5", {"thinking": False}, r"assistant\n$"),
        ("deepseek-r1", {"reasoning_effort": "none"}, r"｜><think>\n\n</think>\n\n$"),
        ("deepseek-r1-0528", {"reasoning_effort": "none"}, r"｜><think></think>$"),
        ("deepseek-v3.1", {"reasoning_effort": "medium"}, r"｜><think>$"),
        ("deepseek-v3.1", {"thinking": True, "template_variables": {"thinking": False}}, r"｜></think>$"),
        ("deepseek-v3.2", {"thinking": True}, r"｜><think>$"),
        ("glm5.2", {"reasoning_effort": "low"}, "Effort: High"),
        ("glm5.3", {"reasoning_effort": "none"}, r"Effort: Low.*<think></think>$"),
        ("gemma4", {"reasoning_effort": "high"}, r"<\|think\|>"),
        ("mistral-medium-3.5", {"reasoning_effort": "low"}, r'"reasoning_effort": "high"'),
        ("mistral-medium-3.5", {"thinking": True}, r'"reasoning_effort": "high"'),
        ("mistral-medium-3.5", {"thinking": False}, r'"reasoning_effort": "none".*\[/INST\]$'),
        ("gpt-oss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("gpt-oss", {"reasoning_effort": "none"}, "Reasoning: low"),
    ],
)
def test_the_reasoning_options_reach_the_switch_that_the_template_has(family, fields, expected):
    assert re.search(expected.replace("$", r"\Z"), render(family, [QUESTION], **fields), re.DOTALL)


def test_a_tokenizer_with_dsml_and_no_template_gets_the_layout_of_deepseek_v32():
    pretrained = pretrained_sentencepiece()
    pretrained.add_tokens([deepseek_v32.DSML_TOKEN])
    reply = Message("assistant", "", "Hm.", [ToolCall("weather", {"city": "Oslo", "days": [1]}, "call_Oslo")])
    history = [Message("system", "Be brief."), QUESTION, reply, result("Oslo")]
    assert render(None, history, tokenizer=Tokenizer(pretrained), thinking=True) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Question<｜Assistant｜><think>Hm.</think>\n\n"
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>Sun over Oslo</result>\n</function_results>\n\n<think>"
    )
