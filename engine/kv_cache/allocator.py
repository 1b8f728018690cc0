"""Which pages a request has: cached ones for its prefix, shared ones for its prompt, and room to grow.

`Request.pages` goes by position and then by group, and lacks the sliding groups' pages at the positions that
it has `passed`. So it lists exactly what the request owns.

The names under which a request's pages are cached, and how much of it a cache can resume.
"""

from collections.abc import Callable
from itertools import chain

from ...common.page_hashes import extend_page_hashes, page_name
from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import PageUpdate, SchedulerOutput
from .page_pool import PagePool

Holds = Callable[[bytes], bool]


class Prefixes:
    """Lengths count positions. Names go by position and then by group, as a request's pages do."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self._limits = limits
        self._groups = limits.groups

    def hash(self, request: Request, length: int) -> None:
        size = self._limits.page_size
        extend_page_hashes(request.page_hashes, request.tokens, size, length, request.hash_seed)

    def names(self, request: Request, first: int, end: int, passed: int) -> list[bytes]:
        """Without those of sliding groups before `passed`."""
        groups, hashes = self._groups, request.page_hashes[first:end]
        if groups.count == 1:
            return hashes if groups.full else hashes[max(0, passed - first) :]
        return [
            page_name(page_hash, group)
            for position, page_hash in enumerate(hashes, first)
            for group in range(groups.full if position < passed else groups.count)
        ]

    def resuming(self, request: Request, length: int) -> list[bytes]:
        """The pages that it takes to go on after a prefix."""
        return self.names(request, 0, length, self._groups.unseen_from(length, self._limits.page_size))

    def longest(self, request: Request, most: int, holds: Holds) -> int:
        """The longest prefix for which `holds` has those pages."""
        if not self._limits.prefix_cache:
            return 0
        length = position = self.run(request, range(self._groups.full), 0, most, holds)
        sliding = range(self._groups.full, self._groups.count)
        while sliding and position > self._groups.unseen_from(length, self._limits.page_size):
            position -= 1
            if not self._has(request, sliding, position, holds):
                length = position
        return length

    def run(self, request: Request, groups: range, first: int, end: int, holds: Holds) -> int:
        """Where some groups' pages first lack, from `first` on."""
        if not self._limits.prefix_cache:
            return first
        for position in range(first, end):
            if position >= len(request.page_hashes):  # a few at a time, since most look-ups stop soon
                self.hash(request, min(end, 2 * position + 1))
            if not self._has(request, groups, position, holds):
                return position
        return max(first, end)

    @staticmethod
    def _has(request: Request, groups: range, position: int, holds: Holds) -> bool:
        page_hash = request.page_hashes[position]
        if groups.stop == 1:
            return holds(page_hash)
        return all(holds(page_name(page_hash, group)) for group in groups)


class KvAllocator:
    def __init__(self, limits: SchedulerConfig, pool: PagePool) -> None:
        # Called before a request's `published_pages` grows, with the new number.
        self.on_publish: Callable[[Request, int], None] | None = None
        self.prefixes = Prefixes(limits)
        self._limits = limits
        self._groups = limits.groups
        self._size = limits.page_size
        self._pool = pool

    def pages_for(self, tokens: int) -> int:
        """In one group."""
        return -(-tokens // self._size)

    def pages_of(self, request: Request, group: int, first: int, end: int) -> list[int]:
        """At those positions, none of which the group has given up."""
        groups, split = self._groups, min(max(first, request.passed), end)
        later = request.pages[self._index(request, split) + group : self._index(request, end) : groups.count]
        if first == split:
            return later
        return request.pages[first * groups.full + group : split * groups.full : groups.full] + later

    def growth(self, request: Request) -> int:
        """The pages that admission leaves free for a request that has claimed its own."""
        groups, known, pages = self._groups, len(request.tokens), 0
        length = min(request.max_length - 1, known + self._limits.growth_tokens)
        if self.pages_for(length) > self.pages_for(known):
            pages = groups.most(length, self._size, 0) - groups.held(known, self._size)
        if request.will_fork and request.sampling.max_new_tokens > 1:
            pages = min(len(request.samples), self._limits.max_running) * (pages + groups.count)
        if groups.sliding and request.paged < known - 1:
            pages += max(0, self._limits.pages_to_read(known) - len(request.pages))
        return pages + groups.count * request.borrows_page

    def claim(self, request: Request, reusable_tokens: int, spare_pages: int) -> int | None:
        """Gives a request pages to compute its known tokens in, if `spare_pages` then remain.

        Returns how many positions came from the cache, which may cover `reusable_tokens` at most. A prompt
        that outruns its windows gets the rest of its pages chunk by chunk.
        """
        tokens, groups = len(request.tokens), self._groups
        cached = self.prefixes.longest(request, reusable_tokens // self._size, self._pool.has)
        needed, passed = self._limits.pages_to_read(tokens), groups.unseen_from(cached, self._size)
        if not self._take_cached(request, cached, passed, needed + spare_pages):
            return None
        is_whole = needed == groups.count * self.pages_for(tokens)
        self.extend(request, tokens if is_whole else cached * self._size + 1)
        return cached

    def claim_to_import(self, request: Request, spare_pages: int) -> int | None:
        """The same for a prompt that another worker computes, which needs only what lasts beyond it."""
        tokens, groups, prefixes = len(request.tokens), self._groups, self.prefixes
        passed, complete = groups.passed(tokens, self._size), tokens // self._size
        cached = (
            prefixes.run(request, range(groups.full), 0, passed, self._pool.has) if groups.full else passed
        )
        if cached == passed:
            cached = prefixes.run(request, range(groups.count), passed, complete, self._pool.has)
        if not self._take_cached(request, cached, passed, groups.held(tokens, self._size) + spare_pages):
            return None
        request.pages += self._allocate(max(0, passed - cached), groups.full)
        request.paged = max(cached, passed) * self._size
        self.extend(request, tokens)
        return cached

    def detach_pages(self, request: Request) -> list[int]:
        """Gives the caller the request's pages, so that aborting the request does not free them."""
        pages, request.pages = request.pages, []
        return pages

    def attach_pages(self, request: Request, pages: list[int]) -> None:
        """Gives the request back the pages that `detach_pages` took."""
        request.pages = pages

    def reach(self, request: Request, others: int) -> int:
        """The tokens that it can be extended to, while so many requests can still get their next pages."""
        return request.paged + max(0, self._pool.available // self._groups.count - others) * self._size

    def extend(self, request: Request, tokens: int) -> None:
        if tokens > request.paged:
            positions = self.pages_for(tokens - request.paged)
            request.pages += self._allocate(positions, self._groups.count)
            request.paged += positions * self._size

    def list_pages(self, request: Request, plan: SchedulerOutput) -> None:
        """Tells the request's row of its new pages. A plan takes a borrowed page over, until its commit."""
        groups, end = self._groups, request.paged // self._size
        if request.borrows_page:
            borrowed, own = request.pages[-groups.count :], self._pool.allocate(groups.count)
            request.pages[-groups.count :], request.borrows_page = own, False
            plan.page_copies += zip(borrowed, own, strict=True)
        for group in range(groups.count):
            first = max(request.listed // self._size, request.passed if group >= groups.full else 0)
            pages = self.pages_of(request, group, first, end)
            plan.page_updates.append(PageUpdate(request.row, first, pages, group))
        request.listed = request.paged

    def share(self, prompt: Request, sample: Request, is_first: bool) -> None:
        """The first sample writes on in a partly full page, whose start the others can still copy."""
        self._pool.retain(prompt.pages)
        sample.pages, sample.page_hashes = prompt.pages.copy(), prompt.page_hashes.copy()
        sample.paged, sample.passed = prompt.paged, prompt.passed
        sample.published_pages = prompt.published_pages
        sample.num_computed_tokens = sample.num_scheduled_tokens = prompt.prompt_length
        sample.borrows_page = not is_first and prompt.prompt_length % self._size > 0

    def hash_ahead(self, request: Request) -> None:
        """Hashing is otherwise done when it is needed. A caller with time to spare can have it done now."""
        if self._limits.prefix_cache:
            self.prefixes.hash(request, len(request.tokens) // self._size)

    def publish(self, request: Request) -> None:
        """Offers its complete pages to the cache, and gives up those that its windows have passed."""
        first, complete = request.published_pages, request.num_computed_tokens // self._size
        if complete > first and self._limits.prefix_cache:
            self.prefixes.hash(request, complete)
            pages = request.pages[self._index(request, first) : self._index(request, complete)]
            names = self.prefixes.names(request, first, complete, request.passed)
            for page, name in zip(pages, names, strict=True):
                self._pool.publish(page, name)
            if self.on_publish is not None:
                self.on_publish(request, complete)
            request.published_pages = complete
        if (passed := self._groups.passed(request.num_computed_tokens, self._size)) > request.passed:
            self._give_up(request, passed)

    def _give_up(self, request: Request, passed: int) -> None:
        """No step in flight reads them: each starts where the committed ones end, or later."""
        full, count = self._groups.full, self._groups.count
        behind = slice(self._index(request, request.passed), self._index(request, passed))
        pages = request.pages[behind]
        self._pool.release([page for index, page in enumerate(pages) if index % count >= full])
        request.pages[behind] = [page for index, page in enumerate(pages) if index % count < full]
        request.passed = passed

    def _take_cached(self, request: Request, cached: int, passed: int, room_pages: int) -> bool:
        """Only if there is that much room, counting the cached pages as a part of it."""
        pages = self._pool.match(self.prefixes.names(request, 0, cached, passed))
        if room_pages - len(pages) + self._pool.count_evictable(pages) > self._pool.available:
            return False
        self._pool.retain(pages)
        request.pages, request.borrows_page = pages, False
        request.paged, request.passed, request.published_pages = cached * self._size, passed, cached
        return True

    def _allocate(self, positions: int, groups: int) -> list[int]:
        """A group's pages are adjacent where they can be, since they travel together."""
        pages = self._pool.allocate(positions * groups)
        if groups == 1:
            return pages
        return list(chain.from_iterable(pages[position::positions] for position in range(positions)))

    def _index(self, request: Request, position: int) -> int:
        return position * self._groups.count - min(position, request.passed) * self._groups.sliding
