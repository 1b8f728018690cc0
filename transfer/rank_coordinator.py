"""Sends the exporter's and the importer's commands to every rank's `RankAgent`, and merges the answers.

It runs on rank 0. Each command has one outcome for the whole worker, so the state machines know nothing of
ranks.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.net.reactor import Reactor
from .protocol import Endpoint, Slots
from .rank_agent import (
    TOPIC,
    Allow,
    Close,
    Command,
    Drop,
    Open,
    Pages,
    RankAgent,
    Result,
    Revoke,
    Sum,
    Write,
)
from .reshard import Flow, contents_of_write, flows_by_shape


@dataclass(eq=False)
class CommandResult:
    """The merged answers of all ranks to one command.

    `done` is called once no rank is still working on it.
    """

    num_awaited: int
    done: Callable[["CommandResult"], None]
    failed: Callable[[str], None] = lambda _: None  # called at the first error, maybe long before `done`
    error: str | None = None
    ranges: int = 0
    checksums: Counter[int] = field(default_factory=Counter)  # by decode rank


def in_rank_order(checksums: Counter[int], ranks: int) -> list[int]:
    """Returns the checksums as `Done` carries them: one 64-bit number for each decode rank."""
    return [checksums[rank] % 2**64 for rank in range(ranks)]


class RankCoordinator:
    """Presents the KV pools and transports of all of a worker's ranks as one."""

    def __init__(self, agent: RankAgent, reactor: Reactor) -> None:
        self.layout = agent.layout
        self.size = agent.ranks.size
        self.stages = agent.stages
        self._agent = agent
        self._serials = itertools.count()
        self._pending: dict[int, CommandResult] = {}
        self._flows: dict[int, list[list[Flow]]] = {}  # by peer, and by index in `KvLayout.all_shapes`
        agent.answer = self._on_result
        agent.ranks.listen(reactor, TOPIC, Result, self._on_result)

    def received_bytes(self, reserved: list[Slots]) -> int:
        """Returns the bytes that a hand-off into these pages brings to all of this worker's ranks."""
        tp_size = self.size // self.stages
        return sum(len(slots.pages) * self.layout.used_bytes(slots.group, tp_size) for slots in reserved)

    def open(self, endpoints: list[Endpoint], stages: int) -> int:
        """Opens channels to a decode worker on every rank, and returns the number that names that peer."""
        peer = next(self._serials)
        self._flows[peer] = flows_by_shape(self.layout, (self.size, self.stages), (len(endpoints), stages))
        self._broadcast(Open(peer, endpoints, stages))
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
        """Starts a write. It calls `failed` at the first error, and `settled` once the write is no longer in
        flight on any rank.
        """
        contents, by_shape = contents_of_write(self.layout, pages.group, pages.slices), self._flows[peer]
        flows = sum(bool(flow.parts_of(slices)) for index, slices in contents for flow in by_shape[index])
        pending = CommandResult(flows * (1 + checksum), settled, failed)
        self._broadcast(Write(self._register(pending), peer, ticket, pages, checksum))

    def close(self, peer: int) -> None:
        self._broadcast(Close(peer))

    def drop(self, peer: int, exited: bool) -> None:
        del self._flows[peer]
        self._broadcast(Drop(peer, exited))

    def allow(self, ticket: int, pages: list[int], done: Callable[[CommandResult], None]) -> None:
        """Lets writes with the ticket land in these pages, which a transport takes in ascending order."""
        self._broadcast(Allow(self._register(CommandResult(self.size, done)), ticket, sorted(pages)))

    def revoke(self, ticket: int) -> bool:
        """Revokes a ticket on every rank. Returns True if its pages may be reused at once.

        It need not wait for the other ranks, because each reads the command before any later step or `Allow`
        that uses those pages.
        """
        self._agent.ranks.send(TOPIC, Revoke(ticket))
        return self._agent.transport.revoke(ticket)

    def checksum(self, reserved: list[Slots], done: Callable[[CommandResult], None]) -> None:
        num_sums = sum(len(self.layout.contents_of(slots.group)) for slots in reserved)
        serial = self._register(CommandResult(self.size * num_sums, done))
        for slots in reserved:
            self._broadcast(Sum(serial, slots.group, slots.place_of(slots.position), slots.pages))

    def _broadcast(self, command: Command) -> None:
        self._agent.ranks.send(TOPIC, command)
        self._agent.execute(command)

    def _register(self, pending: CommandResult) -> int:
        self._pending[serial := next(self._serials)] = pending
        return serial

    def _on_result(self, result: Result) -> None:
        pending = self._pending[result.serial]
        if result.error is not None and pending.error is None:
            pending.error = result.error
            pending.failed(result.error)
        if result.checksum is not None:
            rank, part = result.checksum
            pending.checksums[rank] += part
        if result.settled:
            pending.ranges += result.ranges
            pending.num_awaited -= 1
            if pending.num_awaited == 0:
                del self._pending[result.serial]
                pending.done(pending)
