"""Sets of JSON strings and of object keys, and the questions that `normalise.py` asks llguidance about them.

A string value is left to llguidance's schema compiler, which handles its escapes. A set of keys is a Lark
terminal over the text between the quotes, because only a terminal can exclude a pattern or a listed name.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, regex_to_lark

from ..lark import quoted, scalar_expression
from ..regex_rewriting import search_as_full_match, with_unambiguous_repeats
from ..trial_run import byte_matcher, trial_error
from .patterns import is_simple, to_rust_regex

MAX_COUNT = 2**31 - 2  # the most that Lark can repeat. No context holds as much, so it stands for no limit
# Each key has one spelling here, that of `json.dumps`, so no escape can smuggle in a listed name.
ANY_KEY = r'/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*/'
UNESCAPED_KEY = r'/[^"\\\x00-\x1F\x7F]*/'  # a pattern sees the text of such a key as it is
_MAX_OVERLAPS = 32
_MALFORMED = re.compile(
    r"error: (un(closed|opened) (group|character class)|invalid (character class|repetition count) range"
    r"|repetition operator missing expression|incomplete escape sequence)"
)
_LONG_REPEAT_OF_GROUP = re.compile(r"\)\{\d*,?\d\d")


@dataclass(frozen=True)
class Strings:
    """The strings of `least` to `most` code points in which each of the regexes finds a match."""

    regexes: tuple[str, ...] = ()  # in Rust's syntax
    least: int = 0
    most: int = MAX_COUNT

    def __contains__(self, text: str) -> bool:
        return self.least <= len(text) <= self.most and all(finds_match(each, text) for each in self.regexes)

    @property
    def expression(self) -> str:
        """The Lark expression for the set, with the quotes."""
        schema: dict[str, object] = {"type": "string"}
        schema |= {"minLength": self.least} if self.least else {}
        schema |= {"maxLength": self.most} if self.most < MAX_COUNT else {}
        patterns = [{"pattern": each} for each in self.regexes]
        schema |= {"allOf": patterns} if len(patterns) > 1 else patterns[0] if patterns else {}
        return scalar_expression(schema)

    @property
    def is_empty(self) -> bool:
        return self.least > self.most or bool(self.regexes and "Unsatisfiable" in _compile_error(self))

    @property
    def is_enforceable(self) -> bool:
        """Whether llguidance can either generate the set or tell that it is empty."""
        if self.is_empty or not self.regexes:
            return True
        # These can compile, and then need more work for one token mask than an engine allows.
        is_risky = len(self.regexes) > 1 or _LONG_REPEAT_OF_GROUP.search(self.regexes[0])
        return not (_compile_error(self) or (is_risky and trial_error(f"start: {self.expression}")))

    @property
    def can_be_keys(self) -> bool:
        """Whether `as_keys` can write the set as a Lark terminal."""
        try:
            return bool(self.as_keys())
        except ValueError:  # `search_as_full_match` does not know the syntax
            return False

    def as_keys(self) -> str:
        """Returns the Lark terminal for the set as unescaped keys."""
        length = f"/(?s:.{{{self.least},{self.most if self.most < MAX_COUNT else ''}}})/"
        terms = [f"/{regex_to_lark(search_as_full_match(each), 'dw')}/" for each in self.regexes]
        return f"({' & '.join(terms if terms and Strings(self.regexes) == self else [*terms, length])})"


@functools.cache
def _compile_error(strings: Strings) -> str:
    if strings == Strings(strings.regexes[:1]) and all(map(is_simple, strings.regexes)):
        return ""  # which saves a millisecond, and a schema may have thousands
    return byte_matcher(f"start: {strings.expression}").get_error()


@functools.cache
def enforceable_regex(pattern: str) -> str | None:
    """Returns a schema's pattern as a regex for llguidance, or None if llguidance cannot enforce it.

    Raises ValueError if the pattern is malformed in every dialect.
    """
    regex = with_unambiguous_repeats(to_rust_regex(pattern), is_search=True)
    strings = Strings((regex,))
    if malformed := _MALFORMED.search(_compile_error(strings)):
        raise ValueError(malformed[1])
    return regex if strings.is_enforceable else None


def finds_match(regex: str, text: str) -> bool:
    """Returns whether the regex matches somewhere in the text, as llguidance reads that regex."""
    matcher = _regex_matcher(regex).deep_copy()
    spelled = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
    return (
        not matcher.is_error() and matcher.consume_tokens(list(spelled.encode())) and matcher.is_accepting()
    )


@functools.lru_cache(64)
def _regex_matcher(regex: str) -> LLMatcher:
    return byte_matcher(f"start: {Strings((regex,)).expression}")


def key_literal(name: str) -> str:
    """Returns the Lark literal for the text between the quotes of this key."""
    return quoted(json.dumps(name, ensure_ascii=False)[1:-1])


def in_quotes(keys: str) -> str:
    """Returns the terminal for the keys with their quotes."""
    if (narrowing := keys.removeprefix(f"{ANY_KEY} & ")) != keys:
        # In this form llguidance sees that most tokens fit, which makes a mask several times as fast.
        return f"({in_quotes(ANY_KEY)}) & ~({in_quotes(f'~({narrowing})')})"
    return f'"\\"" ({keys}) "\\""'


@functools.cache
def has_keys(keys: str) -> bool:
    """Returns whether a terminal matches any key. If llguidance cannot tell, it counts as matching some."""
    matcher = byte_matcher(f"start: KEY\nKEY: {in_quotes(keys)}")
    mask = matcher.compute_logit_bias()
    return not matcher.get_error().startswith("NoExtension") if matcher.is_error() else bool(mask[ord('"')])


def split_keys(keys: str, regexes: Sequence[str]) -> list[tuple[str, frozenset[str]]] | None:
    """Splits a set of keys by the regexes that match them, and returns each part with its regexes.

    Returns None if the regexes overlap in too many ways.
    """
    terminals = {regex: Strings((regex,)).as_keys() for regex in regexes}
    parts: list[tuple[str, frozenset[str]]] = []
    unmatched = keys
    for index, (regex, terminal) in enumerate(terminals.items()):
        earlier = " | ".join(list(terminals.values())[:index])
        overlaps = bool(parts) and has_keys(f"{keys} & {terminal} & ({earlier})")
        if overlaps:
            inside = [(f"{part} & {terminal}", matched | {regex}) for part, matched in parts]
            outside = [(f"{part} & ~{terminal}", matched) for part, matched in parts]
            parts = [each for each in inside + outside if has_keys(each[0])]
        if has_keys(alone := f"{unmatched if overlaps else keys} & {terminal}"):
            parts.append((alone, frozenset({regex})))
        if len(parts) > len(regexes) + _MAX_OVERLAPS:
            return None
        unmatched += f" & ~{terminal}"
    if unmatched.startswith(ANY_KEY) or has_keys(unmatched):
        parts.append((unmatched, frozenset()))
    return parts


def key_buckets() -> Iterator[str]:
    """Yields 64 disjoint terminals that hash an unescaped key by its length and its last character."""
    for bucket in range(16):
        last = "".join(rf"\x{code:02X}" for code in range(0x20 + bucket, 0x7F, 16))
        last += "" if bucket else r"\x80-\x{10FFFF}"
        for remainder in range(4):
            yield f"{UNESCAPED_KEY} & /(.{{4}})*.{{{remainder}}}[{last}]/"
