"""The names under which a request's pages are cached, and how much of it a cache can resume."""

from collections.abc import Callable

from ...common.page_hashes import extend_page_hashes, page_name
from ..request import Request
from ..scheduler.config import Limits

Holds = Callable[[bytes], bool]


class Prefixes:
    """Lengths count positions. Names go by position and then by group, as a request's pages do."""

    def __init__(self, limits: Limits) -> None:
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
