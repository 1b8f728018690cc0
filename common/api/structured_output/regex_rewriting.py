"""Rewrites a client's regex, in Rust's syntax, into one that matches the same texts and suits llguidance.

A pattern that this module does not understand is left as it is, for llguidance to accept or refuse.
"""

import re
from dataclasses import dataclass, field

from .pattern_cost import regex_excess
from .repeats import Item, unambiguous_repeat

_MAX_DEPTH = 50
_ANY_TEXT = "(?s:.*)"
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")
_ATOM = re.compile(r"\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|[^\\*+?{]", re.DOTALL)
_CLASS_PART = re.compile(r"\[\^?\]?|\]|\\.|[^\[\]\\]+", re.DOTALL)
_GROUP_OPENER = re.compile(r"\((?!\?)|\(\?P?<(?!stop>)\w+>|\(\?[isu]*(-[isu]+)?:")
_LEADING_FLAGS = re.compile(r"(\(\?[isu]+\))?")
_REPEAT = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(?:(,)([0-9]{0,9}))?\})\??")


class _NotUnderstood(Exception):
    pass


@dataclass
class _Group:
    opener: str
    branches: list[list["_Term"]] = field(default_factory=lambda: [[]])


@dataclass
class _Term:
    atom: "str | _Group"
    least: int = 1
    most: int | None = 1


def with_unambiguous_repeats(pattern: str, is_search: bool) -> str:
    """Rewrites the word limits in a pattern. A search, as in a JSON schema, may match anywhere in a text."""
    if not re.search(r"\)\{", pattern):
        return pattern
    try:
        flags, root = _parse(pattern)
    except _NotUnderstood:
        return pattern
    for branch in root.branches if is_search else ():
        # At an end with no anchor, the text around the match takes in any further repeats.
        for term in (*branch[:1], *branch[-1:]):
            if isinstance(term.atom, _Group) and term.most is not None and term.most > term.least:
                term.most = term.least
    rewritten = flags + _write(root)
    return pattern if regex_excess(rewritten) else rewritten


def search_as_full_match(pattern: str) -> str:
    """Returns a pattern that matches the whole of any text in which the given one finds a match."""
    try:
        flags, root = _parse(pattern)
    except _NotUnderstood:
        raise ValueError(
            f"the pattern {pattern!r} may use only the flags i, s and u in this schema"
        ) from None
    _pad(root, 0, _STARTS)
    _pad(root, -1, _ENDS)
    return flags + _write(root)


def _pad(group: _Group, end: int, anchors: tuple[str, ...]) -> None:
    for branch in group.branches:
        term = branch[end] if branch else _Term("")
        if isinstance(term.atom, _Group) and term.least == term.most == 1:
            _pad(term.atom, end, anchors)
        elif term.atom not in anchors:
            branch.insert(len(branch) if end else 0, _Term(_ANY_TEXT))


def _parse(pattern: str) -> tuple[str, _Group]:
    flags = _expect(_LEADING_FLAGS, pattern, 0)[0]
    open_groups, position = [_Group("")], len(flags)
    while position < len(pattern):
        character, start = pattern[position], position
        atom: str | _Group
        if character == "|":
            open_groups[-1].branches.append([])
            position += 1
            continue
        if character == "(":
            opener = _expect(_GROUP_OPENER, pattern, position)[0]
            open_groups.append(_Group("(" if "<" in opener else opener))  # a name may not occur twice
            position += len(opener)
            if len(open_groups) > _MAX_DEPTH:
                raise _NotUnderstood
            continue
        if character == ")":
            atom, position = open_groups.pop(), position + 1
            if not open_groups:
                raise _NotUnderstood
        else:
            position = (
                _class_end(pattern, start) if character == "[" else _expect(_ATOM, pattern, start).end()
            )
            atom = pattern[start:position]
        term = _Term(atom)
        if repeat := _REPEAT.match(pattern, position):
            term.least, term.most = _counts(repeat)
            position = repeat.end()
        open_groups[-1].branches[-1].append(term)
    if len(open_groups) > 1:
        raise _NotUnderstood
    return flags, open_groups[0]


def _expect(syntax: re.Pattern[str], pattern: str, position: int) -> re.Match[str]:
    if (found := syntax.match(pattern, position)) is None:
        raise _NotUnderstood
    return found


def _class_end(pattern: str, position: int) -> int:
    """Rust's character classes nest, as in `[a-z&&[^aeiou]]`."""
    depth = 0
    while True:
        part = _expect(_CLASS_PART, pattern, position)[0]
        position += len(part)
        depth += part.startswith("[") - (part == "]")
        if not depth:
            return position


def _counts(repeat: re.Match[str]) -> tuple[int, int | None]:
    symbol, least, comma, most = repeat.groups()
    if symbol:
        return int(symbol == "+"), 1 if symbol == "?" else None
    return int(least), int(most) if most else None if comma else int(least)


def _write(group: _Group) -> str:
    return "|".join("".join(map(str, _items(branch))) for branch in group.branches)


def _items(branch: list[_Term]) -> list[Item]:
    items = []
    for term in branch:
        if isinstance(group := term.atom, str):
            items.append(Item(group, term.least, term.most))
            continue
        bodies = [_items(each) for each in group.branches]
        if len(bodies) == 1:
            if group.opener in ("(", "(?:") and term.least == term.most == 1:
                items += bodies[0]
                continue
            if rewritten := unambiguous_repeat(bodies[0], term.least, term.most, ""):
                items.append(Item(f"{group.opener}{rewritten})"))
                continue
        text = "|".join("".join(map(str, body)) for body in bodies)
        items.append(Item(f"{group.opener}{text})", term.least, term.most))
    return items
