"""The tiers as the engine sees them: one more counted owner of pages. It holds no tensors and does no I/O.

When a request's turn comes and a tier has more of its prefix than the device, it is set aside while those
pages enter the prefix cache. It then goes first, and is admitted as any other.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile

from ..pages import PagePool
from ..request import Request
from ..scheduler import Scheduler
from .orders import WRITERS, Order, Result, Start
from .reads import Reads
from .traffic import Traffic
from .writes import Writes

MAX_SET_ASIDE = 16  # the rest keep their places in the queue


@dataclass(frozen=True)
class StoragePlan:
    batch_pages: int
    gives_way: bool  # to computing, when that is faster


@dataclass(eq=False)
class _Load:
    order: Order
    hashes: list[bytes]
    held: list[int]  # the whole prefix, in order: the pages that are filled, and those between them
    requests: list[Request]


class Tiers:
    def __init__(
        self,
        scheduler: Scheduler,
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
        self._looked_up: set[Request] = set()  # in storage, which each request asks once
        self._flushes: list[Callable[[bool], None]] = []
        self._computed_tokens = stats.prompt_tokens_computed_total
        scheduler.tiers, scheduler.paging.on_publish = self, self._note_published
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
        paging = self._scheduler.paging
        paging.hash_ahead(request)
        hashes = request.page_hashes[: request.reusable_tokens // self._scheduler.limits.page_size]
        cached = len(self._pool.match(hashes))
        held = hashes[:cached] + list(takewhile(self._holds, hashes[cached:]))
        asks_storage = self._reads and len(held) < len(hashes) and request not in self._looked_up
        if (asks_storage or len(held) > cached) and len(self._scheduler.aside) >= MAX_SET_ASIDE:
            return True
        if asks_storage and self._look_up(request, hashes[cached:]):
            return True
        if len(held) > cached:
            return self._load(request, held, paging.pages_for(len(request.tokens)) + spare_pages)
        self._keep(request, 0, len(held))  # a prefix that stays on the device must not age out of host memory
        return False

    def note_step(self, duration_s: float) -> None:
        before, self._computed_tokens = self._computed_tokens, self._stats.prompt_tokens_computed_total
        if self._reads:
            self._reads.note_step(self._computed_tokens - before, duration_s)

    def turn(self) -> None:
        if self._flushes and not self._writes.copy:
            self._flush()
        if self._reads:
            self._reads.turn()
        self._writes.turn()

    def tick(self) -> None:
        self._looked_up = {request for request in self._looked_up if not request.finished}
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

    def _copies(self) -> Iterator[Order]:
        return filter(None, (self._writes.copy, *(load.order for load in self._loads)))

    def _holds(self, page_hash: bytes) -> bool:
        return self._host.find(page_hash) is not None or self._pool.find(page_hash) is not None

    def _look_up(self, request: Request, uncached: list[bytes]) -> bool:
        assert self._reads
        self._looked_up.add(request)
        uncached = uncached[: self._host.capacity]  # or the end of the prompt would evict its start
        for page_hash in reversed(uncached):
            self._host.touch(page_hash)
        wanted = [page_hash for page_hash in uncached if not self._holds(page_hash)]
        return bool(wanted) and self._reads.fetch(request, wanted)

    def _load(self, request: Request, prefix: list[bytes], needed_pages: int) -> bool:
        """Only for a request that fits as a whole. One that does not would not be admitted either."""
        pool = self._pool
        lacking = [page_hash for page_hash in prefix if pool.find(page_hash) is None]
        if load := next((load for load in self._loads if lacking[0] in load.hashes), None):
            load.requests.append(request)
        else:
            present = [page for page in map(pool.find, prefix) if page is not None]
            if needed_pages - len(present) + pool.count_evictable(present) > pool.available:
                return False
            pool.retain(present)
            order = Order("load", self._host.match(lacking), pool.allocate(len(lacking)))
            self._host.retain(order.slots)
            fresh = iter(order.pages)
            held = [next(fresh) if page is None else page for page in map(pool.find, prefix)]
            self._loads.append(load := _Load(order, lacking, held, [request]))
            self._start(order, partial(self._loaded, load))
        self._scheduler.set_aside(request)
        return True

    def _loaded(self, load: _Load, _: Result) -> None:
        self._loads.remove(load)
        for page, page_hash in zip(load.order.pages, load.hashes, strict=True):
            self._pool.publish(page, page_hash)
        self._pool.release(load.held)
        self._host.release(load.order.slots)
        self._stats.hicache_loaded_pages_total += len(load.hashes)
        for request in load.requests:
            self._scheduler.take_back(request)

    def _note_published(self, request: Request, pages: int) -> None:
        """A request without a row got its pages from another worker, whose part it is to keep them."""
        if request.row >= 0:
            self._keep(request, request.published_pages, pages)

    def _keep(self, request: Request, first: int, end: int) -> None:
        if not self._keeps_answers():
            end = min(end, request.output_start // self._scheduler.limits.page_size)
        if first < end:
            self._writes.offer(request.page_hashes[first:end])

    def _flush(self) -> None:
        if flushed := self._pool.flush():
            self._host.forget()
            self._writes.forget()
        flushes, self._flushes = self._flushes, []
        for done in flushes:
            done(flushed)
