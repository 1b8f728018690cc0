"""A KV transport that does the worst that the interface allows: writes land late, even after an error.

Every write checks that its source and target pages are still held, which is what a fence must guarantee.
"""

from functools import partial

from twostroke.transfer.peer_exit import GRACE_S
from twostroke.transfer.protocol import Endpoint
from twostroke.transfer.transports.interface import (
    CLOSED,
    REVOKED,
    ByteRange,
    Channel,
    WriteCallback,
    WriteResult,
)

from .oracle import Violation
from .ranks import CORRUPT, Cell, RankPools


class FaultyTransport:
    """The `Transport` of one rank of a `FaultyWorker`."""

    path = "simulated"
    ports: tuple[int, ...] = ()

    def __init__(self, worker, pools: RankPools, rank: int) -> None:
        pool_bytes = worker.spec.num_pages * pools.page_bytes[rank]
        self.endpoint = Endpoint(pool_bytes, details=f"{worker.boot_id} {rank}".encode())
        self.worker = worker
        self.pools = pools
        self.rank = rank
        self.tickets: set[int] = set()

    def accept_writes(self) -> None:
        """Does nothing, since this transport accepts writes from the start."""

    def open(self, endpoint: Endpoint) -> Channel:
        boot_id, rank = endpoint.details.decode().split()
        return _Channel(self, self.worker.world.workers_by_boot_id[boot_id].transports[int(rank)])

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        assert extents == sorted(extents), "the TCP transport searches the extents by bisection"
        self.tickets.add(ticket)

    def revoke(self, ticket: int) -> bool:
        self.tickets.discard(ticket)
        return self.worker.world.scenario.is_revocable

    def require_held(self, ticket: int, offset: int, size: int, verb: str) -> None:
        worker, page_bytes = self.worker, self.pools.page_bytes[self.rank]
        for page in range(offset // page_bytes, (offset + size - 1) // page_bytes + 1):
            if worker.is_alive and not worker.holds_page(ticket, page):
                raise Violation(f"a write {verb} page {page} of {worker}, which was released before a fence")


class _Channel:
    def __init__(self, source: FaultyTransport, target: FaultyTransport) -> None:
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

    def on_peer_exit(self) -> None:
        if self.target.worker.is_alive:
            raise Violation(
                f"{self.source.worker} concluded that {self.target.worker} had ended, but it runs"
            )
        for write in list(self.unsettled):
            write.settle("the peer has ended")


class _Write:
    def __init__(
        self, channel: _Channel, ticket: int, ranges: list[ByteRange], report: WriteCallback
    ) -> None:
        self._source, self._target, self._unsettled = channel.source, channel.target, channel.unsettled
        self._world = channel.source.worker.world
        self._ticket = ticket
        self._ranges = ranges
        self._report = report
        self._error: str | None = None
        self._cells: list[list[Cell]] | None = None  # The source is read as late as possible.

    def start(self) -> None:
        world, hosts = self._world, (self._source.worker.host, self._target.worker.host)
        self._unsettled[self] = None
        delay_s = world.jitter(world.scenario.write_s)
        if world.active_faults:
            delay_s += world.hits("hand-off link cut", *hosts)
            if world.hits("writes fail", *hosts):
                world.later(delay_s * world.random.random(), partial(self.fail, "the link was reset"))
                delay_s += world.draw_outage_s()
            elif world.hits("writes late", *hosts):
                delay_s += world.draw_outage_s()
            if (
                delay_s > world.scenario.timeout_s / 2
            ):  # Some writes outlast the time-outs after the first too.
                delay_s += world.random.choice([0, 2 * world.scenario.timeout_s])
            world.expect_effects_for(delay_s)
        world.later(delay_s, self._arrive)
        world.later(world.scenario.timeout_s, partial(self.fail, "no bytes move"))

    def fail(self, error: str) -> None:
        if self not in self._unsettled or self._error:
            return
        self._error = error
        self._world.log(self._source.worker, f"a write to {self._target.worker} fails:", error)
        if self._world.scenario.is_revocable:
            self._read()  # The bytes are in flight, and they land unless the receiver revokes the ticket.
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
                source.require_held(self._ticket, each.source, each.size, "read")
            self._cells = [source.pools.read(source.rank, each.source, each.size) for each in self._ranges]
        return self._cells

    def _arrive(self) -> None:
        """An RDMA NIC writes even into a frozen process. A revocable write waits for the receiver to run."""
        world, target = self._world, self._target
        is_revocable = world.scenario.is_revocable
        if world.now - self._source.worker.killed_at >= GRACE_S:
            return
        if not target.worker.is_alive:
            self.fail("the peer is gone")
        elif is_revocable and target.worker.is_frozen:
            world.at(target.worker.frozen_until, self._arrive)
        elif is_revocable and self._ticket not in target.tickets:
            world.stats.effects["writes revoked"] += 1
            self.settle(REVOKED)
        else:
            self._land()
            self.settle(None)

    def _land(self) -> None:
        world, target = self._world, self._target
        world.log(target.worker, "a write lands from", self._source.worker, self._ranges)
        if self._error:
            world.stats.effects["writes landed after their error"] += 1
        for each, cells in zip(self._ranges, self._read(), strict=True):
            target.require_held(self._ticket, each.target, each.size, "landed on")
            if world.hits("writes damaged", target.worker.host):
                cells[0] = cells[0][0], CORRUPT
            target.pools.write(target.rank, each.target, cells)
