"""A request's body: parsed within limits, and checked against a schema."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from ..errors import ApiError
from .json_decoding import JsonBudget, restore_schema_numbers

# Where other servers have these, false turns off something that we would go on doing.
_ON_BY_DEFAULT_ELSEWHERE = frozenset(
    {
        *("add_special_tokens", "add_generation_prompt", "skip_special_tokens", "detokenize", "do_sample"),
        *("enable_thinking", "thinking", "think", "reasoning", "include_reasoning", "normalize"),
    }
)


class Fields(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An object in a body. A field is honoured or refused; none that matters is ignored."""

    without_effect: ClassVar[frozenset[str]] = frozenset()
    only_as: ClassVar[Mapping[str, object]] = {}  # fields that we lack, at the value that asks for nothing
    keeps_null: ClassVar[frozenset[str]] = frozenset()  # fields whose null is not their default
    holds_json: ClassVar[frozenset[str]] = frozenset()  # fields whose string is parsed as JSON later

    @property
    def is_slow(self) -> bool:
        """Whether checking it may take long however small it is, as a grammar may."""
        return False


Schema = TypeVar("Schema", bound=Fields)


def parse(body: bytes, schema: type[Schema]) -> Schema:
    budget = JsonBudget()
    fields = budget.parse_body(body)
    restore_schema_numbers(fields, body)
    return _convert(_drop_unused_fields(fields, schema, "", budget), schema)


def _drop_unused_fields(value: Any, schema: type[Fields] | None, path: str, budget: JsonBudget) -> Any:
    """Drops nulls and what asks for nothing. Free-form objects, such as JSON schemas, stay as they are."""
    if type(value) is float:  # JSON has one kind of number, and some clients write every count as `40.0`
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if type(value) is list and not set(map(type, value)) <= {int, str}:
        return [
            _drop_unused_fields(
                each, schema, f"{path}[{index}]" if type(each) in (dict, list) else path, budget
            )
            for index, each in enumerate(value)
        ]
    if type(value) is not dict or schema is None:
        return value
    kept, nested = {}, _nested(schema)
    for name, each in value.items():
        if name in schema.without_effect or (each is None and name not in schema.keeps_null):
            continue
        if name not in schema.__struct_encode_fields__ and _is_empty_default(name, each):
            continue
        param = f"{path}.{name}" if path else name
        if name in schema.holds_json and type(each) is str:
            budget.charge_string(each, param)
        if name not in schema.only_as:
            kept[name] = _drop_unused_fields(each, nested.get(name), param, budget)
        elif each != (idle := schema.only_as[name]) or isinstance(each, bool) != isinstance(idle, bool):
            raise ApiError(400, f"`{param}` is not supported, except as {json.dumps(idle)}", param)
    return kept


def _is_empty_default(name: str, value: object) -> bool:
    """Of a field that we lack. A proxy may fill in such defaults for every request."""
    return name not in _ON_BY_DEFAULT_ELSEWHERE if value is False else value in ("", [], {})


@functools.cache
def _nested(schema: type[Fields]) -> dict[str, type[Fields]]:
    return {
        field.encode_name: kind.cls
        for field in _fields([inspect.type_info(schema)])
        for kind in _members(field.type)
        if isinstance(kind, inspect.StructType) and issubclass(kind.cls, Fields)
    }


def _convert(fields: dict[str, Any], schema: type[Schema]) -> Schema:
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
    path = path.removesuffix("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", cause, re.DOTALL):
        param = f"{path}.{field[2]}" if path else field[2]
        if field[1] == "missing required":
            raise ApiError(400, f"`{param}` is required", param)
        param = param[:200]
        raise ApiError(400, f"`{param}` is not supported{_alternatives(schema, path)}", param)
    if cause.startswith("Invalid enum value"):
        cause += _alternatives(schema, path)
    raise ApiError(400, f"`{path}` is invalid: {cause}", path)


@functools.lru_cache(maxsize=256)
def _alternatives(schema: type[msgspec.Struct], path: str) -> str:
    """The end of a sentence that lists the fields, or the values, that the schema takes at a path."""
    kinds = _members(inspect.type_info(schema))
    for name in re.findall(r"[A-Za-z_]\w*", path):
        kinds = [member for field in _fields(kinds) if field.name == name for member in _members(field.type)]
    names = [field.name for field in _fields(kinds)]
    names += [str(value) for kind in kinds if isinstance(kind, inspect.LiteralType) for value in kind.values]
    return f"; supported here: {', '.join(sorted(names))}" if names else ""


def _members(kind: inspect.Type) -> list[inspect.Type]:
    """Looks through unions and lists."""
    if isinstance(kind, inspect.UnionType):
        return [member for each in kind.types for member in _members(each)]
    return _members(kind.item_type) if isinstance(kind, inspect.ListType) else [kind]


def _fields(kinds: list[inspect.Type]) -> list[inspect.Field]:
    return [field for kind in kinds if isinstance(kind, inspect.StructType) for field in kind.fields]
