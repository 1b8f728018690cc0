"""The tiers as the engine sees them: one more counted owner of pages. It holds no tensors and does no I/O.

When a request's turn comes and a tier has more of its prefix than the device, it is set aside while those
pages enter the prefix cache. It then goes first, and is admitted as any other.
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
from .backpressure import Traffic
from .commands import WRITERS, CopyCommand, Result, Start
from .offload import Writes
from .prefetch import Reads

MAX_SET_ASIDE = 16  # the rest keep their places in the queue


@dataclass(frozen=True)
class StoragePlan:
    batch_pages: int
    gives_way: bool  # to computing, when that is faster


@dataclass(eq=False)
class _Load:
    order: CopyCommand
    hashes: list[bytes]
    held: list[int]  # the whole prefix, in order: the pages that are filled, and those between them
    requests: list[Request]


class Tiers:
    def __init__(
        self,
        scheduler: SchedulerInterface,
        slots: int,
        start: Start,
        storage: StoragePlan | None,
        clock: Callable[[], float],
        keeps_answers: Callable[[], bool] = lambda: True,  # a prompt that is computed here is always kept
    ) -> None:
        self._scheduler = scheduler
        self._pool, self._stats = pool, stats = scheduler.pool, scheduler.stats
        self._host = host = PagePool(slots)
        self._start = start
        self._keeps_answers = keeps_answers
        self._reads, writing, batch_pages = None, None, 0
        if storage:
            writing, batch_pages = Traffic(start, WRITERS, stats, clock), storage.batch_pages
            self._reads = Reads(scheduler, host, start, batch_pages, storage.gives_way, clock)
        self._writes = Writes(pool, host, start, writing, batch_pages, stats, clock)
        self._loads: list[_Load] = []
        self._prefixes = scheduler.allocator.prefix_lookup
        self._questions = self._prefixes.num_storage_rounds
        self._asked: Counter[Request] = Counter()  # how many of those each request has put to storage
        self._flushes: list[Callable[[bool], None]] = []
        self._computed_tokens = stats.prompt_tokens_computed_total
        scheduler.attach_tiers(self)
        scheduler.allocator.on_pages_cached = self._note_published
        stats.hicache_host_pages_capacity = slots

    @property
    def due_at(self) -> float:
        """When `turn` has work even if nothing happens."""
        return min(self._writes.due_at, self._reads.due_at if self._reads else math.inf)

    @property
    def pending_pages(self) -> int:
        return self._writes.pending_pages

    @property
    def is_idle(self) -> bool:
        """Whether waiting would get no more pages into storage."""
        storage = self._writes.storage
        return storage is None or storage.is_down or not self.pending_pages

    def detains(self, request: Request, spare_pages: int) -> bool:
        scheduler, prefixes = self._scheduler, self._prefixes
        scheduler.allocator.prefix_lookup.hash_pages(request)
        most = request.reusable_tokens // scheduler.config.page_size
        cached, held = (
            prefixes.longest_prefix(request, most, holds) for holds in (self._pool.has, self._holds)
        )
        asks_storage = self._reads and held < most and self._asked[request] < self._questions
        if (asks_storage or held > cached) and scheduler.num_waiting_for_prefetch() >= MAX_SET_ASIDE:
            return True
        if asks_storage and self._look_up(request, most):
            return True
        if held > cached:
            needed_pages = scheduler.config.pages_to_read(len(request.tokens)) + spare_pages
            return self._load(request, prefixes.names_to_resume(request, held), needed_pages)
        # A prefix that stays on the device must not age out of host memory.
        self._keep(request, 0, held, scheduler.config.kv_specs.first_pages_to_resume(held))
        return False

    def note_step(self, duration_s: float) -> None:
        before, self._computed_tokens = self._computed_tokens, self._stats.prompt_tokens_computed_total
        if self._reads:
            self._reads.note_step(self._computed_tokens - before, duration_s)

    def discard(self, page_hashes: list[bytes]) -> None:
        self._writes.discard(page_hashes)

    def turn(self) -> None:
        if self._flushes and not self._writes.copy:
            self._flush()
        if self._reads:
            self._reads.turn()
        self._writes.turn()

    def tick(self) -> None:
        self._asked = Counter({request: n for request, n in self._asked.items() if not request.finished})
        traffics = filter(None, (self._writes.storage, self._reads.traffic if self._reads else None))
        orders = chain(self._copies(), (order for each in traffics for order, _ in each.open.values()))
        self._host.audit(chain.from_iterable(order.slots for order in orders))

    def flush(self, done: Callable[[bool], None]) -> None:
        """Empties the device's cache and host memory, once no page is held only to be copied out."""
        self._flushes.append(done)

    def owned_pages(self) -> Iterator[int]:
        return chain(
            self._writes.copy.pages if self._writes.copy else (), *(load.held for load in self._loads)
        )

    def _copies(self) -> Iterator[CopyCommand]:
        return filter(None, (self._writes.copy, *(load.order for load in self._loads)))

    def _holds(self, page_hash: bytes) -> bool:
        return self._host.has(page_hash) or self._pool.has(page_hash)

    def _look_up(self, request: Request, most: int) -> bool:
        while (asked := self._asked[request]) < self._questions:
            self._asked[request] += 1
            if self._fetch(request, self._prefixes.names_for_storage(request, most, asked, self._holds)):
                return True
        return False

    def _fetch(self, request: Request, names: list[bytes]) -> bool:
        assert self._reads
        uncached = [name for name in names if not self._pool.has(name)]
        del uncached[self._host.capacity :]  # or the end of the prompt would evict its start
        for name in reversed(uncached):
            self._host.touch(name)
        wanted = [name for name in uncached if not self._host.has(name)]
        return bool(wanted) and self._reads.fetch(request, wanted)

    def _load(self, request: Request, prefix: list[bytes], needed_pages: int) -> bool:
        """Only for a request that fits as a whole. One that does not would not be admitted either."""
        pool = self._pool
        lacking = [page_hash for page_hash in prefix if pool.find(page_hash) is None]
        if load := next((load for load in self._loads if lacking[0] in load.hashes), None):
            load.requests.append(request)
        else:
            present = [page for page in map(pool.find, prefix) if page is not None]
            if not pool.has_room(needed_pages, present):
                return False
            pool.retain(present)
            order = CopyCommand("load", self._host.match(lacking), pool.allocate(len(lacking)))
            self._host.retain(order.slots)
            fresh = iter(order.pages)
            held = [next(fresh) if page is None else page for page in map(pool.find, prefix)]
            self._loads.append(load := _Load(order, lacking, held, [request]))
            self._start(order, partial(self._loaded, load))
        self._scheduler.wait_for_prefetch(request)
        return True

    def _loaded(self, load: _Load, _: Result) -> None:
        self._loads.remove(load)
        for page, page_hash in zip(load.order.pages, load.hashes, strict=True):
            self._pool.publish(page, page_hash)
        self._pool.release(load.held)
        self._host.release(load.order.slots)
        self._stats.hicache_loaded_pages_total += len(load.hashes)
        for request in reversed(load.requests):
            self._scheduler.finish_prefetch(request, is_loaded=True)

    def _note_published(self, request: Request, pages: int) -> None:
        """A request without a row got its pages from another worker, whose part it is to keep them."""
        if request.row >= 0:
            self._keep(request, request.kv.num_cached_pages, pages, request.kv.num_pages_out_of_window)

    def _keep(self, request: Request, first: int, end: int, passed: tuple[int, ...]) -> None:
        if not self._keeps_answers():
            end = min(end, request.output_start // self._scheduler.config.page_size)
        if first < end:
            self._writes.offer(self._prefixes.names(request, first, end, passed))

    def _flush(self) -> None:
        if flushed := self._pool.flush():
            self._host.forget()
            self._writes.forget()
        flushes, self._flushes = self._flushes, []
        for done in flushes:
            done(flushed)
