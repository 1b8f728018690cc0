"""The protocols that hide the differences between the Mooncake and NIXL transfer engines.

`mooncake.py` and `nixl.py` implement `TransferEngine` and `Session`, and `writer.py` calls them. In this
package, "engine" means the transfer library and never the inference engine. Any call may block, and every
failure is an `OSError`.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from ....common.net.address import Port
from ....common.protocol.engine import Count, Int63
from ..interface import ByteRange

SCRATCH_BYTES = 8
RAIL_ADVICE = (
    "if these NICs are on different rails of a RoCE fabric that has no route between rails, list the NICs of "
    'all rails in --disaggregation-ib-device on both workers; see "Isolated rails" in '
    "docs/deploy/transports.md"
)

# Polls one transfer, and returns True once every byte has landed. It is not called again after it has
# returned True or raised.
Poll = Callable[[], bool]


class EngineMetadata(Struct, frozen=True):
    """What a sender needs to write into a receiver's pool. The receiver's `KvListener` sends it."""

    path: Annotated[str, Meta(max_length=16)]
    pool_address: Int63
    scratch_address: Int63  # a few bytes of host memory, which senders read as a probe
    gpu: Count | None
    details: bytes  # Mooncake's or NIXL's own connection data
    ports: Annotated[tuple[Port, ...], Meta(max_length=256)] = ()  # where the engine listens
    # The names of the RDMA NICs that it uses, for error messages. Release 0.1.0 sends none.
    nics: Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=256)] = ()


class BatchLimits(NamedTuple):
    """How a write is split into batches. Each batch that lands resets the stall time-out."""

    batch_bytes: int
    batch_ranges: int
    batches_in_flight: int

    def batches(self, ranges: list[ByteRange]) -> Iterator[list[ByteRange]]:
        """Splits the ranges into batches of at most `batch_bytes` and `batch_ranges`."""
        sizes = [each.size for each in ranges]
        if 0 < len(sizes) <= self.batch_ranges and all(sizes) and sum(sizes) <= self.batch_bytes:
            yield ranges  # the loop below would add 5% to a write between GPUs
            return
        batch: list[ByteRange] = []
        free_bytes = self.batch_bytes
        for rest in ranges:
            while rest.size:
                size = min(rest.size, free_bytes)
                batch.append(rest if size == rest.size else ByteRange(rest.source, rest.target, size))
                free_bytes -= size
                if not free_bytes or len(batch) == self.batch_ranges:
                    yield batch
                    batch, free_bytes = [], self.batch_bytes
                if size == rest.size:
                    break
                rest = ByteRange(rest.source + size, rest.target + size, rest.size - size)
        if batch:
            yield batch


class Session(Protocol):
    """A transfer engine's connection to one process of one peer. Only one thread uses it."""

    batch_limits: BatchLimits  # valid once the probe has finished

    def probe(self) -> Poll:
        """Starts a small test transfer. It only reads, so it does no harm however late it arrives."""

    def start(self, batch: list[ByteRange]) -> Poll:
        """Starts to write one batch into the peer's pool."""

    def release(self) -> None:
        """Frees what the engine holds for the peer."""


class TransferEngine(Protocol):
    """One rank's Mooncake engine or NIXL agent, with the rank's KV pool registered."""

    metadata: EngineMetadata

    def open_session(self, peer: EngineMetadata, host: str) -> Session:
        """Connects to the TCP ports of the peer's engine, if it has any. It moves no KV bytes."""
