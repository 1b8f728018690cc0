r"""Translates a schema's `pattern` from ECMA-262, which JSON Schema prescribes, to Rust's regex syntax.

`strings.py` is the main caller. The dialects disagree on `.`, `\s`, some escapes, and `[` or `&&` inside a
class. llguidance itself narrows `\d` and `\w` to ASCII. Syntax that only Rust has, such as `(?i)` or
`[[:alpha:]]`, keeps its meaning. Syntax that Rust lacks, such as look-ahead, is left for llguidance to judge.
"""

import re

from ..regex_rewriting import class_end

_MAX_SIMPLE_CHARS = 100
_SPACE = r"\t-\r \xA0\u1680\u2000-\u200A\u2028\u2029\u202F\u205F\u3000\uFEFF"
_ANY_BUT_LINE_END = r"[^\n\r\u2028\u2029]"
_ESCAPES = {r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]", r"\0": r"\x00", r"\<": "<", r"\>": ">", r"\Z": "$"}
_EMPTY_CLASSES = {"[]": "[a&&b]", "[^]": "(?s:.)"}
_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = _SURROGATE_PAIR + r"|\\[pPxuU]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\c[a-zA-Z]|\\0[0-7]{1,2}|\\."
_CLASS_ITEM = re.compile(f"{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?P?<[\w$]+>|\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]+))?[:)]|.",
    re.DOTALL,
)
_REPEAT_START = re.compile(r"\{[0-9, ]+\}")
_SIMPLE_CLASS = r"\[(?:a-[fz]|A-[FZ]|[01]-9|\\[dw.]|[\w .@:/+](?!-[^\]]))++-?\]"
_SIMPLE_ITEM = rf"(?:[\w @:/-]|\\[dw.]|{_SIMPLE_CLASS})(?:[*+?]|\{{(?:[01],)?[1-9][0-9]?\}})?"
_SIMPLE = re.compile(rf"\^?(?:{_SIMPLE_ITEM}){{0,40}}\$?", re.ASCII)


def is_simple(pattern: str) -> bool:
    """Returns whether the pattern is a short run of ASCII characters and classes, as in `^[a-z]+-\\d+$`.

    Such a pattern means the same in both dialects, always compiles, and matches some text.
    """
    return len(pattern) <= _MAX_SIMPLE_CHARS and _SIMPLE.fullmatch(pattern) is not None


def to_rust_regex(pattern: str) -> str:
    """Returns a regex in Rust's syntax that finds a match in the same texts as the pattern."""
    parts, position = [], 0
    dot_is_any = [False]  # the flag `s` in each open group
    while token := _TOKEN.match(pattern, position):
        text, end = token[0], token.end()
        if token["on"] is not None:
            if "x" in token["on"]:  # ECMA-262 has no verbose mode, so this pattern was written for Rust
                return pattern
            flag = "s" in token["on"] or (dot_is_any[-1] and "s" not in (token["off"] or ""))
            dot_is_any[-1:] = [dot_is_any[-1], flag] if text.endswith(":") else [flag]
        elif text.startswith("("):
            dot_is_any.append(dot_is_any[-1])
            text = "("  # the two dialects allow different names for a group
        elif text == ")" and len(dot_is_any) > 1:
            dot_is_any.pop()
        elif text.startswith("[") and len(text) > 1:
            # Only Rust's classes nest. If that reading ends later, ECMA-262 would be left with a stray `]`.
            if (nested_end := class_end(pattern, position)) and nested_end > end:
                text, end = pattern[position:nested_end], nested_end
            else:
                text = _EMPTY_CLASSES.get(text) or _character_class(text)
        elif text == "." and not dot_is_any[-1]:
            text = _ANY_BUT_LINE_END
        elif text == "{" and not _REPEAT_START.match(pattern, position):
            text = r"\{"
        elif text.startswith("\\"):
            text = _escape(text)
        parts.append(text)
        position = end
    return "".join(parts)


def _escape(text: str) -> str:
    if re.fullmatch(_SURROGATE_PAIR, text):
        return bytes.fromhex(text.replace(r"\u", "")).decode("utf-16-be")
    if re.fullmatch(r"\\c.|\\0[0-7]+", text):
        return rf"\x{ord(text[2]) % 32 if text[1] == 'c' else int(text[1:], 8):02X}"
    return text[1:] if not text.isascii() and len(text) == 2 else _ESCAPES.get(text, text)


def _character_class(text: str) -> str:
    """Escapes what Rust would read as a nested class or a set operation, and each `-` that forms no range."""
    opener = "[^" if text.startswith("[^") else "["
    items = _CLASS_ITEM.findall(text[len(opener) : -1])[::-1]
    parts = []
    while items:
        first = items.pop()
        parts.append(_class_item(first))
        if len(items) > 1 and items[-1] == "-":
            _, last = items.pop(), items.pop()
            has_set = any(re.match(r"\\[dDsSwWpP]", each) for each in (first, last))
            parts += [r"\-" if has_set else "-", _class_item(last)]
    return f"{opener}{''.join(parts)}]"


def _class_item(item: str) -> str:
    if len(item) == 1:
        return f"\\{item}" if item in "[&~-^" else item
    return r"\x08" if item == r"\b" else _escape(item)
