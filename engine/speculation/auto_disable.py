"""Whether speculation pays, from the time that it takes on this device and the tokens that it brings.

Its gain or loss is counted in plain steps. It starts with a stake, and rests when it has lost that.

What speculation remembers of one request.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median

STAKE_STEPS = 8
SHORTEST_REST_STEPS, LONGEST_REST_STEPS = 32, 1024
_MOST_SAVED_STEPS = 32  # so that old gains do not pay for long losses
_TIMED_STEPS = 3
_TIMES_LAST_STEPS = 256  # contexts grow, and requests come and go


class AutoDisable:
    def __init__(self) -> None:
        self._steps = 0
        self._plain_s: dict[int, deque[float]] = {}  # by the number of streams
        self._timed_at: dict[int, int] = {}
        self._balance: float = STAKE_STEPS
        self._rest_steps = SHORTEST_REST_STEPS
        self._rests_until = 0
        self._lost_with_streams = 0

    def allows(self, streams: int) -> bool:
        """Not before plain steps of that size have been timed. A rest ends early if the load has halved."""
        rests = self._steps < self._rests_until and 2 * streams > self._lost_with_streams
        return not rests and len(self._times(streams)) == _TIMED_STEPS

    def note_plain(self, streams: int, duration_s: float) -> None:
        self._steps += 1
        self._times(streams).append(duration_s)
        self._timed_at[streams] = self._steps

    def note_round(self, streams: int, tokens: int, duration_s: float) -> None:
        """A round is a step with all the waiting and drafting that went before it."""
        plain_s = median(self._times(streams) or [0])
        self._steps += 1
        cost = duration_s / plain_s if plain_s else 1
        self._balance = min(self._balance + tokens / streams - cost, _MOST_SAVED_STEPS)
        if self._balance == _MOST_SAVED_STEPS:
            self._rest_steps = SHORTEST_REST_STEPS
        elif self._balance < 0:
            self._rests_until, self._lost_with_streams = self._steps + self._rest_steps, streams
            self._balance, self._rest_steps = STAKE_STEPS, min(2 * self._rest_steps, LONGEST_REST_STEPS)

    def _times(self, streams: int) -> deque[float]:
        if streams not in self._plain_s or self._steps > self._timed_at[streams] + _TIMES_LAST_STEPS:
            self._plain_s[streams], self._timed_at[streams] = deque(maxlen=_TIMED_STEPS), self._steps
        return self._plain_s[streams]


_MISSES_ALLOWED = 3
_LONGEST_REST_TOKENS = 128


@dataclass(slots=True)
class RequestSpecState:
    text: str = ""  # its tokens as characters, in which Python searches quickly
    misses: int = 0  # drafts in a row of which nothing was kept
    rests_until: int = 0  # it gets no draft while it has fewer tokens

    def note_check(self, kept: int, length: int) -> None:
        self.misses = 0 if kept else self.misses + 1
        if self.misses > _MISSES_ALLOWED:
            self.rests_until = length + min(2**self.misses // 2, _LONGEST_REST_TOKENS)
