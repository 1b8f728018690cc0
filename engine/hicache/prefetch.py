"""Reads the prefixes of waiting requests from storage into host memory, for the HiCache controller.

A request waits outside the scheduler's queue while its pages are read. It goes back when they have all
arrived, when storage lacks one or is down, or when recomputing the rest would be faster than reading it.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from ..handoff import SchedulerInterface
from ..kv_cache.page_pool import PagePool
from ..request import Request
from .backpressure import STORAGE_TIMEOUT_S, StorageQueue
from .commands import CopyCommand, CopyResult

GRACE_S = 0.05  # how much longer a request waits for its pages than recomputing them would take
_PROBE_NAME = bytes(32)  # names no page; reading it shows whether a back end that failed works again


@dataclass
class _Prefetch:
    missing: deque[bytes]  # the pages that have not reached host memory, in the prompt's order
    started_at: float
    progressed_at: float
    num_arrived: int = 0
    is_truncated: bool = False  # storage lacked one of its pages, so the rest were dropped from `missing`


@dataclass
class Prefetcher:
    """Runs the prefetches. Requests that need the same pages share the reads."""

    scheduler: SchedulerInterface
    host: PagePool
    queue: StorageQueue
    clock: Callable[[], float]
    due_at: float = math.inf  # the earliest time at which a request stops waiting
    _prefetches: dict[Request, _Prefetch] = field(default_factory=dict)
    _being_read: set[bytes] = field(default_factory=set)
    _has_failed: bool = False  # stays set until a probe succeeds, so that no request waits to find out
    _sum_tokens_squared: float = 0.0
    _sum_token_seconds: float = 0.0

    def record_step(self, prompt_tokens: int, duration_s: float) -> None:
        """Fits the prefill time per token by least squares.

        Long steps weigh the most in that fit, as they should, since they show the cost of a token best.
        """
        self._sum_tokens_squared += prompt_tokens**2
        self._sum_token_seconds += prompt_tokens * duration_s

    def start(self, request: Request, names: list[bytes]) -> bool:
        """Starts reading the named pages for the request. Returns False, and does not, if storage is down."""
        if self._is_down:
            self.scheduler.stats.hicache_storage_misses_total += 1
            return False
        self.scheduler.wait_for_prefetch(request)
        self._prefetches[request] = prefetch = _Prefetch(deque(names), self.clock(), self.clock())
        self._read_ahead(prefetch)
        self.due_at = min(self.due_at, self._deadline(prefetch))
        return True

    def advance(self) -> None:
        """Requeues the requests whose prefetch is over, and starts further reads for the others."""
        stats = self.scheduler.stats
        self.queue.check_timeouts()
        for request, prefetch in list(self._prefetches.items()):
            missing = prefetch.missing
            while missing and self.host.has(missing[0]):
                missing.popleft()
                prefetch.num_arrived, prefetch.progressed_at = prefetch.num_arrived + 1, self.clock()
            if request.finished:
                del self._prefetches[request]
            elif not missing or self._is_down or self.clock() >= self._deadline(prefetch):
                del self._prefetches[request]
                stats.hicache_storage_misses_total += bool(missing or prefetch.is_truncated)
                stats.hicache_storage_timeouts_total += bool(missing) and not self._is_down
                self.scheduler.finish_prefetch(request)
        # Most prompts are not in storage, and should find that out without waiting behind a long read.
        for prefetch in sorted(self._prefetches.values(), key=lambda each: each.num_arrived > 0):
            self._read_ahead(prefetch)
        self.due_at = min(map(self._deadline, self._prefetches.values()), default=math.inf)
        if self._has_failed and not self.queue.commands:
            self._read([_PROBE_NAME])

    @property
    def _is_down(self) -> bool:
        return self._has_failed or self.queue.is_down

    def _deadline(self, prefetch: _Prefetch) -> float:
        """Returns when the request stops waiting.

        Each page that has arrived, or can be in flight, earns the time that computing it would take. So a
        request soon gives up on storage that is slower than the model.
        """
        deadline = prefetch.progressed_at + STORAGE_TIMEOUT_S
        if not (self.queue.config.recompute_if_faster and self._sum_tokens_squared):
            return deadline
        pages = prefetch.num_arrived + min(len(prefetch.missing), self.queue.max_pages)
        page_s = self.scheduler.config.page_size * self._sum_token_seconds / self._sum_tokens_squared
        return min(deadline, prefetch.started_at + GRACE_S + pages * page_s)

    def _read_ahead(self, prefetch: _Prefetch) -> None:
        """Starts reading the next missing pages of a prefetch.

        It reads only one page at first, because allocating host memory evicts a page even if the read misses.
        """
        ahead = islice(prefetch.missing, self.queue.max_pages if prefetch.num_arrived else 1)
        self._read([name for name in ahead if name not in self._being_read and not self.host.has(name)])

    def _read(self, names: list[bytes]) -> None:
        """Starts reading as many of the pages as the queue and host memory have room for."""
        while names and self.queue.has_room and self.host.available:
            count = min(len(names), self.queue.config.batch_pages, self.host.available)
            command = CopyCommand("read", self.host.allocate(count), hashes=names[:count])
            self._being_read.update(command.hashes)
            self.queue.start(command, partial(self._on_read, command))
            names = names[count:]

    def _on_read(self, command: CopyCommand, result: CopyResult) -> None:
        self._being_read.difference_update(command.hashes)
        self._has_failed = bool(result.error)
        self.host.add_to_cache(command.slots[: result.num_pages], command.hashes[: result.num_pages])
        self.host.release(command.slots)
        self.scheduler.stats.hicache_storage_read_pages_total += result.num_pages
        if result.num_pages < len(command.hashes):
            absent = command.hashes[result.num_pages]
            for prefetch in self._prefetches.values():
                if absent in prefetch.missing:
                    prefetch.missing = deque(islice(prefetch.missing, prefetch.missing.index(absent)))
                    prefetch.is_truncated = True
