"""Which workers hold which pages, by their own word. It only guides choices, so a mistake costs only time."""

import itertools
from array import array
from collections.abc import Callable, Iterable

from ...common.protocol.engine import CacheNews
from ..workers.worker import Worker

MAX_PAGES = 2**20  # over all workers
_SHARD_BITS = 8  # a dict pauses everything while it is resized, so none is large


class PrefixIndex:
    """Beyond its limit it keeps one key in `spacing`, so it finds the same prefixes, only less exactly."""

    def __init__(self, is_enabled: Callable[[], bool], limit: int = MAX_PAGES) -> None:
        self.is_enabled = is_enabled  # if not, workers are spared their news
        self.worker_caches: dict[Worker, WorkerCache] = {}
        self.pages = 0
        self.spacing = 1
        self._limit = limit
        self._holders: list[dict[int, int]] = [{} for _ in range(2**_SHARD_BITS)]  # their `cache_bit`s
        self._by_bit_index: dict[int, Worker] = {}  # of that bit
        self._caches_to_thin: list[WorkerCache] = []

    def watch(self, worker: Worker) -> "WorkerCache":
        """For one connection to the worker. What an earlier one said is dropped."""
        self.forget(worker)
        place = next(place for place in itertools.count() if place not in self._by_bit_index)
        self._by_bit_index[place], worker.cache_bit = worker, 1 << place
        cache = self.worker_caches[worker] = WorkerCache(self, worker.cache_bit)
        return cache

    def forget(self, worker: Worker) -> None:
        if cache := self.worker_caches.pop(worker, None):
            self.remove(cache, list(cache.keys))
            del self._by_bit_index[cache.bit.bit_length() - 1]
            cache.bit = worker.cache_bit = 0

    def holders(self, key: int) -> int:
        return self._holders[key >> 64 - _SHARD_BITS].get(key, 0)

    def worker_of_bit(self, place: int) -> Worker:
        return self._by_bit_index[place]

    def add(self, cache: "WorkerCache", keys: Iterable[int]) -> None:
        held, bit, spacing, before = cache.keys, cache.bit, self.spacing, len(cache.keys)
        for key in keys:
            if not key % spacing:
                held[key], shard = None, self._holders[key >> 64 - _SHARD_BITS]
                shard[key] = shard[key] | bit if key in shard else bit  # so most share one large integer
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
        """One worker at a time, as room is needed."""
        if not self._caches_to_thin:
            self.spacing, self._caches_to_thin = 2 * self.spacing, list(self.worker_caches.values())
        cache = self._caches_to_thin.pop()
        self.remove(cache, [key for key in cache.keys if key % self.spacing])
        cache.keys = dict.fromkeys(cache.keys)  # a dict does not shrink


class WorkerCache:
    """Of one engine's cache. After a missed message it begins a new watch, and is told everything again."""

    def __init__(self, index: PrefixIndex, bit: int) -> None:
        self.bit = bit  # 0 once it is out of use
        self.keys: dict[int, None] = {}  # the garbage collector would walk a set
        self._index = index
        self._watch = 1
        self._serial = 0

    def watch(self) -> int:
        if self._index.is_enabled():
            return self._watch
        self._index.remove(self, list(self.keys))
        return 0

    def take(self, news: CacheNews) -> None:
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
