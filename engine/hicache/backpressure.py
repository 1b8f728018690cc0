"""Limits the commands that are in flight to a storage back end, and notices when the back end is down.

The prefetcher has one `StorageQueue` for its reads, and the offloader has one for its writes and removals.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ...common.protocol.engine import EngineStats
from .commands import CopyCommand, CopyResult, OnCopied, StartCopy

log = logging.getLogger(__name__)

STORAGE_TIMEOUT_S = 5.0  # a command that takes longer marks the back end as down, until that command ends
RETRY_DELAY_S = 2.0  # an error marks the back end as down for this long


@dataclass(frozen=True)
class StorageConfig:
    batch_pages: int  # the most pages in one command
    recompute_if_faster: (
        # If set, a request stops waiting for its reads once recomputing the pages would be faster.
        bool
    )


@dataclass(eq=False)
class _Started:
    command: CopyCommand
    started_at: float
    is_overdue: bool = False


@dataclass
class StorageQueue:
    """Starts storage commands, tracks those in flight, and marks the back end as down when one fails.

    A command cannot be cancelled, so the host memory that it reads or writes stays reserved until it ends,
    even after its time-out.
    """

    start_copy: StartCopy
    max_in_flight: int
    config: StorageConfig
    stats: EngineStats
    clock: Callable[[], float]
    _in_flight: list[_Started] = field(default_factory=list)
    _retry_at: float = 0.0
    _has_warned: bool = False  # an outage is logged once

    @property
    def commands(self) -> list[CopyCommand]:
        return [each.command for each in self._in_flight]

    @property
    def max_pages(self) -> int:
        """The most pages that can be in flight at once."""
        return self.max_in_flight * self.config.batch_pages

    @property
    def is_down(self) -> bool:
        return any(each.is_overdue for each in self._in_flight) or self.clock() < self._retry_at

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < self.max_in_flight and not self.is_down

    def start(self, command: CopyCommand, on_copied: OnCopied) -> None:
        self._in_flight.append(started := _Started(command, self.clock()))
        self.start_copy(command, partial(self._on_ended, started, on_copied))

    def check_timeouts(self) -> None:
        for each in self._in_flight:
            if self.clock() - each.started_at >= STORAGE_TIMEOUT_S and not each.is_overdue:
                each.is_overdue = True
                self._record_fault(each.command, f"it has not answered for {STORAGE_TIMEOUT_S:g} s")

    def _on_ended(self, started: _Started, on_copied: OnCopied, result: CopyResult) -> None:
        self._in_flight.remove(started)
        if result.error:
            self._retry_at = self.clock() + RETRY_DELAY_S
        if result.error or result.is_damaged:
            self._record_fault(started.command, result.error or "a page was damaged, and has been removed")
        elif self._has_warned and not self.is_down:
            log.info("the storage back end can %s pages again", started.command.kind)
            self._has_warned = False
        on_copied(result)

    def _record_fault(self, command: CopyCommand, problem: str) -> None:
        self.stats.hicache_storage_faults_total += 1
        if not self._has_warned:
            log.warning("the storage back end failed to %s pages: %s", command.kind, problem)
        self._has_warned = True
