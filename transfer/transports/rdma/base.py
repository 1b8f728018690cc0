"""What Mooncake and NIXL each provide. Failures are `OSError`s, and any call may block."""

from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from ....common.net.address import Port
from ....common.protocol.engine import Count, Int63
from ..interface import ByteRange

SCRATCH_BYTES = 8
RAIL_ADVICE = (
    "if these NICs are on different rails of a RoCE fabric that has no route between rails, list the NICs of "
    'all rails in --disaggregation-ib-device on both workers, as "Isolated rails" in docs/transports.md shows'
)

# True once every byte has landed. It is not called again after that, nor after a failure.
Poll = Callable[[], bool]


class EngineMetadata(Struct, frozen=True):
    """What a receiver tells the peers that have passed its gate."""

    path: Annotated[str, Meta(max_length=16)]
    pool_address: Int63
    scratch_address: Int63  # host memory that peers read, to try the way
    gpu: Count | None
    details: bytes  # the library's own
    ports: Annotated[tuple[Port, ...], Meta(max_length=256)] = ()  # on which the library listens
    # The names of the RDMA NICs that it uses, for error messages. An older peer sends none.
    nics: Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=256)] = ()


class BatchLimits(NamedTuple):
    """How a write is cut up. Each batch that lands is the sign that the link still moves."""

    batch_bytes: int
    batch_ranges: int
    batches_in_flight: int

    def batches(self, ranges: list[ByteRange]) -> Iterator[list[ByteRange]]:
        sizes = [each.size for each in ranges]
        if 0 < len(sizes) <= self.batch_ranges and all(sizes) and sum(sizes) <= self.batch_bytes:
            yield ranges  # between GPUs, the walk below would take a twentieth of the write's time
            return
        batch: list[ByteRange] = []
        room = self.batch_bytes
        for rest in ranges:
            while rest.size:
                size = min(rest.size, room)
                batch.append(rest if size == rest.size else ByteRange(rest.source, rest.target, size))
                room -= size
                if not room or len(batch) == self.batch_ranges:
                    yield batch
                    batch, room = [], self.batch_bytes
                if size == rest.size:
                    break
                rest = ByteRange(rest.source + size, rest.target + size, rest.size - size)
        if batch:
            yield batch


class Session(Protocol):
    """To one life of one peer. It is used by one thread."""

    pace: BatchLimits  # known once the probe has ended

    def probe(self) -> Poll:
        """Makes first contact. It only reads, so it can do no harm however late it arrives."""

    def start(self, batch: list[ByteRange]) -> Poll: ...

    def release(self) -> None: ...


class TransferEngine(Protocol):
    """One rank's engine or agent, with its pool registered."""

    card: EngineMetadata

    def link(self, peer: EngineMetadata, host: str) -> Session:
        """Dials the TCP ports on which the peer's library listens, if it has any. It moves no pool bytes."""
