"""The contract of every format's parser: it finds the same parts wherever the text is cut, and loses none."""

import json
import random
import re
from typing import get_args

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.models.format_samples import F_CALL, G_CALL, SAMPLES, TOOLS, Reasoned, written
from support.models.real_templates import FAMILIES, real_template
from twostroke.common.api.conversation.messages import ToolCall
from twostroke.common.api.conversation.parts import CallArguments, CallStart, Reasoning, Text, merge_parts
from twostroke.common.api.parsers.answer_parser import AnswerParser, ParserSettings
from twostroke.common.api.reasoning_formats.registry import REASONING_FORMATS, detect_reasoning_format
from twostroke.common.api.text.stop_checker import NO_STOPS, SearchBudget, StopPatterns, Stops
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS, detect_tool_format
from twostroke.common.config import parser_names
from twostroke.common.config.api import ApiOptions

every_format = pytest.mark.parametrize("name", TOOL_FORMATS)
TAGGED = [name for name in TOOL_FORMATS if name != "gpt-oss"]
TEXT_CALL = ("f", json.dumps({"a": -7, "s": 'x "é" \\ <b>\n{1'}, ensure_ascii=False))


def reasoning_format_of(name):
    return REASONING_FORMATS[
        ApiOptions(reasoning_parser=SAMPLES[name].reasoning_parser).reasoning_format_name
    ]


def settings_of(name, prompt="", **more):
    section = reasoning_format_of(name).section_after(prompt)
    return ParserSettings(section, tool_format=TOOL_FORMATS[name], tools=TOOLS, **more)


def run(settings, pieces, stops=NO_STOPS, is_cut_off=False):
    parser = AnswerParser(settings, stops)
    for piece in pieces:
        parser.add(piece)
    parser.finish(is_cut_off=is_cut_off)
    return parser


def parse(settings, pieces, **options):
    """Returns the parts in the form that the samples use."""
    parts, found = run(settings, pieces, **options).parts_of(0, None), []
    assert all(isinstance(part, CallStart) or part.text for part in parts)
    indices = [part.index for part in parts if isinstance(part, CallStart)]
    assert indices == list(range(len(indices)))
    for part in merge_parts(parts):
        if isinstance(part, CallStart):
            found.append([part.name, ""])
        elif isinstance(part, CallArguments):
            found[-1] = (found[-1][0], part.text)
        else:
            found.append(part.text if isinstance(part, Text) else Reasoned(part.text))
    return found


def parse_at_every_cut(settings, text, **options):
    whole = parse(settings, [text], **options)
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(settings, pieces, **options) == whole, pieces
    return whole


def test_every_name_of_the_flags_has_a_format_and_every_format_has_samples():
    for names, aliases, formats in (
        (parser_names.ToolCallParser, parser_names.TOOL_CALL_PARSER_ALIASES, TOOL_FORMATS),
        (parser_names.ReasoningParser, parser_names.REASONING_PARSER_ALIASES, REASONING_FORMATS),
    ):
        assert sorted(get_args(names)) == sorted(["auto", "none", *aliases, *formats])
        assert set(aliases.values()) <= set(formats)
    assert SAMPLES.keys() == TOOL_FORMATS.keys()


@every_format
def test_the_samples_are_parsed(name):
    for text, expected in SAMPLES[name].cases:
        assert parse_at_every_cut(settings_of(name), text) == ([text] if expected is None else expected)


@every_format
def test_reasoning_text_and_written_calls_are_parsed_back(name):
    sample, settings = SAMPLES[name], settings_of(name)
    text = sample.reasoning % "Hm" + sample.preamble % "So." + written(name, TEXT_CALL, G_CALL)
    assert parse_at_every_cut(settings, text) == [Reasoned("Hm"), "So.", TEXT_CALL, G_CALL]
    assert parse_at_every_cut(settings._replace(reasoning=None), written(name, F_CALL)) == [F_CALL]
    assert parse_at_every_cut(settings, sample.text % " a < b [c] \n") == [" a < b [c] \n"]


@every_format
def test_a_call_of_an_unknown_tool_is_text(name):
    text = written(name, ("unknown", '{"a": 1}'))
    for marker in TOOL_FORMATS[name].end_of_turn:
        text = text.removesuffix(marker)
    assert parse_at_every_cut(settings_of(name), text) == [text]


@every_format
def test_a_call_that_is_cut_off_is_text_or_has_the_start_of_its_arguments(name):
    text, lengths = written(name, ("f", arguments := '{"s": "abcdef"}')), []
    for cut in range(1, len(text) + 1):
        first, *rest = parse(settings_of(name), text[:cut], is_cut_off=True)
        if isinstance(first, str):
            assert (first, rest) == (text[:cut], [])
        else:
            assert first[0] == "f" and first[1].count('"') <= 4
            assert set("abcdef") & set(text[text.index("abcdef") : cut][:6]) <= set(first[1])
            lengths.append(max(n for n in range(len(arguments) + 1) if first[1].startswith(arguments[:n])))
    assert lengths == sorted(lengths) and lengths[-1] == len(arguments)


@every_format
def test_damaged_answers_parse_the_same_streamed_and_whole(name):
    sample, settings, rng = SAMPLES[name], settings_of(name), random.Random(0)
    texts = [*(text for text, _ in sample.cases), written(name, TEXT_CALL, G_CALL), sample.reasoning % "Hm"]
    for _ in range(100):
        text = "".join(rng.choices(texts, k=rng.randint(1, 3)))
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(["", *' \n"\\{}[]<,;']) + text[at + rng.randrange(4) :]
        cuts, is_cut_off = sorted(rng.randint(0, len(text)) for _ in range(4)), rng.random() < 0.5
        whole = parse(settings, [text], is_cut_off=is_cut_off)
        for pieces in (text, [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]):
            assert parse(settings, pieces, is_cut_off=is_cut_off) == whole, text
        if name in TAGGED:  # Harmony's headers are dropped
            parts = parse(settings._replace(reasoning=None), [text], is_cut_off=is_cut_off)
            assert parts == [text] or not all(isinstance(part, str) for part in parts)


@every_format
def test_text_and_arguments_are_streamed_as_they_arrive(name):
    parser = AnswerParser(settings_of(name), NO_STOPS)
    before, _ = written(name, ("f", '{"s": "xyz"}')).split("yz")
    for piece in (SAMPLES[name].preamble % "Hi", before, "yz"):
        parser.add(piece)
    assert [type(part) for part in merge_parts(parser.parts_of(0, 2))] == [Text, CallStart, CallArguments]
    assert parser.parts_of(0, 1) == [Text("Hi")] and parser.parts_of(2, 3) == [CallArguments("yz")]


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_there(name):
    sample, settings = SAMPLES[name], settings_of(name)
    opener, _ = sample.reasoning.split("%s")
    thought = sample.preamble % "Hm." + written(name, F_CALL)
    assert parse_at_every_cut(settings, opener + thought) == [Reasoned("Hm."), F_CALL]
    assert parse_at_every_cut(settings_of(name, prompt=opener), thought) == [Reasoned("Hm."), F_CALL]
    assert parse_at_every_cut(settings, opener + thought, is_cut_off=True) == [Reasoned(thought)]
    closed = sample.reasoning % f"{thought} or " + written(name, G_CALL)
    assert parse_at_every_cut(settings, closed) == [Reasoned(f"{thought} or "), G_CALL]
    mention = f"Use {TOOL_FORMATS[name].opener} next."
    assert parse_at_every_cut(settings, opener + mention) == [Reasoned(mention)]


def test_reasoning_that_only_mentions_a_marker_is_still_streamed():
    parser = AnswerParser(settings_of("hermes", "<think>"), NO_STOPS)
    parser.add("Use <tool_call> tags")
    assert merge_parts(parser.parts_of(0, 1)) == [Reasoning("Use <tool_call> tags")]


@every_format
@pytest.mark.parametrize("separates", [True, False])
def test_stops_see_only_the_text(name, separates):
    sample, settings = SAMPLES[name], settings_of(name, separates_reasoning=separates)
    strings = ("<", "[", "\n", "{", "END", "f")
    for stops in (Stops(strings), Stops(patterns=StopPatterns.of([r"[<[\n{f]|END"], SearchBudget(), "x"))):
        thought = sample.reasoning % "END"
        *_, last = parts = parse(
            settings, thought + sample.preamble % "So EN" + written(name, F_CALL), stops=stops
        )
        assert last == F_CALL and parts[-2].count("So EN") == 1
        text = thought + sample.text % "Yes END no"
        expected = [Reasoned("END"), "Yes "] if separates else [text.removesuffix("END no")]
        assert parse(settings, text, stops=stops) == parse(settings, [text], stops=stops) == expected
        assert run(settings, text, stops).stop == ("END" if stops.strings else stops.patterns.sources[0])


def test_a_stop_does_not_match_across_a_call():
    text = f"EN{written('hermes', F_CALL)}D and END"
    assert parse_at_every_cut(settings_of("hermes"), text, stops=Stops(["END"])) == ["EN", F_CALL, "D and "]


@pytest.mark.parametrize(
    ("name", "prompt", "pieces", "expected"),
    [
        ("qwen3", "bot\n", ["<think>", "\n", "a", "</think>", "\n\n", "b"], ("a", "b", 4)),
        ("qwen3", "bot\n", ["<th", "ink>a</", "", "think>b", "c"], ("a", "bc", 4)),
        ("qwen3", "bot\n", [" b", "<think>", "</think>"], ("", " b<think></think>", 0)),
        ("qwen3", "user <think> bot\n", ["<", "th"], ("", "<th", 0)),
        ("qwen3", "bot\n<think>\n", ["</think>", "b"], ("", "b", 1)),
        ("deepseek-r1", "bot\n", ["a", "</thi"], ("a</thi", "", 2)),
        ("deepseek-r1", "bot", ["<think>", "a", "</think>", "b", "</think>"], ("a", "b</think>", 3)),
        ("deepseek-r1", "7<｜tool▁outputs▁end｜>", ["a", "b"], ("", "ab", 0)),
        ("glm45", "bot", ["\n", "<think>", "a", "</think>", "\n", "b"], ("a", "b", 4)),
        ("glm45", "bot\n<think></think>", ["\n", "b"], ("", "b", 0)),
        ("mistral", "[/INST]", ["[THINK]", "a", "[/THINK]", "b"], ("a", "b", 3)),
        ("gemma4", "model\n", ["<|channel>", "thought", "\n", "a", "<channel|>", "b"], ("a", "b", 5)),
        ("gemma4", "<tool_response|><|channel>thought\n", ["a", "<channel|>", "b"], ("a", "b", 2)),
        ("gpt-oss", "<|start|>assistant", ["<|channel|>analysis<|message|>", "a", "b"], ("ab", "", 3)),
        ("gpt-oss", "<|channel|>analysis<|message|>", ["a", "<|end|>", "<|message|>", "b"], ("a", "b", 2)),
        ("gpt-oss", "<|channel|>final<|message|>It is", [" to=", "b"], ("", " to=b", 0)),
    ],
)
def test_reasoning_is_split_and_counted(name, prompt, pieces, expected):
    settings = ParserSettings(REASONING_FORMATS[name].section_after(prompt))
    reasoning, text, num_tokens = expected
    parts = [*([Reasoned(reasoning)] if reasoning else ()), *([text] if text else ())]
    assert parse(settings, pieces) == parse_at_every_cut(settings, "".join(pieces)) == parts
    assert run(settings, pieces).reasoning_tokens == num_tokens


def test_a_prompt_can_close_the_reasoning_section_or_continue_it():
    after = REASONING_FORMATS["deepseek-r1"].section_after
    assert after("bot\n<think>\n\n</think>\n\n") is None
    assert after("bot\nThe answer", "The answer") is None
    assert after("bot\n<think>a</think>b", "<think>a</think>b") is None
    assert parse(ParserSettings(after("bot\n<think>a", "<think>a")), "\nb</think>c") == [Reasoned("\nb"), "c"]


def test_call_ids_have_the_form_that_each_family_needs():
    hermes, mistral, kimi = map(TOOL_FORMATS.get, ("hermes", "mistral", "kimi_k2"))
    assert re.fullmatch("call_[A-Za-z0-9]{24}", hermes.new_call_id("f", 0))
    assert re.fullmatch("[A-Za-z0-9]{9}", own := mistral.new_call_id("f", 0))
    assert [mistral.prompt_call_id(each, "f", 3) for each in (own, "call_1", None)] == [
        own,
        *["000000003"] * 2,
    ]
    assert kimi.prompt_call_id("call_1", "f", 3) == "functions.f:3"
    assert kimi.next_call_position([ToolCall("f", {}, "call_1"), ToolCall("f", {})]) == 2
    assert kimi.next_call_position([ToolCall("f", {}, "functions.f:8")]) == 9


@pytest.mark.parametrize("family", FAMILIES)
def test_the_formats_of_a_real_template_are_detected(family):
    by_prefix = {
        "qwen3-coder": None,
        "qwen3-instruct": None,
        "qwen3": "qwen3",
        "deepseek-r1": "qwen3",
        "deepseek-v3.": "qwen3",
        "mistral-medium": "mistral",
        "glm": "glm45",
        "gemma4": "gemma4",
        "gpt-oss": "gpt-oss",
    }
    reasoning = next((name for prefix, name in by_prefix.items() if family.startswith(prefix)), None)
    tools = next((name for name, sample in SAMPLES.items() if family in sample.families), None)
    template = real_template(family)
    assert (detect_tool_format(template), detect_reasoning_format(template)) == (tools, reasoning)


@pytest.mark.parametrize(
    ("name", "family"), [(name, family) for name, sample in SAMPLES.items() for family in sample.families]
)
def test_the_calls_that_a_real_template_renders_are_parsed_back(name, family):
    def render(messages, add_generation_prompt):
        options = {"chat_template": real_template(family), "bos_token": "", "eos_token": ""}
        return render_jinja_template([messages], add_generation_prompt=add_generation_prompt, **options)[0][0]

    calls = [TEXT_CALL] if name in ("llama3", "gpt-oss") else [TEXT_CALL, G_CALL]  # those templates show one
    is_deepseek = family.startswith("deepseek")  # its templates need the arguments as text
    functions = [
        {"name": tool, "arguments": text if is_deepseek else json.loads(text)} for tool, text in calls
    ]
    question = {"role": "user", "content": "QUESTION"}
    reply = {
        "role": "assistant",
        "content": None if family in ("deepseek-v3", "deepseek-r1-distill") else "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": each} for each in functions],
    }
    prompt, rendered = render([question], True), render([question, reply], False)
    turn = rendered.removeprefix(prompt) if rendered.startswith(prompt) else rendered.split("QUESTION")[1]
    parts = parse(settings_of(name)._replace(reasoning=None), [turn])
    assert [part for part in parts if not isinstance(part, str)] == calls
    if family not in ("mistral-v0.3", "mistral-nemo"):  # these have the older of Mistral's two layouts
        assert written(name, *calls) in rendered
