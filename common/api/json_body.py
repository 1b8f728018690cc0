"""A request's body: read within limits, and checked against a schema."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from msgspec import inspect

from .errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 32

Schema = TypeVar("Schema", bound=msgspec.Struct)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        # The standard parser lets NaN through, so that the schema can name the field that holds it.
        value = json.loads(body, parse_float=_number)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    if _is_too_deep(value):
        raise too_deep
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise ApiError(400, "a string in the body holds a lone surrogate, which is not Unicode") from None
    return value


def _number(text: str) -> float:
    """JSON has one kind of number, and some clients write every count as `40.0`."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _is_too_deep(root: dict[str, Any]) -> bool:
    level: list[Any] = [root]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def without_defaults(fields: Any, defaults: Mapping[str, object], path: str = "") -> Any:
    """Drops an object's nulls, and the fields that are supported only at the given default."""
    if not isinstance(fields, dict):
        return fields  # the schema says what it should have been
    kept = {name: value for name, value in fields.items() if value is not None}
    for name in kept.keys() & defaults.keys():
        value, default = kept.pop(name), defaults[name]
        if value != default or isinstance(value, bool) != isinstance(default, bool):
            message = f"`{path}{name}` is not supported, except as {json.dumps(default)}"
            raise ApiError(400, message, path + name)
    return kept


def convert(fields: dict[str, Any], schema: type[Schema]) -> Schema:
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
    path = path.removesuffix("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", cause, re.DOTALL):
        param = f"{path}.{field[2]}" if path else field[2]
        if field[1] == "missing required":
            raise ApiError(400, f"`{param}` is required", param)
        raise ApiError(400, f"`{param}` is not supported{_alternatives(schema, path)}", param)
    if cause.startswith("Invalid enum value"):
        cause += _alternatives(schema, path)
    raise ApiError(400, f"`{path}` is invalid: {cause}", path)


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
