"""The reasoning and tool call parsers give the same result however the text is divided into tokens."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twostroke.common.api.conversation.messages import Tool
from twostroke.common.api.conversation.parts import CallArguments, CallStart, Reasoning, Text, merge_parts
from twostroke.common.api.reasoning_formats.registry import REASONING_FORMATS, detect_reasoning_format
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS, detect_tool_format

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {}}'
F_CALL, G_CALL = ("f", '{"a": 1}'), ("g", "{}")
TRICKY = json.dumps({"s": '}"\\ </tool_call>[TOOL_CALLS]', "t": [{"u": "é"}]})
TOOL_CASES = [
    ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", [F_CALL, G_CALL]),
    ("hermes", f"Well.\n<tool_call>{F}</tool_call> Done", ["Well.", F_CALL, "\nDone"]),
    ("hermes", f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>', [("f", TRICKY)]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [F_CALL]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [F_CALL]),
    ("hermes", '<tool_call>{"name": "g" }</tool_call>', [G_CALL]),
    ("hermes", f"<tool_call>{F}<tool_call>{G}", [F_CALL, G_CALL]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', [("f", '{"a": 1')]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "cu', [("f", '{"a": "cu')]),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}, "x": 1}', [G_CALL, ', "x": 1}']),
    ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', None),
    ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>', None),
    ("hermes", 'So <tool_call>\n{"name": "f', None),
    ("hermes", " a < b <tool \n", None),
    ("llama3", f"<|python_tag|>{F}; {G}", [F_CALL, G_CALL]),
    ("llama3", f"\n{G};{F}", [G_CALL, F_CALL]),
    ("llama3", '{"type": "function", "name": "g", "parameters": {}}', [G_CALL]),
    ("llama3", '{"name": "Ada", "age": 36}', None),
    ("llama3", f"Write {G}", None),
    ("llama3", "<|python_tag|>print(1)", None),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", [F_CALL, G_CALL]),
    ("mistral", '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abcdefghi"}]', [G_CALL]),
    ("mistral", 'Hm[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', ["Hm", F_CALL, G_CALL]),
    ("mistral", f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{TRICKY}", [("f", TRICKY)]),
    ("mistral", "[1] [TOOL_CALLS]h[ARGS]{}", None),
]


def parse(name, pieces):
    parser = TOOL_FORMATS[name].parser([Tool("f"), Tool("g")])
    parts = merge_parts([part for piece in pieces for part in parser.add(piece)] + parser.finish())
    assert [part.index for part in parts if isinstance(part, CallStart)] == list(range(parser.num_calls))
    return [
        part.text if isinstance(part, Text) else (part.name, parts[index + 1].text)
        for index, part in enumerate(parts)
        if not isinstance(part, CallArguments)
    ]


def split(reasoning, pieces):
    parser = reasoning.format.parser(reasoning.state, False, None)
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.finish()
    texts = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text))
    return *texts, parser.reasoning_tokens


def divisions(text, rng):
    cuts = sorted(rng.randint(0, len(text)) for _ in range(4))
    return [list(text), [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]]


@pytest.mark.parametrize(("name", "text", "expected"), TOOL_CASES)
def test_calls_are_parsed_and_other_text_is_content(name, text, expected):
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(name, pieces) == (expected or [text])


@pytest.mark.parametrize("name", ["hermes", "llama3", "mistral"])
@seeded
@given(data=st.data(), rng=st.randoms(use_true_random=True))
def test_damaged_calls_parse_the_same_streamed_and_whole(name, data, rng):
    texts = [text for key, text, _ in TOOL_CASES if TOOL_FORMATS[key] is TOOL_FORMATS[name]]
    text = "".join(data.draw(st.lists(st.sampled_from(texts), min_size=1, max_size=3)))
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *' \n"\\{}[]<,;']) + text[at + rng.randrange(4) :]
    whole = parse(name, [text])
    assert all(parse(name, pieces) == whole for pieces in divisions(text, rng))
    if all(isinstance(part, str) for part in whole):
        assert "".join(whole) == text


def test_content_and_arguments_are_streamed_as_they_arrive():
    parser = TOOL_FORMATS["hermes"].parser([Tool("f")])
    assert parser.add("Hi <tool") == [Text("Hi")]
    first, arguments = parser.add('_call>{"name": "f", "arguments": {"a": "x')
    assert (first.name, arguments.text) == ("f", '{"a": "x')
    assert re.fullmatch("call_[A-Za-z0-9]{24}", first.id)
    assert parser.add("yz") == [CallArguments("yz")]


def test_mistral_ids_are_nine_letters_and_digits():
    assert re.fullmatch("[A-Za-z0-9]{9}", TOOL_FORMATS["mistral"].new_call_id("f", 0))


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
        ("mistral", "[/INST]", ["[THINK]", "a", "[/THINK]", "b"], ("a", "b", 3)),
    ],
)
def test_reasoning_is_split_and_counted(name, prompt, pieces, expected):
    assert split(REASONING_FORMATS[name].section_after(prompt), pieces) == expected


def test_a_prompt_can_close_the_reasoning_section_or_continue_it():
    after = REASONING_FORMATS["deepseek-r1"].section_after
    assert after("bot\n<think>\n\n</think>\n\n") is None
    assert after("bot\nThe answer", "The answer") is None
    assert after("bot\n<think>a</think>b", "<think>a</think>b") is None
    assert split(after("bot\n<think>a", "<think>a"), ["\nb", "</think>", "c"]) == ("\nb", "c", 2)


@seeded
@given(
    st.sampled_from(["qwen3", "deepseek-r1"]),
    st.lists(st.sampled_from(["<think>", "</think>", "</th", "<", "\n", " ", "a"])).map("".join),
    st.randoms(use_true_random=True),
)
def test_reasoning_splits_the_same_streamed_and_whole(name, text, rng):
    reasoning = REASONING_FORMATS[name].section_after("")
    whole = split(reasoning, [text])[:2]
    assert all(split(reasoning, pieces)[:2] == whole for pieces in divisions(text, rng))
    assert "".join(whole).count("a") == text.count("a")


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("{{ '<tool_call>' }}{{ content.split('</think>')[-1] }}", "hermes", "qwen3"),
        ("<tool_call>\n<function={{ name }}>", None, None),
        ("<|start_header_id|>{{ '\"parameters\": ' }}", "llama3", None),
        ("<|start_header_id|>{{ role }}", None, None),
        ("[THINK]{{ thought }}[/THINK][TOOL_CALLS]", "mistral", "mistral"),
    ],
)
def test_formats_are_detected(template, tools, reasoning):
    assert (detect_tool_format(template), detect_reasoning_format(template)) == (tools, reasoning)
