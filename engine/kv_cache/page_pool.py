"""The page pool: reference counts, the free list and the prefix cache, as in vLLM's `BlockPool`.

It deals in page numbers and holds no tensors. The engine has one for the device's KV pool, the draft model
has its own, and HiCache has one for the slots in host memory.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import takewhile

from ...common.page_hashes import checkpoint_of


class PageAccountingError(RuntimeError):
    """A page was freed twice or leaked. The pool cannot be trusted any more, so the engine stops."""


class PagePool:
    """Counts the references to each page. A page without any is either free, or cached and evictable.

    The prefix cache maps a page's name (see `common/page_hashes.py`) to the page, and evicts in LRU order.
    The pages of a recurrent state's checkpoint leave the cache together, because a part of one is useless.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The names that have entered (True) or left (False) the cache. None while no router subscribes.
        self.changes: dict[bytes, bool] | None = None
        self._owners = [0] * capacity  # the reference count of each page
        self._free = list(range(capacity))  # a heap: taking the lowest keeps a request's pages adjacent
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._checkpoints: dict[bytes, list[bytes]] = {}  # the names of each checkpoint's cached pages

    @property
    def available(self) -> int:
        """The number of pages that can be allocated, counting those that would have to be evicted."""
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        """The number of pages that have a reference."""
        return self.capacity - self.available

    def has_room(self, num_pages: int, reused: Iterable[int]) -> bool:
        """Whether a request can get `num_pages` in all, of which the `reused` ones come from the cache."""
        return num_pages - sum(page not in self._evictable for page in reused) <= self.available

    def allocate(self, count: int) -> list[int]:
        """Returns pages in ascending order, each with one reference. The caller has checked `available`."""
        if count > self.available:
            raise PageAccountingError(f"cannot allocate {count} pages, since {self.available} are available")
        pages = sorted(heappop(self._free) if self._free else self._evict() for _ in range(count))
        for page in pages:
            self._owners[page] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        """Adds a reference to each page."""
        for page in pages:
            self._owners[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page, last first, so that a prefix is evicted after its continuation."""
        for page in reversed(pages):
            if self._owners[page] == 0:
                raise PageAccountingError(f"page {page} was freed twice")
            self._owners[page] -= 1
            if self._owners[page] == 0:
                if page in self._hash_of:
                    self._evictable[page] = None
                else:
                    heappush(self._free, page)

    def is_shared(self, page: int) -> bool:
        """Whether writing to a page that the caller holds would affect another holder or the prefix cache."""
        return self._owners[page] > 1 or page in self._hash_of

    def has(self, name: bytes) -> bool:
        return name in self._page_of

    def find(self, name: bytes) -> int | None:
        return self._page_of.get(name)

    def match(self, names: Iterable[bytes]) -> list[int]:
        """Returns the cached pages up to the first name that is missing. They gain no reference."""
        return [self._page_of[name] for name in takewhile(self.has, names)]

    def cached_hashes(self) -> list[bytes]:
        return list(self._page_of)

    def touch(self, names: Sequence[bytes]) -> None:
        """Marks the cached pages among `names` as just used. As in `release`, the first is evicted last."""
        for name in reversed(names):
            if (page := self._page_of.get(name, -1)) in self._evictable:
                self._evictable.move_to_end(page)

    def add_to_cache(self, pages: Iterable[int], names: Iterable[bytes]) -> None:
        """Lets later requests find these full pages. If a name is cached already, its older page stays."""
        for page, name in zip(pages, names, strict=True):
            if name not in self._page_of:
                self._page_of[name], self._hash_of[page] = page, name
                if checkpoint := checkpoint_of(name):
                    self._checkpoints.setdefault(checkpoint, []).append(name)
                if self.changes is not None:
                    self.changes[name] = True

    def discard(self, names: Iterable[bytes]) -> None:
        """Removes these pages from the cache. A page that has references stays with its holders."""
        for name in filter(self.has, names):
            if (page := self._uncache(name)) in self._evictable:
                del self._evictable[page]
                heappush(self._free, page)

    def clear_cache(self) -> None:
        """Discards every cached page."""
        self.discard(self.cached_hashes())

    def flush(self) -> bool:
        """Clears the cache unless some page has a reference, and returns whether it did."""
        if not self.held:
            self.clear_cache()
        return not self.held

    def audit(self, owned: Iterable[int]) -> None:
        """Checks the reference counts against `owned`, which lists a page once for each reference."""
        expected = Counter(owned)
        if self.held != len(expected) or any(self._owners[page] != n for page, n in expected.items()):
            wrong = [page for page, n in enumerate(self._owners) if n != expected[page]]
            raise PageAccountingError(
                f"{self.held} pages are held and {len(expected)} have owners; miscounted: {wrong[:10]}"
            )

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        return self._uncache(self._hash_of[page])

    def _uncache(self, name: bytes) -> int:
        del self._hash_of[page := self._page_of.pop(name)]
        if self.changes is not None:
            self.changes[name] = False
        if self._checkpoints and (checkpoint := checkpoint_of(name)):
            self.discard(self._checkpoints.pop(checkpoint, ()))
        return page
