"""The fields that ask for structured output."""

from typing import Any, ClassVar, Literal, NamedTuple

from ..errors import ApiError
from ..http.body import Fields
from ..http.json_decoding import decode_exactly
from ..inputs.sampling_params import SamplingFields
from ..text.tokenizer import Tokenizer
from . import grammar as grammars
from .grammar import Constraint


class JsonSchemaFormat(Fields):
    schema: dict[str, Any]
    strict: bool = False

    without_effect: ClassVar[frozenset[str]] = frozenset({"name", "description"})


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class Structure(NamedTuple):
    constraint: Constraint | None = None
    kept_tokens: frozenset[int] = frozenset()  # special, but part of the structure

    def grammar(self, tokenizer: Tokenizer) -> str | None:
        if self.constraint is None:
            return None
        return grammars.build_grammar(self.constraint, None, tokenizer.added_tokens)


def parse_structured_output(
    tokenizer: Tokenizer,
    fields: SamplingFields,
    response_format: ResponseFormat | None = None,
    path: str = "",
) -> Structure:
    asked = [] if response_format is None else _of_response_format(tokenizer, response_format)
    if fields.json_schema is not None:
        asked.append(Structure(grammars.json_schema_constraint(fields.json_schema, f"{path}json_schema")))
    if fields.regex is not None:
        asked.append(Structure(grammars.regex_constraint(fields.regex, f"{path}regex")))
    if fields.ebnf is not None:
        asked.append(Structure(grammars.ebnf_constraint(fields.ebnf, f"{path}ebnf")))
    if fields.structural_tag is not None:
        asked.append(_tagged(tokenizer, fields.structural_tag, f"{path}structural_tag"))
    if len(asked) > 1:
        first, second, *_ = (each.constraint.field for each in asked if each.constraint)
        raise ApiError(400, f"`{first}` and `{second}` both constrain the answer; give one", second)
    return asked[0] if asked else Structure()


def _of_response_format(tokenizer: Tokenizer, wanted: ResponseFormat) -> list[Structure]:
    for name, kind in (
        ("json_schema", "json_schema"),
        ("structures", "structural_tag"),
        ("triggers", "structural_tag"),
    ):
        if (getattr(wanted, name) is None) == (wanted.type == kind):
            param, verdict = f"response_format.{name}", "required" if wanted.type == kind else "not supported"
            raise ApiError(400, f"`{param}` is {verdict} with the type {wanted.type!r}", param)
    if given := wanted.json_schema:
        param = "response_format.json_schema.schema"
        return [Structure(grammars.json_schema_constraint(given.schema, param, strict=given.strict))]
    if wanted.type == "structural_tag":
        tag = {"structures": wanted.structures, "triggers": wanted.triggers}
        return [_tagged(tokenizer, tag, "response_format")]
    return [] if wanted.type == "text" else [Structure(grammars.json_object_constraint("response_format"))]


def _tagged(tokenizer: Tokenizer, tag: str | dict[str, Any], param: str) -> Structure:
    constraint = grammars.structural_tag_constraint(tag, param, tokenizer.added_tokens)
    parsed: Any = decode_exactly(tag) if isinstance(tag, str) else tag
    marks = "\n".join(each[side] for each in parsed["structures"] for side in ("begin", "end"))
    return Structure(
        constraint, frozenset(token for text, token in tokenizer.added_tokens.items() if text in marks)
    )
