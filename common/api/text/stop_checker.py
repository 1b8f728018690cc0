"""Compiles and searches for a request's `stop_regex` patterns, within one budget of memory and CPU time.

The search runs on the event loop. It uses RE2, whose time is linear in the text and whose memory is capped.

Finds stop strings and stop patterns in text that arrives in pieces.
"""

import copy
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import re2

from ..errors import ApiError
from .re2_translation import Translation, count_characters, tag_text, translate

MAX_STOP_PATTERNS = 16
MAX_MATCH_CHARS = 1024
MAX_MEMORY_BYTES = 2**25

# An RE2 program is granted this much memory, most of which is the limit of its cache of DFA states.
_BYTES_PER_PROGRAM = 2**17
_BYTES_PER_INSTRUCTION = 1536
_MAX_BURST_S = 0.1
_EARNED_PER_SEARCH_S = 300e-6


class SearchResult(NamedTuple):
    match: tuple[int, int] | None  # the start and end of the first match
    partial_start: int  # no match can begin before this position, whatever text follows


class SearchBudget:
    """The memory and CPU time that the stop patterns of one request may use, over all of its answers."""

    def __init__(self) -> None:
        self.left_s = _MAX_BURST_S
        self.compiled: dict[tuple[str, ...], tuple[Any, Any]] = {}  # RE2's programs for each list of patterns
        self._left_bytes = MAX_MEMORY_BYTES
        self._translations: dict[str, Translation] = {}

    def translate(self, pattern: str, param: str) -> Translation:
        if pattern not in self._translations:
            if len(self._translations) == MAX_STOP_PATTERNS:
                raise ApiError(400, f"a request may have {MAX_STOP_PATTERNS} different stop patterns", param)
            self._translations[pattern] = _translate(pattern, param)
        return self._translations[pattern]

    def compile(self, pattern: str, param: str) -> Any:
        """Compiles an RE2 pattern, and grants it memory in proportion to its size."""
        try:
            # A first compilation measures the program. RE2 gives up once it outgrows the memory given.
            instructions = _compile(pattern, MAX_MEMORY_BYTES // 32).programsize
            granted_bytes = _BYTES_PER_PROGRAM + _BYTES_PER_INSTRUCTION * instructions
            if granted_bytes <= self._left_bytes:
                self._left_bytes -= granted_bytes
                return _compile(pattern, granted_bytes)
        except re2.error as error:
            if "too large" not in str(error):
                raise
        message = f"the request's stop patterns need more than {MAX_MEMORY_BYTES // 2**20} MiB"
        raise ApiError(400, f"`{param}` is too large: {message}; use fewer patterns or lower counts", param)


class StopPatterns:
    """The stop patterns of one prompt, joined into one alternation."""

    def __init__(self, patterns: tuple[str, ...], budget: SearchBudget, param: str) -> None:
        translations = [budget.translate(pattern, param) for pattern in patterns]
        if patterns not in budget.compiled:
            budget.compiled[patterns] = (
                budget.compile("|".join(each.whole for each in translations), param),
                budget.compile("|".join(each.prefix for each in translations), param),
            )
        self._whole, self._prefix = budget.compiled[patterns]
        self._min_chars = min(each.min_chars for each in translations)
        self._budget = budget
        self._param = param

    @classmethod
    def of(cls, patterns: Sequence[str], budget: SearchBudget, param: str) -> Self | None:
        return cls(tuple(patterns), budget, param) if patterns else None

    def search(self, text: str, previous: str) -> SearchResult:
        r"""Searches the text. `previous` is the character before it, if any, which `\b` and `^` depend on.

        Raises a 400 once the request has used up its CPU time.
        """
        budget, began_s = self._budget, time.thread_time()
        if budget.left_s < 0:
            raise ApiError(400, f"`{self._param}` takes too long to search for; simplify it", self._param)
        result = self._search(text, previous)
        spent_s = time.thread_time() - began_s
        budget.left_s = min(_MAX_BURST_S, budget.left_s + _EARNED_PER_SEARCH_S - spent_s)
        return result

    def _search(self, text: str, previous: str) -> SearchResult:
        tagged, origin = tag_text(previous + text), len(tag_text(previous))

        def position(offset: int) -> int:
            return count_characters(tagged[origin:offset])

        # Held text usually still begins a possible match, and an anchored search confirms that most cheaply.
        # The unanchored search always succeeds, since the prefix form matches at the end of any text.
        start = (self._prefix.match(tagged, origin) or self._prefix.search(tagged, origin)).start()
        partial_start = position(start)
        if len(text) - partial_start < self._min_chars:
            return SearchResult(None, partial_start)
        if not (match := self._whole.match(tagged, start) or self._whole.search(tagged, start)):
            return SearchResult(None, partial_start)
        end = match.end() - (1 if match.lastindex else 0)  # a group holds the newline that follows a `$`
        return SearchResult((position(match.start()), position(end)), partial_start)


def _translate(pattern: str, param: str) -> Translation:
    try:
        translation = translate(pattern)
        if not translation.min_chars:
            raise ValueError("it matches the empty text")
        if translation.min_chars > MAX_MATCH_CHARS:
            raise ValueError(f"its shortest match is longer than the limit of {MAX_MATCH_CHARS} characters")
    except ValueError as error:
        message = f"`{param}` has the pattern {pattern!r}, which cannot be used: {error}"
        raise ApiError(400, message, param) from None
    return translation


def _compile(pattern: str, max_bytes: int) -> Any:
    options = re2.Options()
    options.max_mem = max_bytes
    options.log_errors = False
    compiled = re2.compile(pattern.encode(), options)
    re2.purge()  # the module's cache would keep the program and its memory after the request has ended
    return compiled


_VISIBLE, _SKIPPED = "v", "s"
_MAX_PIECE_CHARS = 128  # a longer piece is searched in parts, so that no single search takes long


class Stops(NamedTuple):
    strings: Sequence[str] = ()
    patterns: StopPatterns | None = None
    keep: bool = False  # the text ends after what stopped it, not before


NO_STOPS = Stops()


class _Match(NamedTuple):
    """Its positions count the visible characters of the answer."""

    start: int
    end: int
    text: str


class StopStrings:
    """Holds back the text of one answer for as long as it could be the start of a match.

    A stop can match the text that the client sees, or the same text with its skipped special tokens left in.
    The two are equal until a token is skipped, so the second scanner is created only then.
    """

    def __init__(self, stops: Stops) -> None:
        self._keep = stops.keep
        self._scanners = [_Scanner(stops)] if stops.strings or stops.patterns else []
        self._tentative: list[str] = []
        self._scanners_before_tentative: list[_Scanner] = []
        self._released_chars = 0
        self.held = ""

    def add(self, piece: str, tentative: str = "", skipped: str = "") -> tuple[str, str | None]:
        """Returns the text that is now safe to show, and the match that ends the answer, if there is one.

        `tentative` is searched at once, but is released only when a later `piece` repeats it (see
        `Detokenizer.tentative`). `skipped` is the text of a special token that the client does not see.
        """
        if not self._scanners:
            return piece, None
        self.held += piece
        unsearched = self._settle_tentative(piece) if piece and self._tentative else piece
        if tentative:
            if not self._tentative:
                self._scanners_before_tentative = list(map(copy.copy, self._scanners))
            self._tentative.append(tentative)
        matches = [scanner.add(unsearched + tentative, _VISIBLE) for scanner in self._scanners]
        if skipped and not any(matches):
            if len(self._scanners) == 1:
                self._scanners.append(copy.copy(self._scanners[0]))
            matches = [self._scanners[1].add(skipped, _SKIPPED)]
        if any(matches):
            match = min(filter(None, matches))
            text = self.held + "".join(self._tentative)
            return text[: (match.end if self._keep else match.start) - self._released_chars], match.text
        safe_chars = min(scanner.start for scanner in self._scanners) - self._released_chars
        safe, self.held = self.held[:safe_chars], self.held[safe_chars:]
        self._released_chars += len(safe)
        return safe, None

    def _settle_tentative(self, piece: str) -> str:
        """Returns the part of the piece that the scanners have not seen as tentative text."""
        searched, self._tentative = "".join(self._tentative), []
        if piece.startswith(searched):
            return piece[len(searched) :]
        self._scanners = self._scanners_before_tentative
        return piece


class _Scanner:
    """Searches a growing text. It keeps only the tail that could begin a match, which has a bounded size."""

    def __init__(self, stops: Stops) -> None:
        self._strings, self._patterns = stops.strings, stops.patterns
        self._initials = {stop[0] for stop in self._strings}
        self._previous = ""  # the character before the tail
        self._tail = ""
        self._visibility = ""  # `_VISIBLE` or `_SKIPPED` for each character of the tail
        self.start = 0  # the number of visible characters before the tail

    def add(self, piece: str, visibility: str) -> _Match | None:
        for at in range(0, len(piece), _MAX_PIECE_CHARS):
            if match := self._search(piece[at : at + _MAX_PIECE_CHARS], visibility):
                return match
        return None

    def _search(self, piece: str, visibility: str) -> _Match | None:
        text = self._tail + piece
        self._visibility += visibility * len(piece)
        spans, tail_start = [], len(text)
        if not self._initials.isdisjoint(text):
            spans = [(at, at + len(stop)) for stop in self._strings if (at := text.find(stop)) >= 0]
            tail_start = self._start_of_a_string(text)
        if self._patterns:
            span, partial_start = self._patterns.search(text, self._previous)
            spans += [span] if span else []
            tail_start = min(tail_start, max(partial_start, len(text) - MAX_MATCH_CHARS))
        if spans:
            start, end = min(spans)
            return _Match(self._visible_position(start), self._visible_position(end), text[start:end])
        if tail_start:
            self._previous, self.start = text[tail_start - 1], self._visible_position(tail_start)
        self._tail, self._visibility = text[tail_start:], self._visibility[tail_start:]
        return None

    def _visible_position(self, position: int) -> int:
        return self.start + self._visibility.count(_VISIBLE, 0, position)

    def _start_of_a_string(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._strings):
                return start
        return len(text)
