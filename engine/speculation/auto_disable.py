"""Pauses speculation while it does not pay: for the whole batch, and for one request whose drafts fail.

`AutoDisable` keeps a balance in units of plain decode steps, which are steps without speculation. A round of
speculation earns the tokens that it produced per request, and pays its duration divided by that of a plain
step. For example, a round that gives each request 3 tokens in the time of 2 plain steps adds 1. When the
balance falls below zero, speculation pauses, for twice as long each time.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median

_INITIAL_BALANCE = 8
_MAX_BALANCE = 32  # so that old gains do not pay for a long run of losses
MIN_PAUSE_STEPS, MAX_PAUSE_STEPS = 32, 1024
_NUM_TIMED_STEPS = 3  # a plain step's duration is the median of this many
_TIMING_LIFETIME_STEPS = 256  # timings go stale, because contexts grow and requests come and go

_ALLOWED_MISSES = 3
_MAX_PAUSE_TOKENS = 128


class AutoDisable:
    """Decides from measured step times whether batches get drafts. A batch size counts decode requests."""

    def __init__(self) -> None:
        self._num_steps = 0
        self._plain_step_s: dict[int, deque[float]] = {}  # by batch size
        self._timed_at: dict[int, int] = {}  # by batch size, the step of the latest timing
        self._balance: float = _INITIAL_BALANCE
        self._pause_steps = MIN_PAUSE_STEPS
        self._paused_until = 0
        self._paused_batch_size = 0

    def allows(self, batch_size: int) -> bool:
        """Whether a batch of this size may get drafts now.

        Plain steps of this size must have been timed first. A pause ends early if the batch has halved.
        """
        is_paused = self._num_steps < self._paused_until and 2 * batch_size > self._paused_batch_size
        return not is_paused and len(self._timings(batch_size)) == _NUM_TIMED_STEPS

    def record_plain_step(self, batch_size: int, duration_s: float) -> None:
        self._num_steps += 1
        self._timings(batch_size).append(duration_s)
        self._timed_at[batch_size] = self._num_steps

    def record_round(self, batch_size: int, num_tokens: int, duration_s: float) -> None:
        """Adds a round of speculation to the balance, and starts a pause if the balance is negative.

        `duration_s` covers the verification step, and all the waiting and drafting before it.
        """
        plain_s = median(self._timings(batch_size) or [0])
        self._num_steps += 1
        cost = duration_s / plain_s if plain_s else 1
        self._balance = min(self._balance + num_tokens / batch_size - cost, _MAX_BALANCE)
        if self._balance == _MAX_BALANCE:
            self._pause_steps = MIN_PAUSE_STEPS
        elif self._balance < 0:
            self._paused_until, self._paused_batch_size = self._num_steps + self._pause_steps, batch_size
            self._balance, self._pause_steps = _INITIAL_BALANCE, min(2 * self._pause_steps, MAX_PAUSE_STEPS)

    def _timings(self, size: int) -> deque[float]:
        if size not in self._plain_step_s or self._num_steps > self._timed_at[size] + _TIMING_LIFETIME_STEPS:
            self._plain_step_s[size], self._timed_at[size] = deque(maxlen=_NUM_TIMED_STEPS), self._num_steps
        return self._plain_step_s[size]


@dataclass(slots=True)
class RequestSpecState:
    """The state that speculation keeps for one request, in `Request.speculation`."""

    text: str = ""  # for the n-gram drafter, the tokens as characters, because `str.rfind` is fast
    misses: int = 0  # consecutive drafts of which no token was accepted
    paused_until: int = 0  # the request gets no draft while it has fewer tokens than this

    def record_draft(self, num_accepted: int, num_tokens: int) -> None:
        """Records how a draft fared, and pauses the request's drafts if they keep failing.

        After four misses the request goes 8 tokens without a draft. Each further miss doubles that.
        """
        self.misses = 0 if num_accepted else self.misses + 1
        if self.misses > _ALLOWED_MISSES:
            self.paused_until = num_tokens + min(2**self.misses // 2, _MAX_PAUSE_TOKENS)
