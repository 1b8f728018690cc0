"""Rewrites a client's regex into one that matches the same texts and that llguidance handles better.

The regexes are in the syntax of Rust's `regex` crate, which llguidance uses. `grammar.py` and
`json_schema/strings.py` call this module to rewrite word limits (see `repeats.py`) and to anchor patterns.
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


class _UnknownSyntax(Exception):
    """The pattern is malformed, or uses syntax that this module's small parser does not know."""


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
    """Rewrites the word limits in a pattern. One that cannot be parsed is left for llguidance to judge.

    With `is_search`, the pattern may match anywhere in a text, as the `pattern` of a JSON schema does.
    """
    if not re.search(r"\)\{", pattern):
        return pattern
    try:
        flags, root = _parse(pattern)
    except _UnknownSyntax:
        return pattern
    for branch in root.branches if is_search else ():
        # At an end with no anchor, further repeats count as text around the match, so the fewest suffice.
        for term in (*branch[:1], *branch[-1:]):
            if isinstance(term.atom, _Group) and term.most is not None and term.most > term.least:
                term.most = term.least
    rewritten = flags + _write(root)
    return pattern if regex_excess(rewritten) else rewritten


def search_as_full_match(pattern: str) -> str:
    """Returns a pattern that matches the whole of any text in which the given one finds a match."""
    try:
        flags, root = _parse(pattern)
    except _UnknownSyntax:
        raise ValueError(f"in this schema, the pattern {pattern!r} may use only the flags i, s, u") from None
    _pad(root, 0, _STARTS)
    _pad(root, -1, _ENDS)
    return flags + _write(root)


def _pad(group: _Group, end: int, anchors: tuple[str, ...]) -> None:
    """Allows any text at the start (`end` is 0) or the end (-1) of each branch that has no anchor there."""
    for branch in group.branches:
        term = branch[end] if branch else _Term("")
        if isinstance(term.atom, _Group) and term.least == term.most == 1:
            _pad(term.atom, end, anchors)
        elif term.atom not in anchors:
            branch.insert(len(branch) if end else 0, _Term(_ANY_TEXT))


def _parse(pattern: str) -> tuple[str, _Group]:
    """Returns the leading flags, such as `(?i)`, and the syntax tree of the rest."""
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
            open_groups.append(_Group("(" if "<" in opener else opener))  # a copied group may not be named
            position += len(opener)
            if len(open_groups) > _MAX_DEPTH:
                raise _UnknownSyntax
            continue
        if character == ")":
            atom, position = open_groups.pop(), position + 1
            if not open_groups:
                raise _UnknownSyntax
        else:
            position = _atom_end(pattern, start)
            atom = pattern[start:position]
        term = _Term(atom)
        if repeat := _REPEAT.match(pattern, position):
            term.least, term.most = _counts(repeat)
            position = repeat.end()
        open_groups[-1].branches[-1].append(term)
    if len(open_groups) > 1:
        raise _UnknownSyntax
    return flags, open_groups[0]


def _expect(syntax: re.Pattern[str], pattern: str, position: int) -> re.Match[str]:
    if (found := syntax.match(pattern, position)) is None:
        raise _UnknownSyntax
    return found


def _atom_end(pattern: str, position: int) -> int:
    """Finds the end of a character, an escape or a class."""
    if pattern[position] != "[":
        return _expect(_ATOM, pattern, position).end()
    if (end := class_end(pattern, position)) is None:
        raise _UnknownSyntax
    return end


def class_end(pattern: str, position: int) -> int | None:
    """Finds the end of the class that opens here, if it has one. Classes nest, as in `[a-z&&[^aeiou]]`."""
    depth = 0
    while depth < _MAX_DEPTH and (found := _CLASS_PART.match(pattern, position)):
        position = found.end()
        depth += found[0].startswith("[") - (found[0] == "]")
        if not depth:
            return position
    return None


def _counts(repeat: re.Match[str]) -> tuple[int, int | None]:
    symbol, least, comma, most = repeat.groups()
    if symbol:
        return int(symbol == "+"), 1 if symbol == "?" else None
    return int(least), int(most) if most else None if comma else int(least)


def _write(group: _Group) -> str:
    return "|".join("".join(map(str, _items(branch))) for branch in group.branches)


def _items(branch: list[_Term]) -> list[Item]:
    """Flattens a branch into items, and rewrites the word limits in it."""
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
