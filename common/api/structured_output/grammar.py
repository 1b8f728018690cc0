"""Builds the llguidance grammar that a request sends to the engine in `Sampling.grammar`.

This takes two steps. A `*_constraint` function checks one field of the request, such as a JSON schema, and
turns it into a `Constraint`. `build_grammar` then puts the reasoning section in front of the constraint, and
checks the result in the sandbox (`sandbox.py`), so that an invalid or costly grammar never reaches an engine.
Both steps can block, so the API server calls them on a thread.

Throughout this module, `field` is the name of the request field that a 400 reports.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import LLMatcher

from ...protocol.engine import MAX_GRAMMAR_CHARS
from ...protocol.grammar_cost import mark_as_slow
from ..errors import ApiError
from ..http.json_decoding import decode_exactly, describe_json_error, encode_exactly
from ..reasoning_formats.base import ReasoningSection
from ..tool_formats.non_json.syntax import ArgumentSyntax
from .json_schema.plain import plain_schema
from .json_schema.style import DEFAULT_STYLE, JsonStyle, with_closed_objects
from .lark import ANY_TEXT, AddedTokens, json_expression, literal, text_through
from .pattern_cost import regex_excess
from .regex_rewriting import with_unambiguous_repeats
from .sandbox import SANDBOX, sandbox_cpu_s
from .sandbox_messages import (
    MAX_REASON_CHARS,
    CheckGrammars,
    CheckResult,
    ConvertArguments,
    ConvertGbnf,
    ConvertSchema,
    Task,
)

MAX_SCHEMA_CHARS = 2**20
MAX_SCHEMA_NESTING = 64
MAX_SCHEMA_KEYS = 5000  # of one object; OpenAI allows this many properties
MAX_PATTERN_CHARS = 2**16  # of a regex or an EBNF grammar
MAX_EBNF_RULES = 500
MAX_EBNF_GROUPS = 1000
MAX_STRUCTURES = 512
# The schemas of one request's tools or structures share this much CPU time for their conversion to Lark.
BASE_CONVERSION_S = 4.0
CONVERSION_S_PER_SCHEMA = 0.03
_STANDARD_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str)
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_SCHEMA_NESTING} levels"
# With forcing on, llguidance would emit required text as an added token, which the grammar then refuses.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


@dataclass(frozen=True)
class Constraint:
    """What an answer must match, as an expression in Lark (llguidance's grammar syntax)."""

    field: str
    expression: str
    rules: str = ""  # defines the rules that the expression uses
    nested: str | None = None  # the whole Lark grammar that `@nested` stands for
    parts: tuple["Constraint", ...] = ()  # inner constraints, such as each tool's schema


def build_grammar(
    constraint: Constraint, reasoning: ReasoningSection | None, added_tokens: AddedTokens
) -> str:
    """Returns the checked grammar. With `reasoning`, the constraint applies after that section ends."""
    grammar = _assemble(constraint, reasoning.rules(added_tokens) if reasoning else "")
    _check_limit(len(grammar), MAX_GRAMMAR_CHARS, "characters as a grammar", constraint.field)
    # A check follows only the start of a grammar, so it also gets each part alone, and can name the bad one.
    fields = {_assemble(each, ""): each.field for each in (*constraint.parts, constraint)}
    fields.setdefault(grammar, constraint.field)
    task = CheckGrammars(list(fields), tuple(sorted(added_tokens.values())))
    result = _run_check(task, constraint.field, *fields.values())
    if result.slow_compiled_bytes is not None:
        grammar = mark_as_slow(grammar, result.slow_compiled_bytes)
        _check_limit(len(grammar), MAX_GRAMMAR_CHARS, "characters as a grammar", constraint.field)
    return grammar


def json_object_constraint(field: str, style: JsonStyle = DEFAULT_STYLE) -> Constraint:
    return json_schema_constraint({"type": "object"}, field, style=style)


def json_schema_constraint(
    schema: dict[str, Any] | bool | str, field: str, *, strict: bool = True, style: JsonStyle = DEFAULT_STYLE
) -> Constraint:
    """Builds the constraint for a JSON schema, which may be given as text.

    With `strict`, a keyword that cannot be enforced gets a 400, and so does a schema that no value fits.
    Otherwise the keyword is skipped, and every valid schema within the limits is served.
    """
    if isinstance(schema, bool) or schema in ("true", "false"):
        schema = {"allOf": [schema in (True, "true")]}
    return _schema_constraint(_json_object(schema, field), field, strict, only_objects=False, style=style)


def json_arguments_constraint(schema: dict[str, Any], field: str, *, strict: bool) -> Constraint:
    """Builds the constraint for a tool's arguments, which are the JSON objects that fit its schema."""
    return _schema_constraint(_json_object(schema, field), field, strict, only_objects=True)


def non_json_arguments_constraint(
    schema: dict[str, Any], field: str, syntax: ArgumentSyntax, *, strict: bool
) -> Constraint:
    """Builds the constraint for a tool's arguments in a format that does not write them as JSON."""
    task = ConvertArguments(encode_exactly(_json_object(schema, field)).decode(), strict, syntax)
    return Constraint(field, _run_check(task, field).text)


def _schema_constraint(
    schema: dict[str, Any], field: str, strict: bool, only_objects: bool, style: JsonStyle = DEFAULT_STYLE
) -> Constraint:
    if style.closes_objects:
        schema = with_closed_objects(schema)
    if style.whitespace_pattern is None and (plain := plain_schema(schema, only_objects)) is not None:
        return Constraint(field, json_expression(plain))
    task = ConvertSchema(encode_exactly(schema).decode(), strict, only_objects, style.whitespace_pattern)
    return Constraint(field, _run_check(task, field).text)


def regex_constraint(pattern: str, field: str) -> Constraint:
    _check_limit(len(pattern), MAX_PATTERN_CHARS, "characters", field)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise invalid(field, "it ends with a backslash that escapes nothing")
    pattern = with_unambiguous_repeats(pattern, is_search=False)
    _check_pattern(pattern, field)
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(pattern or "()"))["grammars"]
    return Constraint(field, "@nested", nested=grammar["lark_grammar"])


def ebnf_constraint(text: str, field: str) -> Constraint:
    """Builds the constraint for a grammar in llama.cpp's GBNF syntax, which starts at the rule `root`."""
    _check_limit(len(text), MAX_PATTERN_CHARS, "characters", field)
    _check_limit(text.count("::="), MAX_EBNF_RULES, "rules", field)
    _check_limit(text.count("("), MAX_EBNF_GROUPS, "opening parentheses", field)
    return Constraint(field, "@nested", nested=_run_check(ConvertGbnf(text), field).text)


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | None = None


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    structures: list[_Structure]
    triggers: list[str]
    type: str = "structural_tag"


def structural_tag_constraint(
    tag: dict[str, Any] | str, field: str, added_tokens: AddedTokens, style: JsonStyle = DEFAULT_STYLE
) -> Constraint:
    """Allows free text in which each trigger must continue as a structure: `begin`, the JSON, then `end`."""
    try:
        parsed = msgspec.convert(_json_object(tag, field), _StructuralTag)
    except msgspec.ValidationError as error:
        raise invalid(field, str(error)) from None
    for items, name in ((parsed.structures, "structures"), (parsed.triggers, "triggers")):
        _check_limit(len(items), MAX_STRUCTURES, name, field)
        if not items or not all(items):
            raise invalid(field, f"`{name}` is empty, or has an empty item")
    schemas = (
        json_schema_constraint(each.schema or {}, field, strict=False, style=style)
        for each in parsed.structures
    )
    rules, choices, bodies = "", [], collect_parts(schemas, field)
    for index, structure in enumerate(parsed.structures):
        trigger = min(filter(structure.begin.startswith, parsed.triggers), key=len, default=None)
        if trigger is None:
            raise invalid(field, f"{structure.begin!r} begins with none of the triggers")
        # A trigger cannot end in the middle of an added token, so it is extended to the whole token.
        trigger = max(filter(structure.begin.startswith, added_tokens), key=len, default=trigger)
        rules += text_through(f"trigger_{index}", trigger, added_tokens)
        begin = literal(structure.begin.removeprefix(trigger), added_tokens)
        end = literal(structure.end, added_tokens)
        choices.append(f"trigger_{index} {begin} {bodies[index].expression} {end}")
    return Constraint(field, f"({' | '.join(choices)})* {ANY_TEXT}", rules, parts=bodies)


def collect_parts(parts: Iterable[Constraint], field: str) -> tuple[Constraint, ...]:
    """Consumes a generator of constraints, and raises a 400 once together they are too large or too slow."""
    collected, num_chars, cpu_before_s = [], 0, sandbox_cpu_s()
    for part in parts:
        num_chars += len(part.expression)
        _check_limit(num_chars, MAX_GRAMMAR_CHARS, "or more characters as a grammar", field)
        collected.append(part)
        limit_s = BASE_CONVERSION_S + CONVERSION_S_PER_SCHEMA * len(collected)
        if sandbox_cpu_s() - cpu_before_s > limit_s:
            raise invalid(field, f"its first {len(collected)} schemas take over {limit_s:.1f} s to compile")
    return tuple(collected)


def invalid(field: str, reason: str) -> ApiError:
    return ApiError(400, f"`{field}` is invalid: {reason[:MAX_REASON_CHARS]}", field)


def _assemble(constraint: Constraint, reasoning_rules: str) -> str:
    """Returns the complete grammar in llguidance's JSON form."""
    start = f"start: {'reasoning ' if reasoning_rules else ''}answer\nanswer: {constraint.expression}\n"
    grammars = [{"name": "main", "lark_grammar": _OPTIONS + start + constraint.rules + reasoning_rules}]
    if constraint.nested:
        grammars.append({"name": "nested", "lark_grammar": constraint.nested})
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def _run_check(task: Task, field: str, *grammar_fields: str) -> CheckResult:
    """Runs a task in the sandbox, and raises a 400 if it fails. `grammar_fields` name the task's grammars."""
    result = SANDBOX.run(task, field)
    if result.error is not None:
        raise invalid(field if result.index is None else grammar_fields[result.index], result.error)
    return result


def _json_object(value: dict[str, Any] | str, field: str) -> dict[str, Any]:
    """Parses the value if it is text, and checks that it is a JSON object within the limits."""
    try:
        text = value if isinstance(value, str) else _STANDARD_JSON.encode(value)
        _check_limit(len(text), MAX_SCHEMA_CHARS, "characters", field)
        parsed = decode_exactly(text) if isinstance(value, str) else value
    except RecursionError:
        raise invalid(field, _TOO_DEEP) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise invalid(field, describe_json_error(error, len(value))) from None
    if not isinstance(parsed, dict):
        raise invalid(field, "it must be a JSON object")
    _check_shape(parsed, field)
    return parsed


def _check_shape(schema: dict[str, Any], field: str) -> None:
    """Checks a schema's nesting, the size of its objects and the cost of its patterns."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_NESTING):
        for node in level:
            if isinstance(node, dict):
                _check_limit(len(node), MAX_SCHEMA_KEYS, "keys in one object", field)
                keyed = node.get("patternProperties")
                for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
                    if isinstance(pattern, str):
                        _check_pattern(pattern, field)
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise invalid(field, _TOO_DEEP)


def _check_pattern(pattern: str, field: str) -> None:
    if reason := regex_excess(pattern):
        raise invalid(field, reason)


def _check_limit(count: int, limit: int, unit: str, field: str) -> None:
    if count > limit:
        raise invalid(field, f"it has {count} {unit}, and the limit is {limit}")
