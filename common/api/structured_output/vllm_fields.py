"""Reads vLLM's fields for structured output: `structured_outputs`, and the older `guided_*` fields.

`openai/base.py` calls `parse_vllm_fields` for the chat and completions routes.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Protocol

from msgspec import Meta

from ..http.body import Fields
from ..text.tokenizer import Tokenizer
from . import grammar as grammars
from .fields import StructuredOutput, parse_structural_tag
from .grammar import Constraint
from .json_schema.style import JsonStyle
from .lark import quoted
from .lark_to_gbnf import is_lark, lark_to_gbnf

MAX_CHOICE_STRINGS = 16_384
GUIDED_FIELDS = frozenset(
    {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"}
)

Choices = Annotated[list[str], Meta(min_length=1, max_length=MAX_CHOICE_STRINGS)]
WhitespacePattern = Annotated[str, Meta(max_length=64)]

# A pattern of these parts can be written into a grammar as it is, since it has no `/` and no lone backslash.
_WHITESPACE_SYNTAX = re.compile(r"(?:[ \[\]()|?*+{},:0-9]|\\[ntrs ])*")
_CONTROL_ESCAPES = str.maketrans({"\n": r"\n", "\t": r"\t", "\r": r"\r"})


class StructuredOutputs(Fields):
    """The `structured_outputs` object, which may hold one constraint."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: WhitespacePattern | None = None

    # vLLM's own client classes serialise the last two.
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"disable_fallback", "_backend", "_backend_was_auto"}
    )
    holds_json: ClassVar[frozenset[str]] = frozenset({"json", "structural_tag"})


class VllmFields(Protocol):
    """A request body that has vLLM's fields for structured output."""

    structured_outputs: StructuredOutputs | None
    guided_json: str | dict[str, Any] | None
    guided_regex: str | None
    guided_choice: Choices | None
    guided_grammar: str | None
    guided_whitespace_pattern: str | None


def json_style(body: VllmFields) -> JsonStyle:
    """Returns the options for JSON. They apply to `response_format` too, but not to tool calls."""
    options = body.structured_outputs or StructuredOutputs()
    field, pattern = "structured_outputs.whitespace_pattern", options.whitespace_pattern
    if pattern is None:
        field, pattern = "guided_whitespace_pattern", body.guided_whitespace_pattern
    pattern = "" if options.disable_any_whitespace else pattern and pattern.translate(_CONTROL_ESCAPES)
    if pattern:
        if not _WHITESPACE_SYNTAX.fullmatch(pattern):
            raise grammars.invalid(field, "it may match only spaces, tabs and line breaks")
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise grammars.invalid(field, str(error)) from None
    return JsonStyle(pattern, options.disable_additional_properties)


def parse_vllm_fields(tokenizer: Tokenizer, body: VllmFields, style: JsonStyle) -> Iterator[StructuredOutput]:
    """Yields the constraint of each field that is given. Blocks while a grammar is converted."""
    older = StructuredOutputs(body.guided_json, body.guided_regex, body.guided_choice, body.guided_grammar)
    for prefix, given in (("structured_outputs.", body.structured_outputs), ("guided_", older)):
        if given is None:
            continue
        if given.json is not None:
            yield StructuredOutput(
                grammars.json_schema_constraint(given.json, f"{prefix}json", strict=False, style=style)
            )
        if given.json_object:
            yield StructuredOutput(grammars.json_object_constraint(f"{prefix}json_object", style))
        if given.regex is not None:
            yield StructuredOutput(grammars.regex_constraint(given.regex, f"{prefix}regex"))
        if given.choice is not None:
            yield StructuredOutput(_choice_constraint(given.choice, f"{prefix}choice"))
        if given.grammar is not None:
            yield StructuredOutput(_grammar_constraint(given.grammar, f"{prefix}grammar"))
        if given.structural_tag is not None:
            yield parse_structural_tag(tokenizer, given.structural_tag, f"{prefix}structural_tag", style)


def _grammar_constraint(grammar: str, field: str) -> Constraint:
    """Builds the constraint for a grammar in GBNF or Lark. `ebnf_constraint` refuses one that is too long."""
    try:
        needs_conversion = len(grammar) <= grammars.MAX_PATTERN_CHARS and is_lark(grammar)
        gbnf = lark_to_gbnf(grammar) if needs_conversion else grammar
    except ValueError as error:
        raise grammars.invalid(field, str(error)) from None
    return grammars.ebnf_constraint(gbnf, field)


def _choice_constraint(choices: list[str], field: str) -> Constraint:
    """Allows exactly one of the strings. They form one lexeme, so a string may be the start of another."""
    alternatives = " | ".join(map(quoted, dict.fromkeys(choices)))
    return Constraint(field, "@nested", nested=f"start: CHOICE\nCHOICE: {alternatives}\n")
