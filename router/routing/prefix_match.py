"""Matches one prompt against the prefix index, to find how many of its tokens each worker has cached.

The dispatcher calls `advance` until the match is complete. The cache-aware policy then reads the result.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import compress
from random import Random

from ...common.page_hashes import checkpoint_marker, extend_page_hashes, page_keys
from ...common.protocol.engine import Submit
from ...common.protocol.registration import WorkerRole
from ..workers.worker import Worker
from .pairing import WorkerGroup
from .prefix_index import PrefixIndex

PAGES_PER_ITERATION = 256  # the most pages that are hashed in one iteration of the event loop
_FIRST_PAGES = 4  # for most uncached prompts, this many pages show that nobody has them


class PrefixMatch:
    """One prompt's match. It hashes the prompt only as far as some candidate worker has it cached."""

    def __init__(
        self, index: PrefixIndex, request: Submit, page_size: int, among: Mapping[WorkerRole, int]
    ) -> None:
        """`among` has the bit mask of each role's candidates. If it is empty, nothing is hashed."""
        self.length = len(request.prompt)
        self._index = index
        self._prompt = request.prompt
        self._seed = request.hash_seed
        self._images = request.images
        self._page_size = page_size
        self._among = among
        # A token whose logits are needed is always recomputed, so its page cannot be reused.
        scoring = request.sampling.scoring
        reusable_tokens = min((scoring and scoring.prompt_from) or self.length, self.length) - 1
        self._pages = reusable_tokens // page_size if among else 0
        self._hashes: list[bytes] = []
        self._keys: list[int] = []  # the prompt's page keys that the index would keep
        self._ends: list[int] = []  # for each key, the prefix length in pages
        self._start_holders = 0  # the first key's holders; any other worker needs no further look-up
        self._longest: dict[WorkerRole, tuple[int, int]] = {}  # the number of keys, and their holders

    def advance(self) -> bool:
        """Hashes up to `PAGES_PER_ITERATION` more pages. Returns whether the match is complete."""
        hashes, index, among = self._hashes, self._index, sum(self._among.values())
        pause_at = len(hashes) + PAGES_PER_ITERATION
        while (start := len(hashes)) < self._pages:
            if start == pause_at:
                return False
            end = min(max(4 * start, _FIRST_PAGES), pause_at, self._pages)
            extend_page_hashes(hashes, self._prompt, self._page_size, end, self._seed, self._images)
            keys, spacing = array("Q", page_keys(hashes[start:])), index.spacing
            kept = [not key % spacing for key in keys]
            self._keys += compress(keys, kept)
            self._ends += compress(range(start + 1, end + 1), kept)
            if self._keys and not index.holders(self._keys[-1]) & among:
                break
        self._hashes, self._pages = [], 0
        self._start_holders = index.holders(self._keys[0]) if self._keys else 0
        return True

    def num_uncached_tokens(self, worker: Worker) -> int:
        """Returns how many prompt tokens the worker would have to compute or receive."""
        if not self._start_holders & worker.cache_bit:
            return self.length
        count, holders = self._longest.get(worker.role, (0, 0))
        if not holders & worker.cache_bit:
            held = self._index.worker_caches[worker].keys  # a cache evicts later pages first
            count = bisect_left(self._keys, True, key=lambda key: key not in held)
        return self.length - (count and self._ends[count - 1] * self._page_size)

    def longest_prefix(self, role: WorkerRole) -> tuple[int, int]:
        """Finds the longest prefix of the prompt that any worker of the role has cached.

        Returns the key of that prefix's last page, and the bit mask of the workers that have it. Both are 0
        if no worker has any prefix.
        """
        if role not in self._longest:
            self._longest[role] = self._find_longest(self._among.get(role, 0) & self._start_holders)
        count, bits = self._longest[role]
        return count and self._keys[count - 1], bits

    def some_holders(self, group: WorkerGroup, random: Random) -> list[Worker]:
        """Returns a shortlist of workers that have a prefix of the prompt cached.

        It has up to two workers with the longest prefix, and one with a shorter prefix in case those are
        busy.
        """
        # The workers that had the prefix may have left since the prompt was matched.
        if not (most := self.longest_prefix(group[0].role)[1] & group.cache_bits):
            return []
        bit_indices = [_random_set_bit(most, random)]
        for bits in most ^ 1 << bit_indices[0], self._start_holders & group.cache_bits & ~most:
            if bits:
                bit_indices.append(_random_set_bit(bits, random))
        return list(map(self._index.worker_of_bit, bit_indices))

    def _find_longest(self, among: int) -> tuple[int, int]:
        keys, holders = self._keys, self._index.holders
        if not among:
            return 0, 0
        if bits := holders(keys[-1]) & among:
            return len(keys), bits
        count = bisect_left(keys, True, key=lambda key: not holders(key) & among)
        return count, count and holders(keys[count - 1]) & among


class CheckpointMatch(PrefixMatch):
    """The match for a model with recurrent layers, where cached pages count only up to a checkpoint.

    A worker can have a checkpoint every `interval` pages, but has few. So the search cannot bisect.
    """

    def __init__(
        self,
        index: PrefixIndex,
        request: Submit,
        page_size: int,
        among: Mapping[WorkerRole, int],
        interval: int,
    ) -> None:
        super().__init__(index, request, page_size, among)
        self._interval = interval
        self._resumers: list[int] = []  # for each of `_keys`, the workers that can resume there

    def advance(self) -> bool:
        """Once the pages are matched, it replaces their keys by those of the cached checkpoints."""
        hashes, step, holders = self._hashes, self._interval, self._index.holders
        if not super().advance():
            return False
        page_ends, keys = self._ends, self._keys
        self._keys, self._ends, self._start_holders = [], [], 0
        markers = array("Q", page_keys([checkpoint_marker(each) for each in hashes[step - 1 :: step]]))
        for end, marker in zip(range(step, len(hashes) + 1, step), markers, strict=True):
            if (bits := holders(marker)) and (count := bisect_right(page_ends, end)):
                bits &= holders(keys[count - 1])  # A checkpoint is useless without the KV before it.
            if bits:
                self._keys.append(marker)
                self._ends.append(end)
                self._resumers.append(bits)
                self._start_holders |= bits
        return True

    def num_uncached_tokens(self, worker: Worker) -> int:
        count, _ = self._find_longest(worker.cache_bit & self._start_holders)
        return self.length - (count and self._ends[count - 1] * self._page_size)

    def _find_longest(self, among: int) -> tuple[int, int]:
        for count in range(len(self._resumers) if among else 0, 0, -1):
            if bits := self._resumers[count - 1] & among:
                return count, bits
        return 0, 0


def _random_set_bit(bits: int, random: Random) -> int:
    """Returns the index of a set bit, chosen at random."""
    count, length = bits.bit_count(), bits.bit_length()
    while 8 * count > length:  # the bits are dense, so a guess will soon hit one
        if bits >> (bit_index := int(random.random() * length)) & 1:
            return bit_index
    if not (higher := int(random.random() * count)):
        return length - 1
    return bisect_left(range(length), True, key=lambda at: (bits >> at).bit_count() <= higher) - 1
