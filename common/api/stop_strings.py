"""Finds stop strings and stop patterns in text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple

from .stop_patterns import MAX_MATCH_CHARS, StopPatterns

_LOOK_BEHIND_CHARS = 256


class Stops(NamedTuple):
    strings: Sequence[str] = ()
    patterns: StopPatterns | None = None
    keep: bool = False  # the text ends after what stopped it, not before


NO_STOPS = Stops()


class StopStrings:
    """Holds back text for as long as it could be the start of a match."""

    def __init__(self, stops: Stops) -> None:
        self._strings, self._patterns, self._keep = stops
        self._initials = {stop[0] for stop in self._strings}
        self._shown = ""  # its end, for patterns that look behind
        self.held = ""

    def add(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and the match that ends it, if one does."""
        text, self.held = self.held + piece, ""
        if self._patterns is None and self._initials.isdisjoint(text):
            return text, None
        matches = [(text.index(stop), stop) for stop in self._strings if stop in text]
        safe = self._start_of_a_string(text)
        if self._patterns:
            behind = len(self._shown)
            span, unfinished = self._patterns.search(self._shown + text, behind)
            if span:
                matches.append((span[0] - behind, text[span[0] - behind : span[1] - behind]))
            safe = min(safe, max(unfinished - behind, len(text) - MAX_MATCH_CHARS, 0))
            self._shown = (self._shown + text[:safe])[-_LOOK_BEHIND_CHARS:]
        if matches:
            start, stop = min(matches)
            return text[:start] + (stop if self._keep else ""), stop
        self.held = text[safe:]
        return text[:safe], None

    def _start_of_a_string(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._strings):
                return start
        return len(text)
