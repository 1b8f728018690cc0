"""Enforces the bounds and `multipleOf` of a JSON schema exactly.

llguidance holds these as float64, and the remainders for `multipleOf` in 32 bits. `normalise.py` calls
`number_set` for each number in a schema, and `to_lark.py` calls `number_choices`. The terminals come from
`number_terminals.py`.
"""

import functools
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from llguidance import LLParserLimits

from ..lark import scalar_expression
from ..trial_run import byte_matcher
from . import number_terminals as terminals
from .number_terminals import Bound, Define, NumberSet, exact

MAX_PLAIN_INTEGER = 10**15 - 1  # float64 holds every integer up to here, and its neighbours
_MAX_PLAIN_DIVISOR = 1000
_MAX_SEARCHED_DIVISOR = 2**17  # up to here, llguidance can afford to visit every remainder
_SEARCH_FUEL = 100_000  # llguidance's unit of lexer work; an engine allows 20 times this for a mask
_EXTRA_DIGITS = (40, 10)  # how many more digits than the smallest multiple an automaton allows, best first
_LARGEST_BOUND = Decimal("1e5000")  # a bound such as 1e999999 would take too long to write out


def is_number(value: object) -> bool:
    return type(value) in (int, float, Decimal)


def is_plain(numbers: NumberSet) -> bool:
    """Returns whether llguidance's schema compiler is exact for the set.

    It is exact only for small integers. With `"maximum": 8.85`, for example, it does not allow 8.8.
    """
    bounds = [bound.value for bound in (numbers.low, numbers.high) if bound]
    step = numbers.step or Fraction(1)
    return step <= _MAX_PLAIN_DIVISOR and all(
        value.denominator == 1 and abs(value) <= MAX_PLAIN_INTEGER for value in (*bounds, step)
    )


def plain_number_schema(numbers: NumberSet) -> dict[str, Any]:
    """Returns the schema of a set for which `is_plain` holds."""
    schema: dict[str, Any] = {"type": "integer" if numbers.is_integer else "number"}
    if low := numbers.low:
        schema["exclusiveMinimum" if low.is_exclusive else "minimum"] = int(low.value)
    if high := numbers.high:
        schema["exclusiveMaximum" if high.is_exclusive else "maximum"] = int(high.value)
    if numbers.step and not (numbers.is_integer and numbers.step == 1):
        schema["multipleOf"] = int(numbers.step)
    return schema


def number_choices(numbers: NumberSet, terminal: Define, rule: Define) -> Iterator[str]:
    """Yields Lark names that together match the set. `terminal` and `rule` each add a definition."""
    # llguidance's own numbers are shorter to write than a terminal, and faster to compile.
    if is_plain(numbers) and (numbers.is_integer or numbers.step is None):
        yield rule(scalar_expression(plain_number_schema(numbers)))
        return
    # llguidance can search for the multiples of a large divisor only if they all have one sign.
    is_large = numbers.step is not None and numbers.step > _MAX_SEARCHED_DIVISOR
    zero = Bound(Fraction(0))
    for part in [numbers.above(zero), numbers.below(zero)] if is_large else [numbers]:
        if not part.is_empty:
            yield from _set_choices(part, terminal, rule)


def _set_choices(numbers: NumberSet, terminal: Define, rule: Define) -> Iterator[str]:
    """Uses the first construction that can express the set. The later ones omit some large multiples."""
    prefers_native = numbers.is_integer and numbers.step != 1 and numbers.is_unbounded
    if prefers_native and (native := _native_multiples(numbers)):
        yield rule(native)
        return
    # A dry run defines no terminals, so an automaton that proves too large leaves nothing in the grammar.
    digits = next((n for n in _EXTRA_DIGITS if terminals.set_expression(numbers, lambda _: "T", n)), None)
    expression = digits and terminals.set_expression(numbers, terminal, digits)
    yield terminal(expression or terminals.nearest_multiples_expression(numbers))
    if digits != _EXTRA_DIGITS[0] and (native := _native_multiples(numbers)):
        yield rule(native)


def number_set(schemas: list[Any], is_integer: bool) -> NumberSet:
    """Returns the numbers that satisfy the bounds and the `multipleOf` of every schema."""
    numbers = NumberSet().integers() if is_integer else NumberSet()
    for schema in schemas:
        for inclusive, exclusive, narrow, clamp in (
            ("minimum", "exclusiveMinimum", NumberSet.above, functools.partial(max, -_LARGEST_BOUND)),
            ("maximum", "exclusiveMaximum", NumberSet.below, functools.partial(min, _LARGEST_BOUND)),
        ):
            if inclusive in schema:  # in draft 4, the exclusive keyword is a flag on this one
                is_exclusive = schema.get(exclusive) is True
                numbers = narrow(numbers, Bound(exact(clamp(schema[inclusive])), is_exclusive))
            if is_number(schema.get(exclusive)):
                numbers = narrow(numbers, Bound(exact(clamp(schema[exclusive])), True))
        if "multipleOf" in schema:
            numbers = numbers.multiples_of(abs(exact(schema["multipleOf"])))
    return numbers


@functools.cache
def _native_multiples(numbers: NumberSet) -> str | None:
    """Returns llguidance's own `multipleOf` for the set, or None if that would be wrong or too slow.

    llguidance's bounds are float64, so the expression omits any multiples beyond `MAX_PLAIN_INTEGER`.
    """
    assert numbers.step is not None
    step = Decimal(numbers.step.numerator) / numbers.step.denominator
    if step != numbers.step or len(f"{step:f}") > (10 if numbers.step.denominator == 1 else 8):
        return None
    divisor = int(f"{step:f}".replace(".", ""))
    # A remainder times ten must fit in 32 bits. Only for a power of two is the overflow harmless.
    if divisor > 2**32 // 10 and 2**31 % divisor:
        return None
    schema = {"type": "integer" if numbers.step.denominator == 1 else "number", "multipleOf": float(step)}
    bounds = {}
    if low := numbers.low:
        least = math.floor(low.value) + 1 if low.is_exclusive else math.ceil(low.value)
        bounds["minimum"] = max(least, -MAX_PLAIN_INTEGER)
    if high := numbers.high:
        most = math.ceil(high.value) - 1 if high.is_exclusive else math.floor(high.value)
        bounds["maximum"] = min(most, MAX_PLAIN_INTEGER)
    if any(abs(bound) > MAX_PLAIN_INTEGER for bound in bounds.values()):
        return None
    if divisor > _MAX_SEARCHED_DIVISOR:
        # If zero is allowed, llguidance's fuel does not limit its search. So test the set without zero first.
        nonzero = {key: bound or (1 if key == "minimum" else -1) for key, bound in bounds.items()}
        is_one_sided = len(bounds) == 1 and numbers.is_unbounded
        if not (is_one_sided and _is_affordable(scalar_expression(schema | nonzero))):
            return None
    expression = scalar_expression(schema | bounds)
    return expression if _is_affordable(expression) else None


def _is_affordable(expression: str) -> bool:
    """Returns whether llguidance can generate a long number. It may search the remainders at each digit."""
    limits = LLParserLimits(initial_lexer_fuel=_SEARCH_FUEL, step_lexer_fuel=_SEARCH_FUEL)
    matcher = byte_matcher(f"start: {expression}", limits)
    for _ in str(MAX_PLAIN_INTEGER):
        mask = matcher.compute_logit_bias()
        if digits := [digit for digit in b"123456789-0" if mask[digit]]:
            matcher.consume_token(digits[0])
    return not matcher.is_error()
