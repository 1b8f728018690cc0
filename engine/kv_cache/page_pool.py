"""Page accounting: who owns each page, and which pages the prefix cache can find again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush


class PageAccountingError(RuntimeError):
    """A page was freed twice or lost. The pool cannot be trusted any more."""


class PagePool:
    """Counts the owners of each page. A page without any is free, or else cached and evictable."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.changes: dict[bytes, bool] | None = None  # whether each is cached now; None while nobody asks
        self._owners = [0] * capacity
        self._free = list(range(capacity))  # a heap: lowest first keeps a request's pages adjacent
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    def allocate(self, count: int) -> list[int]:
        """Pages in ascending order, each with one owner. The caller has checked `available`."""
        if count > self.available:
            raise PageAccountingError(f"{count} pages were asked for, and {self.available} are available")
        pages = sorted(heappop(self._free) if self._free else self._evict() for _ in range(count))
        for page in pages:
            self._owners[page] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._owners[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations in the cache
            if self._owners[page] == 0:
                raise PageAccountingError(f"page {page} was freed twice")
            self._owners[page] -= 1
            if self._owners[page] == 0:
                if page in self._hash_of:
                    self._evictable[page] = None
                else:
                    heappush(self._free, page)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The longest cached prefix. Its pages gain no owner."""
        pages = []
        for page_hash in hashes:
            page = self._page_of.get(page_hash)
            if page is None:
                break
            pages.append(page)
        return pages

    def has(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def touch(self, page_hash: bytes) -> None:
        """Counts a page as just used, if it is cached."""
        if (page := self._page_of.get(page_hash, -1)) in self._evictable:
            self._evictable.move_to_end(page)

    def has_room(self, num_pages: int, reused: Sequence[int]) -> bool:
        """Whether a request can get `num_pages` in all, of which the `reused` ones come from the cache."""
        return num_pages - sum(page not in self._evictable for page in reused) <= self.available

    def publish(self, page: int, page_hash: bytes) -> None:
        """Lets later requests find a complete page. Of two pages with one hash, the first stays."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
            if self.changes is not None:
                self.changes[page_hash] = True

    def discard(self, hashes: Iterable[bytes]) -> None:
        """Removes those pages from the cache. A page that is held stays with its owners."""
        for page_hash in hashes:
            if (page := self._page_of.pop(page_hash, None)) is None:
                continue
            del self._hash_of[page]
            if self.changes is not None:
                self.changes[page_hash] = False
            if page in self._evictable:
                del self._evictable[page]
                heappush(self._free, page)

    def cached_hashes(self) -> list[bytes]:
        return list(self._page_of)

    def flush(self) -> bool:
        """Empties the cache, unless a page is held."""
        if self.held:
            return False
        self.forget()
        return True

    def forget(self) -> None:
        """Empties the cache. A page that is held stays its owners'."""
        if self.changes is not None:
            self.changes |= dict.fromkeys(self._page_of, False)
        self._free = sorted([*self._free, *self._evictable])
        self._evictable, self._page_of, self._hash_of = OrderedDict(), {}, {}

    def audit(self, owned: Iterable[int]) -> None:
        """Checks the counts against `owned`, which names each page once for each of its owners."""
        expected = Counter(owned)
        if self.held != len(expected) or any(self._owners[page] != n for page, n in expected.items()):
            wrong = [page for page, n in enumerate(self._owners) if n != expected[page]]
            raise PageAccountingError(
                f"{self.held} pages are held and {len(expected)} have owners; miscounted: {wrong[:10]}"
            )

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[page_hash := self._hash_of.pop(page)]
        if self.changes is not None:
            self.changes[page_hash] = False
        return page
