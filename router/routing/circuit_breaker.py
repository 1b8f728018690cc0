"""A circuit breaker for each pair of a prefill and a decode worker whose hand-off has failed.

Both workers may be healthy while the link between them is broken. After a failed hand-off the pair's circuit
is open, and the `Placer` avoids the pair. After 1 s one new request may try it, and the circuit is half-open.
Success closes the circuit. Another failure opens it for twice as long, up to 30 s.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..workers.worker import Worker

FIRST_OPEN_S = 1.0
MAX_OPEN_S = 30.0

log = logging.getLogger(__name__)


@dataclass
class _Circuit:
    """The state of one pair. A closed circuit has no record."""

    open_s: float
    open_until: float
    is_half_open: bool = False


class CircuitBreaker:
    """Holds the circuits that are open or half-open. Its length is their number."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._circuits: dict[tuple[Worker, Worker], _Circuit] = {}

    def __len__(self) -> int:
        return len(self._circuits)

    def is_open(self, prefill: Worker, decode: Worker, allow_half_open: bool) -> bool:
        """Returns whether the pair must be avoided.

        With `allow_half_open`, a pair whose open time is over may be used.
        """
        circuit = self._circuits.get((prefill, decode))
        return circuit is not None and not (allow_half_open and self._clock() >= circuit.open_until)

    def record_use(self, prefill: Worker, decode: Worker) -> None:
        """Records that a request was placed on the pair.

        An open circuit becomes half-open until that request's hand-off succeeds or fails.
        """
        if circuit := self._circuits.get((prefill, decode)):
            circuit.open_until, circuit.is_half_open = self._clock() + circuit.open_s, True

    def record_failure(self, prefill: Worker, decode: Worker, cause: str) -> None:
        """Opens the circuit.

        One fault fails many requests, so only a failure while half-open doubles the time.
        """
        circuit = self._circuits.get((prefill, decode))
        if circuit is None or circuit.is_half_open:
            open_s = min(2 * circuit.open_s, MAX_OPEN_S) if circuit else FIRST_OPEN_S
            self._circuits[prefill, decode] = _Circuit(open_s, self._clock() + open_s)
            log.warning(
                "%s and %s are not paired for %g s after a failed hand-off: %r",
                prefill,
                decode,
                open_s,
                cause,
            )

    def record_success(self, prefill: Worker, decode: Worker) -> None:
        if self._circuits.pop((prefill, decode), None):
            log.info("%s and %s are paired again", prefill, decode)

    def forget(self, worker: Worker) -> None:
        self._circuits = {pair: circuit for pair, circuit in self._circuits.items() if worker not in pair}
