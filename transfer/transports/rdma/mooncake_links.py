"""Writing to one peer with Mooncake, whose calls return a status and log the reason."""

import time
from collections.abc import Iterator
from typing import Any

from ....common.net.address import Address
from ..interface import Range
from . import ports
from .base import SCRATCH_BYTES, Card, Pace, Poll

LANES = 4  # TCP connections to a peer
_WARM_UP_S = 0.5


class _Link:
    def __init__(self, engine: Any, session: str, ours: Card, theirs: Card) -> None:
        self._engine = engine
        self._session = session
        self._ours = ours
        self._theirs = theirs

    def release(self) -> None:
        """Mooncake has no call that lets go of a peer."""

    def _read_scratch(self) -> Poll:
        descriptor = [self._ours.scratch_address], [self._theirs.scratch_address], [SCRATCH_BYTES]
        return self._poll(self._engine.batch_transfer_async_read(self._session, *descriptor))

    def _poll(self, handle: int) -> Poll:
        """For one descriptor: Mooncake's poll looks only at the first of a batch."""
        if not handle:
            raise self._failure()

        def poll() -> bool:
            status: int = self._engine.transfer_check_status(handle)  # frees the handle once it has ended
            if status < 0:
                raise self._failure()
            return status == 1

        return poll

    def _failure(self) -> OSError:
        return OSError(f"mooncake's transfer with {self._session} failed; its own log lines say why")


class DeviceLink(_Link):
    """A NIC or a GPU needs no help from the peer's process, so the call that spins on a batch ends soon."""

    pace = Pace(batch_bytes=2**29, batch_ranges=512, batches_in_flight=1)

    def probe(self) -> Poll:
        return (lambda: True) if self._ours.path == "nvlink" else self._read_scratch()  # it is host memory

    def start(self, batch: list[Range]) -> Poll:
        sources = [self._ours.pool_address + source for source, _, _ in batch]
        targets = [self._theirs.pool_address + target for _, target, _ in batch]
        if self._engine.batch_transfer_sync_write(self._session, sources, targets, [r.size for r in batch]):
            raise self._failure()
        return lambda: True


class TcpLink(_Link):
    """A stopped peer can hold a write for ever, so each descriptor goes alone, and is polled.

    No more are in flight than there are connections. One that waited in Mooncake's queue for a connection
    could be sent to the peer's next life.
    """

    def __init__(self, engine: Any, session: str, ours: Card, theirs: Card, data_address: Address) -> None:
        super().__init__(engine, session, ours, theirs)
        self._data_address = data_address
        self.pace = Pace(batch_bytes=2 * 2**20, batch_ranges=1, batches_in_flight=1)

    def probe(self) -> Poll:
        waits = self._connect()
        return lambda: next(waits, True)

    def start(self, batch: list[Range]) -> Poll:
        ((source, target, size),) = batch
        source, target = self._ours.pool_address + source, self._theirs.pool_address + target
        return self._poll(self._engine.transfer_submit_write(self._session, source, target, size))

    def _connect(self) -> Iterator[bool]:
        # Each connection that is left from an earlier life at this port fails once, before a new one is made.
        for spare in range(LANES + 1, -1, -1):
            try:
                yield from self._read_at_once(1)
                break
            except OSError:
                if not spare:
                    raise
        # Mooncake adds a connection only when work waits for one.
        deadline = time.monotonic() + _WARM_UP_S
        while (lanes := ports.connections_to(self._data_address)) < LANES and time.monotonic() < deadline:
            yield from self._read_at_once(4 * LANES)
        self.pace = self.pace._replace(batches_in_flight=max(1, min(lanes, LANES)))

    def _read_at_once(self, count: int) -> Iterator[bool]:
        for poll in [self._read_scratch() for _ in range(count)]:
            while not poll():
                yield False
