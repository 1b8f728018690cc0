r"""Translates a pattern from Python's `re` syntax to RE2's, with the same meaning.

RE2 searches in linear time, but its `\w`, `\d`, `\s` and `\b` know only ASCII. So RE2 searches a tagged copy
of the text, in which each character except the newline stands between two ASCII tags. The opening tag says
whether Python takes the character for a digit, another word character, a space or none of these. Both tags
of a word character are ASCII word characters, so RE2's `\b` finds Python's word boundaries. No opening tag is
also a closing tag, so a match cannot begin in the middle of a tagged character.

RE2 has no partial matching. The prefix form of a pattern provides it: in that form the end of the text may
stand in for any part, so it also matches a text that ends in the middle of a possible match.
"""

import functools
import re
import warnings
from re import _parser  # type: ignore[attr-defined]  # Python has no public parser of patterns
from typing import Any, NamedTuple

# The tags of each kind are neighbours in ASCII, so that RE2 tests for any of them with one instruction.
_OTHER, _LETTER, _SPACE, _DIGIT = _OPENING_TAGS = "^", "_", "`", "a"
_CLOSES_WORD, _CLOSES_OTHER = "Z", "["
_ANY_CLOSING_TAG = r"[Z\[]"
_TAGS_OF_CATEGORY = {
    "CATEGORY_DIGIT": {_DIGIT},
    "CATEGORY_NOT_DIGIT": {_LETTER, _SPACE, _OTHER},
    "CATEGORY_WORD": {_LETTER, _DIGIT},
    "CATEGORY_NOT_WORD": {_SPACE, _OTHER},
    "CATEGORY_SPACE": {_SPACE},
    "CATEGORY_NOT_SPACE": {_LETTER, _DIGIT, _OTHER},
}
_ASSERTIONS = {
    "AT_BEGINNING": r"\A",
    "AT_BEGINNING_STRING": r"\A",
    "AT_END_STRING": r"\z",
    "AT_BOUNDARY": r"\b",
    "AT_NON_BOUNDARY": r"\B",
}
_MULTILINE_ASSERTIONS = _ASSERTIONS | {"AT_BEGINNING": "(?m:^)", "AT_END": "(?m:$)"}
_UNSUPPORTED = {
    "ASSERT": "look-ahead and look-behind are",
    "ASSERT_NOT": "look-ahead and look-behind are",
    "FAILURE": "look-ahead and look-behind are",
    "GROUPREF": "back-references are",
    "GROUPREF_EXISTS": "conditional groups are",
    "ATOMIC_GROUP": "atomic groups are",
    "POSSESSIVE_REPEAT": "possessive repeats are",
}
_NEWLINE = ord("\n")
_FORMS_OF_I = [ord(letter) for letter in "iI\u0130\u0131"]  # Python's (?i) equates all four, and RE2's two
MAX_REPEATS = 1000  # RE2's own limit

# Python warns about sets such as `[[a]`. A client's pattern must not write to the server's log.
warnings.filterwarnings("ignore", "Possible (nested )?set", FutureWarning)


class Translation(NamedTuple):
    """Both forms match tagged text. A capture group holds a final newline that is not part of the match."""

    whole: str
    prefix: str
    min_chars: int  # the length of the shortest possible match


def translate(pattern: str) -> Translation:
    """Raises `ValueError` with the reason if the pattern is malformed or RE2 cannot run it."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would silently read it as a set of letters
        raise ValueError("POSIX classes such as [:alpha:] are not supported")
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    whole, prefix = (
        _Translator(is_prefix).sequence(parsed, parsed.state.flags, ends_pattern=True, repeats=1)
        for is_prefix in (False, True)
    )
    return Translation(whole, prefix, parsed.getwidth()[0])


def tag_text(text: str) -> bytes:
    """Returns the tagged copy of the text that translated patterns search."""
    return b"".join(map(_tag_character, text))


def count_characters(tagged: bytes) -> int:
    """Returns the length of the text that `tag_text` turned into these bytes."""
    return (len(tagged.decode()) + 2 * tagged.count(b"\n")) // 3


@functools.lru_cache(maxsize=2**14)
def _tag_character(character: str) -> bytes:
    if character == "\n":
        return b"\n"
    if character.isalnum() or character == "_":
        return f"{_DIGIT if character.isdecimal() else _LETTER}{character}{_CLOSES_WORD}".encode()
    return f"{_SPACE if character.isspace() else _OTHER}{character}{_CLOSES_OTHER}".encode()


class _Translator:
    """Writes one form of a pattern from the tree that Python's parser made of it."""

    def __init__(self, is_prefix: bool) -> None:
        self._is_prefix = is_prefix
        self._num_reluctant_parts = 0  # lazy repeats, and alternations that try the empty text before another

    def sequence(self, nodes: Any, flags: int, *, ends_pattern: bool, repeats: int) -> str:
        """`repeats` is the product of the counts of the repeats around these nodes."""
        if flags & re.ASCII:
            raise ValueError("the flag (?a) is not supported; write sets such as [0-9] instead")
        return "".join(
            self._node(str(operator), argument, flags, ends_pattern and index == len(nodes), repeats)
            for index, (operator, argument) in enumerate(nodes, 1)
        )

    def _node(self, operator: str, argument: Any, flags: int, ends_pattern: bool, repeats: int) -> str:
        inner = functools.partial(self.sequence, ends_pattern=ends_pattern, repeats=repeats)
        match operator:
            case "SUBPATTERN":
                _, added_flags, removed_flags, nodes = argument
                return inner(nodes, (flags | added_flags) & ~removed_flags)
            case "BRANCH":
                self._num_reluctant_parts += any(not nodes.getwidth()[0] for nodes in argument[1][:-1])
                return f"(?:{'|'.join(inner(nodes, flags) for nodes in argument[1])})"
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(argument, operator == "MIN_REPEAT", flags, ends_pattern, repeats)
            case "AT":
                part = _assertion(str(argument), flags, ends_pattern)
            case "LITERAL":
                part = _character_set([("LITERAL", argument)], flags)
            case "NOT_LITERAL":
                part = _character_set([("NEGATE", None), ("LITERAL", argument)], flags)
            case "ANY":
                excluded = [] if flags & re.DOTALL else [("LITERAL", _NEWLINE)]
                part = _character_set([("NEGATE", None), *excluded], flags)
            case "IN":
                part = _character_set([(str(kind), value) for kind, value in argument], flags)
            case _:
                raise ValueError(f"{_UNSUPPORTED.get(operator, f'{operator} is')} not supported")
        return rf"(?:{part}|\z)" if self._is_prefix else f"(?:{part})"

    def _repeat(self, argument: Any, is_lazy: bool, flags: int, ends_pattern: bool, repeats: int) -> str:
        least, most, nodes = argument
        is_unbounded = most == _parser.MAXREPEAT
        if (repeats := repeats * max(1, least if is_unbounded else most)) > MAX_REPEATS:
            raise ValueError(f"a repeat count, or the product of nested ones, is over {MAX_REPEATS}")
        reluctant_before = self._num_reluctant_parts
        body = self.sequence(nodes, flags, ends_pattern=ends_pattern and most == 1, repeats=repeats)
        # Python leaves a loop after an empty round and RE2 does not, so their matches would end differently.
        if self._num_reluctant_parts > reluctant_before and most > max(least, 1) and not nodes.getwidth()[0]:
            raise ValueError("it repeats a group that prefers the empty text, as (a*?)+ and (|a)+ do")
        self._num_reluctant_parts += is_lazy
        return f"(?:{body}){{{least},{'' if is_unbounded else most}}}{'?' if is_lazy else ''}"


def _assertion(name: str, flags: int, ends_pattern: bool) -> str:
    if assertion := (_MULTILINE_ASSERTIONS if flags & re.MULTILINE else _ASSERTIONS).get(name):
        return assertion
    # Python's `$` also matches before a final newline. RE2 cannot look ahead, so it consumes that newline.
    if not ends_pattern:
        raise ValueError(r"`$` is supported only at the end of a pattern; use (?m)$ or \Z")
    return r"\z|(\n)\z"


def _character_set(items: list[tuple[str, Any]], flags: int) -> str:
    """Returns the alternatives that match one tagged character of the set."""
    is_negated = ("NEGATE", None) in items
    tags = {tag for kind, value in items if kind == "CATEGORY" for tag in _TAGS_OF_CATEGORY[str(value)]}
    ranges = [value for kind, value in items if kind == "RANGE"]
    ranges += [(value, value) for kind, value in items if kind == "LITERAL"]

    def contains(code_point: int) -> bool:
        return any(low <= code_point <= high for low, high in ranges)

    if flags & re.IGNORECASE and any(map(contains, _FORMS_OF_I)):
        ranges += [(code_point, code_point) for code_point in _FORMS_OF_I]
    listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    case_flag = "i" if flags & re.IGNORECASE else ""

    def tagged(opening_tags: set[str], character: str) -> list[str]:
        opening = "".join(rf"\x{ord(tag):x}" for tag in sorted(opening_tags))
        return [f"[{opening}](?{case_flag}:{character}){_ANY_CLOSING_TAG}"] if opening else []

    if is_negated:
        alternatives = tagged(set(_OPENING_TAGS) - tags, f"[^{listed}]" if listed else ".")
    else:
        alternatives = tagged(tags, ".") + (tagged(set(_OPENING_TAGS), f"[{listed}]") if listed else [])
    if (_SPACE in tags or contains(_NEWLINE)) != is_negated:
        alternatives.append(r"\n")
    return "|".join(alternatives) or r"[^\x00-\x{10ffff}]"
