"""Parses JSON whose shape is within limits. The parser holds the GIL, so its work is bounded beforehand."""

import json
from typing import Any

import msgspec

from .errors import ApiError

MAX_NESTING = 32
MAX_CONTAINERS = 2**18
MAX_KEYS = 2**19
_SLICE_CHARS = 2**16


def parse_object(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        _check_counts(text)
        # The standard parser lets NaN through, so that the schema can name the field that holds it.
        value = json.loads(text)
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


def _check_counts(text: str) -> None:
    """Counts the brackets and colons that stand outside strings."""
    if len(text) <= MAX_CONTAINERS:
        return
    text = text.replace("\\\\", "").replace('\\"', "")  # each quote that is left opens or closes a string
    containers = keys = quotes = 0
    for start in range(0, len(text), _SLICE_CHARS):
        parts = text[start : start + _SLICE_CHARS].split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside.count("[") + outside.count("{")
        keys += outside.count(":")
        if containers > MAX_CONTAINERS:
            raise ApiError(400, f"the body has more than the limit of {MAX_CONTAINERS} arrays and objects")
        if keys > MAX_KEYS:
            raise ApiError(400, f"the body has more than the limit of {MAX_KEYS} keys")
