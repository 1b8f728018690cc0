"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self.held = ""

    def add(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that follows it, if one does."""
        text, self.held = self.held + piece, ""
        if self._initials.isdisjoint(text):
            return text, None
        matches = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if matches:
            start, stop = min(matches)
            return text[:start], stop
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._stops):
                self.held = text[start:]
                return text[:start], None
        return text, None
