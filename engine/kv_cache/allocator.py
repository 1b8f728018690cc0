"""Allocates KV pages to requests, in the role of vLLM's `KVCacheManager`.

The scheduler, the importer and the draft model call the allocator. It takes pages from a `PagePool`, reuses
cached prefixes, shares a prompt among its samples, and frees the pages that have left a sliding window. It
keeps each request's state in `Request.kv`, and asks the layer groups' specs which pages a request holds.

If the model has recurrent layers, a request also owns the pages of one state. It starts from a checkpoint, or
from a forked prompt's state, by a copy that its first step makes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import PageUpdate, SchedulerOutput
from .checkpoints import Checkpoints
from .page_pool import PagePool
from .prefix_lookup import PrefixLookup
from .request_pages import NO_PAGE, RecurrentState, RequestPages


class KvAllocator:
    """Allocates, shares and frees the KV pages of requests.

    It allocates for all groups of attention layers together, so each has room for the same number of tokens.
    """

    def __init__(self, config: SchedulerConfig, pool: PagePool) -> None:
        # Called with the new value just before a request's `num_cached_pages` grows.
        self.on_pages_cached: Callable[[Request, int], None] | None = None
        self.prefix_lookup = PrefixLookup(config.kv_specs, config.prefix_cache)
        self.checkpoints = Checkpoints(config, pool, self.prefix_lookup) if config.kv_specs.state else None
        self._config = config
        self._pool = pool
        self._page_size = config.page_size
        self._paged = paged = config.kv_specs.paged
        self._num_groups = len(paged)
        self._num_state_pages = config.kv_specs.num_state_pages
        # A step can ask these for every running request. Their results, one per position, are kept.
        self._first_pages_to_resume = cache(paged.first_pages_to_resume)
        self._num_held_pages = cache(paged.num_held_pages)
        self._max_pages = cache(partial(paged.max_pages, tokens_in_flight=0))

    def pages_for(self, num_tokens: int) -> int:
        """Returns the number of pages that `num_tokens` fill in one group."""
        return -(-num_tokens // self._page_size)

    def group_pages(self, request: Request, group: int, first: int, end: int) -> list[int]:
        """Returns one group's pages from position `first` to `end`, which must be inside its window."""
        step = self._num_groups
        if group >= step:
            return self._state_by_group(request)[group][first:end]
        return request.kv.page_table[first * step + group : end * step : step]

    def num_growth_pages(self, request: Request) -> int:
        """Returns how many pages admission keeps free for an admitted request to grow into."""
        kv, known, pages = request.kv, len(request.tokens), 0
        length = min(request.max_length - 1, known + self._config.growth_tokens)
        if (end := self.pages_for(length)) > (start := self.pages_for(known)):
            pages = self._max_pages(end * self._page_size) - self._num_held_pages(start * self._page_size)
        if request.will_fork and request.sampling.max_new_tokens > 1:
            own_pages = pages + self._num_groups + self._num_state_pages
            pages = min(len(request.samples), self._config.max_running) * own_pages
        if kv.num_allocated_tokens < known - 1:  # The rest of its prompt is allocated chunk by chunk.
            num_held = len(kv.page_table) - sum(kv.num_pages_out_of_window)
            pages += max(0, self._config.max_prefill_kv_pages(known) - num_held)
        if kv.state and not kv.state.pages:
            pages += self._num_state_pages
        return pages + self._num_groups * kv.borrows_last_page

    def allocate_prompt(self, request: Request, reusable_tokens: int, spare_pages: int) -> int | None:
        """Allocates pages to prefill the request's known tokens, if `spare_pages` stay available afterwards.

        Returns how many positions came from the prefix cache, which covers at most `reusable_tokens`, or None
        if the request does not fit. A prompt that is much longer than its sliding window gets only its next
        page now, and the rest chunk by chunk, while the pages behind the window are freed.
        """
        num_tokens, max_length = len(request.tokens), reusable_tokens // self._page_size
        cached = self.prefix_lookup.longest_prefix(request, max_length, self._pool.has)
        needed, shared = self._config.max_prefill_pages(num_tokens) + spare_pages, request.kv.num_shared_pages
        checkpoint = self._pool.match(self.prefix_lookup.checkpoint_names(request, cached))
        if not self._reuse_prefix(request, cached, self._first_pages_to_resume(cached), needed, checkpoint):
            return None
        if self.checkpoints:
            start, pages = cached * self._page_size, self._pool.allocate(self._num_state_pages)
            request.kv.state = RecurrentState(start, pages, checkpoint, start, kept=[start] if start else [])
            self.checkpoints.plan(request, request.kv.state, shared * self._page_size)
        kv_pages = self._config.max_prefill_kv_pages(num_tokens)
        is_whole = kv_pages == self._num_groups * self.pages_for(num_tokens)
        self.extend(request, num_tokens if is_whole else cached * self._page_size + 1)
        return cached

    def allocate_import(self, request: Request, spare_pages: int) -> int | None:
        """Does what `allocate_prompt` does, for a prompt that a prefill worker computes.

        Only the pages that the request holds after its prefill are looked up and allocated. A recurrent
        state always comes with the hand-off, so cached KV counts here even if it has no checkpoint.
        """
        num_tokens = len(request.tokens)
        cached, skipped = self.prefix_lookup.num_named_pages(request), self._out_of_window(num_tokens)
        for groups in self._paged.groups_by_spec.values():
            held = range(skipped[groups[0]], cached)
            cached = self.prefix_lookup.first_miss(request, groups, held, self._pool.has)
        needed = self._config.kv_specs.num_held_pages(num_tokens)
        if not self._reuse_prefix(request, cached, skipped, needed + spare_pages, checkpoint=[]):
            return None
        for end in sorted({*skipped, self.pages_for(num_tokens)}):  # A group joins where its window starts.
            self.extend(request, end * self._page_size)
        if self._num_state_pages:
            request.kv.state = RecurrentState(num_tokens, self._pool.allocate(self._num_state_pages))
        return cached

    def allocate_forked_state(self, request: Request) -> bool:
        """Gives a prefilled request a recurrent state of its own, if it has none. Returns False if none fits.

        The last sample that holds its prompt's state takes it over, which needs no copy. A sample that
        borrows a full page gets its next page here too, because a step has only one page for each request.
        """
        if request.kv.borrows_last_page and request.kv.num_allocated_tokens == request.prompt_length:
            if self._pool.available < self._num_groups:
                return False
            self.extend(request, request.prompt_length + 1)
        if (state := request.kv.state) is None or state.pages:
            return True
        if not any(map(self._pool.is_shared, state.source)):
            state.pages, state.source = state.source, []
        elif self._pool.available >= self._num_state_pages:
            state.pages = self._pool.allocate(self._num_state_pages)
        return bool(state.pages)

    def missing_pages(self, request: Request, cached: int) -> list[tuple[int, list[int]]]:
        """Returns each group's first position and pages that a hand-off must fill after `allocate_import`."""
        end = self.pages_for(request.prompt_length)
        firsts = [max(cached, skipped) for skipped in request.kv.num_pages_out_of_window]
        kv = [(first, self.group_pages(request, group, first, end)) for group, first in enumerate(firsts)]
        return kv + [(0, pages) for pages in self._state_by_group(request).values()]

    def detach_pages(self, request: Request) -> list[int]:
        """Makes the caller the owner of the request's pages until `attach_pages`, and returns them.

        A remote write can still land after the request has been aborted, so `free` must leave these pages.
        """
        request.kv.is_detached = True
        return request.kv.pages() + request.kv.state_pages()

    def attach_pages(self, request: Request) -> None:
        """Gives the pages back to the request, once every write to them has landed."""
        request.kv.is_detached = False

    def max_tokens(self, request: Request, num_others: int) -> int:
        """Returns how far the request can be extended while `num_others` can still get their next page."""
        positions = max(0, self._pool.available // self._num_groups - num_others)
        return request.kv.num_allocated_tokens + positions * self._page_size

    def extend(self, request: Request, num_tokens: int) -> None:
        """Allocates pages until the request has room for `num_tokens`. The caller has checked the pool."""
        kv, first = request.kv, request.kv.num_allocated_tokens // self._page_size
        if (count := self.pages_for(num_tokens) - first) <= 0:
            return
        groups = [group for group, skipped in enumerate(kv.num_pages_out_of_window) if skipped <= first]
        pages, entries = self._pool.allocate(count * len(groups)), [NO_PAGE] * (count * self._num_groups)
        # Each group gets a run of adjacent pages where possible, because a hand-off sends them together.
        for index, group in enumerate(groups):
            entries[group :: self._num_groups] = pages[index * count : (index + 1) * count]
        kv.page_table += entries
        kv.num_allocated_tokens += count * self._page_size

    def update_page_table(self, request: Request, output: SchedulerOutput) -> None:
        """Adds the request's new pages to `output`, from which the runner updates the device's page table.

        A borrowed last page is replaced by a copy. The batch then owns the borrowed page until it has run,
        and likewise the pages from which it copies a recurrent state.
        """
        kv, num_groups = request.kv, self._num_groups
        if kv.state and not kv.num_tokens_in_page_table:
            for group, pages in self._state_by_group(request).items():
                output.page_updates.append(PageUpdate(request.row, 0, pages, group))
            if kv.state.source:
                output.page_copies += zip(kv.state.source, kv.state.pages, strict=True)
                kv.state.source = []
        if kv.borrows_last_page:
            end = self.pages_for(request.prompt_length) * num_groups
            borrowed, own = kv.page_table[end - num_groups : end], self._pool.allocate(num_groups)
            kv.page_table[end - num_groups : end], kv.borrows_last_page = own, False
            output.page_copies += zip(borrowed, own, strict=True)
        for group, skipped in enumerate(kv.num_pages_out_of_window):
            first = max(kv.num_tokens_in_page_table // self._page_size, skipped)
            pages = kv.page_table[first * num_groups + group :: num_groups]
            output.page_updates.append(PageUpdate(request.row, first, pages, group))
        kv.num_tokens_in_page_table = kv.num_allocated_tokens

    def fork(self, prompt: Request, sample: Request, is_first: bool) -> None:
        """Lets one of `n` samples share the prompt's pages.

        The first sample goes on writing in a partly full last page. The others borrow that page and copy it
        before their first step, which is safe because the prompt's part of it never changes. Every sample
        borrows the prompt's recurrent state, until `allocate_forked_state`.

        With a draft head even a full last page is borrowed, because each sample writes the head's KV at the
        prompt's last position from its own first token.
        """
        kv = prompt.kv
        self._pool.retain(kv.pages())
        sample.kv = replace(kv, page_table=kv.page_table.copy(), page_hashes=kv.page_hashes.copy())
        sample.kv.num_tokens_in_page_table = 0
        writes_last_page = prompt.prompt_length % self._page_size > 0 or self._config.has_draft_head
        sample.kv.borrows_last_page = writes_last_page and not is_first
        if state := kv.state:
            self._pool.retain(state.pages)
            sample.kv.state = RecurrentState(state.num_tokens, [], state.pages, state.last_checkpoint)
            sample.kv.state.kept = state.kept + state.rolling

    def cache_full_pages(self, request: Request) -> None:
        """Adds the request's full, computed pages to the prefix cache, and frees those behind its windows."""
        kv, computed = request.kv, request.num_computed_tokens
        first = kv.num_cached_pages
        end = min(computed // self._page_size, self.prefix_lookup.num_named_pages(request))
        if end > first and self._config.prefix_cache:
            self.prefix_lookup.hash_pages(request, end)
            names = self.prefix_lookup.names(request, first, end, kv.num_pages_out_of_window)
            self._pool.add_to_cache(kv.pages(first * self._num_groups, end * self._num_groups), names)
            if self.on_pages_cached is not None:
                self.on_pages_cached(request, end)
            kv.num_cached_pages = end
        if (skipped := self._out_of_window(computed)) > kv.num_pages_out_of_window:
            self._free_out_of_window(request, skipped)

    def free(self, request: Request) -> None:
        """Releases the request's pages. No batch in flight may still use them."""
        kv = request.kv
        if not kv.is_detached:
            if self.checkpoints and kv.state:
                self._pool.release(kv.state_pages())
                self.checkpoints.release_pages(request, kv.state, self._num_groups)
            else:
                self._pool.release(kv.pages())
        kv.page_table, kv.state = [], None

    def _state_by_group(self, request: Request) -> dict[int, list[int]]:
        """Returns the pages of the request's own state in each group of recurrent layers."""
        if (state := request.kv.state) is None:
            return {}
        groups = self._config.kv_specs.state_groups
        size = len(state.pages) // len(groups)
        return {group: state.pages[n * size : (n + 1) * size] for n, group in enumerate(groups)}

    def _out_of_window(self, num_tokens: int) -> tuple[int, ...]:
        """Returns where each group's `held_positions` start."""
        return self._first_pages_to_resume((num_tokens - 1) // self._page_size)

    def _free_out_of_window(self, request: Request, skipped: tuple[int, ...]) -> None:
        """Frees the pages that have left a sliding window.

        No batch in flight reads these pages, because each starts at or after the computed tokens.
        """
        kv, step = request.kv, self._num_groups
        indices = sorted(
            position * step + group
            for group, end in enumerate(skipped)
            for position in range(kv.num_pages_out_of_window[group], end)
        )
        self._pool.release([kv.page_table[index] for index in indices])
        for index in indices:
            kv.page_table[index] = NO_PAGE
        kv.num_pages_out_of_window = skipped

    def _reuse_prefix(
        self, request: Request, cached: int, skipped: tuple[int, ...], needed: int, checkpoint: list[int]
    ) -> bool:
        """Starts the page table with the cached prefix, if `needed` pages (prefix included) fit.

        The pages of `checkpoint` count as part of the prefix, and gain a reference too.
        """
        pages = self._pool.match(self.prefix_lookup.names(request, 0, cached, skipped))
        pages += checkpoint
        if not self._pool.has_room(needed, pages):
            return False
        self._pool.retain(pages)
        found = iter(pages)
        table = [next(found) if n >= start else NO_PAGE for n in range(cached) for start in skipped]
        request.kv = RequestPages(table, request.kv.page_hashes, cached * self._page_size, skipped, cached)
        return True
