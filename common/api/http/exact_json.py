"""JSON whose numbers are not rounded, for the schemas in a request.

A number stays a float if the float's shortest decimal has the same value. Any other becomes a `Decimal`.
"""

import json
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from ..errors import ApiError

_SCHEMA_PARAMS = ("json_schema", "structural_tag")
_MAX_SHORT_CHARS = 15  # float64 keeps this many digits


def _number(text: str) -> float | Decimal:
    rounded = float(text)
    if len(text) <= _MAX_SHORT_CHARS and "e" not in text.lower():
        return rounded
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError("a number's exponent has too many digits") from None
    return rounded if Decimal(repr(rounded)) == exact else exact


decode_exactly = msgspec.json.Decoder(float_hook=_number).decode
encode_exactly = msgspec.json.Encoder(decimal_format="number").encode


def restore_schema_numbers(fields: dict[str, Any], body: bytes) -> None:
    """Reads the schemas in a parsed body a second time, exactly. Numbers in other fields stay floats."""
    holders = (*_SCHEMA_PARAMS, "response_format", "tools", "sampling_params")
    if not (names := [name for name in holders if _may_hold_schema(name, fields.get(name))]):
        return
    try:
        texts = msgspec.json.decode(body.decode(json.detect_encoding(body)), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return  # the body holds NaN or Infinity, and the check of that field names it
    for name in names:
        try:
            exact = decode_exactly(texts[name])
        except ValueError as error:
            raise ApiError(400, f"`{name}` is invalid: {error}", name) from None
        if name != "sampling_params":
            fields[name] = exact
            continue
        for params, exact_params in zip(_objects(fields[name]), _objects(exact), strict=True):
            params.update((key, exact_params[key]) for key in _SCHEMA_PARAMS if key in params)


def _may_hold_schema(name: str, value: object) -> bool:
    if name == "sampling_params":
        return any(isinstance(params.get(key), dict) for params in _objects(value) for key in _SCHEMA_PARAMS)
    return isinstance(value, dict | list)


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]
