"""Detects that all of a peer's processes have exited, which fences its writes when no message can."""

from collections.abc import Callable
from functools import partial

from .control import ControlClient
from .protocol import Witness

# After a process has exited, the writes that it queued on a GPU or a NIC get this long to land.
GRACE_S = 2.0


class PeerExitWatch:
    """Polls the liveness endpoint of each of a peer's ranks until all have exited."""

    def __init__(self, witnesses: list[Witness], client: ControlClient, clock: Callable[[], float]) -> None:
        self._client = client
        self._clock = clock
        # The keys are the ranks that are not known to have exited. A value is True while a check is running.
        self._live_ranks = dict.fromkeys(witnesses, False)
        self._last_exit_at = clock()

    @property
    def all_exited(self) -> bool:
        return not self._live_ranks

    def is_fenced(self) -> bool:
        """Whether every rank exited at least `GRACE_S` ago. Each call checks the remaining ranks again."""
        for witness, is_checking in list(self._live_ranks.items()):
            if not is_checking:
                self._live_ranks[witness] = True
                self._client.has_exited(witness.address, witness.boot_id, partial(self._on_checked, witness))
        return self.all_exited and self._clock() - self._last_exit_at >= GRACE_S

    def _on_checked(self, witness: Witness, has_exited: bool) -> None:
        self._live_ranks[witness] = False
        if has_exited:
            del self._live_ranks[witness]
            self._last_exit_at = self._clock()
