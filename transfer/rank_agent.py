"""One rank's part in hand-offs.

It runs the commands of rank 0's `RankCoordinator` in order, and decides nothing.

A prefill rank turns pages into byte ranges, and writes them to the decode ranks that hold the same layers and
KV heads. A decode rank tells its transport which writes to allow.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from ..common.distributed.ranks import RankPosition, Ranks
from ..common.kv_layout import KvLayout
from ..common.net.reactor import Post
from .protocol import Endpoint
from .reshard import Flow, PoolShape, contents_of_write, flows_by_shape, page_ranges, part_ranges, pool_shapes
from .transports.interface import Channel, Transport, WriteResult

TOPIC = b"kv"


class Pages(Struct, frozen=True):
    """Consecutive pages of a prompt to write, with their numbers in both pools, and the layers to include."""

    group: int
    place: int  # of the first page, from `Slots.place_of`
    sources: list[int]
    targets: list[int]
    slices: tuple[int, int]  # the first layer slice, and the one after the last


class Open(Struct, frozen=True, tag=True):
    """Opens the transport channels to a decode worker."""

    peer: int
    endpoints: list[Endpoint]  # one for each of the peer's ranks
    stages: int


class Write(Struct, frozen=True, tag=True):
    """Writes pages. Each flow that has layers in them answers once, and once more if `checksum` is set."""

    serial: int
    peer: int
    ticket: int
    pages: Pages
    checksum: bool


class Close(Struct, frozen=True, tag=True):
    """Stops the writes to a decode worker."""

    peer: int


class Drop(Struct, frozen=True, tag=True):
    """Forgets a closed peer, once no write to it is in flight or its processes have exited."""

    peer: int
    exited: bool


class Allow(Struct, frozen=True, tag=True):
    """Lets writes with this ticket land in these pages."""

    serial: int
    ticket: int
    pages: list[int]


class Revoke(Struct, frozen=True, tag=True):
    """Withdraws a ticket. It has no answer."""

    ticket: int


class Sum(Struct, frozen=True, tag=True):
    """Computes the checksum of pages that have been received. It answers once for each shape in them."""

    serial: int
    group: int
    place: int
    pages: list[int]


class Result(Struct, frozen=True):
    """One rank's answer to the command with this serial number."""

    serial: int
    error: str | None = None
    settled: bool = True
    ranges: int = 0
    checksum: tuple[int, int] | None = None  # a decode rank, and one term of its checksum


Command = Open | Write | Close | Drop | Allow | Revoke | Sum


class Checksummer(Protocol):
    """Computes checksums of KV pages in the background. `checksum.py` implements it for tensors."""

    def compute(
        self,
        shape: PoolShape,
        pages: list[int],
        place: int,
        parts: Sequence[range],
        heads: range,
        done: Callable[[int], None],
    ) -> None: ...


class _Peer(NamedTuple):
    """How this rank writes to one decode worker."""

    channels: dict[int, Channel]  # by decode rank; all groups share them
    flows: list[list[tuple[Flow, PoolShape]]]  # for each of `KvLayout.all_shapes`, with the target's shape


class RankAgent:
    """Runs commands on this rank's transport and KV pool, and sends each `Result` to `answer`."""

    def __init__(
        self,
        layout: KvLayout,
        ranks: Ranks,
        stages: int,
        transport: Transport,
        checksums: Checksummer,
        post: Post,
    ) -> None:
        self.layout = layout
        self.ranks = ranks
        self.stages = stages
        self.answer: Callable[[Result], None] = lambda result: ranks.send(TOPIC, result)
        place = RankPosition.of(ranks.rank, ranks.size, stages)
        self._shapes = [PoolShape.of(layout, place, group) for group in layout.shape_indices]
        self.transport = transport
        self._checksums = checksums
        self._post = post
        self._peers: dict[int, _Peer] = {}

    def execute(self, command: Command) -> None:
        match command:
            case Open(peer, endpoints, stages):
                self._peers[peer] = self._open(endpoints, stages)
            case Write():
                channels, flows = self._peers[command.peer]
                for index, slices in contents_of_write(
                    self.layout, command.pages.group, command.pages.slices
                ):
                    for flow, target_shape in flows[index]:
                        self._write(command, flow, slices, target_shape, channels[flow.target])
            case Close(peer):
                for channel in self._peers[peer].channels.values():
                    channel.close()
            case Drop(peer, exited):
                for channel in self._peers.pop(peer).channels.values():
                    if exited:
                        channel.on_peer_exit()
            case Allow(serial, ticket, pages):
                ranges = page_ranges(pages, pages, self._shapes[0].layout.page_bytes)
                self.transport.allow(ticket, [(offset, size) for _, offset, size in ranges])
                self.answer(Result(serial))
            case Revoke(ticket):
                self.transport.revoke(ticket)
            case Sum(serial, group, place, pages):
                done = self._checksum_callback(serial, self.ranks.rank)
                for shape in (self._shapes[index] for index in self.layout.contents_of(group)):
                    self._checksums.compute(shape, pages, place, shape.slices, shape.heads, done)

    def _open(self, endpoints: list[Endpoint], stages: int) -> _Peer:
        theirs, peer = (len(endpoints), stages), _Peer({}, [])
        by_shape = flows_by_shape(self.layout, (self.ranks.size, self.stages), theirs)
        for group, flows in zip(self.layout.shape_indices, by_shape, strict=True):
            shapes = pool_shapes(self.layout, *theirs, group)
            peer.flows.append(
                [(each, shapes[each.target]) for each in flows if each.source == self.ranks.rank]
            )
        for target in sorted({flow.target for flows in peer.flows for flow, _ in flows}):
            peer.channels[target] = self.transport.open(endpoints[target])
        return peer

    def _write(
        self, write: Write, flow: Flow, slices: list[range], target_shape: PoolShape, channel: Channel
    ) -> None:
        pages, parts = write.pages, flow.parts_of(slices)
        if not parts:
            return
        shape = self._shapes[target_shape.group]
        ranges = part_ranges(pages.sources, pages.targets, shape, target_shape, parts, flow.heads)

        def report(outcome: WriteResult) -> None:
            self._post(lambda: self.answer(Result(write.serial, *outcome, len(ranges))))

        channel.write(write.ticket, ranges, report)
        if write.checksum:
            done = self._checksum_callback(write.serial, flow.target)
            self._checksums.compute(shape, pages.sources, pages.place, parts, flow.heads, done)

    def _checksum_callback(self, serial: int, rank: int) -> Callable[[int], None]:
        return lambda total: self.answer(Result(serial, checksum=(rank, total)))
