"""A schema as a graph of unions, in which each alternative describes values of one JSON type.

`normalise.py` builds the graph and `to_lark.py` writes it as a grammar. A recursive schema gives a cycle.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .number_terminals import NumberSet, exact
from .numbers import is_number
from .strings import UNESCAPED_KEY, Strings, has_keys, key_literal

_MAX_COMPARED_DEPTH = 32


@dataclass(eq=False)
class Union:
    """The values that fit at least one alternative. A union without alternatives is false."""

    alternatives: list["Alternative"] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.alternatives)


@dataclass(eq=False)
class Constants:
    """Listed numbers, strings, booleans and null, each under its `equality_key`."""

    values: dict[object, Any]
    is_integer: bool = False  # if so, the constant 1.0 is written as 1


@dataclass(eq=False)
class Arrays:
    """The arrays of `least` to `most` items, whose first items fit `prefix` and whose others fit `rest`."""

    prefix: list[Union]
    rest: Union
    least: int
    most: int

    def item(self, index: int) -> Union:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    @property
    def is_empty(self) -> bool:
        num_checked = min(self.least, len(self.prefix) + 1)
        return self.least > self.most or not all(map(self.item, range(num_checked)))


@dataclass(eq=False)
class Objects:
    """The objects of `least` to `most` members."""

    listed: dict[str, Union]
    required: frozenset[str]
    others: list[tuple[str, Union]]  # each Lark terminal of unlisted keys, and the values of those keys
    least: int
    most: int
    # If set, the keys that count towards `least` must differ, and this is the path to name if they cannot.
    distinct_keys_path: str | None = None

    def values_of(self, name: str) -> Union | None:
        """Returns the values that a key can have, or None if `others` may have left the key out."""
        if name in self.listed:
            return self.listed[name]
        if self.others and not has_keys(f"{UNESCAPED_KEY} & {key_literal(name)}"):
            return None
        matching = (value for keys, value in self.others if has_keys(f"{keys} & {key_literal(name)}"))
        return next(matching, Union())

    @property
    def is_empty(self) -> bool:
        if max(self.least, len(self.required)) > self.most:
            return True
        if not all(self.listed[name] for name in self.required):
            return True
        return (
            not any(value for _, value in self.others) and sum(map(bool, self.listed.values())) < self.least
        )


Alternative = Constants | NumberSet | Strings | Arrays | Objects


def equality_key(value: Any) -> object:
    """Returns a key under which JSON's equal scalars are equal: 1 equals 1.0, but not true."""
    return ("number", exact(value)) if is_number(value) else value


def contains(alternative: Alternative, scalar: Any) -> bool:
    """Returns whether a number, a string, a boolean or null is one of the alternative's values."""
    if isinstance(alternative, Constants):
        return equality_key(scalar) in alternative.values
    if isinstance(alternative, NumberSet):
        return is_number(scalar) and exact(scalar) in alternative
    return isinstance(alternative, Strings) and isinstance(scalar, str) and scalar in alternative


def remove_empty_alternatives(unions: Sequence[Union]) -> dict[Union, list[Alternative]]:
    """Removes the arrays and objects that no value fits, so that generation meets no dead end.

    Returns the earlier alternatives of each union that lost some.
    """
    before: dict[Union, list[Alternative]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for union in reversed(unions):  # children were created after their parents
            kept = [a for a in union.alternatives if not (isinstance(a, Arrays | Objects) and a.is_empty)]
            if len(kept) < len(union.alternatives):
                before.setdefault(union, union.alternatives)
                union.alternatives, has_changed = kept, True
    return before


def possibly_overlapping(alternatives: Sequence[Alternative]) -> Iterator[tuple[int, int]]:
    """Yields the pairs of indices, except those that differ in a constant or in a discriminator property.

    Comparing every pair of a long `oneOf` would take too long.
    """
    objects = [each for each in alternatives if isinstance(each, Objects)]
    names = (name for first in objects[:1] for name in first.listed)
    tag = max(names, key=lambda name: _count_discriminator_values(objects, name), default="")
    groups: dict[object, list[int]] = defaultdict(list)
    ungrouped = []
    for index, each in enumerate(alternatives):
        if isinstance(each, Constants):
            keys: Iterable[object] = each.values
        elif isinstance(each, Objects) and (tags := _discriminator_values(each, tag)):
            keys = [("tag", key) for key in tags]
        else:
            ungrouped.append(index)
            continue
        for key in keys:
            groups[key].append(index)
    for group in (ungrouped, *groups.values()):
        yield from itertools.combinations(group, 2)
    yield from itertools.product(ungrouped, sorted(set(range(len(alternatives))).difference(ungrouped)))


def _discriminator_values(objects: Objects, name: str) -> set[object]:
    """Returns the values of a property if it is required and can only be a constant, and otherwise none."""
    values = objects.listed[name].alternatives if name in objects.required else []
    constants = [each for each in values if isinstance(each, Constants)]
    return {key for each in constants for key in each.values} if len(constants) == len(values) else set()


def _count_discriminator_values(objects: list[Objects], name: str) -> int:
    """Counts the constants that a property has over all the objects. The best discriminator has most."""
    return len({key for each in objects for key in _discriminator_values(each, name)})


class DisjointnessProver:
    """Proves that no value fits two alternatives, in which case `oneOf` means the same as `anyOf`.

    False means only that no proof was found.
    """

    def __init__(self) -> None:
        self._results: dict[tuple[Union, Union], bool] = {}

    def are_disjoint(self, first: Alternative, second: Alternative, depth: int = 0) -> bool:
        for constants, other in ((first, second), (second, first)):
            if isinstance(constants, Constants):
                if isinstance(other, Constants):
                    return constants.values.keys().isdisjoint(other.values)
                return not any(contains(other, value) for value in constants.values.values())
        if isinstance(first, NumberSet) and isinstance(second, NumberSet):
            return first.intersection(second).is_empty
        if isinstance(first, Strings) and isinstance(second, Strings):
            least, most = max(first.least, second.least), min(first.most, second.most)
            return Strings(first.regexes + second.regexes, least, most).is_empty
        if isinstance(first, Arrays) and isinstance(second, Arrays):
            count = min(max(first.least, second.least), max(len(first.prefix), len(second.prefix)) + 1)
            pairs: Iterable[tuple[Union, Union]] = ((first.item(i), second.item(i)) for i in range(count))
        elif isinstance(first, Objects) and isinstance(second, Objects):
            pairs = itertools.chain(_required_pairs(first, second), _required_pairs(second, first))
        else:
            return True
        if max(first.least, second.least) > min(first.most, second.most):
            return True
        return depth < _MAX_COMPARED_DEPTH and any(
            self._are_disjoint_unions(*pair, depth + 1) for pair in pairs
        )

    def _are_disjoint_unions(self, first: Union, second: Union, depth: int) -> bool:
        if (first, second) not in self._results:
            self._results[first, second] = False  # a proof may not rest on itself
            pairs = itertools.product(first.alternatives, second.alternatives)
            self._results[first, second] = all(self.are_disjoint(*pair, depth) for pair in pairs)
        return self._results[first, second]


def _required_pairs(first: Objects, second: Objects) -> Iterable[tuple[Union, Union]]:
    """Yields the values that each of the two allows for a property that the first one requires."""
    for name, value in first.listed.items():
        if name in first.required and (other := second.values_of(name)) is not None:
            yield value, other
