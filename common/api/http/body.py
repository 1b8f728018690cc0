"""Parses a request body into the typed schema of its route, and turns schema violations into 400 errors.

The routes parse their bodies here, with msgspec, instead of leaving that to FastAPI. `openapi_body` therefore
supplies the OpenAPI description that FastAPI would have derived.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from ..errors import ApiError
from .json_decoding import JsonBudget, restore_schema_numbers

# An unknown field is normally ignored if it is false. These fields default to true on other servers, so false
# asks for a change of behaviour that this server would not make, and is refused.
_ON_BY_DEFAULT_ELSEWHERE = frozenset(
    {
        *("add_special_tokens", "add_generation_prompt", "skip_special_tokens", "detokenize", "do_sample"),
        *("enable_thinking", "thinking", "think", "reasoning", "include_reasoning", "normalize"),
        "use_activation",
    }
)
# These empty values ask for something: OpenAI's web search, and any JSON.
_MEANINGFUL_EMPTY_VALUES: dict[str, object] = {"web_search_options": {}, "guided_json": {}}


class Fields(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The base class of every JSON object in a request body.

    A field that would change the result is either honoured or refused, and never silently ignored. Subclasses
    list their special cases in the class variables. A field may hold a tagged union of subclasses, each
    declared with `tag_field="type"` and its own `tag`.
    """

    without_effect: ClassVar[frozenset[str]] = frozenset()  # fields that are accepted and ignored
    # These fields are not supported. Each is accepted only with this value, which leaves its feature off.
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {}
    # These fields count as left out if they are false or empty, as unknown fields do.
    absent_if_empty: ClassVar[frozenset[str]] = frozenset()
    # What to send instead of another server's field. It also applies to a boolean in our field of that name.
    advice_for_fields: ClassVar[Mapping[str, str]] = {}
    keeps_null: ClassVar[frozenset[str]] = frozenset()  # fields where null differs from leaving them out
    holds_json: ClassVar[frozenset[str]] = frozenset()  # fields whose string is parsed as JSON later
    # In a tagged union, an object without a tag is this variant if it has this field, such as `role`.
    implied_by: ClassVar[str | None] = None
    # For some unsupported tags, the words that begin the error, because a client reacts to them.
    refusal_prefixes: ClassVar[Mapping[str, str]] = {}

    @property
    def needs_grammar_check(self) -> bool:
        """Whether the body has a grammar, tools or a stop regex, which can be slow to compile and check."""
        return False

    @property
    def num_plain_token_ids(self) -> int:
        """The prompt's length if it is a single list of token ids, which needs no tokenising, or else 0."""
        return 0


Schema = TypeVar("Schema", bound=Fields)
_Variants = tuple[type[Fields], ...]  # the schemas that an object may have; empty for a free-form object


def parse(body: bytes, schema: type[Schema]) -> Schema:
    """Parses and validates a body. Raises a 400 that names the field at fault."""
    budget = JsonBudget()
    fields = budget.parse_body(body)
    restore_schema_numbers(fields, body)
    return _convert(_drop_unused_fields(fields, (schema,), "", budget), schema)


def _drop_unused_fields(value: Any, variants: _Variants, path: str, budget: JsonBudget) -> Any:
    """Returns the value without nulls, ignored fields and empty unknown fields.

    Free-form objects, such as JSON schemas, have no `variants` and are left unchanged.
    """
    if type(value) is float:  # JSON has one kind of number, and some clients write every count as `40.0`
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if type(value) is list and not set(map(type, value)) <= {int, str}:
        return [
            _drop_unused_fields(
                each, variants, f"{path}[{index}]" if type(each) in (dict, list) else path, budget
            )
            for index, each in enumerate(value)
        ]
    if type(value) is not dict or not variants:
        return value
    schema = _select_variant(value, variants, path)
    nested, tag_field = _nested(schema), schema.__struct_config__.tag_field
    kept: dict[str, Any] = {tag_field: schema.__struct_config__.tag} if tag_field else {}
    for name, each in value.items():
        if name in schema.without_effect or (each is None and name not in schema.keeps_null):
            continue
        may_be_empty = name in schema.absent_if_empty or name not in schema.__struct_encode_fields__
        if may_be_empty and _is_empty_default(name, each):
            continue
        param = f"{path}.{name}" if path else name
        if advice := schema.advice_for_fields.get(name):
            if name not in schema.__struct_encode_fields__:
                raise ApiError(400, f"`{param}` is not supported; {advice}", param)
            if type(each) is bool:
                raise ApiError(400, f"`{param}` is not supported as a boolean; {advice}", param)
        if name in schema.holds_json and type(each) is str:
            budget.charge_string(each, param)
        if type(each) is dict and name in _list_only_fields(schema):
            kept[name] = each  # msgspec refuses its type, which is clearer than an error about its fields
        elif name not in schema.unsupported_field_defaults:
            kept[name] = _drop_unused_fields(each, nested.get(name, ()), param, budget)
        elif each != (default := schema.unsupported_field_defaults[name]) or isinstance(
            each, bool
        ) != isinstance(default, bool):
            raise ApiError(400, f"`{param}` is not supported, except as {json.dumps(default)}", param)
    return kept


def _is_empty_default(name: str, value: object) -> bool:
    """Returns whether an unknown field asks for nothing. Some proxies add such fields to every request."""
    if name in _MEANINGFUL_EMPTY_VALUES and value == _MEANINGFUL_EMPTY_VALUES[name]:
        return False
    return name not in _ON_BY_DEFAULT_ELSEWHERE if value is False else value in ("", [], {})


def _select_variant(value: dict[str, Any], variants: _Variants, path: str) -> type[Fields]:
    """Returns the schema that an object's tag selects. Raises a 400 that names an unsupported tag."""
    if (tag_field := variants[0].__struct_config__.tag_field) is None:
        return variants[0]
    tag = value.get(tag_field)
    for variant in variants:
        if variant.implied_by in value if tag is None else variant.__struct_config__.tag == tag:
            return variant
    param = f"{path}.{tag_field}"
    problem = (
        f"is {json.dumps(tag[:100])}, which is not supported" if type(tag) is str else "must be a string"
    )
    tags = [str(variant.__struct_config__.tag) for variant in variants]
    prefix = variants[0].refusal_prefixes.get(tag, "") if type(tag) is str else ""
    raise ApiError(
        400, f"{prefix}`{param}` {'is required' if tag is None else problem}{_listed(tags)}", param
    )


@functools.cache
def _field_types(schema: type[Fields]) -> dict[str, list[inspect.Type]]:
    """Returns the types that each field can have, under the field's name in JSON."""
    info = inspect.type_info(schema)
    assert isinstance(info, inspect.StructType)
    return {field.encode_name: _members(field.type) for field in info.fields}


@functools.cache
def _list_only_fields(schema: type[Fields]) -> frozenset[str]:
    """Returns the fields whose value may be a list of objects, but may not be one such object."""
    info = inspect.type_info(schema)
    assert isinstance(info, inspect.StructType)
    return frozenset(
        field.encode_name
        for field in info.fields
        if _nested(schema)[field.encode_name]
        and not any(
            isinstance(kind, inspect.StructType) for kind in getattr(field.type, "types", [field.type])
        )
    )


@functools.cache
def _nested(schema: type[Fields]) -> dict[str, _Variants]:
    """Returns the schemas of the objects that each field can hold."""
    return {
        name: tuple(
            kind.cls
            for kind in kinds
            if isinstance(kind, inspect.StructType) and issubclass(kind.cls, Fields)
        )
        for name, kinds in _field_types(schema).items()
    }


def _convert(fields: dict[str, Any], schema: type[Schema]) -> Schema:
    """Builds the schema's struct, and rewrites msgspec's errors so that they name the field."""
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        cause, path = _split_error(str(error), fields)
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", cause, re.DOTALL):
        param = f"{path}.{field[2]}" if path else field[2]
        if field[1] == "missing required":
            raise ApiError(400, f"`{param}` is required", param)
        param = param[:200]
        raise ApiError(400, f"`{param}` is not supported{_alternatives(fields, schema, path)}", param)
    if cause.startswith("Invalid enum value"):
        cause += _alternatives(fields, schema, path)
    raise ApiError(400, f"`{path}` is invalid: {cause}", path)


def _split_error(message: str, fields: dict[str, Any]) -> tuple[str, str]:
    """Returns the cause and the path in msgspec's message. The path is empty for the body's top level.

    The cause may quote a name or a value from the request, which can itself look like a path.
    """
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL)
    cause, has_path, path = message.rpartition(" - at `$.")
    if not has_path or (unknown and unknown[1] in fields):
        return message, ""
    return cause, path.removesuffix("`")


def _alternatives(fields: dict[str, Any], schema: type[Fields], path: str) -> str:
    """Lists the fields or values that the schema accepts at a path of the body, to end an error message."""
    value: Any = fields
    variants: _Variants = (schema,)
    kinds: list[inspect.Type] = []
    for step in re.findall(r"\w+", path):
        if type(value) is list:
            value = value[int(step)]
        elif variants:
            parent = _select_variant(value, variants, path)
            value, variants, kinds = value[step], _nested(parent)[step], _field_types(parent)[step]
    if type(value) is dict and variants:
        return _listed(_field_types(_select_variant(value, variants, path)))
    return _listed(
        str(each) for kind in kinds if isinstance(kind, inspect.LiteralType) for each in kind.values
    )


def _listed(names: Iterable[str]) -> str:
    return f"; supported here: {text}" if (text := ", ".join(sorted(set(names)))) else ""


def _members(kind: inspect.Type) -> list[inspect.Type]:
    """Returns the types that a value can have, looking inside unions, lists and sets."""
    if isinstance(kind, inspect.UnionType):
        return [member for each in kind.types for member in _members(each)]
    return _members(kind.item_type) if isinstance(kind, inspect.CollectionType) else [kind]


_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],  # an error on the Messages API has only these
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": ["integer", "string"]},
            },
        }
    },
}


def openapi_body(schema: type, example: object, *, streams: bool = False) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route: its body's schema, an example, and its responses."""
    (root,), definitions = msgspec.json.schema_components([schema], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        node = definitions[node["$ref"]] if "$ref" in node else node
        # A discriminator maps tags to references, and no reference remains.
        return {name: inlined(value) for name, value in node.items() if name != "discriminator"}

    def error(description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": _ERROR_SCHEMA}}}

    body = {"required": True, "content": {"application/json": {"schema": inlined(root), "example": example}}}
    responses = {"4XX": error("The request is refused"), "5XX": error("It cannot be served now")}
    if streams:
        responses["200"] = {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
    return {"requestBody": body, "responses": responses}
