"""The pools of all of a worker's ranks, as rank 0 commands them. A command has one outcome for all."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.net.reactor import Reactor
from .protocol import Endpoint, Slots
from .rank_agent import TOPIC, Allow, Close, Command, Drop, Open, Pages, RankAgent, Result, Revoke, Sum, Write
from .reshard import Flow, flows_between, pool_shapes


@dataclass(eq=False)
class CommandResult:
    """What the ranks have answered to one command."""

    awaited: int
    done: Callable[["CommandResult"], None]
    failed: Callable[[str], None] = lambda _: None  # at the first error, which may be long before `done`
    error: str | None = None
    ranges: int = 0
    checksums: Counter[int] = field(default_factory=Counter)  # by the rank of decode


def in_rank_order(checksums: Counter[int], ranks: int) -> list[int]:
    return [checksums[rank] % 2**64 for rank in range(ranks)]


class RankCoordinator:
    def __init__(self, own: RankAgent, reactor: Reactor) -> None:
        self.layout = own.layout
        self.size = own.ranks.size
        self.stages = own.stages
        self.page_bytes = sum(shape.layout.page_bytes for shape in own.shapes)  # in all ranks together
        self._own = own
        self._serials = itertools.count()
        self._pending: dict[int, CommandResult] = {}
        self._flows: dict[int, list[Flow]] = {}  # by peer
        own.answer = self._count
        own.ranks.listen(reactor, TOPIC, Result, self._count)

    def open(self, endpoints: list[Endpoint], stages: int) -> int:
        """Returns the peer's number."""
        peer = next(self._serials)
        self._flows[peer] = flows_between(self._own.shapes, pool_shapes(self.layout, len(endpoints), stages))
        self._command(Open(peer, endpoints, stages))
        return peer

    def write(
        self,
        peer: int,
        ticket: int,
        pages: Pages,
        checksum: bool,
        settled: Callable[[CommandResult], None],
        failed: Callable[[str], None],
    ) -> None:
        blocks = self.layout.blocks[slice(*pages.blocks)]
        flows = sum(bool(flow.parts_of(blocks)) for flow in self._flows[peer])
        tally = CommandResult(flows * (1 + checksum), settled, failed)
        self._command(Write(self._await(tally), peer, ticket, pages, checksum))

    def close(self, peer: int) -> None:
        self._command(Close(peer))

    def drop(self, peer: int, ended: bool) -> None:
        del self._flows[peer]
        self._command(Drop(peer, ended))

    def allow(self, ticket: int, pages: list[int], done: Callable[[CommandResult], None]) -> None:
        self._command(Allow(self._await(CommandResult(self.size, done)), ticket, pages))

    def revoke(self, ticket: int) -> bool:
        """True if the pages may be used again.

        That needs no answer: a rank revokes before it reads any later step or `Allow` that uses them.
        """
        self._own.ranks.send(TOPIC, Revoke(ticket))
        return self._own.revoke(ticket)

    def checksum(self, reserved: list[Slots], done: Callable[[CommandResult], None]) -> None:
        serial = self._await(CommandResult(self.size * len(reserved), done))
        for slots in reserved:
            self._command(Sum(serial, slots.place_of(slots.position), slots.pages))

    def _command(self, command: Command) -> None:
        self._own.ranks.send(TOPIC, command)
        self._own.execute(command)

    def _await(self, tally: CommandResult) -> int:
        self._pending[serial := next(self._serials)] = tally
        return serial

    def _count(self, result: Result) -> None:
        tally = self._pending[result.serial]
        if result.error is not None and tally.error is None:
            tally.error = result.error
            tally.failed(result.error)
        if result.checksum is not None:
            rank, part = result.checksum
            tally.checksums[rank] += part
        if result.settled:
            tally.ranges += result.ranges
            tally.awaited -= 1
            if tally.awaited == 0:
                del self._pending[result.serial]
                tally.done(tally)
