"""Writes new pages through to host memory and on to storage, for the HiCache controller.

Pages are copied soon after they are cached, not when they are evicted. A page that waits in a backlog is not
pinned, so allocation never waits for a copy, and a page that is evicted before its turn is simply not kept.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ...common.protocol.engine import EngineStats
from ..kv_cache.page_pool import PagePool
from .backpressure import StorageQueue
from .commands import CopyCommand, CopyResult, StartCopy

BATCHING_DELAY_S = 0.05  # a decode step fills only a page or two, and each copy has a fixed cost
# An offload pins its pages on the device, so it takes at most this many, and this share of the pool.
_MAX_OFFLOAD_PAGES = 64
_MAX_OFFLOAD_SHARE = 1 / 8
_MAX_PENDING_REMOVALS = 2**17  # while storage is down; beyond this the oldest are dropped


class _Backlog(OrderedDict[bytes, None]):
    """The pages that wait for a copy, oldest first. A page's name is its hash with its KV cache group."""

    def add(self, names: Iterable[bytes]) -> None:
        self.update(dict.fromkeys(names))

    def pop_oldest(self, count: int) -> list[bytes]:
        return [self.popitem(last=False)[0] for _ in range(min(count, len(self)))]

    def pop_cached(self, pool: PagePool, count: int) -> dict[bytes, int]:
        """Pops names until `count` are found in `pool`, and returns those with their pages."""
        pages: dict[bytes, int] = {}
        while self and len(pages) < count:
            name, _ = self.popitem(last=False)
            if (page := pool.find(name)) is not None:
                pages[name] = page
        return pages


@dataclass
class Offloader:
    """Copies pages from the device's `pool` to `host`, and from there to storage if there is a `queue`."""

    pool: PagePool
    host: PagePool
    start_copy: StartCopy
    queue: StorageQueue | None
    stats: EngineStats
    clock: Callable[[], float]
    offload: CopyCommand | None = None  # the one copy to host memory that is in flight
    _to_offload: _Backlog = field(default_factory=_Backlog)
    _to_write: _Backlog = field(default_factory=_Backlog)
    _to_remove: _Backlog = field(default_factory=_Backlog)  # discarded, but perhaps still in storage
    _discarded_during_offload: set[bytes] = field(default_factory=set)
    _offload_at: float = 0.0

    @property
    def due_at(self) -> float:
        """When the batching delay ends, if an offload can start then."""
        return self._offload_at if self._to_offload and not self.offload and self.host.available else math.inf

    @property
    def commands(self) -> list[CopyCommand]:
        """The commands that are in flight."""
        return ([self.offload] if self.offload else []) + (self.queue.commands if self.queue else [])

    @property
    def pending_pages(self) -> int:
        in_flight = sum(len(command.slots or command.hashes) for command in self.commands)
        return len(self._to_offload) + len(self._to_write) + len(self._to_remove) + in_flight

    def add(self, names: Sequence[bytes]) -> None:
        """Queues pages that the device has cached. Those that host memory has too are only marked as used."""
        if not self._to_offload:
            self._offload_at = self.clock() + BATCHING_DELAY_S
        self.host.touch(names)
        self._to_offload.add(name for name in names if not self.host.has(name))
        self._to_offload.pop_oldest(len(self._to_offload) - self.pool.capacity)

    def discard(self, names: Sequence[bytes]) -> None:
        """Removes the pages from host memory at once, and from storage after the writes in flight."""
        self._drop_from_host(names)
        if self.offload:
            self._discarded_during_offload.update(names)
        if self.queue:
            self._to_remove.add(names)
            self._to_remove.pop_oldest(len(self._to_remove) - _MAX_PENDING_REMOVALS)

    def clear(self) -> None:
        """Empties host memory, and drops the copies that have not started. Storage is left as it is."""
        self.host.clear_cache()
        self._to_offload.clear()
        self._to_write.clear()

    def advance(self) -> None:
        """Starts the copies that are due and have room."""
        max_pages = max(1, min(_MAX_OFFLOAD_PAGES, int(_MAX_OFFLOAD_SHARE * self.pool.capacity)))
        if not self.offload and (len(self._to_offload) >= max_pages or self.clock() >= self._offload_at):
            self._start_offload(min(max_pages, self.host.available))
        if queue := self.queue:
            queue.check_timeouts()
            self._start_removals(queue)
            if not self._to_remove:
                self._start_writes(queue)

    def _start_offload(self, max_pages: int) -> None:
        if pages := self._to_offload.pop_cached(self.pool, max_pages):
            self.offload = CopyCommand("offload", self.host.allocate(len(pages)), list(pages.values()))
            self.pool.retain(pages.values())
            self.start_copy(self.offload, partial(self._on_offloaded, self.offload, list(pages)))

    def _on_offloaded(self, command: CopyCommand, names: list[bytes], _: CopyResult) -> None:
        self.host.add_to_cache(command.slots, names)
        for name in names:
            self._to_offload.pop(name, None)  # It may have been queued again during the copy.
        self.host.release(command.slots)
        self.pool.release(command.pages)
        self.stats.hicache_offloaded_pages_total += len(names)
        self.offload = None
        if self.queue:
            backlog = self._to_write
            backlog.add(names)
            # When eviction catches up with slow storage, half of the backlog is dropped at once. Dropping
            # page by page would leave holes in every stored prompt.
            if len(backlog) > self.host.capacity or not self.host.has(next(iter(backlog))):
                backlog.pop_oldest((len(backlog) + 1) // 2)
        self._drop_from_host(self._discarded_during_offload)
        self._discarded_during_offload.clear()

    def _start_writes(self, queue: StorageQueue) -> None:
        while queue.has_room and (slots := self._to_write.pop_cached(self.host, queue.config.batch_pages)):
            command = CopyCommand("write", list(slots.values()), hashes=list(slots))
            self.host.retain(command.slots)
            queue.start(command, partial(self._on_written, command))

    def _on_written(self, command: CopyCommand, result: CopyResult) -> None:
        """Requeues the pages that failed at the front, because a prompt's later pages need them."""
        self.host.release(command.slots)
        self.stats.hicache_storage_written_pages_total += result.num_pages
        for name in reversed(command.hashes[result.num_pages :]):
            self._to_write[name] = None
            self._to_write.move_to_end(name, last=False)

    def _start_removals(self, queue: StorageQueue) -> None:
        """Starts removals once no write is in flight, since a write could put a removed page back."""
        while self._to_remove and queue.has_room and all(each.kind != "write" for each in queue.commands):
            command = CopyCommand("remove", [], hashes=self._to_remove.pop_oldest(queue.config.batch_pages))
            queue.start(command, partial(self._on_removed, command))

    def _on_removed(self, command: CopyCommand, result: CopyResult) -> None:
        self._to_remove.add(command.hashes[result.num_pages :])

    def _drop_from_host(self, names: Collection[bytes]) -> None:
        self.host.discard(names)
        for name in names:
            self._to_offload.pop(name, None)
            self._to_write.pop(name, None)
