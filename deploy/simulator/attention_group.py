"""Stand-ins for the link and the collectives among the attention ranks of one simulated worker.

Each attention rank is a `SimulatedWorker` with a host name of its own, as in a worker that spans hosts. The
ranks agree on their steps through the real `StepAgreement`.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from ...engine.data_parallel.agreement import Message, StepAgreement
from .timeline import Pipe, Process
from .world import World

Part = TypeVar("Part")


class AttentionGroup(Generic[Part]):
    """The attention ranks of one run of a worker. A `Part` describes one rank's share of a step."""

    def __init__(self, world: World, size: int) -> None:
        self._world, self._size = world, size
        self._ranks: dict[int, tuple[Process, StepAgreement]] = {}
        self._pipes: dict[tuple[int, int], Pipe] = {}  # by sender and receiver
        self._waiting: dict[int, tuple[Part, Callable[[list[Part]], None]]] = {}

    def join(self, rank: int, process: Process) -> StepAgreement:
        """Adds a rank, and returns its side of the agreement."""
        self._ranks[rank] = process, StepAgreement(rank, self._size, partial(self._send, rank))
        return self._ranks[rank][1]

    def enter_step(self, rank: int, part: Part, run: Callable[[list[Part]], None]) -> None:
        """Calls `run` with all ranks' parts once every rank has entered the step, as a collective waits."""
        assert rank not in self._waiting
        self._waiting[rank] = part, run
        if len(self._waiting) == self._size:
            entered = [self._waiting.pop(each) for each in range(self._size)]
            parts = [each for each, _ in entered]
            for _, run_on_rank in entered:
                run_on_rank(parts)

    def _send(self, sender: int, receiver: int, message: Message) -> None:
        process, agreement = self._ranks[receiver]
        if (sender, receiver) not in self._pipes:
            self._pipes[sender, receiver] = Pipe(self._world, process)
        self._pipes[sender, receiver].send(self._world.message_delay_s(), partial(agreement.receive, message))
