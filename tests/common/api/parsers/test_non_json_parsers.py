"""The parsers of Qwen3-Coder, GLM, DeepSeek V3.2 and Gemma 4 turn their arguments into exact JSON."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.models.real_templates import real_template
from support.servers.replies import CHAT, ask
from twostroke.common.api.conversation.messages import Tool, ToolCall
from twostroke.common.api.conversation.parts import CallArguments, CallStart, merge_parts
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS, detect_tool_format

FORMATS = ["qwen3_coder", "glm", "glm47", "deepseekv32", "gemma4"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TEXTS = [
    *("1", "true", "None", "[1]", '{"a": 1}', '"quoted"', "", " ", "\n", "\n\n  indented\n\n", "a\r\n"),
    *("a < b <", 'C:\\new\\"x', "é😀\x00\x7f\u2028", "</param", "</arg_val", "<|", "</｜DSML｜"),
    'a</parameter>b</arg_value>c</｜DSML｜parameter>d<|"|>e',
    "<tool_call>a</tool_call>b</function>c<parameter=x><arg_key>x<|tool_call><tool_call|>",
]
ARGUMENTS = {
    **{f"text{index}": text for index, text in enumerate(TEXTS)},
    "count": -12345678901234567890123,
    "ratio": 1.5e-7,
    "flag": True,
    "nothing": None,
    "items": [1, "two", [], {}, False, None, 'a"]</parameter></function></arg_value></tool_call>'],
    "filter[name]": {"xml:lang": "en", "a b": {"é": [0.5]}, "n:m": 1},
}
SCHEMA = {"type": "object", "properties": {key: STRING for key in ARGUMENTS if key.startswith("text")}}


def parse(name, pieces, schema=None, is_cut_off=False):
    """Returns the content as strings, and each call as a pair of its name and its arguments."""
    parser = TOOL_FORMATS[name].parser([Tool("f", schema), Tool("g")])
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.finish(is_cut_off=is_cut_off)
    found = []
    for part in merge_parts(parts):
        if isinstance(part, CallArguments):
            found[-1] = (found[-1][0], part.text)
        else:
            found.append((part.name, "") if isinstance(part, CallStart) else part.text)
    return found


def parsed(name, text, schema=None, is_cut_off=False):
    """Parses the text whole, and checks that one character at a time gives the same."""
    whole = parse(name, [text], schema, is_cut_off)
    assert parse(name, text, schema, is_cut_off) == whole
    return whole


def qwen_call(*lines):
    return "\n".join(["<tool_call>", "<function=f>", *lines, "</function>", "</tool_call>"])


@pytest.mark.parametrize("name", FORMATS)
def test_written_calls_parse_back(name):
    text = TOOL_FORMATS[name].format_calls([ToolCall("f", ARGUMENTS), ToolCall("g", "")])
    before, (_, arguments), empty, after = parsed(name, f"Well <\n\n{text}\nDone", SCHEMA)
    assert (before, json.loads(arguments), empty, after.strip()) == ("Well <", ARGUMENTS, ("g", "{}"), "Done")


@pytest.mark.parametrize("name", FORMATS)
def test_numbers_and_invalid_arguments_are_written_in_full(name):
    exact = '{"a": [0.12345678901234567890123, 1E+400]}'
    text = TOOL_FORMATS[name].format_calls([ToolCall("f", exact), ToolCall("g", '{"a": ')])
    assert parsed(name, text) == [("f", exact), ("g", json.dumps({"arguments": '{"a": '}))]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(
            ("qwen3_coder", each)
            for each in ("qwen3-coder", "qwen3-coder-next", "qwen3.5", "qwen3.6", "qwen3.8")
        ),
        ("glm", "glm4.5"),
        *(("glm47", each) for each in ("glm4.7", "glm5", "glm5.1", "glm5.2", "glm5.3")),
        *(("gemma4", each) for each in ("gemma4-small", "gemma4")),
    ],
)
def test_what_a_real_template_renders_parses_back(name, family):
    template, tool_format = real_template(family), TOOL_FORMATS[name]
    assert detect_tool_format(template) == name

    def rendered(*arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        return render_jinja_template([messages], chat_template=template, bos_token="")[0][0]

    calls = [each for each in parsed(name, rendered(ARGUMENTS, {}), SCHEMA) if isinstance(each, tuple)]
    assert [json.loads(arguments) for _, arguments in calls] == [ARGUMENTS, {}]
    plain = {"b": "x\ny", "A": [1, {"d": "é", "c": None}]}
    assert tool_format.format_calls([ToolCall("f", plain), ToolCall("f", {})]) in rendered(plain, {})


@pytest.mark.parametrize(
    ("schema", "readings"),
    [
        (STRING, {"1": '"1"', "null": '"null"', "True": '"True"', " [1]\n": '" [1]\\n"'}),
        (INTEGER, {"1": "1", " 2\n": "2", "1.50": "1.50", "one": '"one"', "01": '"01"', "": '""'}),
        ({"type": "number"}, {"0.10000000000000000001": "0.10000000000000000001", "NaN": '"NaN"'}),
        ({"type": "boolean"}, {"True": "true", "false": "false", "None": "null"}),
        ({"type": "array"}, {'[1,\n"a"]': '[1,\n"a"]', "[1,": '"[1,"', '["a]': '"[\\"a]"'}),
        ({"type": ["string", "null"]}, {"None": "null", "null": "null", "nulls": '"nulls"', "1": '"1"'}),
        ({"type": "STRING", "nullable": True}, {"null": "null", " null": '" null"', "1": '"1"'}),
        ({"anyOf": [STRING, INTEGER]}, {"1": "1", "1.5": '"1.5"', "1 km": '"1 km"', "true": '"true"'}),
        ({"oneOf": [STRING, {"type": "object"}]}, {"{}": "{}", "{a}": '"{a}"', "[]": '"[]"'}),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, {"1": '"1"'}),
        ({"enum": ["1", 2, "true", False]}, {"1": '"1"', "2": "2", "true": '"true"', "False": "false"}),
        ({"enum": [str(n) for n in range(10_000)]}, {"1": '"1"'}),
        ({"const": "1"}, {"1": '"1"'}),
        ({"$ref": "#/$defs/a~1b%20c"}, {"1": '"1"'}),
        ({"anyOf": [{"$ref": "#/properties/v"}, STRING]}, {"1": '"1"'}),
        ({"$ref": "#/missing/0"}, {"1": "1"}),
        ({"type": 7, "anyOf": 1, "enum": {}, "$ref": []}, {"1": "1", "a": '"a"'}),
        (
            {},
            {"1": "1", "True": "true", "[1]": "[1]", '"a"': '"\\"a\\""', "1e9" + "9" * 30: "1e9" + "9" * 30},
        ),
    ],
)
def test_the_schema_decides_the_type_of_a_value(schema, readings):
    parameters = {"properties": {"v": schema}, "$defs": {"a/b c": STRING}}
    for text, expected in readings.items():
        call = qwen_call("<parameter=v>", text, "</parameter>")
        assert parsed("qwen3_coder", call, parameters) == [("f", f'{{"v": {expected}}}')]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, 1),
        ({"properties": {"other": STRING}}, 1),
        ({"additionalProperties": STRING}, "1"),
        ({"patternProperties": {"^v": STRING}, "additionalProperties": False}, "1"),
        ({"$ref": "#/$defs/root", "$defs": {"root": {"properties": {"v": STRING}}}}, "1"),
        ({"anyOf": [{"properties": {"other": INTEGER}}, {"properties": {"v": STRING}}]}, "1"),
    ],
)
def test_a_key_is_found_anywhere_in_the_schema(schema, expected):
    text = "<tool_call>f<arg_key>v</arg_key><arg_value>1</arg_value></tool_call>"
    assert parsed("glm47", text, schema) == [("f", json.dumps({"v": expected}))]


@pytest.mark.parametrize("depth", [25, 2000])
def test_a_schema_with_exponentially_many_paths_allows_any_value(depth):
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    schema = {"properties": {"v": {"$ref": "#/$defs/d0"}}, "$defs": levels}
    assert parsed("qwen3_coder", qwen_call("<parameter=v>", "1", "</parameter>"), schema) == [
        ("f", '{"v": 1}')
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_gives_valid_arguments_however_it_is_cut(name):
    rng, schema = random.Random(0), {"properties": {"a": STRING, "b": {"type": "array"}}}
    call = TOOL_FORMATS[name].format_calls([ToolCall("f", {"a": "x", "b": ["y", {"c": 1}], "d": None})] * 2)
    for _ in range(150):
        text = call
        for _ in range(rng.randint(1, 4)):
            start, source = rng.randrange(len(text) + 1), rng.randrange(len(call))
            inserted = rng.choice(["", "\n", '"', "\\", "<", call[source : source + rng.randint(1, 40)]])
            text = text[:start] + inserted + text[start + rng.choice([0, 1, 5, 20]) :]
        for each in parsed(name, text, schema):
            assert isinstance(each, str) or isinstance(json.loads(each[1]), dict), text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null", "integer"]}, {}])
def test_a_string_streams_and_stays_open_if_it_is_cut_off(name, schema):
    text = TOOL_FORMATS[name].format_calls([ToolCall("f", {"v": "1 line\nEND"})]).partition("END")[0]
    parser = TOOL_FORMATS[name].parser([Tool("f", {"properties": {"v": schema}})])
    _, arguments = merge_parts(part for character in text + "2" for part in parser.add(character))
    assert arguments == CallArguments('{"v": "1 line\\n2')
    assert parser.finish(is_cut_off=True) == []


def test_deep_nesting_needs_no_recursion():
    assert parse("gemma4", ["<|tool_call>call:f{a:" + "[" * 5000]) == [
        ("f", '{"a": ' + "[" * 5000 + "]" * 5000 + "}")
    ]
    ((_, arguments),) = parse("qwen3_coder", [qwen_call("<parameter=a>", "[" * 50_000, "</parameter>")])
    assert json.loads(arguments) == {"a": "[" * 50_000}


@pytest.mark.parametrize(
    ("flag", "name"),
    [("qwen3_xml", "qwen3_coder"), ("glm45", "glm"), ("deepseek_v32", "deepseekv32"), ("gemma4",) * 2],
)
def test_calls_are_served_over_http(start_front, flag, name):
    arguments = {"code": "1", "lines": [2, None], "text": ' <a href="é">\n'}
    function = {"name": "f", "parameters": {"type": "object", "properties": {"code": STRING}}}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": function}],
    }
    with start_front(context_length=4096, tool_call_parser=flag) as front:
        front.engine.script = front.encode(
            f"So{TOOL_FORMATS[name].format_calls([ToolCall('f', arguments)])}<|end|>"
        )
        for stream, choice in ((False, "auto"), (True, "required")):
            (reply,) = ask(front.router, CHAT, body | {"tool_choice": choice}, stream)["choices"]
            assert (reply["text"], reply["finish_reason"]) == ("So", "tool_calls")
            assert reply["calls"] == [["f", json.dumps(arguments, ensure_ascii=False)]]
            assert bool(front.engine.submits[-1].sampling.grammar) == (choice == "required")
