"""Grammars allow what the request asks for, the parsers read it back, and invalid input gets a 400."""

import functools
import json
import random
import re

import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from support.models.tiny_models import EOS
from twostroke.common.api.conversation.messages import Tool, ToolChoice
from twostroke.common.api.conversation.parts import Text
from twostroke.common.api.errors import ApiError
from twostroke.common.api.openai.chat_tools import Function, FunctionTool
from twostroke.common.api.reasoning_formats.registry import REASONING_FORMATS
from twostroke.common.api.structured_output.grammar import (
    build_grammar,
    ebnf_constraint,
    json_object_constraint,
    json_schema_constraint,
    regex_constraint,
    structural_tag_constraint,
)
from twostroke.common.api.tool_formats.constraint import check_tools, tool_constraint
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS

MARKERS = sorted({m for each in (*TOOL_FORMATS.values(), *REASONING_FORMATS.values()) for m in each.markers})


def object_schema(definition):
    return {
        "properties": {"v": {"$ref": "#/$defs/V"}},
        "required": ["v"],
        "additionalProperties": False,
        "$defs": {"V": definition},
    }


TOOLS = [
    Tool("get", object_schema({"enum": [1, 2]}), strict=True),
    Tool("get_more", object_schema({"enum": ['}"</tool_call>', "é"]})),
    Tool("now"),
]


class Vocabulary:
    """The tiny tokenizer, with the markers as plain text, as added tokens or as special ones."""

    def __init__(self, folder, kind):
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        if kind != "text":
            self.tokenizer.add_tokens([tokenizers.AddedToken(m, special=kind == "special") for m in MARKERS])
        self.added = {token.content: i for i, token in self.tokenizer.get_added_tokens_decoder().items()}
        self.ll_tokenizer = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    def matcher(self, constraint, reasoning):
        return LLMatcher(self.ll_tokenizer, build_grammar(constraint, reasoning, self.added), log_level=0)

    def accepts(self, constraint, text, reasoning=None):
        matcher = self.matcher(constraint, reasoning)
        assert not matcher.is_error(), matcher.get_error()
        tokens = [*self.tokenizer.encode(text).ids, EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def random_answers(self, constraint, reasoning, markers, count=8):
        """Yields the answers of a model that picks allowed tokens at random, and favours markers and EOS."""
        start = self.matcher(constraint, reasoning)
        preferred = [[EOS], *(self.tokenizer.encode(marker).ids for marker in markers)]
        preferred += [[self.tokenizer.token_to_id(character) for character in marker] for marker in markers]
        for seed in range(count):
            rng, matcher, tokens, pending = random.Random(seed), start.deep_copy(), [], []
            while EOS not in tokens[-1:]:
                pending = pending or (list(rng.choice(preferred)) if rng.random() < 0.4 else [])
                mask = matcher.compute_logit_bias()
                if not pending or not mask[pending[0]]:
                    pending = [rng.choice([token for token, allowed in enumerate(mask) if allowed])]
                tokens.append(pending.pop(0))
                assert matcher.consume_token(tokens[-1]), matcher.get_error()
            yield self.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@pytest.fixture(scope="module")
def vocabularies(tiny_tokenizer):
    return functools.cache(functools.partial(Vocabulary, tiny_tokenizer))


@pytest.fixture(params=["text", "added", "special"])
def vocabulary(vocabularies, request):
    return vocabularies(request.param)


def content_of(text, reasoning):
    if not reasoning:
        return text
    parser = reasoning.format.parser(reasoning.state, False, None)
    return "".join(part.text for part in parser.add(text) + parser.finish() if isinstance(part, Text))


def test_only_strict_tools_must_be_enforceable():
    loose = [Tool("f", object_schema({"type": "array", "uniqueItems": True}))]
    assert tool_constraint(TOOL_FORMATS["hermes"], loose, ToolChoice("auto"), {}) is None
    assert build_grammar(tool_constraint(TOOL_FORMATS["hermes"], loose, ToolChoice("required"), {}), None, {})


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (
            json_schema_constraint(object_schema({"const": 7}) | {"type": "object"}, "x"),
            r'\{\s*"v"\s*:\s*7\s*\}',
        ),
        (regex_constraint(r'^(a/b|"\d")é?$', "x"), r'(a/b|"\d")é?'),
        (regex_constraint("a?", "x"), "a?"),
        (regex_constraint("a<tool_call>", "x"), "a<tool_call>"),
        (ebnf_constraint('root ::= word "x"\nword ::= [w-z]+', "x"), "[w-z]+x"),
        (ebnf_constraint('root ::= "(" root ")" | [/a]', "x"), r"\(*[/a]\)*"),
        (ebnf_constraint(r'root ::= "\u00e9ab\u0022" [\u0041\u005d]', "x"), r'éab"[A\]]'),
    ],
    ids=["schema", "regex", "empty", "marker", "ebnf", "recursive", "escapes"],
)
def test_an_answer_fits_with_or_without_reasoning(vocabulary, constraint, pattern):
    thinking = REASONING_FORMATS["qwen3"]
    for reasoning in (None, thinking.section_after(""), thinking.section_after("<think>")):
        for text in vocabulary.random_answers(constraint, reasoning, thinking.markers):
            assert re.fullmatch(pattern, content_of(text, reasoning)), text


@pytest.mark.parametrize("tail", ["", " root?"], ids=["flat", "recursive"])
def test_an_ebnf_rule_may_have_any_name(vocabularies, tail):
    names = ["start", "A", "a", "a-b", "a_b", "aB", "1st", "_", "é", "rule_1", "WHOLE"]
    rules = "".join(f'{name} ::= "{index}" # start: {name}\n' for index, name in enumerate(names))
    constraint = ebnf_constraint(f"{rules}root ::= {' '.join(names)}{tail}", "x")
    accepts = functools.partial(vocabularies("text").accepts, constraint)
    assert accepts("012345678910") and not accepts("011345678910")
    assert accepts("012345678910" * 2) == bool(tail)


@pytest.mark.parametrize("choice", [ToolChoice("required"), ToolChoice("named", ["get"])], ids=str)
def test_a_forced_call_with_another_constraint_is_refused(choice):
    pattern = regex_constraint("a", "regex")
    error = refusal(lambda: tool_constraint(TOOL_FORMATS["hermes"], TOOLS, choice, {}, otherwise=pattern))
    assert error.param == "regex" and "tool_choice" in str(error)


def test_json_cannot_be_padded_for_ever(vocabularies):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    for constraint in (json_object_constraint("x"), json_schema_constraint(schema, "x")):
        accepts = functools.partial(vocabularies("text").accepts, constraint)
        assert accepts(json.dumps({"a": [{"b": 1}]}, indent=4))
        assert not any(map(accepts, ["{" + " " * 41 + "}", "{} ", " {}", "[]"]))


def test_a_structural_tag_constrains_what_follows_a_trigger(vocabulary):
    structures = [
        {"begin": "<function=f>", "schema": {"type": "integer"}, "end": "</function>"},
        {"begin": "<function=g>", "schema": {"type": "null"}, "end": ""},
        {"begin": "<tool_call>\n", "schema": {"type": "boolean"}, "end": "\n</tool_call>"},
    ]
    tag = json.dumps({"structures": structures, "triggers": ["<function=", "<tool_call>"]})
    accepts = functools.partial(vocabulary.accepts, structural_tag_constraint(tag, "x", vocabulary.added))
    assert accepts("a<function=f>1</function>b<tool_call>\ntrue\n</tool_call><function=g>null")
    assert not any(map(accepts, ["<function=f>true</function>", "<function=h>", "<tool_call>a"]))


def reference_chain(length):
    """Returns a schema whose definitions are each 60 levels deep, and end in a `$ref` to the next."""
    definitions = {str(length): {"type": "null"}}
    for i in range(length):
        link = {"$ref": f"#/$defs/{i + 1}"}
        definitions[str(i)] = functools.reduce(
            lambda inner, _: {"type": "array", "items": inner}, range(57), link
        )
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.parametrize("length", [16, 17], ids=["plain", "converted"])
def test_a_long_chain_of_references_compiles(vocabularies, length):
    assert vocabularies("text").accepts(json_schema_constraint(reference_chain(length), "x"), "[[]]")


def refusal(make):
    """Returns the 400 that building the constraint's grammar raises."""
    with pytest.raises(ApiError) as caught:
        build_grammar(make(), None, {})
    assert caught.value.status == 400 and len(str(caught.value)) < 500
    return caught.value


@pytest.mark.parametrize(
    ("make", "value", "reason"),
    [
        (json_schema_constraint, "{", "not valid JSON: it ends at position 1"),
        (json_schema_constraint, "[]", "JSON object"),
        (json_schema_constraint, {"type": "word"}, "word"),
        (json_schema_constraint, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (json_schema_constraint, {"$ref": "#/$defs/gone"}, "gone"),
        (json_schema_constraint, {"title": "a" * 2**20}, "limit is 1048576"),
        (json_schema_constraint, '{"items":' * 65 + "{}" + "}" * 65, "64 levels"),
        (json_schema_constraint, "[" * 100_000, "64 levels"),
        (regex_constraint, "a" * 1000 + "(", "unclosed group"),
        (json_schema_constraint, {"$ref": "#"}, "no JSON value fits"),
        (regex_constraint, "b" * 99 + f"({'a?' * 9000})*z", "optional parts"),
        (regex_constraint, "b" * 99 + f"({'(a|)' * 9000})*z", "optional parts"),
        (json_schema_constraint, {"pattern": "a?" * 9000}, "optional parts"),
        (json_schema_constraint, {"patternProperties": {"a?" * 9000: {}}}, "optional parts"),
        (regex_constraint, "a\\", "backslash"),
        (regex_constraint, "(?=a)", "look-around"),
        (regex_constraint, "a" * 70_000, "limit is 65536"),
        (ebnf_constraint, "root ::= gone", "gone"),
        (ebnf_constraint, 'other ::= "a"', "root"),
        (ebnf_constraint, "root ::= " + "(" * 1000, "nested"),
        (ebnf_constraint, "root ::= " + '("a")' * 1001, "limit is 1000"),
        (json_schema_constraint, {"properties": dict.fromkeys(map(str, range(5001)), True)}, "5001 keys"),
        (functools.partial(structural_tag_constraint, added_tokens={}), {"format": {}}, "format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_its_field_and_reason(make, value, reason):
    error = refusal(lambda: make(value, "field"))
    assert error.param == "field" and reason in str(error)


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    schema = {"$ref": (tmp_path / "schema.json").as_uri()}
    assert "schema.json" in str(refusal(lambda: json_schema_constraint(schema, "field")))


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        ([], "required", "tool_choice"),
        (TOOLS, "named", "tool_choice"),
        ([Tool("f"), Tool("f")], "auto", "tools[1].function.name"),
        ([Tool('f"')], "auto", "tools[0].function.name"),
        ([Tool("f", {"type": "array"}, True)], "required", "tools[0].function.parameters"),
        (
            [Tool("f"), Tool("g", object_schema({"type": "word"}), True)],
            "auto",
            "tools[1].function.parameters",
        ),
        ([Tool("f"), Tool("g", {"$ref": "#"}, True)], "required", "tools[1].function.parameters"),
        ([Tool(f"f{i}") for i in range(513)], "auto", "tools"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, field):
    tools = [
        FunctionTool(function=Function(tool.name, None, tool.parameters, tool.strict)).translate(
            f"tools[{index}]"
        )
        for index, tool in enumerate(tools)
    ]
    choice = ToolChoice(choice, ["gone"] if choice == "named" else None)

    def check_and_constrain():
        check_tools(tools, choice)
        return tool_constraint(TOOL_FORMATS["hermes"], tools, choice, {})

    assert refusal(check_and_constrain).param == field
