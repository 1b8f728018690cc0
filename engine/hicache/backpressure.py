"""The reads or the writes that are under way in a store, and whether it is worth asking for more."""

import logging
from collections.abc import Callable

from ...common.protocol.engine import EngineStats
from .commands import CopyCommand, Result, Start

log = logging.getLogger(__name__)

PATIENCE_S = 5.0  # for one batch
PAUSE_S = 2.0  # after an error


class Traffic:
    """A batch cannot be cancelled, so it keeps its slots until it has ended, however late that is."""

    def __init__(self, start: Start, most: int, stats: EngineStats, clock: Callable[[], float]) -> None:
        self.open: dict[object, tuple[CopyCommand, float]] = {}  # and when each started; oldest first
        self._start = start
        self._most = most
        self._stats = stats
        self._clock = clock
        self._overdue: set[object] = set()
        self._paused_until = 0.0
        self._problem = ""

    @property
    def is_down(self) -> bool:
        return bool(self._overdue) or self._clock() < self._paused_until

    @property
    def has_room(self) -> bool:
        return len(self.open) < self._most and not self.is_down

    def start(self, order: CopyCommand, done: Callable[[Result], None]) -> None:
        self.open[name := object()] = order, self._clock()
        self._start(order, lambda result: done(self._end(name, result)))

    def watch(self) -> None:
        for name, (order, started_at) in self.open.items():
            if self._clock() - started_at >= PATIENCE_S and name not in self._overdue:
                self._overdue.add(name)
                self._note_fault(order, f"it has not answered for {PATIENCE_S:g} s")

    def _end(self, name: object, result: Result) -> Result:
        order, _ = self.open.pop(name)
        self._overdue.discard(name)
        if result.error:
            self._paused_until = self._clock() + PAUSE_S
            self._note_fault(order, result.error)
        elif result.is_damaged:
            self._note_fault(order, "a page was damaged, and has been removed")
        elif self._problem and not self.is_down:
            log.info("the page store can %s again", order.kind)
            self._problem = ""
        return result

    def _note_fault(self, order: CopyCommand, problem: str) -> None:
        self._stats.hicache_storage_faults_total += 1
        if not self._problem:
            log.warning("the page store failed to %s: %s", order.kind, problem)
        self._problem = problem
