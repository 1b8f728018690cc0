"""No number in a JSON schema is rounded, or makes the schema fail."""

import json
import os
import random
import re
from fractions import Fraction

import jsonschema
import pytest

from support.grammar_checks import accepts, matcher_of, random_text
from twostroke.common.api.conversation.messages import Tool, ToolChoice
from twostroke.common.api.errors import ApiError
from twostroke.common.api.http.json_decoding import decode_exactly
from twostroke.common.api.reasoning_formats.registry import REASONING_FORMATS
from twostroke.common.api.structured_output.grammar import (
    build_grammar,
    json_schema_constraint,
    structural_tag_constraint,
)
from twostroke.common.api.structured_output.json_schema.to_lark import schema_to_lark
from twostroke.common.api.tool_formats.constraint import tool_constraint
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS

SEEDS = int(os.environ.get("FUZZ_SEEDS", "40"))
BIG = 1234567890123456789
LONG = "0.12345678901234567890123"
INT64 = '"minimum": -9223372036854775808, "maximum": 9223372036854775807'


def matcher_for(schema, strict=True):
    return matcher_of(build_grammar(json_schema_constraint(schema, "field", strict=strict), None, {}))


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (f'{{"enum": [{BIG}, "a", null]}}', f'{BIG} "a" null', f"1234567890123456768 {BIG + 1} true"),
        (f'{{"const": {{"a": [-{BIG}, {LONG}]}}}}', f'{{"a":[-{BIG},{LONG}]}}', f'{{"a":[-{BIG}]}} {{}}'),
        (f'{{"const": {10**40 + 1}}}', f"{10**40 + 1}", f"{10**40} 1e40"),
        ('{"enum": [1e23, 1e-7, 1e400, -2.5]}', "1e23 1e+23 1e-07 0.0000001 1e400 -2.5", "1e22 2.5"),
        (f'{{"type": "integer", {INT64}}}', f"0 -5 {2**63 - 1} {-(2**63)}", f"{2**63} {-(2**63) - 1} 1.5 01"),
        (f'{{"type": "integer", "minimum": 0, "maximum": {2**64 - 1}}}', f"0 {2**64 - 1}", f"{2**64} -1"),
        (f'{{"type": "integer", "exclusiveMinimum": {BIG}}}', f"{BIG + 1} {10**50}", f"{BIG} 5"),
        (f'{{"maximum": {BIG}, "exclusiveMaximum": true}}', f'{BIG - 1}.99 "a" [1]', f"{BIG} {BIG}.0"),
        (f'{{"type": "number", "minimum": {LONG}}}', f"{LONG} {LONG}1 0.2", f"{LONG[:-1]} {LONG[:-1]}29"),
        ('{"type": "number", "maximum": 8.85}', "8.8 8.85 8.850 8 -9", "8.851 8.9"),
        ('{"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.007}', "0.001", "0 0.0 0.007"),
        ('{"minimum": 5e-324, "maximum": 1.7976931348623157e308}', f"0.5 3 {10**308}", f"0 {2 * 10**308}"),
        ('{"type": "number", "multipleOf": 0.07}', "0 0.07 -0.7 7 864.15", "0.08 1 0.071"),
        ('{"type": "number", "multipleOf": 0.25}', "0.25 0.5 0.50 2", "0.3"),
        ('{"type": "number", "multipleOf": 1e-12}', "0.000000000001 5", "0.0000000000001"),
        (f'{{"type": "integer", "multipleOf": 86400, {INT64}}}', f"0 {86400 * 10**14}", "86401 43200"),
        (f'{{"type": "integer", "multipleOf": 1000003, {INT64}}}', f"0 {1000003 * 987}", "1000004"),
        ('{"type": "integer", "multipleOf": 10007}', f"0 {10007 * 98765432}", "1000004"),
        ('{"type": "integer", "multipleOf": 997, "minimum": 0, "maximum": 1e7}', f"0 {997 * 9876}", "998"),
        (f'{{"type": "integer", "multipleOf": {2**32}}}', f"0 {2**32} {-(2**40)}", f"{2**32 + 1} {2**31}"),
        (f'{{"type": "integer", "multipleOf": {BIG}, "minimum": 1}}', f"{BIG} {3 * BIG}", f"0 {BIG + 1}"),
        (f'{{"type": "string", "minLength": 1.0, "maxLength": {2**64}}}', '"a" "abc"', '""'),
        ('{"type": "string", "pattern": "^a+$", "maxLength": 2147483647}', '"aa"', '"b"'),
        ('{"type": "string", "pattern": "^a+$", "maxLength": 1e6}', '"aa"', '"b"'),
        (f'{{"type": "array", "minItems": 1, "maxItems": {2**63 - 1}}}', "[1] [1,[]]", "[]"),
        ('{"type": "array", "items": {"type": "null"}, "maxItems": 1e9}', "[] [null,null]", "[1]"),
        ('{"properties": {"a": {}}, "maxProperties": 4294967295}', '{} {"a":1,"b":2}', '{"a"}'),
        ('{"type": "number", "minimum": -1e-999, "maximum": 1e999999}', "0 12.5", "-0.1"),
        ('{"type": "boolean", "default": 1e999}', "true", "1"),
    ],
    ids=lambda value: value[:40],
)
def test_a_schema_allows_exactly_its_numbers(schema, allowed, refused):
    matcher = matcher_for(schema)
    assert [text for text in allowed.split() if not accepts(matcher, text)] == []
    assert [text for text in refused.split() if accepts(matcher, text)] == []


@pytest.mark.parametrize(
    ("divisors", "bounds"),
    [
        (
            [7, 1024, 1440, 2048, 4096, 10007, 65536, 86400, 2**20, 86400000, 604800000, 10**9, 2**30],
            {"minimum": 0},
        ),
        ([1024, 3600, 86400, 2**20, 2**24, 86400000], {}),
        ([1024, 2**20, 86400000], {"minimum": 1}),
        ([1024, 2**20], {"maximum": -1}),
        ([1024, 1440, 4096, 86400, 86400000, 604800000], {"minimum": -5000, "maximum": 10**17}),
        ([1024, 86400, 2**20], {"minimum": 0, "type": "number"}),
    ],
    ids=str,
)
def test_every_multiple_of_a_divisor_is_allowed_and_no_other_number(divisors, bounds):
    rng = random.Random(0)
    for divisor in divisors:
        matcher = matcher_for({"type": "integer", "multipleOf": divisor} | bounds)
        factors = [0, 1, 8192, *(rng.randrange(10**digits) for digits in range(1, 10))]
        multiples = [sign * factor * divisor for factor in factors for sign in (1, -1)]
        for value in (each + offset for each in multiples for offset in (0, 1, divisor // 2)):
            fits = value % divisor == 0 and bounds.get("minimum", value) <= value <= bounds.get(
                "maximum", value
            )
            assert accepts(matcher, str(value)) == fits, (divisor, value)


@pytest.mark.parametrize(("count", "required"), [(1000, []), (1700, ["x"])])
def test_an_object_with_an_exact_number_may_have_many_optional_properties(count, required):
    properties = {"x": {"maximum": 1.5}} | {f"p{index}": {"type": "null"} for index in range(count)}
    matcher = matcher_for({"type": "object", "properties": properties, "required": required})
    for names in ([], ["p0"], ["p1", "p500", f"p{count - 1}", "other"]):
        assert accepts(matcher, json.dumps({"x": 1.5} | dict.fromkeys(names)))
    assert not accepts(matcher, '{"x": 1.6}') and not accepts(matcher, '{"x": 1, "p900": 1}')


def test_the_rest_of_a_schema_with_exact_numbers_is_still_enforced():
    node = {
        "type": "object",
        "properties": {
            "id": {"$ref": "#id", "minimum": BIG},
            "day": {"type": "string", "format": "date"},
            "children": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
        },
        "patternProperties": {"^x-": {"type": "boolean"}},
        "required": ["id"],
        "additionalProperties": False,
    }
    schema = {"$ref": "#/$defs/node", "$defs": {"node": node, "id": {"$anchor": "id", "type": "integer"}}}
    matcher, leaf = matcher_for(schema), {"id": BIG}
    whole = {"id": BIG + 1, "day": "2024-02-29", "children": [leaf, leaf], "x-a": True}
    assert accepts(matcher, json.dumps(whole)) and accepts(matcher, json.dumps(whole, indent=4))
    for change in [{"id": BIG - 1}, {"day": "soon"}, {"children": [leaf] * 3}, {"x-a": 1}, {"ax-": True}]:
        assert not accepts(matcher, json.dumps(whole | change))
    assert not accepts(matcher, "{" + " " * 41 + f'"id":{BIG}}}')


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"minimum": BIG, "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": BIG, "exclusiveMaximum": BIG}, "no JSON value fits"),
        ({"type": "number", "multipleOf": 0}, "multipleOf"),
        ({"type": "array", "maxItems": 1.5}, "maxItems"),
        ({"const": float("nan")}, "float"),
        ('{"const": 1e99999999999999999999}', "exponent"),
    ],
)
def test_a_schema_that_cannot_be_met_is_refused_with_the_reason(schema, reason):
    with pytest.raises(ApiError, match=reason) as caught:
        matcher_for(schema)
    assert (caught.value.status, caught.value.param) == (400, "field")


def test_tools_and_structures_keep_their_numbers_beside_other_schemas_and_after_reasoning():
    exact = {"properties": {"v": {"enum": [BIG, "a"]}}, "required": ["v"], "additionalProperties": False}
    tools = [Tool("exact", exact), Tool("plain", {"properties": {"v": {"type": "integer"}}})]
    constraint = tool_constraint(TOOL_FORMATS["hermes"], tools, ToolChoice("required"), {})
    calls = matcher_of(build_grammar(constraint, REASONING_FORMATS["qwen3"].section_after("<think>"), {}))
    tag = {"triggers": ["@"], "structures": [{"begin": "@f", "schema": exact, "end": ";"}]}
    tagged = matcher_of(build_grammar(structural_tag_constraint(tag, "field", {}), None, {}))
    for value in (BIG, "a", BIG + 1):
        objects = (
            json.dumps({"name": name, "arguments": {"v": v}}) for name, v in [("exact", value), ("plain", 1)]
        )
        text = "Hm</think>" + "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
        assert accepts(calls, text) == (value != BIG + 1)
        assert accepts(tagged, f"a @f{json.dumps({'v': value})}; b") == (value != BIG + 1)


def random_number(rng):
    digits = rng.choice([1, 1, 2, 3, 19, 25])
    text = str(rng.randrange(10**digits))
    text += rng.choice(["", "", f".{rng.randrange(100):02}", f".{rng.randrange(10**20):022}", "e3", "e-3"])
    return rng.choice(["", "-"]) + text


def random_schema(rng, depth):
    """Returns JSON text, so that no number passes through a float."""

    def some(**keywords):
        return [f'"{name}": {make()}' for name, make in keywords.items() if rng.random() < 0.45]

    def child():
        return random_schema(rng, depth - 1)

    def number():
        return random_number(rng)

    def count():
        return rng.choice([0, 1, 2, 3])

    kind = rng.choice(["integer", "number", "string", "enum"] + ["array", "object", "anyOf", "allOf"] * depth)
    if kind in ("anyOf", "allOf"):
        return f'{{"{kind}": [{child()}, {child()}]}}'
    if kind == "enum":
        return f'{{"enum": [{number()}, 1, "ab", true, [{number()}], {{"a": {number()}}}]}}'
    if kind == "string":
        parts = some(maxLength=count, pattern=lambda: '"^[ab]*$"')
    elif kind == "array":
        parts = some(prefixItems=lambda: f"[{child()}, {child()}]", minItems=count, maxItems=count)
        parts.append(f'"items": {rng.choice([child(), "false"])}')
    elif kind == "object":
        parts = some(required=lambda: json.dumps(rng.sample("abc", 2)), maxProperties=count)
        parts += some(minProperties=lambda: 1, patternProperties=lambda: f'{{"^[bd]$": {child()}}}')
        parts.append(f'"properties": {{"a": {child()}, "b": {child()}}}')
        parts.append(f'"additionalProperties": {rng.choice([child(), "false"])}')
    else:
        parts = some(
            minimum=number, maximum=number, multipleOf=lambda: rng.choice(["3", "0.07", "2.5", "100"])
        )
        parts += some(**{rng.choice(["exclusiveMinimum", "exclusiveMaximum"]): number})
    return f'{{"type": "{kind}"{"".join(f", {part}" for part in parts)}}}'


def as_fractions(text):
    def number(literal):
        return int(value) if (value := Fraction(literal)).denominator == 1 else value

    return json.loads(text, parse_float=number)


def compiled(schema):
    """Returns None for a schema that allows no value."""
    try:
        return matcher_of(f"start: {schema_to_lark(decode_exactly(schema), strict=True)}")
    except ValueError as error:
        assert "no JSON value" in str(error) or "nsatisfiable" in str(error), schema
        return None


def test_random_answers_fit_random_schemas_by_exact_arithmetic():
    num_answers = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        schema = random_schema(rng, 2)
        validator = jsonschema.Draft202012Validator(as_fractions(schema))
        matcher = compiled(schema)
        for text in filter(None, (random_text(matcher, rng) for _ in range(5 if matcher else 0))):
            if not any(len(power) > 3 for power in re.findall(r"\d[eE][+-]?(\d+)", text)):
                assert validator.is_valid(as_fractions(text)), (seed, schema, text)
                num_answers += 1
    assert num_answers > SEEDS


def test_numbers_near_random_bounds_are_allowed_exactly_when_they_fit():
    for seed in range(SEEDS):
        rng = random.Random(seed)
        while '"enum"' in (schema := random_schema(rng, 0)) or '"string"' in schema:
            pass
        parsed, matcher = as_fractions(schema), compiled(schema)
        validator, step = jsonschema.Draft202012Validator(parsed), parsed.get("multipleOf", Fraction(1, 10))
        for centre in [0, *(value for value in parsed.values() if not isinstance(value, str))]:
            near = [centre + sign * Fraction(1, 10**places) for sign in (-1, 0, 1) for places in (0, 2, 23)]
            for value in near + [(centre // step + offset) * step for offset in (-1, 0, 1, 2)]:
                digits = str(abs(int(value * 10**30))).zfill(31)
                text = f"{'-' * (value < 0)}{digits[:-30]}.{digits[-30:]}".rstrip("0").rstrip(".")
                fits = validator.is_valid(as_fractions(text))
                assert bool(matcher and accepts(matcher, text)) == fits, (seed, schema, text)
