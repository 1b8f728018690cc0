"""Writes the normal form of a JSON schema (`normal_form.py`) as a grammar in Lark, llguidance's syntax.

`tool_formats/non_json/lark_writers.py` extends `LarkWriter` for tool calls whose arguments are not JSON.

Only the sandbox process may call `schema_to_lark`, because its time and memory have no bound.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..lark import JSON_SPACE, quoted
from .normal_form import Alternative, Arrays, Constants, Objects, Union
from .normalise import normalise, unenforceable
from .number_terminals import NumberSet, constant_expression
from .numbers import is_number, number_choices
from .strings import MAX_COUNT, Strings, has_keys, in_quotes, key_buckets

_MEMBERS_PER_RULE = 12
_MAX_COUNTED_BITS = 63  # in the condition of a parametric rule
# White space is part of the punctuation, which saves the parser a step and keeps two runs from adjoining.
_PUNCTUATION = """COMMA: WS? "," WS?
COLON: WS? ":" WS?
LBRACE: "{" WS?
RBRACE: WS? "}"
LBRACKET: "[" WS?
RBRACKET: WS? "]\""""


def schema_to_lark(
    schema: dict[str, Any], strict: bool, only_objects: bool = False, whitespace_pattern: str | None = None
) -> str:
    """Returns a Lark expression for the JSON that fits the schema. Raises ValueError to refuse the schema."""
    return LarkWriter().write(normalise(schema, strict, only_objects), whitespace_pattern)


class ObjectSyntax(NamedTuple):
    """How an object is written, as Lark expressions. The punctuation is JSON's by default."""

    listed_member: Callable[[str, Union], str]  # takes a key and its values
    unlisted_member: Callable[[str, Union], str]  # takes a terminal of keys and their values
    opener: str = "LBRACE"
    comma: str = "COMMA"
    closer: str = "RBRACE"
    empty_closer: str = '"}"'  # follows the opener directly


class LarkWriter:
    """Collects the definitions of one grammar. Most methods return the name of a rule or a terminal."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._union_names: dict[Union, str] = {}
        self._unwritten: list[Union] = []
        self._choices: dict[Alternative, list[str]] = {}

    def write(self, root: Union, whitespace_pattern: str | None = None) -> str:
        start = self._start(root)
        while self._unwritten:
            union = self._unwritten.pop()
            self._lines.append(f"{self._union_names[union]}: {self._union_body(union)}")
        space = f"WS: /{JSON_SPACE}/" + (
            "" if whitespace_pattern is None else f" & /(?:{whitespace_pattern})/"
        )
        return "%lark {\n" + "\n".join([f"start: {start}", space, _PUNCTUATION, *self._lines]) + "\n}"

    def _start(self, root: Union) -> str:
        return self._union(root)

    def _define(self, prefix: str, body: str) -> str:
        """Adds a definition to the grammar, unless it has an equal one, and returns its name."""
        if body.isidentifier():
            return body
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def _rule(self, body: str) -> str:
        return self._define("r", body)

    def _terminal(self, body: str) -> str:
        return self._define("T", body)

    def _any_of(self, choices: list[str]) -> str | None:
        return self._rule(" | ".join(choices)) if choices else None

    def _union(self, union: Union) -> str:
        """Names a union. One that holds arrays or objects is written later, because it may contain itself."""
        if union not in self._union_names:
            if any(isinstance(each, Arrays | Objects) for each in union.alternatives):
                self._union_names[union] = f"v{len(self._union_names)}"
                self._unwritten.append(union)
            else:
                self._union_names[union] = self._rule(self._union_body(union))
        return self._union_names[union]

    def _union_body(self, union: Union) -> str:
        constants, choices = [], []
        for each in union.alternatives:
            if isinstance(each, Constants):
                constants += [constant_terminal(value, each.is_integer) for value in each.values.values()]
                continue
            if each not in self._choices:
                self._choices[each] = self._alternative(each)
            choices += self._choices[each]
        choices += [self._terminal(" | ".join(dict.fromkeys(constants)))] if constants else []
        return " | ".join(dict.fromkeys(choices))

    def _alternative(self, alternative: NumberSet | Strings | Arrays | Objects) -> list[str]:
        if isinstance(alternative, NumberSet):
            return list(number_choices(alternative, self._terminal, self._rule))
        if isinstance(alternative, Strings):
            return [self._rule(alternative.expression)]
        return [self._array(alternative) if isinstance(alternative, Arrays) else self._object(alternative)]

    def _array(self, arrays: Arrays) -> str:
        least, most, num_listed = arrays.least, arrays.most, max(len(arrays.prefix), 1)
        listed = itertools.takewhile(bool, map(arrays.item, range(min(num_listed, most))))
        items = [self._union(each) for each in listed]
        tail = ""
        if len(items) == num_listed < most and arrays.rest:
            tail = _further_items(f"COMMA {self._union(arrays.rest)}", least - len(items), most - len(items))
        for index in range(len(items) - 1, max(least, 1) - 1, -1):
            tail = self._rule(f"(COMMA {items[index]} {tail})?")
        choices = [] if least else ['LBRACKET "]"']
        choices += [f"LBRACKET {' COMMA '.join(items[: max(least, 1)])} {tail} RBRACKET"] if items else []
        return self._rule(" | ".join(choices))

    def _object(self, objects: Objects, syntax: ObjectSyntax | None = None) -> str:
        """Matches an object. As in llguidance, listed properties come in the schema's order, then others."""
        syntax = syntax or ObjectSyntax(self._listed_member, self._unlisted_member)
        members = [
            (syntax.listed_member(name, value), name in objects.required)
            for name, value in objects.listed.items()
            if value
        ]
        has_others = any(value for _, value in objects.others)
        most = MAX_COUNT if not has_others and objects.most >= len(members) else objects.most

        # A run of required members is one step, which keeps the chain of rules short.
        steps: list[tuple[list[str], bool]] = []
        for is_required, run in itertools.groupby(members, lambda member: member[1]):
            texts = [text for text, _ in run]
            steps += [(texts, True)] if is_required else [([text], False) for text in texts]
        # `continuations[count]` lists what may follow `count` members.
        # All counts from `max_tracked` up are alike.
        max_tracked = min(len(members), max(objects.least, 1) if most == MAX_COUNT else most + 1)
        fewest = min(len(objects.required), max_tracked)
        continuations = [
            self._object_ending(objects, syntax, count) if count >= fewest else []
            for count in range(max_tracked + 1)
        ]
        num_before, num_required_before = len(members), len(objects.required)
        for texts, is_required in reversed(steps):
            num_before -= len(texts)
            num_required_before -= len(texts) * is_required
            later, continuations = continuations, [[] for _ in range(max_tracked + 1)]
            for count in range(min(num_required_before, max_tracked), min(num_before, max_tracked) + 1):
                after = self._any_of(later[min(count + len(texts), max_tracked)])
                run_of_members = f" {syntax.comma} ".join(texts)
                choices = [f"{syntax.comma if count else ''} {run_of_members} {after}"] if after else []
                skipped = [] if is_required else later[count]
                # llguidance's parser holds 2,000 items at once. An alternative takes one and a rule another,
                # so one rule holds the alternatives for several optional members.
                is_full = len(skipped) >= _MEMBERS_PER_RULE
                continuations[count] = choices + ([self._rule(" | ".join(skipped))] if is_full else skipped)
        if not continuations[0]:
            reason = "the grammar cannot keep that many unlisted keys distinct"
            raise unenforceable("minProperties", objects.distinct_keys_path or "#", reason)
        return self._rule(f"{syntax.opener} {self._any_of(continuations[0])}")

    def _object_ending(self, objects: Objects, syntax: ObjectSyntax, count: int) -> list[str]:
        """Matches the unlisted members and the closing brace, after `count` listed members."""
        least, most = objects.least - count, objects.most - count
        choices = [syntax.closer if count else syntax.empty_closer] if least <= 0 <= most else []
        others = [(keys, value) for keys, value in objects.others if value]
        if not others or most < 1:
            return choices
        other = self._rule(" | ".join(syntax.unlisted_member(*each) for each in others))
        first: str | None = other
        num_first = 1
        if least > 1 and objects.distinct_keys_path:
            first, num_first = self._distinct_members(others, syntax, least), least
        more = _further_items(f"{syntax.comma} {other}", least - num_first, most - num_first)
        return choices + (
            [f"{syntax.comma if count else ''} {first} {more} {syntax.closer}"] if first else []
        )

    def _listed_member(self, name: str, value: Union) -> str:
        return f"{self._terminal(constant_terminal(name))} COLON {self._union(value)}"

    def _unlisted_member(self, keys: str, value: Union) -> str:
        return f"{self._terminal(in_quotes(keys))} COLON {self._union(value)}"

    def _distinct_members(
        self, others: list[tuple[str, Union]], syntax: ObjectSyntax, count: int
    ) -> str | None:
        """Matches `count` members with different keys, or returns None if it cannot.

        A grammar cannot compare two keys, and a parser would merge a repeated one. So each key must come from
        another hash bucket. The rules are parametric, and their parameter has a bit for each bucket in use.
        """
        buckets = []
        for bucket in key_buckets():
            parts = [(f"{keys} & {bucket}", value) for keys, value in others]
            if rule := self._any_of([syntax.unlisted_member(*part) for part in parts if has_keys(part[0])]):
                buckets.append(rule)
        if count > min(len(buckets), _MAX_COUNTED_BITS):
            return None
        name = f"d{len(self._lines)}"
        choices = (f"{each} {name}_end::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(buckets))
        self._lines += [
            f"{name}::_: {' | '.join(choices)}",
            f"{name}_end::_: {syntax.comma} {name}::_ %if bit_count_lt(_, {count})"
            f' | "" %if bit_count_ge(_, {count})',
        ]
        return f"{name}::0x0"


def constant_terminal(value: Any, is_integer: bool = False) -> str:
    if is_number(value):
        return constant_expression(value, is_integer)
    return quoted(json.dumps(value, ensure_ascii=False))


def _further_items(item: str, least: int, most: int) -> str:
    """Matches further items, each with its comma. A `most` near `MAX_COUNT` stands for no upper bound."""
    upper = "" if most > MAX_COUNT // 2 >= least else most
    return f"({item}){{{max(least, 0)},{upper}}}" if most else ""
