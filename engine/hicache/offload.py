"""Copies new pages to host memory and on to storage, long before they are evicted from either.

A page that only waits for its turn has no owner here. So allocation waits for no backlog, and a page that
is evicted first is simply not kept.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import partial

from ...common.protocol.engine import EngineStats
from ..kv_cache.page_pool import PagePool
from .backpressure import Traffic
from .commands import CopyCommand, Result, Start

GATHER_S = 0.05  # streams fill a page or two in each step, and each copy has a cost of its own
_MOST_PAGES = 64  # in one copy, which keeps them from being evicted
_MOST_SHARE = 1 / 8  # of the pool, likewise
_MOST_REMOVALS = 2**17  # pages that wait to be removed from a store that is down; the oldest are given up


class Writes:
    def __init__(
        self,
        pool: PagePool,
        host: PagePool,
        start: Start,
        storage: Traffic | None,
        batch_pages: int,
        stats: EngineStats,
        clock: Callable[[], float],
    ) -> None:
        self.copy: CopyCommand | None = None  # to host memory; one at a time
        self.storage = storage
        self._pool = pool
        self._host = host
        self._start = start
        self._batch_pages = batch_pages
        self._copy_pages = max(1, min(_MOST_PAGES, int(_MOST_SHARE * pool.capacity)))
        self._stats = stats
        self._clock = clock
        self._uncopied: OrderedDict[bytes, None] = OrderedDict()
        self._unwritten: OrderedDict[bytes, None] = OrderedDict()
        self._unremoved: OrderedDict[bytes, None] = OrderedDict()  # discarded, but perhaps still in storage
        self._discarded_during_copy: set[bytes] = set()
        self._gathered_at = 0.0

    @property
    def due_at(self) -> float:
        return self._gathered_at if self._uncopied and not self.copy and self._host.available else math.inf

    @property
    def pending_pages(self) -> int:
        orders = [order for order, _ in self.storage.open.values()] if self.storage else []
        moving = sum(len(order.slots or order.hashes) for order in (self.copy, *orders) if order)
        return len(self._uncopied) + len(self._unwritten) + len(self._unremoved) + moving

    def offer(self, hashes: Sequence[bytes]) -> None:
        """Pages that the device has. Those that host memory has too only count as used."""
        if not self._uncopied:
            self._gathered_at = self._clock() + GATHER_S
        for page_hash in reversed(hashes):
            self._host.touch(page_hash)
        self._uncopied.update((each, None) for each in hashes if self._host.find(each) is None)
        while len(self._uncopied) > self._pool.capacity:
            self._uncopied.popitem(last=False)

    def discard(self, hashes: Sequence[bytes]) -> None:
        """Removes the pages from host memory at once, and from storage after the writes under way."""
        self._drop_from_host(hashes)
        if self.copy:
            self._discarded_during_copy.update(hashes)
        if self.storage:
            self._unremoved.update(dict.fromkeys(hashes))
            while len(self._unremoved) > _MOST_REMOVALS:
                self._unremoved.popitem(last=False)

    def forget(self) -> None:
        self._uncopied.clear()
        self._unwritten.clear()

    def turn(self) -> None:
        if not self.copy and (len(self._uncopied) >= self._copy_pages or self._clock() >= self._gathered_at):
            self._offload()
        if storage := self.storage:
            storage.watch()
            self._start_removals(storage)
            if self._unremoved:
                return
            while storage.has_room and (slots := _take(self._unwritten, self._host, self._batch_pages)):
                order = CopyCommand("write", list(slots.values()), hashes=list(slots))
                self._host.retain(order.slots)
                storage.start(order, partial(self._written, order))

    def _start_removals(self, storage: Traffic) -> None:
        """A write under way could put a page back after its removal, so the writes end first."""
        if not self._unremoved or any(order.kind == "write" for order, _ in storage.open.values()):
            return
        while storage.has_room and (count := min(len(self._unremoved), self._batch_pages)):
            order = CopyCommand(
                "remove", [], hashes=[self._unremoved.popitem(last=False)[0] for _ in range(count)]
            )
            storage.start(order, partial(self._removed, order))

    def _removed(self, order: CopyCommand, result: Result) -> None:
        self._unremoved.update(dict.fromkeys(order.hashes[result.pages :]))

    def _drop_from_host(self, hashes: Collection[bytes]) -> None:
        self._host.discard(hashes)
        for page_hash in hashes:
            self._uncopied.pop(page_hash, None)
            self._unwritten.pop(page_hash, None)

    def _offload(self) -> None:
        if pages := _take(self._uncopied, self._pool, min(self._copy_pages, self._host.available)):
            self.copy = order = CopyCommand("offload", self._host.allocate(len(pages)), list(pages.values()))
            self._pool.retain(order.pages)
            self._start(order, partial(self._offloaded, order, list(pages)))

    def _offloaded(self, order: CopyCommand, hashes: list[bytes], _: Result) -> None:
        for slot, page_hash in zip(order.slots, hashes, strict=True):
            self._host.publish(slot, page_hash)
            self._uncopied.pop(page_hash, None)  # it may have been offered again meanwhile
        self._host.release(order.slots)
        self._pool.release(order.pages)
        self._stats.hicache_offloaded_pages_total += len(hashes)
        self.copy = None
        if self.storage:
            self._unwritten.update(dict.fromkeys(hashes))
            self._shed()
        self._drop_from_host(self._discarded_during_copy)
        self._discarded_during_copy.clear()

    def _shed(self) -> None:
        """A store that eviction has caught up with skips far ahead, or every prompt in it would have gaps."""
        backlog = self._unwritten
        if len(backlog) > self._host.capacity or self._host.find(next(iter(backlog))) is None:
            for _ in range((len(backlog) + 1) // 2):
                backlog.popitem(last=False)

    def _written(self, order: CopyCommand, result: Result) -> None:
        """After a failure its pages go first, since those behind them are of no use without them."""
        self._host.release(order.slots)
        self._stats.hicache_storage_written_pages_total += result.pages
        for page_hash in reversed(order.hashes[result.pages :]):
            self._unwritten[page_hash] = None
            self._unwritten.move_to_end(page_hash, last=False)


def _take(backlog: OrderedDict[bytes, None], pool: PagePool, most: int) -> dict[bytes, int]:
    """The oldest that the pool still has, with their places in it."""
    places: dict[bytes, int] = {}
    while backlog and len(places) < most:
        page_hash, _ = backlog.popitem(last=False)
        if (place := pool.find(page_hash)) is not None:
            places[page_hash] = place
    return places
