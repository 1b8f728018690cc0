"""Pairs whose hand-off has failed although both workers live. Each sits out, and is then tried again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..workers.worker import Worker

FIRST_OPEN_S = 1.0
MAX_OPEN_S = 30.0

log = logging.getLogger(__name__)


@dataclass
class _Circuit:
    length_s: float
    until: float
    is_half_open: bool = False


class CircuitBreaker:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._circuits: dict[tuple[Worker, Worker], _Circuit] = {}

    def __len__(self) -> int:
        return len(self._circuits)

    def is_open(self, prefill: Worker, decode: Worker, allow_trial: bool) -> bool:
        """With `may_try`, a pair whose rest is over is free for one trial."""
        rest = self._circuits.get((prefill, decode))
        return rest is not None and not (allow_trial and self._clock() >= rest.until)

    def record_use(self, prefill: Worker, decode: Worker) -> None:
        if rest := self._circuits.get((prefill, decode)):
            rest.until, rest.is_half_open = self._clock() + rest.length_s, True

    def record_failure(self, prefill: Worker, decode: Worker, cause: str) -> None:
        """One fault fails many requests, so only a failed trial makes the rest longer."""
        rest = self._circuits.get((prefill, decode))
        if rest is None or rest.is_half_open:
            length_s = min(2 * rest.length_s, MAX_OPEN_S) if rest else FIRST_OPEN_S
            self._circuits[prefill, decode] = _Circuit(length_s, self._clock() + length_s)
            log.warning("%s and %s are not paired for %g s: %r", prefill, decode, length_s, cause)

    def record_success(self, prefill: Worker, decode: Worker) -> None:
        if self._circuits.pop((prefill, decode), None):
            log.info("%s and %s are paired again", prefill, decode)

    def forget(self, worker: Worker) -> None:
        self._circuits = {pair: rest for pair, rest in self._circuits.items() if worker not in pair}
