"""Finds a request's stop strings (`stop`) and stop patterns (`stop_regex`) in an answer as it is generated.

`output_processor.py` passes the text of each token through a checker, on the API server's event loop. The
checker holds text back for as long as it could be the start of a match, so a client never sees part of one.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from ..errors import ApiError
from . import regex_automaton
from .regex_automaton import (
    MAX_SIZE,
    STEP_OVERHEAD,
    Automaton,
    AutomatonBuilder,
    Span,
    StepCache,
    Threads,
    TooLarge,
)

MAX_STOP_PATTERNS = 16
MAX_MATCH_CHARS = 1024

# Each token earns enough work for 8 characters in the largest automaton with no cache hit. So only a costly
# pattern on a long run of much longer tokens can exhaust a request's budget. But one step brings a token for
# every sample, and other streams wait while those are searched. So with more than 16 samples, a token earns
# the work of a proportionally smaller automaton, down to an eighth of the largest.
_CHARS_PER_TOKEN, _SAMPLES_AT_FULL_SIZE, _MIN_EARNED_SIZE = 8, 16, MAX_SIZE // 8
_MAX_SAVED_WORK = 128 * _CHARS_PER_TOKEN * (MAX_SIZE + STEP_OVERHEAD)


class SearchBudget:
    """Bounds the memory and CPU time of one request's stop patterns, over all of its prompts and samples."""

    def __init__(self) -> None:
        self._cache = StepCache()
        self._patterns: set[str] = set()
        self._automata: dict[tuple[str, ...], Automaton] = {}
        self._size_left = MAX_SIZE
        self._work_left = _MAX_SAVED_WORK
        self.num_samples = 0  # each `StopChecker` with patterns adds itself

    def compile(self, patterns: tuple[str, ...], param: str) -> Automaton:
        """Returns one automaton for all the patterns. Prompts with the same patterns share it."""
        if patterns not in self._automata:
            self._patterns.update(patterns)
            if len(self._patterns) > MAX_STOP_PATTERNS:
                raise ApiError(400, f"a request may have {MAX_STOP_PATTERNS} different stop patterns", param)
            builder = AutomatonBuilder(self._size_left)
            for pattern in patterns:
                _add_pattern(builder, pattern, param)
            self._size_left -= builder.size
            self._automata[patterns] = Automaton(builder, self._cache)
        return self._automata[patterns]

    def charge_token(self, param: str) -> None:
        """Charges the work since the last call. Raises a 400 if the request has used up its budget."""
        shared_size = MAX_SIZE * _SAMPLES_AT_FULL_SIZE // max(self.num_samples, _SAMPLES_AT_FULL_SIZE)
        earned = _CHARS_PER_TOKEN * (max(shared_size, _MIN_EARNED_SIZE) + STEP_OVERHEAD)
        self._work_left = min(_MAX_SAVED_WORK, self._work_left + earned - self._cache.work)
        self._cache.work = 0
        if self._work_left < 0:
            raise ApiError(
                400, f"`{param}` takes too long to search for; simplify it, or ask for fewer samples", param
            )


def _add_pattern(builder: AutomatonBuilder, pattern: str, param: str) -> None:
    try:
        tree = regex_automaton.parse(pattern)
        if not (min_chars := tree.getwidth()[0]):
            raise ValueError("it matches the empty text")
        if min_chars > MAX_MATCH_CHARS:
            raise ValueError(f"its shortest match is longer than the limit of {MAX_MATCH_CHARS} characters")
        builder.add(tree)
    except ValueError as error:
        message = f"`{param}` has the pattern {pattern!r}, which cannot be used: {error}"
        raise ApiError(400, message, param) from None
    except TooLarge:
        cause = f"with their repeats written out, the request's patterns have over {MAX_SIZE} transitions"
        message = f"`{param}` is too large: {cause}; use fewer patterns or lower counts"
        raise ApiError(400, message, param) from None


class StopPatterns(NamedTuple):
    """The compiled `stop_regex` of one prompt."""

    automaton: Automaton
    budget: SearchBudget
    param: str  # the request field that an error names
    sources: Sequence[str]  # the patterns as the request gave them

    @classmethod
    def of(cls, patterns: Sequence[str], budget: SearchBudget, param: str) -> Self | None:
        return cls(budget.compile(tuple(patterns), param), budget, param, patterns) if patterns else None


_VISIBLE, _SKIPPED = "v", "s"
_MAX_PIECE_CHARS = 128  # a longer piece is searched in parts, so that no single search takes long


class Stops(NamedTuple):
    """The stop strings and stop patterns of one prompt. The engine handles stop tokens itself."""

    strings: Sequence[str] = ()
    patterns: StopPatterns | None = None
    keep: bool = False  # `no_stop_trim`: the answer includes the match


NO_STOPS = Stops()


class _Match(NamedTuple):
    """A match of a stop string or pattern. Its positions count the visible characters of the answer."""

    start: int
    end: int
    stop: str  # the string or the pattern that has matched


class StopChecker:
    """Checks one answer for stops, and holds text back for as long as it could be the start of a match.

    A stop can match the text that the client sees, or the same text with its skipped special tokens left in.
    The two are equal until a token is skipped, so the second scanner is created only then.
    """

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        if stops.patterns:
            stops.patterns.budget.num_samples += 1
        self._scanners = [_Scanner(stops)] if stops.strings or stops.patterns else []
        self._tentative: list[str] = []
        self._scanners_before_tentative: list[_Scanner] = []
        self._released_chars = 0
        self.held = ""

    def add(self, piece: str, tentative: str = "", skipped: str = "") -> tuple[str, str | None]:
        """Returns the text that is now safe to show, and the stop string or pattern that has matched, if any.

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
            return text[: (match.end if self._stops.keep else match.start) - self._released_chars], match.stop
        safe_chars = min(scanner.start for scanner in self._scanners) - self._released_chars
        safe, self.held = self.held[:safe_chars], self.held[safe_chars:]
        self._released_chars += len(safe)
        return safe, None

    def restart(self) -> str:
        """Begins a new text, which no match can share with the last one. Returns what was held back."""
        held, self.held = self.held, ""
        if held or self._released_chars or len(self._scanners) > 1:
            self._scanners, self._released_chars = [_Scanner(self._stops)], 0
        return held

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
        self._threads = Threads.at(0)  # they stand before the last character of the text
        self._num_chars = 0  # the length of the text so far, skipped tokens included
        self._before_tail = ""  # the two characters before the tail, which `\b` and `^` depend on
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
            spans = [(at, at + len(stop), stop) for stop in self._strings if (at := text.find(stop)) >= 0]
            tail_start = self._partial_string_start(text)
        if self._patterns:
            span, partial_start = self._search_patterns(self._patterns, text, len(piece))
            spans += [(span.start, span.end, self._patterns.sources[span.pattern])] if span else []
            tail_start = min(tail_start, max(partial_start, len(text) - MAX_MATCH_CHARS))
        if spans:
            start, end, stop = min(spans)
            return _Match(self._visible_position(start), self._visible_position(end), stop)
        if tail_start:
            self._before_tail = (self._before_tail + text[:tail_start])[-2:]
            self.start = self._visible_position(tail_start)
        self._tail, self._visibility = text[tail_start:], self._visibility[tail_start:]
        return None

    def _search_patterns(self, patterns: StopPatterns, text: str, num_new: int) -> tuple[Span | None, int]:
        """Returns the span of the first match in `text`, and the start of the earliest possible match."""
        patterns.budget.charge_token(patterns.param)
        self._num_chars += num_new
        advance, context = patterns.automaton.advance, self._before_tail + text
        offset, text_start = self._num_chars - len(context), self._num_chars - len(text)
        last_read = max(len(context) - num_new - 1, 0)
        self._threads, span, start = advance(self._threads, context, last_read, offset)
        if span and start < text_start:  # the match is too long, but a shorter one may lie within the tail
            self._threads, span, start = advance(Threads.at(text_start), context, text_start - offset, offset)
        span = span and Span(span.start - text_start, span.end - text_start, span.pattern)
        return span, max(start - text_start, 0)

    def _visible_position(self, position: int) -> int:
        return self.start + self._visibility.count(_VISIBLE, 0, position)

    def _partial_string_start(self, text: str) -> int:
        """Returns where the longest suffix of the text that begins a stop string starts."""
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._strings):
                return start
        return len(text)
