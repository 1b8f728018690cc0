"""One rank's part in hand-offs. It decides nothing: it carries out what rank 0 commands, in order."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from ..common.distributed.ranks import Ranks
from ..common.kv_layout import KvLayout
from ..common.net.reactor import Post
from .protocol import Endpoint
from .reshard import Flow, PoolShape, flows_between, page_ranges, part_ranges, pool_shapes
from .transports.interface import Channel, Transport, WriteResult

TOPIC = b"kv"


class Pages(Struct, frozen=True):
    """Some blocks of layers of consecutive pages of a prompt."""

    place: int  # of the first one, as `Slots.place_of` gives it
    sources: list[int]
    targets: list[int]
    blocks: tuple[int, int]  # the first, and the one after the last


class Open(Struct, frozen=True, tag=True):
    peer: int
    endpoints: list[Endpoint]  # of its ranks
    stages: int


class Write(Struct, frozen=True, tag=True):
    """Each of the rank's flows in those blocks gives a settled result, and with `checksum` a second."""

    serial: int
    peer: int
    ticket: int
    pages: Pages
    checksum: bool


class Close(Struct, frozen=True, tag=True):
    peer: int


class Drop(Struct, frozen=True, tag=True):
    """Follows `Close`, when no write is left or the peer's processes have ended."""

    peer: int
    ended: bool


class Allow(Struct, frozen=True, tag=True):
    serial: int
    ticket: int
    pages: list[int]


class Revoke(Struct, frozen=True, tag=True):
    ticket: int


class Sum(Struct, frozen=True, tag=True):
    serial: int
    place: int
    pages: list[int]


class Result(Struct, frozen=True):
    serial: int
    error: str | None = None
    settled: bool = True
    ranges: int = 0
    checksum: tuple[int, int] | None = None  # a rank of decode, and a part of its sum


Command = Open | Write | Close | Drop | Allow | Revoke | Sum


class Summer(Protocol):
    """`checksum.py` has the one for tensors."""

    def compute(
        self,
        pages: list[int],
        place: int,
        parts: Sequence[range],
        heads: range,
        done: Callable[[int], None],
    ) -> None: ...


class RankAgent:
    def __init__(
        self, layout: KvLayout, ranks: Ranks, stages: int, transport: Transport, checksums: Summer, post: Post
    ) -> None:
        self.layout = layout
        self.ranks = ranks
        self.stages = stages
        self.shapes = pool_shapes(layout, ranks.size, stages)
        self.answer: Callable[[Result], None] = lambda result: ranks.send(TOPIC, result)
        self._shape = self.shapes[ranks.rank]
        self._transport = transport
        self._checksums = checksums
        self._post = post
        self._peers: dict[int, list[tuple[Flow, PoolShape, Channel]]] = {}

    def execute(self, command: Command) -> None:
        match command:
            case Open(peer, endpoints, stages):
                shapes = pool_shapes(self.layout, len(endpoints), stages)
                self._peers[peer] = [
                    (flow, shapes[flow.target], self._transport.open(endpoints[flow.target]))
                    for flow in flows_between(self.shapes, shapes)
                    if flow.source == self.ranks.rank
                ]
            case Write():
                for flow, theirs, channel in self._peers[command.peer]:
                    self._write(command, flow, theirs, channel)
            case Close(peer):
                for _, _, channel in self._peers[peer]:
                    channel.close()
            case Drop(peer, ended):
                for _, _, channel in self._peers.pop(peer):
                    if ended:
                        channel.forget()
            case Allow(serial, ticket, pages):
                ranges = page_ranges(pages, pages, self._shape.layout.page_bytes)
                self._transport.allow(ticket, [(offset, size) for _, offset, size in ranges])
                self.answer(Result(serial))
            case Revoke(ticket):
                self.revoke(ticket)
            case Sum(serial, place, pages):
                done = self._answer_sum(serial, self.ranks.rank)
                self._checksums.compute(pages, place, self._shape.blocks, self._shape.heads, done)

    def revoke(self, ticket: int) -> bool:
        return self._transport.revoke(ticket)

    def _write(self, write: Write, flow: Flow, theirs: PoolShape, channel: Channel) -> None:
        pages, parts = write.pages, flow.parts_of(self.layout.blocks[slice(*write.pages.blocks)])
        if not parts:
            return
        ranges = part_ranges(pages.sources, pages.targets, self._shape, theirs, parts, flow.heads)

        def report(outcome: WriteResult) -> None:
            self._post(lambda: self.answer(Result(write.serial, *outcome, len(ranges))))

        channel.write(write.ticket, ranges, report)
        if write.checksum:
            done = self._answer_sum(write.serial, flow.target)
            self._checksums.compute(pages.sources, pages.place, parts, flow.heads, done)

    def _answer_sum(self, serial: int, rank: int) -> Callable[[int], None]:
        return lambda total: self.answer(Result(serial, checksum=(rank, total)))
