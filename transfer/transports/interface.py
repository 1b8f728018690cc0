"""The interface that every transport implements, and that `transfer/rank_agent.py` calls.

A transport sees byte ranges and never pages. The sender pushes: a prefill rank opens a `Channel` to a decode
rank's `Endpoint`, and writes into that rank's KV pool. Each write carries a ticket, which is the random
number that the decode worker chose for one reservation. Like an RDMA rkey, it permits writes into those
pages. A write has "settled" once it is no longer in flight, whether it succeeded or failed.

`TcpTransport`, `CudaIpcTransport` and `RdmaTransport` (Mooncake and NIXL) implement `Transport`, and
`registry.py` starts one of them. The first two use `ThreadedChannel`, and the last uses `RdmaChannel`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...common.net.address import ANY_PORT, PortRange
from ..protocol import Endpoint

log = logging.getLogger(__name__)

# The error of a write whose ticket the receiver had revoked. It does not count as a failed transfer.
REVOKED = "the peer revoked the write"
CLOSED = "the channel to the peer is closed"


class ByteRange(NamedTuple):
    """One contiguous copy: an offset in the sender's pool, an offset in the receiver's, and a size."""

    source: int
    target: int
    size: int


def require_in_bounds(ranges: list[ByteRange], source_bytes: int, target_bytes: int) -> None:
    """Raises `OSError` if a range reaches outside either pool."""
    for source, target, size in ranges:
        if not (size >= 0 and 0 <= source <= source_bytes - size and 0 <= target <= target_bytes - size):
            raise OSError(
                f"a write of {size} bytes from {source} to {target} is outside the pools, "
                f"which have {source_bytes} and {target_bytes} bytes"
            )


class WriteResult(NamedTuple):
    """The outcome of a write. A write can fail before it has settled, while its bytes are in flight."""

    error: str | None = None  # None if every byte landed
    # True if the source is no longer read, and nothing can land once the receiver has revoked the ticket.
    settled: bool = True


def describe_error(error: Exception) -> str:
    """Returns the error of a write that raised. Anything but an `OSError` is a bug, and is logged too."""
    if not isinstance(error, OSError):
        log.error("a KV write failed", exc_info=error)
    return str(error) or type(error).__name__


WriteCallback = Callable[[WriteResult], None]


@dataclass(frozen=True, kw_only=True)
class TransportOptions:
    """The settings of one rank's transport."""

    receives: bool  # whether to call `accept_writes` at start-up
    name: str  # the rank's boot id
    host: str  # the address to listen on, which may be a wildcard
    advertised_host: str  # the address that peers connect to, which may be a wildcard too
    ports: PortRange = ANY_PORT
    stall_timeout_s: float = 10.0
    ib_device: str | None = None  # the value of --disaggregation-ib-device
    require_rdma: bool = False


class Channel(Protocol):
    """Writes from this rank's pool into one peer rank's pool.

    No call blocks, and a slow peer does not delay another peer's channel.
    """

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        """Starts a write, and calls `report` on any thread with exactly one settled result.

        One failure that has not settled may come before that result. A write that cannot be cancelled settles
        only when it completes, or after `on_peer_exit`.
        """

    def close(self) -> None:
        """Starts no more writes, settles those that are safe to settle, and releases the peer."""

    def on_peer_exit(self) -> None:
        """Settles every write. Call it after `close`, once the peer's process is known to have exited."""


class Transport(Protocol):
    """Gives one rank's KV pool the ability to send, to receive, or both. It lives as long as the process."""

    path: str  # what the bytes travel over: "rdma", "nvlink", "cuda-ipc" or "tcp"
    endpoint: Endpoint
    ports: tuple[int, ...]  # the TCP ports that it listens on; Mooncake and NIXL listen on a sender too

    def accept_writes(self) -> None:
        """Lets peers write into the pool, and completes `endpoint`.

        It raises `SetupError` on failure, and a second call does nothing.
        """

    def open(self, endpoint: Endpoint) -> Channel:
        """Opens a channel to the peer rank that published `endpoint`. It connects in the background."""

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """Lets writes with this ticket land in `extents`, which are (offset, size) in ascending order."""

    def revoke(self, ticket: int) -> bool:
        """Withdraws a ticket. Returns True if no write with it can land after the call, which is a fence."""
