"""How fast pages have lately moved to one peer."""

from collections.abc import Callable

_KEPT = 0.8  # of what earlier writes showed, at each new one


class LinkRate:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.writes = 0  # under way
        self._clock = clock
        self._busy_since = 0.0
        self._bytes = self._seconds = 0.0

    def begin(self) -> None:
        if not self.writes:
            self._busy_since = self._clock()
        self.writes += 1

    def end(self, landed_bytes: int) -> float:
        """Returns the time that this write adds to the link's busy time."""
        now = self._clock()
        seconds, self._busy_since = now - self._busy_since, now
        self.writes -= 1
        if landed_bytes:
            self._bytes = _KEPT * self._bytes + landed_bytes
            self._seconds = _KEPT * self._seconds + seconds
        return seconds

    def seconds_for(self, size_bytes: int) -> float:
        """0 until something has been measured."""
        return size_bytes * self._seconds / self._bytes if self._bytes else 0.0
