"""Which pages a request gets: cached ones for its prefix, shared ones for its prompt, and room to grow."""

from collections.abc import Callable, Iterator

from ..common.page_hashes import extend_page_hashes
from .limits import Limits
from .pages import PagePool
from .request import Request


class Paging:
    def __init__(self, limits: Limits, pool: PagePool) -> None:
        # Called before a request's `published_pages` grows, with the new number.
        self.on_publish: Callable[[Request, int], None] | None = None
        self._limits = limits
        self._pool = pool

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._limits.page_size)

    def growth(self, request: Request) -> int:
        """The pages that admission leaves free for a request whose known tokens have theirs."""
        length = min(request.max_length - 1, len(request.tokens) + self._limits.growth_tokens)
        pages = max(0, self.pages_for(length) - self.pages_for(len(request.tokens)))
        if not request.will_fork or request.sampling.max_new_tokens == 1:
            return pages + request.borrows_page
        return min(len(request.samples), self._limits.max_running) * (pages + 1)

    def claim(self, request: Request, reusable_tokens: int, spare_pages: int) -> int | None:
        """Gives a request pages for all its known tokens, if `spare_pages` then remain.

        Returns how many leading pages came from the cache, which may cover `reusable_tokens` at most.
        """
        cached = self._pool.match(self._hashes(request, reusable_tokens // self._limits.page_size))
        fresh = self.pages_for(len(request.tokens)) - len(cached)
        if fresh + self._pool.count_evictable(cached) + spare_pages > self._pool.available:
            return None
        self._pool.retain(cached)
        request.pages, request.borrows_page = cached + self._pool.allocate(fresh), False
        request.published_pages = len(cached)
        return len(cached)

    def share(self, prompt: Request, sample: Request, is_first: bool) -> None:
        """The first sample writes on in a partly full page, whose start the others can still copy."""
        self._pool.retain(prompt.pages)
        sample.pages, sample.page_hashes = prompt.pages.copy(), prompt.page_hashes.copy()
        sample.published_pages = prompt.published_pages
        sample.computed = sample.planned = prompt.prompt_length
        sample.borrows_page = not is_first and prompt.prompt_length % self._limits.page_size > 0

    def hash_ahead(self, request: Request) -> None:
        """Hashing is otherwise done when it is needed. A caller with time to spare can have it done now."""
        if self._limits.prefix_cache:
            self._hash(request, len(request.tokens) // self._limits.page_size)

    def publish(self, request: Request) -> None:
        complete = request.computed // self._limits.page_size
        if complete > request.published_pages and self._limits.prefix_cache:
            self._hash(request, complete)
            for index in range(request.published_pages, complete):
                self._pool.publish(request.pages[index], request.page_hashes[index])
            if self.on_publish is not None:
                self.on_publish(request, complete)
            request.published_pages = complete

    def _hashes(self, request: Request, pages: int) -> Iterator[bytes]:
        """Made a few at a time, since a look-up stops at its first miss."""
        for index in range(pages if self._limits.prefix_cache else 0):
            if index == len(request.page_hashes):
                self._hash(request, min(pages, 2 * index + 1))
            yield request.page_hashes[index]

    def _hash(self, request: Request, pages: int) -> None:
        size = self._limits.page_size
        extend_page_hashes(request.page_hashes, request.tokens, size, pages, request.hash_seed)
