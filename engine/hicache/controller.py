"""The HiCache controller, which extends the prefix cache into host memory and storage.

It runs on rank 0, holds no tensors and does no I/O: it sends commands to each rank's `CopyWorker`. The event
loop drives it, and the scheduler consults it before admitting a request. If a lower tier has more of that
request's prefix than the device, the request leaves the waiting queue while `Prefetcher` reads the pages from
storage and the controller loads them into the device's prefix cache. The request then goes first in the
queue, and is admitted like any other. `Offloader` copies new pages the other way.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from ..handoff import SchedulerInterface
from ..kv_cache.page_pool import PagePool
from ..request import Request
from .backpressure import StorageConfig, StorageQueue
from .commands import NUM_READERS, NUM_WRITERS, CopyCommand, CopyResult, StartCopy
from .offload import Offloader
from .prefetch import Prefetcher

MAX_PREFETCHING_REQUESTS = 16  # further requests keep their places in the waiting queue


@dataclass(eq=False)
class _Load:
    """A copy from host memory to the device, and the requests that wait for it."""

    command: CopyCommand
    names: list[bytes]  # of the pages that are copied
    pinned: list[int]  # the whole prefix in order: the pages that are copied, and those already on the device
    requests: list[Request]


class HiCacheController:
    """Implements `CacheTiers`. It holds references to the pool's pages while they are being copied.

    Prompts that this worker computes are always offloaded. Generated tokens are offloaded only while
    `offloads_outputs` returns True, which can change when the worker switches roles.
    """

    def __init__(
        self,
        scheduler: SchedulerInterface,
        num_slots: int,
        start_copy: StartCopy,
        storage: StorageConfig | None,
        clock: Callable[[], float],
        offloads_outputs: Callable[[], bool] = lambda: True,
    ) -> None:
        self._scheduler = scheduler
        self._pool, self._stats = pool, stats = scheduler.pool, scheduler.stats
        self._host = host = PagePool(num_slots)
        self._lookup = scheduler.allocator.prefix_lookup
        self._start_copy = start_copy
        self._offloads_outputs = offloads_outputs
        reads = StorageQueue(start_copy, NUM_READERS, storage, stats, clock) if storage else None
        writes = StorageQueue(start_copy, NUM_WRITERS, storage, stats, clock) if storage else None
        self._prefetcher = Prefetcher(scheduler, host, reads, clock) if reads else None
        self._offloader = Offloader(pool, host, start_copy, writes, stats, clock)
        self._loads: list[_Load] = []
        self._storage_rounds: Counter[Request] = Counter()  # the storage lookups made for each request
        self._on_flushed: list[Callable[[bool], None]] = []
        self._computed_tokens = stats.prompt_tokens_computed_total
        scheduler.attach_tiers(self)
        scheduler.allocator.on_pages_cached = self._on_pages_cached
        if checkpoints := scheduler.allocator.checkpoints:
            checkpoints.on_kept = self._offload_checkpoint
        stats.hicache_host_pages_capacity = num_slots

    @property
    def due_at(self) -> float:
        """When `advance` must run even if no event has arrived."""
        return min(self._offloader.due_at, self._prefetcher.due_at if self._prefetcher else math.inf)

    @property
    def pending_pages(self) -> int:
        """The pages that have yet to be offloaded, written to storage or removed from it."""
        return self._offloader.pending_pages

    @property
    def is_idle(self) -> bool:
        """Whether a draining worker may stop, because waiting would get no more pages into storage."""
        queue = self._offloader.queue
        return queue is None or queue.is_down or not self.pending_pages

    def delays_admission(self, request: Request, spare_pages: int) -> bool:
        """Starts a prefetch or a load if the request can use one. Returns whether the request must wait."""
        config, lookup = self._scheduler.config, self._lookup
        lookup.hash_pages(request)
        max_length = request.reusable_tokens // config.page_size
        on_device = lookup.longest_prefix(request, max_length, self._pool.has)
        in_memory = lookup.longest_prefix(request, max_length, self._is_in_memory)
        has_rounds_left = self._storage_rounds[request] < lookup.num_storage_rounds
        may_prefetch = self._prefetcher and in_memory < max_length and has_rounds_left
        is_full = self._scheduler.num_waiting_for_prefetch() >= MAX_PREFETCHING_REQUESTS
        if may_prefetch and (is_full or self._prefetch(request, max_length)):
            return True
        if in_memory > on_device:
            needed_pages = config.max_prefill_pages(len(request.tokens)) + spare_pages
            return is_full or self._load(request, lookup.names_to_resume(request, in_memory), needed_pages)
        # A prefix that stays on the device must not age out of host memory.
        self._offload(request, 0, in_memory, config.kv_specs.first_pages_to_resume(in_memory))
        if config.kv_specs.state and in_memory:
            self._offload_checkpoint(request, in_memory * config.page_size)
        return False

    def record_step(self, duration_s: float) -> None:
        before, self._computed_tokens = self._computed_tokens, self._stats.prompt_tokens_computed_total
        if self._prefetcher:
            self._prefetcher.record_step(self._computed_tokens - before, duration_s)

    def discard(self, page_hashes: list[bytes]) -> None:
        self._offloader.discard(page_hashes)

    def advance(self) -> None:
        """Starts whatever can start. The event loop calls it after any event, and at `due_at`."""
        if self._on_flushed and not self._offloader.offload:
            if is_flushed := self._pool.flush():
                self._offloader.clear()
            while self._on_flushed:
                self._on_flushed.pop(0)(is_flushed)
        if self._prefetcher:
            self._prefetcher.advance()
        self._offloader.advance()

    def tick(self) -> None:
        """Forgets finished requests and audits the host slots. The event loop calls it periodically."""
        self._storage_rounds = Counter({r: n for r, n in self._storage_rounds.items() if not r.finished})
        reads = self._prefetcher.queue.commands if self._prefetcher else []
        commands = [*self._offloader.commands, *reads, *(load.command for load in self._loads)]
        self._host.audit(slot for command in commands for slot in command.slots)

    def flush(self, on_flushed: Callable[[bool], None]) -> None:
        """Empties the device's prefix cache and host memory, once the offload in flight has ended.

        `on_flushed` gets False, and nothing is emptied, if some page is still in use then.
        """
        self._on_flushed.append(on_flushed)

    def owned_pages(self) -> Iterator[int]:
        """Yields a device page once for each reference that a copy holds, for the audit of the page pool."""
        offload = self._offloader.offload
        return chain(offload.pages if offload else (), *(load.pinned for load in self._loads))

    def _is_in_memory(self, name: bytes) -> bool:
        return self._host.has(name) or self._pool.has(name)

    def _prefetch(self, request: Request, max_length: int) -> bool:
        """Starts the next round of storage lookup that has pages to read, and returns whether it did."""
        assert self._prefetcher
        while (number := self._storage_rounds[request]) < self._lookup.num_storage_rounds:
            self._storage_rounds[request] += 1
            names = self._lookup.names_to_read(request, max_length, number, self._is_in_memory)
            # With more pages than host memory holds, the end of the prompt would evict its start.
            names = [name for name in names if not self._pool.has(name)][: self._host.capacity]
            self._host.touch(names)
            missing = [name for name in names if not self._host.has(name)]
            if missing and self._prefetcher.start(request, missing):
                return True
        return False

    def _load(self, request: Request, prefix: list[bytes], needed_pages: int) -> bool:
        """Makes the request wait for a load of its prefix, which it may share with other requests.

        Returns False if the whole request does not fit now, in which case it would not be admitted either.
        """
        pool, found = self._pool, [self._pool.find(name) for name in prefix]
        missing = [name for name, page in zip(prefix, found, strict=True) if page is None]
        if load := next((load for load in self._loads if missing[0] in load.names), None):
            load.requests.append(request)
        else:
            present = [page for page in found if page is not None]
            if not pool.has_room(needed_pages, present):
                return False
            pool.retain(present)
            command = CopyCommand("load", self._host.match(missing), pool.allocate(len(missing)))
            self._host.retain(command.slots)
            fresh = iter(command.pages)
            pinned = [next(fresh) if page is None else page for page in found]
            self._loads.append(load := _Load(command, missing, pinned, [request]))
            self._start_copy(command, partial(self._on_loaded, load))
        self._scheduler.wait_for_prefetch(request)
        return True

    def _on_loaded(self, load: _Load, _: CopyResult) -> None:
        self._loads.remove(load)
        self._pool.add_to_cache(load.command.pages, load.names)
        self._pool.release(load.pinned)
        self._host.release(load.command.slots)
        self._stats.hicache_loaded_pages_total += len(load.names)
        for request in reversed(load.requests):
            self._scheduler.finish_prefetch(request, is_loaded=True)

    def _on_pages_cached(self, request: Request, end: int) -> None:
        """Offloads a running request's newly cached pages.

        A request without a row has just been imported, and its prefill worker offloads those pages.
        """
        if request.row >= 0:
            self._offload(request, request.kv.num_cached_pages, end, request.kv.num_pages_out_of_window)

    def _offload_checkpoint(self, request: Request, num_tokens: int) -> None:
        if self._offloads_outputs() or num_tokens <= request.output_start:
            length = num_tokens // self._scheduler.config.page_size
            self._offloader.add(self._lookup.checkpoint_names(request, length))

    def _offload(self, request: Request, first: int, end: int, skipped: tuple[int, ...]) -> None:
        if not self._offloads_outputs():
            end = min(end, request.output_start // self._scheduler.config.page_size)
        if first < end:
            self._offloader.add(self._lookup.names(request, first, end, skipped))
