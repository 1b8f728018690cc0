"""A transport that takes all the liberties of the interface: writes land late, even after an error."""

from collections.abc import Callable
from functools import partial

from ...transfer.peer_exit import GRACE_S
from ...transfer.protocol import Endpoint
from ...transfer.transports.interface import CLOSED, REVOKED, ByteRange, Channel, WriteCallback, WriteResult
from .network import Node
from .oracle import Violation
from .ranks import SPOILT, Cell, RankPools


class SimulatedTransport:
    """One rank's. `keeps` says whether its worker still keeps a page for the writes under a ticket."""

    path = "simulated"
    ports: tuple[int, ...] = ()

    def __init__(
        self,
        node: Node,
        pools: RankPools,
        rank: int,
        pages: int,
        keeps: Callable[[int, int], bool],
        directory: dict[Endpoint, "SimulatedTransport"],
    ) -> None:
        self.endpoint = Endpoint(pages * pools.page_bytes[rank], details=f"{node} {rank}".encode())
        self.node = node
        self.pools = pools
        self.rank = rank
        self.tickets: set[int] = set()
        self._keeps = keeps
        self._directory = directory
        directory[self.endpoint] = self

    def accept_writes(self) -> None:
        """It always does."""

    def open(self, endpoint: Endpoint) -> Channel:
        return _Channel(self, self._directory[endpoint])

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        self.tickets.add(ticket)

    def revoke(self, ticket: int) -> bool:
        self.tickets.discard(ticket)
        return self.node.world.scenario.is_revocable

    def require_kept(self, ticket: int, offset: int, size: int, deed: str) -> None:
        page_bytes = self.pools.page_bytes[self.rank]
        for page in range(offset // page_bytes, (offset + size - 1) // page_bytes + 1):
            if self.node.is_alive and not self._keeps(ticket, page):
                raise Violation(f"a write {deed} page {page} of {self.node}, which was let go before a fence")


class _Channel:
    def __init__(self, source: SimulatedTransport, target: SimulatedTransport) -> None:
        self.source = source
        self.target = target
        self.unsettled: dict[_Write, None] = {}
        self._is_closed = False

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        if self._is_closed:
            report(WriteResult(CLOSED))
        else:
            _Write(self, ticket, ranges, report).start()

    def close(self) -> None:
        self._is_closed = True
        for write in list(self.unsettled):
            write.fail(CLOSED)

    def forget(self) -> None:
        if self.target.node.is_alive:
            raise Violation(f"{self.source.node} took {self.target.node} for ended, and it lives")
        for write in list(self.unsettled):
            write.settle("the peer has ended")


class _Write:
    def __init__(
        self, channel: _Channel, ticket: int, ranges: list[ByteRange], report: WriteCallback
    ) -> None:
        self._source, self._target, self._unsettled = channel.source, channel.target, channel.unsettled
        self._world = channel.source.node.world
        self._ticket = ticket
        self._ranges = ranges
        self._report = report
        self._error: str | None = None
        self._cells: list[list[Cell]] | None = None  # read as late as can be

    def start(self) -> None:
        world, hosts = self._world, (self._source.node.host, self._target.node.host)
        self._unsettled[self] = None
        delay_s = world.about(world.scenario.write_s)
        if world.spells:
            delay_s += world.strikes("hand-off link cut", *hosts)
            if world.strikes("writes fail", *hosts):
                world.later(delay_s * world.random.random(), partial(self.fail, "the link was reset"))
                delay_s += world.outage_s()
            elif world.strikes("writes late", *hosts):
                delay_s += world.outage_s()
            if delay_s > world.scenario.timeout_s / 2:  # to outlast every time-out that follows the first too
                delay_s += world.random.choice([0, 2 * world.scenario.timeout_s])
            world.disturb(delay_s)
        world.later(delay_s, self._arrive)
        world.later(world.scenario.timeout_s, partial(self.fail, "no bytes move"))

    def fail(self, error: str) -> None:
        if self not in self._unsettled or self._error:
            return
        self._error = error
        self._world.note(self._source.node, f"a write to {self._target.node} fails:", error)
        if self._world.scenario.is_revocable:
            self._read()  # the bytes are on their way, and land unless they are revoked
            self.settle(error)
        else:
            self._report(WriteResult(error, settled=False))

    def settle(self, error: str | None) -> None:
        if self in self._unsettled:
            del self._unsettled[self]
            self._report(WriteResult(self._error or error))

    def _read(self) -> list[list[Cell]]:
        if self._cells is None:
            source = self._source
            for each in self._ranges:
                source.require_kept(self._ticket, each.source, each.size, "read")
            self._cells = [source.pools.read(source.rank, each.source, each.size) for each in self._ranges]
        return self._cells

    def _arrive(self) -> None:
        """A network card writes into a frozen process too. A receiver that can revoke does so itself."""
        world, target = self._world, self._target
        is_revocable = world.scenario.is_revocable
        if world.now - self._source.node.killed_at >= GRACE_S:
            return
        if not target.node.is_alive:
            self.fail("the peer is gone")
        elif is_revocable and target.node.is_frozen:
            world.at(target.node.frozen_until, self._arrive)
        elif is_revocable and self._ticket not in target.tickets:
            world.tally.effects["writes revoked"] += 1
            self.settle(REVOKED)
        else:
            self._land()
            self.settle(None)

    def _land(self) -> None:
        world, target = self._world, self._target
        world.note(target.node, "a write lands from", self._source.node, self._ranges)
        if self._error:
            world.tally.effects["writes landed after their error"] += 1
        for each, cells in zip(self._ranges, self._read(), strict=True):
            target.require_kept(self._ticket, each.target, each.size, "landed on")
            if world.spells and world.strikes("writes damaged", target.node.host):
                cells[0] = cells[0][0], SPOILT
            target.pools.write(target.rank, each.target, cells)
