"""What the hand-off needs from a transport. Transports see byte ranges, never pages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...common.net.address import ANY_PORT, PortRange
from ..protocol import Endpoint

# The reason for a write that the peer had revoked. That is no fault of the transfer's own.
REVOKED = "the peer revoked the write"
CLOSED = "the link to the peer is closed"


class ByteRange(NamedTuple):
    source: int
    target: int
    size: int


def require_inside(ranges: list[ByteRange], source_bytes: int, target_bytes: int) -> None:
    for source, target, size in ranges:
        if not (size >= 0 and 0 <= source <= source_bytes - size and 0 <= target <= target_bytes - size):
            raise OSError(
                f"a write of {size} bytes from {source} to {target} is outside the pools, "
                f"which have {source_bytes} and {target_bytes} bytes"
            )


class WriteResult(NamedTuple):
    error: str | None = None  # None if every byte landed
    # The source is not read any more, and nothing lands once the receiver has revoked the ticket.
    settled: bool = True


WriteCallback = Callable[[WriteResult], None]


@dataclass(frozen=True, kw_only=True)
class TransportOptions:
    receives: bool  # peers write into this pool from the start; otherwise it is only read
    name: str  # of one life of one rank
    host: str  # to listen on; may be a wildcard
    advertised_host: str  # that peers dial; may be a wildcard too
    ports: PortRange = ANY_PORT
    stall_timeout_s: float = 10.0
    ib_device: str | None = None  # as the user gave it
    require_rdma: bool = False


class Channel(Protocol):
    """Writes from our pool into one peer's. No call blocks, and a slow peer delays no other."""

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        """Reports, on any thread, one settled outcome. A failure that has not settled may come before it.

        A write that cannot be cancelled settles only when it completes, or after `forget`.
        """

    def close(self) -> None:
        """Starts nothing more, settles what it safely can, and then lets go of the peer's resources."""

    def forget(self) -> None:
        """Follows `close`, once the peer's process is known to have ended. Settles every write."""


class Transport(Protocol):
    """One rank's pool, as a source, a target or both. It lasts as long as the process."""

    path: str  # what the bytes travel over: "rdma", "nvlink", "cuda-ipc" or "tcp"
    endpoint: Endpoint
    ports: tuple[int, ...]  # all that it listens on; a library listens on the sending side too

    def accept_writes(self) -> None:
        """Makes it a target, unless it is one, and completes `endpoint`. Raises `SetupError` if it cannot."""

    def open(self, endpoint: Endpoint) -> Channel: ...

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """Takes (offset, size) pairs in rising order."""

    def revoke(self, ticket: int) -> bool:
        """True if nothing under this ticket can land once the call has returned."""
