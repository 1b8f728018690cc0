"""Decides whether llguidance can be given a JSON schema's numbers as they are."""

from decimal import Decimal
from typing import Any

BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
COUNTS = frozenset({"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"})
MAX_PLAIN_INTEGER = 10**15 - 1  # float64 holds every integer up to here, and its neighbours
_MAX_PLAIN_COUNT = 10_000
_MAX_PLAIN_DIVISOR = 1000


def is_number(value: object) -> bool:
    return type(value) in (int, float, Decimal)


def needs_exact_numbers(value: Any, key: str = "", is_constant: bool = False) -> bool:
    """Returns whether llguidance might round a number in this schema, or fail on it.

    llguidance is right only for small integers. With `"maximum": 8.85`, for example, it does not allow 8.8.
    """
    if isinstance(value, dict):
        return any(
            needs_exact_numbers(each, name, is_constant or name in ("const", "enum"))
            for name, each in value.items()
        )
    if isinstance(value, list):
        return any(needs_exact_numbers(each, "", is_constant) for each in value)
    if not is_number(value):
        return False
    if isinstance(value, Decimal) or abs(value) > MAX_PLAIN_INTEGER:
        return True
    if key in COUNTS and (isinstance(value, float) or value > _MAX_PLAIN_COUNT):
        return True
    if key == "multipleOf" and not 1 <= value <= _MAX_PLAIN_DIVISOR:
        return True
    return (is_constant or key in BOUNDS or key == "multipleOf") and value != int(value)
