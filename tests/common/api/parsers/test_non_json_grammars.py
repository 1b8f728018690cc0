"""The grammars of Qwen3-Coder, GLM, DeepSeek V3.2 and Gemma 4 enforce a tool's schema."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from support.models.tiny_models import EOS
from twostroke.common.api.conversation.messages import Tool, ToolCall, ToolChoice
from twostroke.common.api.conversation.parts import CallArguments, CallStart, merge_parts
from twostroke.common.api.errors import ApiError
from twostroke.common.api.structured_output.grammar import build_grammar
from twostroke.common.api.tool_formats.constraint import MAX_TOOLS, tool_constraint
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS
from twostroke.common.protocol.engine import MAX_GRAMMAR_CHARS

FORMATS = ["qwen3_coder", "glm47", "deepseekv32", "gemma4"]
TOKENS = [*TOOL_FORMATS["glm47"].markers, *TOOL_FORMATS["gemma4"].markers, "｜DSML｜"]
CLOSERS = {
    "qwen3_coder": "\n</parameter>",
    "glm47": "</arg_value>",
    "deepseekv32": "</｜DSML｜parameter>",
    "gemma4": '<|"|>',
}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def closed(properties, required=None, **more):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    } | more


NODE = closed({"name": STRING, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}})
# Each schema, with arguments that its grammar must allow.
CASES = {
    "strings": (
        closed(
            {
                "free": STRING,
                "short": STRING | {"minLength": 1, "maxLength": 3},
                "code": STRING | {"pattern": "^[A-Z]{2}/\\d$"},
                "day": STRING | {"format": "date"},
                "unit": {"enum": ["", "1", "a", "a\n", 'a"</tool_call>']},
            },
            ["short"],
        ),
        [
            {"short": "é😀\n"},
            {
                "free": '\n <a b="\\">\n</a></param\n',
                "short": "<",
                "code": "AB/1",
                "day": "2024-02-29",
                "unit": "1",
            },
            {"free": "", "short": "1", "unit": 'a"</tool_call>'},
        ],
    ),
    "unions": (
        closed(
            {
                "a": {"type": ["string", "null"], "maxLength": 9},
                "b": {
                    "anyOf": [STRING | {"pattern": "^[0-9x\n]+$"}, INTEGER | {"minimum": 50, "multipleOf": 7}]
                },
                "c": {"enum": ["1", 2, "true", False, "[x", [1]]},
                "d": {
                    "anyOf": [STRING | {"minLength": 4}, {"type": "array", "items": STRING, "maxItems": 2}]
                },
            },
            [],
        ),
        [
            {},
            {"a": None, "b": 56, "c": "1", "d": ["</parameter></function>", "</arg_value></tool_call>"]},
            {"a": "None\n", "b": "56\nx", "c": False, "d": "text"},
            {"c": [1]},
        ],
    ),
    "nested": (
        {
            "$ref": "#/$defs/root",
            "$defs": {
                "node": NODE,
                "root": closed(
                    {
                        "list": {"$ref": "#/$defs/node"},
                        "Price": {"type": "number", "minimum": 0.25, "maximum": 8.85},
                        "a:b c": {"type": "boolean"},
                    }
                ),
            },
        },
        [{"list": {"name": "a", "next": {"name": "", "next": None}}, "Price": 8.8, "a:b c": True}],
    ),
    "open": (
        {
            "properties": {"a": INTEGER, "any": {}},
            "patternProperties": {"^n_": INTEGER},
            "additionalProperties": STRING | {"maxLength": 2},
            "minProperties": 1,
            "maxProperties": 3,
        },
        [{"a": 1, "any": {"a key": ["v"]}, "b": "xy"}, {"any": "text", "n_1": 5}],
    ),
    "branches": (
        {
            "anyOf": [
                closed({"kind": {"const": "text"}, "value": STRING | {"pattern": "^[0-9x]$"}}),
                closed({"kind": {"const": "count"}, "value": INTEGER | {"maximum": -1}}),
                {"properties": {"id": INTEGER}, "required": ["id"], "additionalProperties": STRING},
            ]
        },
        [{"kind": "text", "value": "x"}, {"kind": "count", "value": -1}, {"id": 1, "kind": "other"}],
    ),
}


def calls_in(name, tool, text):
    parser = TOOL_FORMATS[name].parser([tool])
    parts = merge_parts(parser.add(text) + parser.finish())
    assert [type(part) for part in parts] == [CallStart, CallArguments] * parser.num_calls, text
    return [json.loads(part.text) for part in parts[1::2]]


class Grammar:
    """The grammar for calls of one tool, over the tiny tokenizer with the formats' tokens of one kind."""

    def __init__(self, vocabulary, name, tool, mode="required"):
        self.name, (self.tokenizer, ll_tokenizer, added) = name, vocabulary
        constraint = tool_constraint(TOOL_FORMATS[name], [tool], ToolChoice(mode, parallel=False), added)
        self.matcher = LLMatcher(ll_tokenizer, build_grammar(constraint, None, added), log_level=0)

    def allows(self, text):
        text = text if isinstance(text, str) else TOOL_FORMATS[self.name].format_calls([ToolCall("f", text)])
        matcher, tokens = self.matcher.deep_copy(), [*self.tokenizer.encode(text).ids, EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def random_call(self, rng):
        """Returns the text of a model that favours tags, also misplaced, and text that looks like JSON."""
        example = TOOL_FORMATS[self.name].format_calls([ToolCall("f", {"a": "", "b": [1]})])
        endings = [CLOSERS[self.name], example[-rng.randint(1, 40) :], '"', "]", "}", ">", "</arg_key>", ":"]
        matcher, tokens = self.matcher.deep_copy(), []
        while EOS not in tokens[-1:]:
            start = rng.randrange(len(example))
            wish = rng.choice(
                [*endings, example[start : start + 30], rng.choice(["7", "null", "True", "[", "\n"])]
            )
            is_spelled = rng.random() < 0.2
            wanted = [t for each in (wish if is_spelled else [wish]) for t in self.tokenizer.encode(each).ids]
            for index, token in enumerate(wanted):
                mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
                if not mask[token] and index:
                    break
                tokens.append(token if mask[token] else int(rng.choice(np.flatnonzero(mask))))
                assert matcher.consume_token(tokens[-1]), (matcher.get_error(), self.tokenizer.decode(tokens))
                if tokens[-1] != token:
                    break
        return self.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@pytest.fixture(scope="module")
def grammar_for(tiny_tokenizer):
    @functools.cache
    def vocabulary(kind):
        tokenizer = tokenizers.Tokenizer.from_file(f"{tiny_tokenizer}/tokenizer.json")
        if kind != "text":
            tokenizer.add_tokens([tokenizers.AddedToken(each, special=kind == "special") for each in TOKENS])
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=EOS), added

    return lambda name, tool, kind="text", mode="required": Grammar(vocabulary(kind), name, tool, mode)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_a_grammar_allows_valid_calls_and_no_others(grammar_for, name, case):
    schema, examples = CASES[case]
    tool, rng = Tool("f", schema, strict=True), random.Random(0)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for kind in ("text", "added", "special"):
        grammar = grammar_for(name, tool, kind)
        for arguments in examples:
            text = TOOL_FORMATS[name].format_calls([ToolCall("f", arguments)])
            assert calls_in(name, tool, text) == [arguments]
            # No grammar lets a string hold an added token.
            assert grammar.allows(text) or (kind != "text" and "</tool_call>" in json.dumps(arguments)), text
        for _ in range(8):
            (arguments,) = calls_in(name, tool, text := grammar.random_call(rng))
            assert validator.is_valid(arguments), text


@pytest.mark.parametrize("name", FORMATS)
def test_outside_strict_only_the_keyword_that_cannot_be_enforced_is_skipped(grammar_for, name):
    holds_closer = f"a{CLOSERS[name]},</parameter></function></arg_value></tool_call></｜DSML｜invoke>"
    for keyword, schema, allowed, refused in [
        ("pattern", STRING | {"pattern": "^(?!\\.)[a-z.]+$", "maxLength": 2}, ".a", "abc"),
        ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], ["a"]),
        ("format", STRING | {"format": "colour", "minLength": 1}, "red", ""),
        ("const", {"const": f"{holds_closer}{CLOSERS[name]}</｜DSML｜invoke>"}, "a", None),
    ]:
        grammar = grammar_for(name, Tool("f", closed({"v": schema})))
        assert grammar.allows({"v": allowed})
        assert not grammar.allows({} if refused is None else {"v": refused})
        with pytest.raises(ApiError, match=f"`parameters` is invalid: .*`{keyword}`") as error:
            grammar_for(name, Tool("f", closed({"v": schema}), strict=True, parameters_param="parameters"))
        assert error.value.status == 400


@pytest.mark.parametrize("name", FORMATS)
def test_a_key_that_the_format_cannot_hold_is_refused_only_under_strict(grammar_for, name):
    schema = closed({'a\n<|"|>:': INTEGER, "b": INTEGER}, ["b"])
    assert grammar_for(name, Tool("f", schema)).allows({"b": 1})
    with pytest.raises(ApiError, match="`properties` cannot be enforced"):
        grammar_for(name, Tool("f", schema, strict=True))


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_limit_on_a_string_does_not_exhaust_the_lexer(grammar_for, name):
    text = {"type": ["string", "array", "null"], "pattern": "a", "maxLength": 100_000}
    grammar = grammar_for(name, Tool("f", closed({"v": text}), strict=True))
    assert grammar.allows({"v": "a</function>\n<parameter</arg_value"})


@pytest.mark.parametrize("name", FORMATS)
def test_the_most_tools_fit_in_a_grammar_and_take_unlisted_arguments(grammar_for, name):
    properties = {"path": STRING, "mode": {"enum": ["r", "w"]}, "tags": {"type": "array", "items": STRING}}
    tool = Tool("f", {"properties": properties | {"n": INTEGER, "note": {"type": ["string", "null"]}}})
    assert grammar_for(name, tool).allows({"path": "a", "x": [1, {"b": None}], "y": "[c"})
    tools = [Tool(f"f{index}", tool.parameters) for index in range(MAX_TOOLS)]
    assert (
        len(tool_constraint(TOOL_FORMATS[name], tools, ToolChoice("required"), {}).rules) < MAX_GRAMMAR_CHARS
    )


def test_a_huge_least_length_is_refused_only_under_strict(grammar_for):
    schema = closed({"v": STRING | {"minLength": 20_000}})
    assert not grammar_for("qwen3_coder", Tool("f", schema)).allows({"v": "a"})
    with pytest.raises(ApiError, match="`minLength` can be at most 2000"):
        grammar_for("qwen3_coder", Tool("f", schema, strict=True))


def test_the_variants_that_models_write_are_allowed(grammar_for):
    tool = Tool("f", closed({"a": {"type": "boolean"}, "b": {"type": ["string", "null"]}}), strict=True)
    bare = (
        "So\n<function=f>\n<parameter=a>\nTrue\n</parameter>\n<parameter=b>\nNone\n</parameter>\n</function>"
    )
    qwen = grammar_for("qwen3_coder", tool, "added", "auto")
    assert qwen.allows(bare) and qwen.allows(f"{bare}\n</tool_call>")
    assert not qwen.allows(bare.replace("True", "1"))
    with_newlines = TOOL_FORMATS["glm"].format_calls([ToolCall("f", {"a": True, "b": "None"})])
    assert grammar_for("glm47", tool, "added").allows(with_newlines)
