"""A request's body: read within limits, and checked against a schema."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import Request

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
        value = json.loads(body)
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
        path = f"{path}.{field[2]}" if path else field[2]
        verdict = "is not supported" if field[1] == "contains unknown" else "is required"
        raise ApiError(400, f"`{path}` {verdict}", path)
    raise ApiError(400, f"`{path}` is invalid: {cause}", path)
