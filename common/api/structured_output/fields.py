"""Reads the request fields that ask for structured output, for the chat, completions and generate routes.

These are OpenAI's `response_format`, and SGLang's `json_schema`, `regex`, `ebnf` and `structural_tag`.
`vllm_fields.py` reads vLLM's fields.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from ..errors import ApiError
from ..http.body import Fields
from ..http.json_decoding import decode_exactly
from ..inputs.sampling_params import SamplingFields
from ..text.tokenizer import Tokenizer
from . import grammar as grammars
from .grammar import Constraint, json_schema_constraint
from .json_schema.style import DEFAULT_STYLE, JsonStyle


class JsonSchemaFormat(Fields):
    schema: dict[str, Any] | bool = msgspec.field(default_factory=dict)  # the default allows any JSON
    strict: bool = False

    without_effect: ClassVar[frozenset[str]] = frozenset({"name", "description"})


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class StructuredOutput(NamedTuple):
    """What a request's answer must match. `constraint` is None if the answer is free text."""

    constraint: Constraint | None = None
    kept_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, as part of a tag
    triggers: tuple[str, ...] = ()  # of a structural tag, which allows free text until one of them

    def allows_as_free_text(self, text: str) -> bool:
        """Returns whether an answer may begin with the text, and leave the whole constraint still to come."""
        return bool(self.triggers) and not any(trigger in text for trigger in self.triggers)

    def grammar(self, tokenizer: Tokenizer) -> str | None:
        """Builds and checks the grammar for an answer that has no reasoning section and no tools. Blocks."""
        if self.constraint is None:
            return None
        return grammars.build_grammar(self.constraint, None, tokenizer.added_tokens)


def parse_structured_output(
    tokenizer: Tokenizer,
    fields: SamplingFields,
    response_format: ResponseFormat | None = None,
    path: str = "",
    style: JsonStyle = DEFAULT_STYLE,
) -> StructuredOutput:
    """Returns the request's constraint, or raises a 400 for two. `path` prefixes field names in errors."""
    given = [] if response_format is None else _parse_response_format(tokenizer, response_format, style)
    if fields.json_schema is not None:
        constraint = json_schema_constraint(
            fields.json_schema, f"{path}json_schema", strict=False, style=style
        )
        given.append(StructuredOutput(constraint))
    if fields.regex is not None:
        given.append(StructuredOutput(grammars.regex_constraint(fields.regex, f"{path}regex")))
    if fields.ebnf is not None:
        given.append(StructuredOutput(grammars.ebnf_constraint(fields.ebnf, f"{path}ebnf")))
    if fields.structural_tag is not None:
        given.append(parse_structural_tag(tokenizer, fields.structural_tag, f"{path}structural_tag", style))
    return at_most_one(given)


def at_most_one(given: Iterable[StructuredOutput]) -> StructuredOutput:
    """Returns the only item with a constraint, if there is one. Raises a 400 if there are several."""
    constrained = [each for each in given if each.constraint]
    if len(constrained) > 1:
        first, second, *_ = (each.constraint.field for each in constrained if each.constraint)
        raise ApiError(400, f"`{first}` and `{second}` both constrain the answer; give one", second)
    return constrained[0] if constrained else StructuredOutput()


def _parse_response_format(
    tokenizer: Tokenizer, given: ResponseFormat, style: JsonStyle
) -> list[StructuredOutput]:
    field_types = {"json_schema": "json_schema", "structures": "structural_tag", "triggers": "structural_tag"}
    for name, kind in field_types.items():
        if (getattr(given, name) is None) == (given.type == kind):
            param, problem = f"response_format.{name}", "required" if given.type == kind else "not supported"
            raise ApiError(400, f"`{param}` is {problem} with the type {given.type!r}", param)
    if spec := given.json_schema:
        param = "response_format.json_schema.schema"
        return [StructuredOutput(json_schema_constraint(spec.schema, param, strict=spec.strict, style=style))]
    if given.type == "structural_tag":
        tag = {"structures": given.structures, "triggers": given.triggers}
        return [parse_structural_tag(tokenizer, tag, "response_format", style)]
    is_json = given.type == "json_object"
    return [StructuredOutput(grammars.json_object_constraint("response_format", style))] if is_json else []


def parse_structural_tag(
    tokenizer: Tokenizer, tag: str | dict[str, Any], param: str, style: JsonStyle
) -> StructuredOutput:
    constraint = grammars.structural_tag_constraint(tag, param, tokenizer.added_tokens, style)
    parsed: Any = decode_exactly(tag) if isinstance(tag, str) else tag
    delimiters = "\n".join(each[side] for each in parsed["structures"] for side in ("begin", "end"))
    kept_tokens = frozenset(token for text, token in tokenizer.added_tokens.items() if text in delimiters)
    return StructuredOutput(constraint, kept_tokens, tuple(parsed["triggers"]))
