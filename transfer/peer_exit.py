"""Learns when all of a peer's processes have ended, which is the last way to fence its writes."""

from collections.abc import Callable, Iterable
from functools import partial

from .control import ControlClient
from .protocol import Witness

# After a process has ended, what it queued on a device or a network card gets this long to land.
GRACE_S = 2.0


class PeerExitWatch:
    def __init__(
        self, witnesses: Iterable[Witness], dialer: ControlClient, clock: Callable[[], float]
    ) -> None:
        self._dialer = dialer
        self._clock = clock
        self._asking = dict.fromkeys(witnesses, False)  # those not known to have ended
        self._last_end_at = clock()

    @property
    def all_ended(self) -> bool:
        return not self._asking

    def is_fence(self) -> bool:
        """Until it is, each call asks again."""
        for witness, asking in list(self._asking.items()):
            if not asking:
                self._asking[witness] = True
                self._dialer.has_exited(witness.address, witness.boot_id, partial(self._learn, witness))
        return self.all_ended and self._clock() - self._last_end_at >= GRACE_S

    def _learn(self, witness: Witness, ended: bool) -> None:
        self._asking[witness] = False
        if ended:
            del self._asking[witness]
            self._last_end_at = self._clock()
