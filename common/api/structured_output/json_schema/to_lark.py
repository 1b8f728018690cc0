"""Writes the normal form of a JSON schema (`normal_form.py`) as a grammar in Lark, llguidance's syntax.

Only the sandbox process may call `schema_to_lark`, because its time and memory have no bound.
"""

import itertools
import json
from typing import Any

from ..lark import JSON_SPACE, quoted
from .normal_form import Alternative, Arrays, Constants, Objects, Union
from .normalise import normalise, unenforceable
from .number_terminals import NumberSet, constant_expression
from .numbers import is_number, number_choices
from .strings import MAX_COUNT, Strings, has_keys, in_quotes, key_buckets

_MEMBERS_PER_RULE = 12
_MAX_COUNTED_BITS = 63  # in the condition of a parametric rule
# White space is part of the punctuation, which saves the parser a step and keeps two runs from adjoining.
_PUNCTUATION = f"""WS: /{JSON_SPACE}/
COMMA: WS? "," WS?
COLON: WS? ":" WS?
LBRACE: "{{" WS?
RBRACE: WS? "}}"
LBRACKET: "[" WS?
RBRACKET: WS? "]\""""


def schema_to_lark(schema: dict[str, Any], strict: bool, only_objects: bool = False) -> str:
    """Returns a Lark expression for the JSON that fits the schema. Raises ValueError to refuse the schema."""
    return _Writer().write(normalise(schema, strict, only_objects))


class _Writer:
    """Collects the definitions of one grammar. Most methods return the name of a rule or a terminal."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._union_names: dict[Union, str] = {}
        self._unwritten: list[Union] = []
        self._choices: dict[Alternative, list[str]] = {}

    def write(self, root: Union) -> str:
        start = self._union(root)
        while self._unwritten:
            union = self._unwritten.pop()
            self._lines.append(f"{self._union_names[union]}: {self._union_body(union)}")
        return "%lark {\n" + "\n".join([f"start: {start}", _PUNCTUATION, *self._lines]) + "\n}"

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
                constants += [_constant(value, each.is_integer) for value in each.values.values()]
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
            tail = _more(self._union(arrays.rest), least - len(items), most - len(items))
        for index in range(len(items) - 1, max(least, 1) - 1, -1):
            tail = self._rule(f"(COMMA {items[index]} {tail})?")
        choices = [] if least else ['LBRACKET "]"']
        choices += [f"LBRACKET {' COMMA '.join(items[: max(least, 1)])} {tail} RBRACKET"] if items else []
        return self._rule(" | ".join(choices))

    def _object(self, objects: Objects) -> str:
        """Matches an object. As in llguidance, listed properties come in the schema's order, then others."""
        members = [
            (f"{self._terminal(_constant(name))} COLON {self._union(value)}", name in objects.required)
            for name, value in objects.listed.items()
            if value
        ]
        others = [(keys, self._union(value)) for keys, value in objects.others if value]
        most = MAX_COUNT if not others and objects.most >= len(members) else objects.most

        # A run of required members is one step, which keeps the chain of rules short.
        steps: list[tuple[list[str], bool]] = []
        for is_required, run in itertools.groupby(members, lambda member: member[1]):
            texts = [text for text, _ in run]
            steps += [(texts, True)] if is_required else [([text], False) for text in texts]
        # `rests[count]` lists what may follow `count` members. All counts from `cap` up are alike.
        cap = min(len(members), max(objects.least, 1) if most == MAX_COUNT else most + 1)
        fewest = min(len(objects.required), cap)
        rests = [self._ending(objects, others, count) if count >= fewest else [] for count in range(cap + 1)]
        num_before, num_required_before = len(members), len(objects.required)
        for texts, is_required in reversed(steps):
            num_before -= len(texts)
            num_required_before -= len(texts) * is_required
            later, rests = rests, [[] for _ in range(cap + 1)]
            for count in range(min(num_required_before, cap), min(num_before, cap) + 1):
                after = self._any_of(later[min(count + len(texts), cap)])
                choices = [f"{'COMMA ' if count else ''}{' COMMA '.join(texts)} {after}"] if after else []
                skipped = [] if is_required else later[count]
                # llguidance's parser holds 2,000 items at once. An alternative takes one and a rule another,
                # so one rule holds the alternatives for several optional members.
                is_full = len(skipped) >= _MEMBERS_PER_RULE
                rests[count] = choices + ([self._rule(" | ".join(skipped))] if is_full else skipped)
        if not rests[0]:
            reason = "the grammar cannot keep that many unlisted keys distinct"
            raise unenforceable("minProperties", objects.distinct_keys_path or "#", reason)
        return self._rule(f"LBRACE {self._any_of(rests[0])}")

    def _ending(self, objects: Objects, others: list[tuple[str, str]], count: int) -> list[str]:
        """Matches the unlisted members and the closing brace, after `count` listed members."""
        least, most = objects.least - count, objects.most - count
        choices = ["RBRACE" if count else '"}"'] if least <= 0 <= most else []
        if not others or most < 1:
            return choices
        other = self._rule(" | ".join(self._member(*each) for each in others))
        first: str | None = other
        num_first = 1
        if least > 1 and objects.distinct_keys_path:
            first, num_first = self._distinct_members(others, least), least
        more = _more(other, least - num_first, most - num_first)
        return choices + ([f"{'COMMA ' if count else ''}{first} {more} RBRACE"] if first else [])

    def _member(self, keys: str, value: str) -> str:
        return f"{self._terminal(in_quotes(keys))} COLON {value}"

    def _distinct_members(self, others: list[tuple[str, str]], count: int) -> str | None:
        """Matches `count` members with different keys, or returns None if it cannot.

        A grammar cannot compare two keys, and a parser would merge a repeated one. So each key must come from
        another hash bucket. The rules are parametric, and their parameter has a bit for each bucket in use.
        """
        buckets = []
        for bucket in key_buckets():
            parts = [(f"{keys} & {bucket}", value) for keys, value in others]
            if rule := self._any_of([self._member(*part) for part in parts if has_keys(part[0])]):
                buckets.append(rule)
        if count > min(len(buckets), _MAX_COUNTED_BITS):
            return None
        name = f"d{len(self._lines)}"
        choices = (f"{each} {name}_end::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(buckets))
        self._lines += [
            f"{name}::_: {' | '.join(choices)}",
            f'{name}_end::_: COMMA {name}::_ %if bit_count_lt(_, {count}) | "" %if bit_count_ge(_, {count})',
        ]
        return f"{name}::0x0"


def _constant(value: Any, is_integer: bool = False) -> str:
    if is_number(value):
        return constant_expression(value, is_integer)
    return quoted(json.dumps(value, ensure_ascii=False))


def _more(rule: str, least: int, most: int) -> str:
    """Matches further items, each after a comma. A `most` near `MAX_COUNT` stands for no upper bound."""
    upper = "" if most > MAX_COUNT // 2 >= least else most
    return f"(COMMA {rule}){{{max(least, 0)},{upper}}}" if most else ""
