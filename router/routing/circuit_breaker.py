"""Pairs whose hand-off has failed although both workers live. Each sits out, and is then tried again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..workers.worker import Worker

FIRST_REST_S = 1.0
LONGEST_REST_S = 30.0

log = logging.getLogger(__name__)


@dataclass
class _Rest:
    length_s: float
    until: float
    is_on_trial: bool = False


class CircuitBreaker:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rests: dict[tuple[Worker, Worker], _Rest] = {}

    def __len__(self) -> int:
        return len(self._rests)

    def holds(self, prefill: Worker, decode: Worker, may_try: bool) -> bool:
        """With `may_try`, a pair whose rest is over is free for one trial."""
        rest = self._rests.get((prefill, decode))
        return rest is not None and not (may_try and self._clock() >= rest.until)

    def note_use(self, prefill: Worker, decode: Worker) -> None:
        if rest := self._rests.get((prefill, decode)):
            rest.until, rest.is_on_trial = self._clock() + rest.length_s, True

    def note_failure(self, prefill: Worker, decode: Worker, cause: str) -> None:
        """One fault fails many requests, so only a failed trial makes the rest longer."""
        rest = self._rests.get((prefill, decode))
        if rest is None or rest.is_on_trial:
            length_s = min(2 * rest.length_s, LONGEST_REST_S) if rest else FIRST_REST_S
            self._rests[prefill, decode] = _Rest(length_s, self._clock() + length_s)
            log.warning("%s and %s are not paired for %g s: %r", prefill, decode, length_s, cause)

    def note_success(self, prefill: Worker, decode: Worker) -> None:
        if self._rests.pop((prefill, decode), None):
            log.info("%s and %s are paired again", prefill, decode)

    def forget(self, worker: Worker) -> None:
        self._rests = {pair: rest for pair, rest in self._rests.items() if worker not in pair}
