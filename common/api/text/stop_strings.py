"""Finds stop strings and stop patterns in text that arrives in pieces."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from .stop_checker import MAX_MATCH_CHARS, StopPatterns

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
