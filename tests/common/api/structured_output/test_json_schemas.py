"""Outside strict mode every valid JSON schema is served, and in it no invalid instance gets through."""

import json
import os
import random

import jsonschema
import pytest

from support.grammar_checks import accepts, matcher_of, random_text
from support.servers.replies import CHAT, COMPLETIONS, ask, assert_error
from twostroke.common.api.errors import ApiError
from twostroke.common.api.structured_output.grammar import (
    build_grammar,
    json_arguments_constraint,
    json_schema_constraint,
)
from twostroke.common.api.structured_output.json_schema.plain import plain_schema
from twostroke.common.api.structured_output.json_schema.to_lark import schema_to_lark
from twostroke.common.api.structured_output.lark import json_expression

SEEDS = int(os.environ.get("FUZZ_SEEDS", "60"))
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
LOOK_AHEAD = r"^(?!\.)[a-z.]+$"
HELLO = [{"role": "user", "content": "Hi"}]


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def matcher_for(schema, strict, only_objects=False):
    """Compiles as the API server does, but in this process, which is faster than the sandbox."""
    plain = plain_schema(schema, only_objects)
    expression = schema_to_lark(schema, strict, only_objects) if plain is None else json_expression(plain)
    return matcher_of(f"start: {expression}")


def allows(matcher, value):
    return accepts(matcher, json.dumps(value, ensure_ascii=False))


def assert_allows_only(matcher, allowed, refused):
    assert [value for value in allowed if not allows(matcher, value)] == []
    assert [value for value in refused if allows(matcher, value)] == []


def short_id(value):
    return json.dumps(value)[:50] if isinstance(value, dict) else ""


@pytest.mark.parametrize(
    ("schema", "place", "allowed", "refused"),
    [
        (
            closed(host=STRING | {"pattern": LOOK_AHEAD, "maxLength": 3}, port=INTEGER),
            "`pattern` at #/properties/host",
            [{"host": "a.b", "port": 1}, {"host": ".", "port": 1}],
            [{"host": "abcd", "port": 1}, {"host": 1, "port": 1}, {"host": "a", "port": "1"}, {"host": "a"}],
        ),
        (STRING | {"pattern": r"(.)\1", "format": "ipv4"}, "`pattern` at #", ["1.1.1.11"], ["aa"]),
        ({"enum": ["a", 1], "pattern": r"\ba"}, "`pattern` at #", ["a", 1], ["b"]),
        (STRING | {"format": "colour", "minLength": 2}, "`format` at #", ["red"], ["r"]),
        ({"items": INTEGER, "uniqueItems": True}, "`uniqueItems` at #", [[1, 1]], [["a"]]),
        ({"contains": NULL, "maxItems": 2}, "`contains` at #", [[1, None]], [[None] * 3]),
        (STRING | {"not": {"pattern": LOOK_AHEAD}}, "`not` at #", [".a"], [1]),
        (INTEGER | {"if": {"minimum": 5}, "then": {"const": 7}}, "`if` at #", [1, 7], ["a"]),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, "`oneOf` at #", [1, 2.5], [1.5]),
        ({"oneOf": [{"enum": ["a", "b"]}, {"const": "b"}]}, "`oneOf` at #", ["a"], ["c"]),
        ({"oneOf": [{"oneOf": [NULL, NULL]}, STRING]}, "`oneOf` at #/oneOf/0", ["a"], [1]),
        (closed(a=NULL) | {"dependentRequired": {"b": ["c"]}}, "`dependentRequired`", [{"a": None}], [{}]),
        (
            {
                "properties": {"id": NULL},
                "patternProperties": {"^(?!x)": INTEGER, "^x": STRING},
                "additionalProperties": False,
            },
            "`patternProperties` at #",
            [{"a": 1, "x": "s"}],
            [{"a": "s"}, {"x": 1}, {"id": 1}],
        ),
        (
            {"patternProperties": dict.fromkeys("abcdefg", INTEGER), "additionalProperties": NULL},
            "`patternProperties` at #",
            [{"abc": 1, "z": None}],
            [{"a": "s"}],
        ),
        (
            {"allOf": [{"properties": {"a": NULL}}], "unevaluatedProperties": False},
            "`unevaluatedProperties` at #",
            [{"a": None}],
            [{"a": 1}],
        ),
        (
            {"anyOf": [{"prefixItems": [NULL]}], "unevaluatedItems": False},
            "`unevaluatedItems` at #",
            [[None]],
            [[1]],
        ),
        ({"items": {"$ref": "other.json", "type": "integer"}}, "`$ref` at #/items", [[1]], [["a"]]),
        ({"items": {"$ref": "#/$defs/gone"}, "maxItems": 1}, "`$ref` at #/items", [["a"]], [[1, 2]]),
        ({"type": "object", "minProperties": 70}, "`minProperties` at #", [dict.fromkeys(range(70))], [{}]),
    ],
    ids=short_id,
)
def test_only_the_keyword_that_cannot_be_enforced_is_skipped(schema, place, allowed, refused):
    assert_allows_only(matcher_for(schema, strict=False), allowed, refused)
    with pytest.raises(ValueError, match="cannot be enforced") as caught:
        matcher_for(schema, strict=True)
    assert place in str(caught.value)


PETS = {name: closed(name=STRING, kind={"const": name}) for name in ("cat", "dog")}
TREE = {"$id": "tree", "$dynamicAnchor": "node", "type": "array", "items": {"$dynamicRef": "#node"}}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (
            {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in PETS], "$defs": PETS},
            [{"name": "a", "kind": "dog"}],
            [{"name": "a", "kind": "eel"}],
        ),
        ({"oneOf": [INTEGER | {"maximum": 0}, INTEGER | {"minimum": 5}]}, [0, 5], [3]),
        (
            {"oneOf": [closed(**{name: NULL}) | {"patternProperties": {"^x": {}}} for name in "ab"]},
            [{"a": None, "x": 1}, {"b": None}],
            [{"a": None, "b": None}],
        ),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        ({"not": {"type": ["null", "number"]}, "if": NULL, "uniqueItems": False}, ["a", [1, 1]], [None, 1]),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"b": 1}, {"abc": 1}]),
        ({"propertyNames": {"enum": ["a"]}, "properties": {"b": {}}}, [{"a": 1}], [{"b": 1}, {"c": 1}]),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        (
            {"patternProperties": {"a": {"minimum": 2}, "b": {"maximum": 3}}},
            [{"a": 9, "b": 0, "ab": 2}],
            [{"ab": 9}, {"ba": 0}],
        ),
        (
            {"patternProperties": {"^a": NULL}, "allOf": [{}], "additionalProperties": INTEGER},
            [{"a": None, "b": 1}],
            [{"a": 1}],
        ),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, [{"a": 1, "c": 1}], [{"b": 1}]),
        ({"prefixItems": [NULL], "additionalItems": False}, [[None, 1]], [[1]]),
        ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": False}}, [{"b": 1}], [{"a": 1}]),
        ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, [{}], [{"a": 1}]),
        ({"type": "array", "items": {"$ref": "#", "maxItems": 1}}, [[[], [[]]]], [[[[], []]]]),
        ({"$ref": "#/$defs/a~1b%25", "$defs": {"a/b%": NULL}}, [None], [1]),
        ({"$id": "urn:a:b", "$ref": "#n", "$defs": {"a": {"$anchor": "n"} | NULL}}, [None], [1]),
        (
            {"$ref": "in/b", "$defs": {"a": {"$id": "in/a"} | NULL, "b": {"$id": "in/b", "$ref": "a"}}},
            [None],
            [1],
        ),
        (
            {"$dynamicAnchor": "node", "$ref": "tree", "maxItems": 1, "$defs": {"tree": TREE}},
            [[[[]]]],
            [[[[], []]], [1]],
        ),
        ({"$ref": DRAFT_7["$schema"] + "/definitions/nonNegativeInteger"}, [0], [-1]),
        (DRAFT_7 | {"$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INTEGER}}, [5], ["a"]),
        (
            DRAFT_7 | {"items": [NULL], "additionalItems": False, "dependentRequired": 1},
            [[None]],
            [[None, 1]],
        ),
        (DRAFT_4 | {"items": {"$ref": "#n"}, "definitions": {"a": {"id": "#n"} | NULL}}, [[None]], [[1]]),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (STRING | {"required": True, "description": None, "x-guidance": {"lenient": 1}}, ["a"], [1]),
        ({"type": ["string", "null"], "enum": ["a", None, 1]}, ["a", None], [1, "b"]),
        ({"minLength": 2, "maxLength": 2}, ["\N{PILE OF POO}é", "\n\x01"], ["\N{PILE OF POO}", "e\u0301a"]),
        ({"pattern": "^.$"}, ["é"], ["\r", "\n", "\u2028"]),
        ({"pattern": "^(?s:.).$"}, ["\na"], ["a\r"]),
        ({"pattern": r"^\s\S$"}, ["\ufeff\x85"], ["\x85a", " \ufeff"]),
        ({"pattern": r"^[\d][\w-.]$"}, ["1-", "1."], ["٣a", "1é"]),
        ({"pattern": r"^[^[\]][a&&b][+--]$"}, ["a&,"], ["[a+"]),
        ({"pattern": r"^\<{\cJ[^]\ud83d\ude00[\b]$"}, ["<{\n\n\U0001f600\b"], ["<"]),
        ({"pattern": r"(?i)\A[[:alpha:]][a-z&&[^e]]\z"}, ["aB"], ["ae"]),
        ({"format": "date"}, ["2000-02-29", "2024-02-29"], ["1900-02-29", "2023-02-29", "2023-04-31"]),
        ({"format": "date-time"}, ["2016-12-31T23:59:60Z"], ["2016-12-31T10:00:60Z", "2023-02-29T10:00:00Z"]),
        ({"format": "time"}, ["10:00:00.5+01:00"], ["10:00:00", "24:00:00Z"]),
        ({"format": "duration"}, ["P1Y2MT3S", "P2W"], ["P", "P1YT", "P1Y2W"]),
        ({"format": "email"}, ["a.b+c@d-e.org"], ["a..b@c", "a@-b"]),
        ({"format": "email", "pattern": r"@example\.com$"}, ["a@example.com"], ["a@b", "@example.com"]),
        ({"format": "hostname"}, ["a-b.c"], ["a_b", "a" * 64, "a." * 127 + "a"]),
        ({"format": "ipv6"}, ["::", "1::8", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
        ({"format": "uri", "maxLength": 2083}, ["https://u@[::1]:8/a?b#c", "urn:a"], ["/a", "a:b c"]),
        ({"format": "uuid"}, ["-".join("a" * n for n in (8, 4, 4, 4, 12))], ["a" * 32]),
    ],
    ids=short_id,
)
def test_what_can_be_enforced_binds_in_both_modes(schema, allowed, refused):
    for strict in (True, False):
        assert_allows_only(matcher_for(schema, strict), allowed, refused)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": NULL}}, '{"a":null,"b":1}', r'{"\u0061":1}'),
        ({"properties": {"a": NULL}}, '{"b":1}', '{"a":null,"a":1}'),
        ({"properties": {"\n": NULL}}, r'{"\n":null,"\t":1}', r'{"\u000a":1}'),
        ({"patternProperties": {"^a": NULL}}, '{"b":1}', r'{"\u0061":1}'),
        ({"minProperties": 2}, '{"name":1,"age":2,"name":3}', '{"name":1,"name":2}'),
        ({"minProperties": 3, "required": ["a"]}, '{"a":1,"b":1,"c":1}', '{"a":1,"b":1,"b":1}'),
        ({"format": "hostname"}, '"a--b.c"', '"xn--a.c"'),
    ],
    ids=short_id,
)
def test_no_spelling_of_an_invalid_instance_passes_strict_mode(schema, valid, invalid):
    matcher = matcher_for(schema, strict=True)
    assert accepts(matcher, valid) and not accepts(matcher, invalid)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (False, [1, {}], []),
        (STRING | {"minLength": 3, "maxLength": 2}, ["a"], [1]),
        (closed(a={"enum": []}, b=NULL), [{"a": 1, "b": None}], [{"a": 1, "b": 1}]),
    ],
    ids=short_id,
)
def test_a_schema_that_no_value_fits_is_refused_only_in_strict_mode(schema, allowed, refused):
    constraint = json_schema_constraint(schema, "field", strict=False)
    assert_allows_only(matcher_of(build_grammar(constraint, None, {})), allowed, refused)
    with pytest.raises(ApiError, match="no JSON value fits it"):
        json_schema_constraint(schema, "field", strict=True)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"properties": {"a/b": {"type": "word"}}}, "`type` at #/properties/a~1b must be one or more of"),
        ({"properties": {"a": "string"}}, "#/properties/a must be a schema"),
        ({"required": "a"}, "`required` at # must be an array of strings"),
        ({"items": {"minLength": -1}}, "`minLength` at #/items must be an integer"),
        ({"uniqueItems": "yes"}, "`uniqueItems` at # must be true or false"),
        ({"anyOf": []}, "`anyOf` at # must be an array of one or more"),
        ({"pattern": "(a"}, "`pattern` at # is not a regular expression: unclosed group"),
        ({"patternProperties": {"[z-a]": {}}}, "`patternProperties` at # is not a regular expression"),
    ],
    ids=short_id,
)
def test_a_malformed_schema_is_refused_in_both_modes(schema, reason):
    for strict in (True, False):
        with pytest.raises(ValueError, match=reason):
            matcher_for(schema, strict)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({}, [{"a": 1}], [1]),
        ({"type": ["object", "null"], "required": ["a"]}, [{"a": 1}], [None, {}]),
        ({"anyOf": [closed(a=NULL), STRING]}, [{"a": None}], ["a", {}]),
        (DRAFT_7 | {"$ref": "#/definitions/a", "definitions": {"a": {"required": ["a"]}}}, [{"a": 1}], [1]),
        ({"properties": {"a": {"$ref": "#"}}, "additionalProperties": False}, [{"a": 1}], [{"a": {"b": 1}}]),
        ({"type": "array"}, [{"a": 1}], [[]]),
    ],
    ids=short_id,
)
def test_the_arguments_of_a_tool_are_the_objects_that_fit_its_schema(schema, allowed, refused):
    constraint = json_arguments_constraint(schema, "field", strict=False)
    assert_allows_only(matcher_of(build_grammar(constraint, None, {})), allowed, refused)


VALUES = [None, True, 0, 1, 2, 2.5, "", "a", "ab", "b", [], [1], [1, 1], ["a", None], {}]
VALUES += [{key: value} for key in "abc" for value in (1, "a", None, {})]


def random_schema(rng, depth):
    """Mixes keywords that can be enforced with those that cannot."""

    def child():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def one_of(*choices):
        return lambda: rng.choice(choices)

    makers = {
        "type": one_of("string", "integer", "number", "object", "array", ["string", "null"]),
        "enum": lambda: rng.sample(VALUES, 4),
        "pattern": one_of("^a", "b$", "^(?!a)", "^[ab]?$"),
        "required": one_of(["a"], ["b"]),
        "uniqueItems": one_of(True),
        "dependentRequired": one_of({"a": ["b"]}),
    }
    for suffix in ("imum", "Length", "Items", "Properties"):
        makers |= {f"min{suffix}": one_of(1, 2), f"max{suffix}": one_of(0, 1, 2)}
    if depth:
        nested = dict.fromkeys(("not", "if", "then", "items", "contains", "propertyNames"), child)
        nested |= dict.fromkeys(("additionalProperties", "unevaluatedProperties", "unevaluatedItems"), child)
        nested |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda: [child(), child()])
        nested["properties"] = lambda: {"a": child(), "b": child() if depth > 1 else {"$ref": "#"}}
        nested["patternProperties"] = lambda: {each: child() for each in rng.sample(["^a", "[ab]", "c"], 2)}
        makers = dict(rng.sample(sorted(makers.items()), 6)) | {"type": makers["type"]} | nested
    return {name: makers[name]() for name in rng.sample(sorted(makers), rng.randint(1, 3))}


def test_random_schemas_agree_with_a_validator():
    num_strict = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        schema = random_schema(rng, 2)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        lenient = matcher_for(schema, strict=False)
        assert [value for value in VALUES if is_valid(value) and not allows(lenient, value)] == [], schema
        try:
            strict = matcher_for(schema, strict=True)
        except ValueError:
            continue
        num_strict += 1
        for matcher in (strict, lenient):
            assert [value for value in VALUES if allows(matcher, value) != is_valid(value)] == [], schema
        for text in filter(None, (random_text(strict, rng, 80) for _ in range(3))):
            assert is_valid(json.loads(text)), (schema, text)
    assert num_strict > SEEDS // 4


def sent_matcher(front):
    return matcher_of(front.engine.submits[-1].sampling.grammar)


def response_format(schema, strict):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": strict}}


def test_a_request_is_refused_for_a_keyword_only_if_it_is_strict(front):
    schema, chat = closed(host=STRING | {"pattern": LOOK_AHEAD, "maxLength": 3}), {"messages": HELLO}

    def with_tool(strict):
        function = {"name": "f", "parameters": schema, "strict": strict}
        return chat | {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}

    for route, body in [
        (CHAT, chat | {"response_format": response_format(schema, False)}),
        (COMPLETIONS, {"prompt": "a", "json_schema": schema}),
    ]:
        ask(front.router, route, body | {"max_tokens": 1})
        assert_allows_only(sent_matcher(front), [{"host": "a.b"}], [{"host": "abcd"}, {}])
    ask(front.router, CHAT, with_tool(False) | {"max_tokens": 1})
    assert "maxLength" in front.engine.submits[-1].sampling.grammar
    for body, param in [
        (chat | {"response_format": response_format(schema, True)}, "response_format.json_schema.schema"),
        (with_tool(True), "tools[0].function.parameters"),
    ]:
        assert_error(front.router.post(CHAT, body), 400, "`pattern` at #/properties/host", param)


def test_strict_mode_takes_a_schema_at_the_limits_that_openai_documents(front):
    nested, nested_value = {"enum": [f"choice_{index:08}" for index in range(1000)]}, "choice_00000999"
    for _ in range(9):
        nested = {"anyOf": [{"type": "array", "items": closed(a=nested)}, NULL]}
        nested_value = [{"a": nested_value}]
    names = [f"property_number_{index:05}" for index in range(4990)]
    schema = closed(nested=nested, **dict.fromkeys(names, STRING | {"description": "One of many."}))
    body = {"messages": HELLO, "max_tokens": 1, "response_format": response_format(schema, True)}
    ask(front.router, CHAT, body)
    matcher = sent_matcher(front)
    start = json.dumps({"nested": nested_value, names[0]: "a"})[:-1]
    assert matcher.consume_tokens(list(start.encode())) and not matcher.compute_logit_bias()[ord("}")]
