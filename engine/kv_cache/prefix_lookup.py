"""Finds how much of a request's prefix a cache holds, and which pages it takes to resume from there.

The allocator looks prefixes up in the device pool, and HiCache also in host memory, so each search takes the
cache as a function of a page's name. A name is the page's hash plus its group (`common/page_hashes.py`).
Lengths count positions, not tokens, and lists of names go by position and then by group.

A model with recurrent layers can resume only where the cache also has every page of a checkpoint.
"""

from collections.abc import Callable, Sequence
from itertools import filterfalse, islice

from ...common.page_hashes import checkpoint_suffixes, extend_page_hashes, page_name, with_next_token
from ..request import Request
from .specs import KvCacheSpecs

IsCached = Callable[[bytes], bool]

# How many possible checkpoints a lookup tries in storage, backwards from the end of the cached KV. Three are
# enough, because an answer saves a checkpoint at every second possible position.
_CHECKPOINT_ROUNDS = 3


class PrefixLookup:
    """Searches a cache with the spec of each layer group. If prefix caching is off, every search misses."""

    def __init__(self, specs: KvCacheSpecs, is_enabled: bool) -> None:
        self._specs = specs.paged
        self._state = state = specs.state
        self._suffixes = checkpoint_suffixes(specs.state_groups, state.num_pages) if state else []
        self._page_size = specs[0].layout.page_size
        self._is_enabled = is_enabled
        self._covers_next_token = specs[0].layout.draft_head is not None
        num_distinct = len(self._specs.groups_by_spec)
        self._num_kv_rounds = 1 if num_distinct == 1 else num_distinct + 1  # see `names_to_read`
        self.num_storage_rounds = self._num_kv_rounds + (_CHECKPOINT_ROUNDS if state else 0)

    def hash_pages(self, request: Request, length: int = 0) -> None:
        """Hashes the request's first `length` pages, or by default all its full pages.

        A search hashes on demand. A caller with time to spare can have the work done earlier.
        """
        if self._is_enabled:
            hashes, tokens, size = request.kv.page_hashes, request.tokens, self._page_size
            pages = length or len(tokens) // size
            extend_page_hashes(hashes, tokens, size, pages, request.hash_seed, request.images)

    def num_named_pages(self, request: Request) -> int:
        """Returns how many of the request's leading pages have a name, given the tokens that it knows.

        With a draft head, a full page gets its name only when the token after it is known too.
        """
        return (len(request.tokens) - self._covers_next_token) // self._page_size

    def names(self, request: Request, first: int, end: int, skipped: Sequence[int]) -> list[bytes]:
        """Names the hashed pages from `first` to `end`, without each group's `skipped` leading positions."""
        if len(skipped) == 1:
            return self._hashes_for_names(request, max(first, skipped[0]), end)
        return [
            page_name(page_hash, group)
            for position, page_hash in enumerate(self._hashes_for_names(request, first, end), first)
            for group, start in enumerate(skipped)
            if position >= start
        ]

    def checkpoint_names(self, request: Request, length: int) -> list[bytes]:
        """Names the pages of the recurrent state after a prefix of `length`, if there is such a state."""
        if not (length and self._suffixes):
            return []
        self.hash_pages(request, length)
        return list(map(request.kv.page_hashes[length - 1].__add__, self._suffixes))

    def all_page_hashes(self, request: Request) -> list[bytes]:
        """Names the request's full pages in every group, and the checkpoints that it has used or saved."""
        self.hash_pages(request)
        names = self.names(request, 0, len(request.kv.page_hashes), [0] * len(self._specs))
        if state := request.kv.state:
            for num_tokens in state.kept + state.rolling:
                names += self.checkpoint_names(request, num_tokens // self._page_size)
        return names

    def names_to_resume(self, request: Request, length: int) -> list[bytes]:
        """Names the pages that the request needs to resume after a prefix of `length`."""
        names = self.names(request, 0, length, self._specs.first_pages_to_resume(length))
        return names + self.checkpoint_names(request, length)

    def longest_prefix(self, request: Request, max_length: int, is_cached: IsCached) -> int:
        """Returns the longest prefix up to `max_length` after which every group can resume.

        With recurrent layers, it also records in `num_shared_pages` how far the cached KV alone reaches.
        """
        length = self._longest_kv_prefix(request, max_length, is_cached)
        if self._state is None:
            return length
        request.kv.num_shared_pages = max(request.kv.num_shared_pages, length)

        def has_checkpoint(position: int) -> bool:
            self.hash_pages(request, position + 1)
            return all(map(is_cached, map(request.kv.page_hashes[position].__add__, self._suffixes)))

        while (found := self._state.longest_prefix(length, has_checkpoint)) < length:
            length = self._longest_kv_prefix(request, found, is_cached)  # A window may be missing there.
        return length

    def _longest_kv_prefix(self, request: Request, max_length: int, is_cached: IsCached) -> int:
        length, groups_by_spec = max_length, self._specs.groups_by_spec
        unchecked = list(groups_by_spec)
        while unchecked:  # When one spec shortens the prefix, the others must check the new length.
            spec = unchecked.pop(0)
            has_position = self._has_position(request, groups_by_spec[spec], length, is_cached)
            if (found := spec.longest_prefix(length, has_position)) < length:
                length, unchecked = found, [other for other in groups_by_spec if other is not spec]
        return length

    def first_miss(self, request: Request, groups: list[int], positions: range, is_cached: IsCached) -> int:
        """Returns the first of `positions` at which one of `groups` has no cached page, or else their end."""
        has_position = self._has_position(request, groups, positions.stop, is_cached)
        return next(filterfalse(has_position, positions), positions.stop)

    def names_to_read(self, request: Request, end: int, number: int, is_cached: IsCached) -> list[bytes]:
        """Names the pages before `end` to read from storage in round `number` of `num_storage_rounds`.

        Storage is read in order up to the first miss, so it cannot be searched backwards. Round 0 reads the
        groups of the first spec from the start. Each later round reads what it takes to resume at the first
        miss of one more spec. With full attention and a sliding window, round 1 reads the window that ends
        where the full-attention pages do, and round 2 the window that ends at the first miss of round 1.

        With recurrent layers, each of the last rounds tries one checkpoint, backwards from the end of the KV.
        """
        if self._state and (num_tried := number - self._num_kv_rounds) >= 0:
            step = self._state.checkpoint_interval
            length = (self._longest_kv_prefix(request, end, is_cached) // step - num_tried) * step
            is_gain = length > self.longest_prefix(request, end, is_cached)
            return self.names_to_resume(request, length) if is_gain else []
        if number == 0:
            skipped = [0 if spec == self._specs[0] else end for spec in self._specs]
            return self.names(request, 0, end, skipped)
        for spec, groups in islice(self._specs.groups_by_spec.items(), number):
            end = self.first_miss(request, groups, range(spec.first_page_to_resume(end), end), is_cached)
        return self.names(request, 0, end, self._specs.first_pages_to_resume(end))

    def _hashes_for_names(self, request: Request, first: int, end: int) -> list[bytes]:
        """Returns the hashes of the pages from `first` to `end`, with the next token if names cover it."""
        hashes, size = request.kv.page_hashes[first:end], self._page_size
        if not self._covers_next_token:
            return hashes
        next_tokens = request.tokens[(first + 1) * size : (first + len(hashes)) * size + 1][::size]
        return list(map(with_next_token, hashes, next_tokens))

    def _has_position(
        self, request: Request, groups: list[int], end: int, is_cached: IsCached
    ) -> Callable[[int], bool]:
        """Returns a test of whether all of `groups` have a cached page at a position before `end`."""
        hashes, is_first_group = request.kv.page_hashes, groups == [0]

        def has_position(position: int) -> bool:
            if position >= len(hashes):  # Most searches miss early, so the hashed part only doubles.
                self.hash_pages(request, min(end, 2 * position + 1))
            page_hash = hashes[position]
            if self._covers_next_token:
                (page_hash,) = self._hashes_for_names(request, position, position + 1)
            if is_first_group:  # This is the common case, and the name is the hash itself.
                return is_cached(page_hash)
            return all(is_cached(page_name(page_hash, group)) for group in groups)

        return has_position if self._is_enabled else lambda position: False
