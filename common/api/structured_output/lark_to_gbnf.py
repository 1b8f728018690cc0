"""Converts a client's grammar in Lark's syntax to GBNF, for vLLM's `grammar` field, which takes either.

llguidance reads Lark itself, but its dialect has directives that lift its limits. As GBNF, the grammar passes
the same checks of cost as the `ebnf` field. `vllm_fields.py` calls this module.
"""

import json
import re
from collections.abc import Iterator
from re import _parser as regex_parser  # type: ignore[attr-defined]
from typing import Any

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|(?://|\#).*|->[ \t]*\w+|\n(?=\s{0,200}\|))
    | (?P<definition>[?!]?(?P<defined>[A-Za-z_]\w*)(?:\.\d+)?[ \t]*:)
    | (?P<name>[A-Za-z_]\w*)
    | (?P<range>"(?P<first>[^"\\])"\.\."(?P<last>[^"\\])")
    | (?P<string>(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')(?!\w))
    | /(?P<regex>(?:[^/\\\n]|\\.)++)/(?!\w)
    | (?P<repeat>~[ \t]*(?P<least>\d+)(?:\.\.(?P<most>\d+))?)
    | (?P<operator>[|()\[\]?*+\n]|\{\d+(?:,\d*)?\})""",
    re.VERBOSE | re.ASCII,
)
_OPERATORS = {"[": "(", "]": ")?"}
_CATEGORIES = {"CATEGORY_DIGIT": "0-9", "CATEGORY_WORD": "0-9A-Za-z_", "CATEGORY_SPACE": r" \t\r\n\x0b\x0c"}


def is_lark(grammar: str) -> bool:
    """Returns whether a grammar is in Lark's syntax, in which no rule is defined with `::=`."""
    return not re.search(r"(?m)^[ \t]*[\w-]+\s*::=", grammar)


def lark_to_gbnf(grammar: str) -> str:
    """Returns the GBNF, which begins at the rule `start` or else at the first. Raises ValueError."""
    parts, defined = [], []
    for token in _tokens(grammar):
        if name := token["defined"]:
            defined.append(name)
            parts.append(f"{_rule_name(name)} ::=")
        elif not token["skipped"]:
            parts.append(_convert_token(token))
    if not defined:
        raise ValueError("it defines no rule")
    return f"root ::= {_rule_name('start' if 'start' in defined else defined[0])}\n{' '.join(parts)}\n"


def _tokens(grammar: str) -> Iterator[re.Match[str]]:
    position = 0
    while position < len(grammar):
        token = _TOKEN.match(grammar, position)
        if token is None:
            text = grammar[position : position + 40].partition("\n")[0]
            raise ValueError(f"it has no `::=`, and as Lark it uses unsupported syntax at {text!r}")
        position = token.end()
        yield token


def _rule_name(name: str) -> str:
    return "lark-root" if name == "root" else name


def _convert_token(token: re.Match[str]) -> str:
    if name := token["name"]:
        return _rule_name(name)
    if token["range"]:
        return f"[{_escaped(ord(token['first']))}-{_escaped(ord(token['last']))}]"
    if string := token["string"]:
        # Both syntaxes have JSON's escapes, but Lark also allows single quotes.
        quotes = {"\\'": "'", '"': '\\"'}
        return '"' + re.sub(r'\\.|"', lambda each: quotes.get(each[0], each[0]), string[1:-1]) + '"'
    if pattern := token["regex"]:
        return _convert_regex(pattern)
    if token["repeat"]:
        return f"{{{token['least']},{token['most'] or token['least']}}}"
    return _OPERATORS.get(token[0], token[0])


def _convert_regex(pattern: str) -> str:
    try:
        parsed = regex_parser.parse(pattern)
        if parsed.state.flags != re.UNICODE:
            raise ValueError("flags are not supported")
        return _sequence(parsed)
    except (re.error, ValueError, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {json.dumps(pattern[:80])} cannot be used: {error}") from None


def _sequence(items: Any) -> str:
    return "(" + (" ".join(_item(str(kind), value) for kind, value in items) or '""') + ")"


def _item(kind: str, value: Any) -> str:
    """Converts one node of the tree that Python's regex parser builds."""
    if kind in ("LITERAL", "NOT_LITERAL"):
        return f"[{'^' * (kind != 'LITERAL')}{_escaped(value)}]"
    if kind == "ANY":
        return r"[^\n]"
    if kind == "IN":
        return f"[{''.join(_class_member(str(member), each) for member, each in value)}]"
    if kind == "BRANCH":
        return f"({' | '.join(map(_sequence, value[1]))})"
    if kind == "SUBPATTERN" and not any(value[1:3]):
        return _sequence(value[3])
    if kind == "MAX_REPEAT":
        least, most, body = value
        return f"{_sequence(body)}{{{least},{'' if most == regex_parser.MAXREPEAT else most}}}"
    raise ValueError("anchors, flags, look-around, lazy repeats and back-references are not supported")


def _class_member(kind: str, value: Any) -> str:
    if kind == "CATEGORY":
        if str(value) not in _CATEGORIES:
            raise ValueError(r"write `\D`, `\S` and `\W` as `[^\d]`, `[^\s]` and `[^\w]`")
        return _CATEGORIES[str(value)]
    if kind == "RANGE":
        return "-".join(map(_escaped, value))
    return "^" if kind == "NEGATE" else _escaped(value)


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"
