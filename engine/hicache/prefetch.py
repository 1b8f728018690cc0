"""Brings the pages of waiting requests from storage to host memory, while that beats computing them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ..handoff import SchedulerInterface
from ..kv_cache.page_pool import PagePool
from ..request import Request
from .backpressure import PATIENCE_S, Traffic
from .commands import READERS, CopyCommand, Result, Start

GRACE_S = 0.05  # that a request waits beyond what computing would have taken
_NO_PAGE = bytes(32)


@dataclass
class _Fetch:
    wanted: deque[bytes]  # in the prompt's order
    began_at: float
    moved_at: float
    pages: int = 0  # that have come
    is_cut: bool = False  # it wanted more than the store has


class Reads:
    """Requests that want the same pages share the reads."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        host: PagePool,
        start: Start,
        batch_pages: int,
        gives_way: bool,
        clock: Callable[[], float],
    ) -> None:
        self.traffic = Traffic(start, READERS, scheduler.stats, clock)
        self.due_at = math.inf  # when a request is next to give up
        self._scheduler = scheduler
        self._stats = scheduler.stats
        self._host = host
        self._batch_pages = batch_pages
        self._gives_way = gives_way
        self._clock = clock
        self._fetches: dict[Request, _Fetch] = {}
        self._coming: set[bytes] = set()
        self._has_failed = False  # until the store answers again, which no request waits to find out
        self._tokens_squared = self._token_seconds = 0.0

    def note_step(self, prompt_tokens: int, duration_s: float) -> None:
        """Least squares, in which the long steps count most, as they show what a token itself costs."""
        self._tokens_squared += prompt_tokens**2
        self._token_seconds += prompt_tokens * duration_s

    def fetch(self, request: Request, hashes: list[bytes]) -> bool:
        """Whether the request has been set aside."""
        if self._is_down:
            self._stats.hicache_storage_misses_total += 1
            return False
        self._scheduler.wait_for_prefetch(request)
        self._fetches[request] = fetch = _Fetch(deque(hashes), self._clock(), self._clock())
        self._ask(fetch)
        self.due_at = min(self.due_at, self._deadline(fetch))
        return True

    def turn(self) -> None:
        self.traffic.watch()
        for request, fetch in list(self._fetches.items()):
            while fetch.wanted and self._host.find(fetch.wanted[0]) is not None:
                fetch.wanted.popleft()
                fetch.pages, fetch.moved_at = fetch.pages + 1, self._clock()
            if request.finished:
                del self._fetches[request]
            elif not fetch.wanted or self._is_down or self._clock() >= self._deadline(fetch):
                del self._fetches[request]
                self._stats.hicache_storage_misses_total += bool(fetch.wanted or fetch.is_cut)
                self._stats.hicache_storage_timeouts_total += bool(fetch.wanted) and not self._is_down
                self._scheduler.finish_prefetch(request)
        # Most prompts are new, and should learn so without waiting for another's long read.
        for fetch in sorted(self._fetches.values(), key=lambda fetch: fetch.pages > 0):
            self._ask(fetch)
        self.due_at = min(map(self._deadline, self._fetches.values()), default=math.inf)
        if self._has_failed and not self.traffic.open:
            self._read([_NO_PAGE])

    @property
    def _is_down(self) -> bool:
        return self._has_failed or self.traffic.is_down

    def _deadline(self, fetch: _Fetch) -> float:
        """It moves on with each page, so a store that is slower than the model is soon left."""
        deadline = fetch.moved_at + PATIENCE_S
        if not (self._gives_way and self._tokens_squared):
            return deadline
        pages = fetch.pages + min(len(fetch.wanted), READERS * self._batch_pages)
        page_s = self._scheduler.config.page_size * self._token_seconds / self._tokens_squared
        return min(deadline, fetch.began_at + GRACE_S + pages * page_s)

    def _ask(self, fetch: _Fetch) -> None:
        """One page at first, since each slot that a read takes evicts a page, found or not."""
        ahead = islice(fetch.wanted, READERS * self._batch_pages if fetch.pages else 1)
        self._read([each for each in ahead if each not in self._coming and self._host.find(each) is None])

    def _read(self, hashes: list[bytes]) -> None:
        """As many of them as there is room for."""
        while hashes and self.traffic.has_room and self._host.available:
            count = min(len(hashes), self._batch_pages, self._host.available)
            order, hashes = (
                CopyCommand("read", self._host.allocate(count), hashes=hashes[:count]),
                hashes[count:],
            )
            self._coming.update(order.hashes)
            self.traffic.start(order, partial(self._take, order))

    def _take(self, order: CopyCommand, result: Result) -> None:
        self._coming.difference_update(order.hashes)
        self._has_failed = bool(result.error)
        for slot, page_hash in zip(order.slots[: result.pages], order.hashes, strict=False):
            self._host.publish(slot, page_hash)
        self._host.release(order.slots)
        self._stats.hicache_storage_read_pages_total += result.pages
        if result.pages < len(order.hashes):
            absent = order.hashes[result.pages]
            for fetch in self._fetches.values():
                if absent in fetch.wanted:
                    fetch.wanted, fetch.is_cut = deque(islice(fetch.wanted, fetch.wanted.index(absent))), True
