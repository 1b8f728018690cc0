"""The router's index of which workers have which pages in their prefix caches, for cache-aware routing.

Each engine reports the page keys that its cache gains and loses in `CacheNews` messages. The index only
guides the choice of worker, so a wrong entry costs time and never a wrong answer.
"""

import itertools
from array import array
from collections.abc import Callable, Iterable

from ...common.protocol.engine import CacheNews
from ..workers.worker import Worker

MAX_PAGES = 2**20  # over all workers
_SHARD_BITS = 8  # resizing a dict blocks the event loop, so the index is split into small ones


class PrefixIndex:
    """Maps each page key to a bit mask of the workers that cache it.

    Above its size limit the index keeps only the keys that are divisible by `spacing`. It then finds the same
    prefixes, but their lengths are less exact.
    """

    def __init__(self, is_enabled: Callable[[], bool], limit: int = MAX_PAGES) -> None:
        self.is_enabled = is_enabled  # while this returns False, the workers send no `CacheNews`
        self.worker_caches: dict[Worker, WorkerCache] = {}
        self.pages = 0
        self.spacing = 1
        self._limit = limit
        self._holders: list[dict[int, int]] = [{} for _ in range(2**_SHARD_BITS)]  # key to `cache_bit`s
        self._by_bit_index: dict[int, Worker] = {}
        self._caches_to_thin: list[WorkerCache] = []

    def watch(self, worker: Worker) -> "WorkerCache":
        """Starts following a worker's cache for a new connection, and drops what the last one reported."""
        self.forget(worker)
        bit_index = next(bit_index for bit_index in itertools.count() if bit_index not in self._by_bit_index)
        self._by_bit_index[bit_index], worker.cache_bit = worker, 1 << bit_index
        cache = self.worker_caches[worker] = WorkerCache(self, worker.cache_bit)
        return cache

    def forget(self, worker: Worker) -> None:
        if cache := self.worker_caches.pop(worker, None):
            self.remove(cache, list(cache.keys))
            del self._by_bit_index[cache.bit.bit_length() - 1]
            cache.bit = worker.cache_bit = 0

    def holders(self, key: int) -> int:
        """Returns the bit mask of the workers that cache the page."""
        return self._holders[key >> 64 - _SHARD_BITS].get(key, 0)

    def worker_of_bit(self, bit_index: int) -> Worker:
        return self._by_bit_index[bit_index]

    def add(self, cache: "WorkerCache", keys: Iterable[int]) -> None:
        held, bit, spacing, before = cache.keys, cache.bit, self.spacing, len(cache.keys)
        for key in keys:
            if not key % spacing:
                held[key], shard = None, self._holders[key >> 64 - _SHARD_BITS]
                shard[key] = shard[key] | bit if key in shard else bit  # most keys then share one int object
        self.pages += len(held) - before
        while self.pages > self._limit:
            self._thin_out()

    def remove(self, cache: "WorkerCache", keys: Iterable[int]) -> None:
        held, bit, before = cache.keys, cache.bit, len(cache.keys)
        for key in keys:
            if key in held:
                del held[key]
                shard = self._holders[key >> 64 - _SHARD_BITS]
                if others := shard.pop(key) ^ bit:
                    shard[key] = others
        self.pages -= before - len(held)

    def _thin_out(self) -> None:
        """Shrinks the index by dropping one worker's keys that are not divisible by `spacing`.

        Once that has been done for every worker, the next call doubles `spacing`.
        """
        if not self._caches_to_thin:
            self.spacing, self._caches_to_thin = 2 * self.spacing, list(self.worker_caches.values())
        cache = self._caches_to_thin.pop()
        self.remove(cache, [key for key in cache.keys if key % self.spacing])
        cache.keys = dict.fromkeys(cache.keys)  # a dict does not shrink


class WorkerCache:
    """The router's copy of one engine's cached page keys. It implements `CacheWatcher`.

    Each `Ping` carries a subscription number, `watch`. If a `CacheNews` message is missed, this class raises
    that number, and the engine then reports its whole cache again.
    """

    def __init__(self, index: PrefixIndex, bit: int) -> None:
        self.bit = bit  # is 0 after the connection has ended
        self.keys: dict[int, None] = {}  # not a set, which the garbage collector would walk
        self._index = index
        self._watch = 1
        self._serial = 0

    def watch(self) -> int:
        """Returns the watch number for the next `Ping`. The number 0 asks for no news."""
        if self._index.is_enabled():
            return self._watch
        self._index.remove(self, list(self.keys))
        return 0

    def on_cache_news(self, news: CacheNews) -> None:
        """Applies one `CacheNews` message."""
        if news.watch != self._watch or not self.bit:
            return
        if news.serial == 0:
            self._index.remove(self, list(self.keys))
        elif news.serial != self._serial:
            self._watch, self._serial = self._watch + 1, 0
            return
        self._serial = news.serial + 1
        self._index.remove(self, array("Q", news.lost))
        self._index.add(self, array("Q", news.gained))
