"""Writes terminals in Lark (llguidance's grammar syntax) that match a set of JSON numbers exactly.

`numbers.py` turns a schema's keywords into a `NumberSet`, and chooses among the constructions here.
All arithmetic is on fractions, so no number is rounded.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

Number = int | float | Decimal
# Adds an expression to the grammar under a name, and returns the name.
Define = Callable[[str], str]

MAX_LISTED_MULTIPLES = 1000
MAX_AUTOMATON_STATES = 3000
_MAX_AUTOMATON_DIGITS = 500  # the automaton is built by recursion, with one level for each digit

_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"


class Bound(NamedTuple):
    value: Fraction
    is_exclusive: bool = False


def exact(number: Number) -> Fraction:
    """Returns the value as the client wrote it. A float stands for its shortest decimal, such as 0.1."""
    return Fraction(repr(number) if isinstance(number, float) else number)


@dataclass(frozen=True)
class NumberSet:
    """The numbers between two bounds that are multiples of `step`. Each of the three may be absent."""

    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    is_integer: bool = False

    def above(self, low: Bound) -> "NumberSet":
        """Returns the subset that satisfies this lower bound. `below` and `multiples_of` narrow likewise."""
        return replace(self, low=max(low, self.low or low))

    def below(self, high: Bound) -> "NumberSet":
        tightest = min(high, self.high or high, key=lambda bound: (bound.value, not bound.is_exclusive))
        return replace(self, high=tightest)

    def multiples_of(self, step: Fraction) -> "NumberSet":
        own = self.step or step
        numerator = math.lcm(own.numerator, step.numerator)
        return replace(self, step=Fraction(numerator, math.gcd(own.denominator, step.denominator)))

    def integers(self) -> "NumberSet":
        return replace(self.multiples_of(Fraction(1)), is_integer=True)

    def intersection(self, other: "NumberSet") -> "NumberSet":
        numbers = self.above(other.low) if other.low else self
        numbers = numbers.below(other.high) if other.high else numbers
        return numbers.multiples_of(other.step) if other.step else numbers

    def __contains__(self, value: Fraction) -> bool:
        return not self.above(Bound(value)).below(Bound(value)).is_empty

    @property
    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        if self.step is not None:
            return _first_index(self.low, self.step) > -_first_index(_negated(self.high), self.step)
        is_open = self.low.is_exclusive or self.high.is_exclusive
        return self.low.value > self.high.value or (is_open and self.low.value == self.high.value)

    @property
    def is_unbounded(self) -> bool:
        """Whether the set has arbitrarily large numbers of each sign that it has at all."""
        return all(part.high is None or not part.high.value for _, part in self.magnitudes())

    def magnitudes(self) -> list[tuple[str, "NumberSet"]]:
        """Splits the set by sign. Each part is a Lark prefix for the sign, and the absolute values."""
        mirrored = replace(self, low=self.high and _negated(self.high), high=self.low and _negated(self.low))
        parts = [("", self.above(Bound(Fraction(0)))), ('"-" ', mirrored.above(Bound(Fraction(0), True)))]
        return [(sign, part) for sign, part in parts if not part.is_empty]


def constant_expression(number: Number, as_integer: bool) -> str:
    """Matches one number. A float from 1e16 up keeps its exponent, so that it parses as the same float."""
    value = exact(number)
    text = ("-" if value < 0 else "") + _decimal(abs(value))
    if isinstance(number, int) or not value:
        return f'"{text}"' if as_integer or isinstance(number, int) else r"/0(\.0)?/"
    sign, digits, _ = (decimal := Decimal(text)).as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    first, rest = significant[0], significant[1:]
    mantissa = "-" * sign + first + (r"\." + rest if rest else r"(\.0)?")
    power = decimal.adjusted()
    scientific = f"{mantissa}[eE]{'-' if power < 0 else '[+]?'}0?{abs(power)}"
    plain = _escaped(text) + (r"(\.0)?" if value.denominator == 1 and not as_integer else "")
    return f"/{scientific}/" if power >= 16 else f"/{plain}|{scientific}/" if power < -3 else f"/{plain}/"


def set_expression(numbers: NumberSet, define: Define, extra_digits: int) -> str | None:
    """Returns a terminal for a set that is not empty, or None if its `step` needs too large an automaton.

    The automaton leaves out multiples that have over `extra_digits` more digits than the smallest one.
    """
    if numbers == NumberSet():
        return f"/-?{_INTEGER}{_FRACTION}([eE][+-]?[0-9]+)?/"
    choices = []
    for sign, part in numbers.magnitudes():
        is_regular = part.step is None or _decimal(part.step).strip("0.") == "1"
        body = _range_expression(part) if is_regular else _multiples_automaton(part, define, extra_digits)
        if body is None:
            return None
        choices.append(f"{sign}({body})")
    return " | ".join(choices)


def _range_expression(part: NumberSet) -> str:
    """Matches an unsigned set whose step is absent or a power of ten, as an intersection of regexes."""
    assert part.low is not None
    terms = [f"/{_INTEGER}{'' if part.is_integer else _FRACTION}/"]
    if part.low != Bound(Fraction(0)):
        terms.append(f"~/{_less_than(part.low.value, or_equal=part.low.is_exclusive)}/")
    if part.high is not None:
        terms.append(f"/{_less_than(part.high.value, or_equal=not part.high.is_exclusive)}/")
    if part.step is not None and not (part.is_integer and part.step == 1):
        whole, _, decimals = _decimal(part.step).partition(".")
        few_decimals = rf"/[0-9]+(\.[0-9]{{1,{len(decimals)}}}0*)?/"
        terms.append(few_decimals if decimals else rf"/(0|[0-9]+0{{{len(whole) - 1}}})(\.0+)?/")
    return " & ".join(terms)


def nearest_multiples_expression(numbers: NumberSet) -> str:
    """Matches the multiples of the set's `step` that are nearest to zero, up to a limit for each sign."""
    choices = []
    for sign, part in numbers.magnitudes():
        assert part.low is not None and part.step is not None
        first = _first_index(part.low, part.step)
        values = (index * part.step for index in range(first, first + MAX_LISTED_MULTIPLES))
        choices.append(f"{sign}/{'|'.join(_escaped(_decimal(each)) for each in values if each in part)}/")
    return " | ".join(choices)


def _negated(bound: Bound) -> Bound:
    return Bound(-bound.value, bound.is_exclusive)


def _first_index(low: Bound, step: Fraction) -> int:
    """Returns the least k for which k times `step` satisfies the lower bound."""
    return math.floor(low.value / step) + 1 if low.is_exclusive else math.ceil(low.value / step)


def _decimal(value: Fraction) -> str:
    """Writes a number that is not negative in full, with no exponent and no zeros after its last decimal."""
    places = value.denominator.bit_length() - 1  # enough, since the denominator has only the factors 2 and 5
    digits = f"{Decimal(value.numerator * 10**places // value.denominator):f}".zfill(places + 1)
    point = len(digits) - places
    return f"{digits[:point]}.{digits[point:].rstrip('0')}".removesuffix(".")


def _escaped(decimal: str) -> str:
    """Returns a regex for the decimal text, with long runs of zeros written as a repeat."""
    return re.sub("0{8,}", lambda zeros: f"0{{{len(zeros[0])}}}", decimal).replace(".", r"\.")


def _less_than(bound: Fraction, or_equal: bool) -> str:
    """Returns a regex for the unsigned numbers below a bound. It also matches some text that is no number."""
    text = _decimal(bound)
    whole, _, decimals = text.partition(".")
    choices = [f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"] if len(whole) > 1 else []
    for digit in re.finditer("[1-9]", text):  # the first place in which a smaller number differs
        smaller = f"{_escaped(text[: digit.start()])}[0-{int(digit[0]) - 1}]"
        left = len(whole) - digit.end()
        choices.append(smaller + (f"[0-9]{{{left}}}{_FRACTION}" if left >= 0 else "[0-9]*"))
    for run in re.finditer("(0*)[1-9]", decimals):  # or the smaller number ends before a digit of the bound
        choices.append(f"{_escaped(f'{whole}.{decimals[: run.start()]}')}0{{0,{len(run[1])}}}")
    if decimals:
        choices.append(_escaped(whole))
    if or_equal:
        choices.append(_escaped(text) + ("0*" if decimals else r"(\.0+)?"))
    return "|".join(choices)


def _multiples_automaton(part: NumberSet, define: Define, extra_digits: int) -> str | None:
    """Matches the multiples in an unsigned set digit by digit, with one terminal for each state.

    The states enforce the bounds too, because llguidance runs out of fuel when it intersects a large
    automaton with a regex. All values here are scaled to integers: 0.25 counts as 25 if the step is 0.05.
    """
    assert part.low is not None and part.step is not None
    places = len(_decimal(part.step).partition(".")[2])
    divisor = int(part.step * 10**places)
    first = _first_index(part.low, part.step) * divisor
    most_digits = max(Decimal(max(first, divisor)).adjusted(), places) + 1 + extra_digits
    if most_digits > _MAX_AUTOMATON_DIGITS:
        return None
    last = -_first_index(_negated(part.high), part.step) * divisor if part.high else 10**most_digits - 1
    bodies: list[str] = []

    def multiples_within(low: int, high: int, values: range) -> range:
        start = max(values.start, low + (values.start - low) % divisor)
        end = min(values.stop - 1, high)
        return range(start, end - (end - start) % divisor + 1, divisor)

    @functools.cache
    def state(digits: int, values: range) -> str:
        """Matches the values, each written with this many digits."""
        if not digits:
            return "/0*/" if places else "" if part.is_integer else r"/(\.0+)?/"
        if state.cache_info().misses > MAX_AUTOMATON_STATES:
            raise OverflowError
        unit, choices = 10 ** (digits - 1), []
        for digit in range(10):
            low = digit * unit
            if rest := multiples_within(low, low + unit - 1, values):
                next_state = state(digits - 1, range(rest.start - low, rest.stop - low, divisor))
                choices.append(f'"{digit}" {next_state}')
        body = f'"." ({" | ".join(choices)})' if digits == places else " | ".join(choices)
        return define(f"({body})?" if digits <= places and 0 in values else body)

    try:
        for digits in range(places + 1, most_digits + 1):
            low = 10 ** (digits - 1) if digits > places + 1 else 0
            if values := multiples_within(low, 10**digits - 1, range(first, last + 1, divisor)):
                bodies.append(state(digits, values))
    except OverflowError:
        return None
    return " | ".join(bodies)
