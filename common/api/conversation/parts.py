"""Defines the parts of a model's answer, which each API formats as its own deltas, items or blocks.

`answer.py` produces the parts in the order in which the model wrote them. No part has empty text.
"""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    """A piece of the model's reasoning."""

    text: str


class Text(Struct, frozen=True):
    """A piece of the text that is meant for the user."""

    text: str


class CallStart(Struct, frozen=True):
    """The beginning of a tool call. `index` counts the answer's calls from 0."""

    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    """A piece of the JSON arguments of the call that began last. Any other part ends that call."""

    text: str


Part = Reasoning | Text | CallStart | CallArguments


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Joins adjacent pieces of one kind, so that the result does not depend on how the text was cut."""
    merged: list[Part] = []
    for kind, group in groupby(parts, type):
        if kind is CallStart:
            merged += group
        else:
            merged.append(kind("".join(part.text for part in group if not isinstance(part, CallStart))))
    return merged
