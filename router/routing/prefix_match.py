"""One prompt in the cache index: who holds its pages, and how many of its tokens a worker lacks."""

from array import array
from bisect import bisect_left
from collections.abc import Mapping
from itertools import compress
from random import Random

from ...common.page_hashes import extend_page_hashes, page_keys
from ...common.protocol.engine import Submit
from ...common.protocol.registration import WorkerRole
from ..workers.worker import Worker
from .pairing import WorkerGroup
from .prefix_index import PrefixIndex

PAGES_PER_ITERATION = 256  # of the event loop
_FIRST_PAGES = 4  # most prompts that no worker holds show it by then


class PrefixMatch:
    """Hashes only as far as some worker `among` holds the prompt, so not at all among none."""

    def __init__(
        self, index: PrefixIndex, request: Submit, page_size: int, among: Mapping[WorkerRole, int]
    ) -> None:
        """`among` has the workers' `cache_bit`s."""
        self.length = len(request.prompt)
        self._index = index
        self._prompt = request.prompt
        self._seed = request.hash_seed
        self._page_size = page_size
        self._among = among
        # A token is computed anew if its logits are needed.
        scoring = request.sampling.scoring
        reusable_tokens = min((scoring and scoring.prompt_from) or self.length, self.length) - 1
        self._pages = reusable_tokens // page_size if among else 0
        self._hashes: list[bytes] = []
        self._keys: list[int] = []  # those that the index would keep
        self._ends: list[int] = []  # the pages that each stands for
        self._start_holders = 0  # of the first key; most workers are not, and then cost no more look-ups
        self._longest: dict[WorkerRole, tuple[int, int]] = {}  # how many keys, and their holders

    def advance(self) -> bool:
        """Does one turn's work, and says whether that was the last."""
        hashes, index, among = self._hashes, self._index, sum(self._among.values())
        pause_at = len(hashes) + PAGES_PER_ITERATION
        while (start := len(hashes)) < self._pages:
            if start == pause_at:
                return False
            end = min(max(4 * start, _FIRST_PAGES), pause_at, self._pages)
            extend_page_hashes(hashes, self._prompt, self._page_size, end, self._seed)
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
        """The tokens that it would have to compute or receive."""
        if not self._start_holders & worker.cache_bit:
            return self.length
        count, holders = self._longest.get(worker.role, (0, 0))
        if not holders & worker.cache_bit:
            held = self._index.worker_caches[worker].keys  # a cache evicts a prefix after its continuations
            count = bisect_left(self._keys, True, key=lambda key: key not in held)
        return self.length - (count and self._ends[count - 1] * self._page_size)

    def longest_prefix(self, role: WorkerRole) -> tuple[int, int]:
        """The key of the last page that a worker of that role holds, and the bits of those that do, or 0."""
        if role not in self._longest:
            self._longest[role] = self._find_longest(self._among.get(role, 0) & self._start_holders)
        count, bits = self._longest[role]
        return count and self._keys[count - 1], bits

    def some_holders(self, group: WorkerGroup, random: Random) -> list[Worker]:
        """Two that hold the most of the prompt, and one that holds its start, in case those are busy."""
        if not (most := self.longest_prefix(group[0].role)[1] & group.cache_bits):  # some may have left since
            return []
        places = [_random_set_bit(most, random)]
        for bits in most ^ 1 << places[0], self._start_holders & group.cache_bits & ~most:
            if bits:
                places.append(_random_set_bit(bits, random))
        return list(map(self._index.worker_of_bit, places))

    def _find_longest(self, among: int) -> tuple[int, int]:
        keys, holders = self._keys, self._index.holders
        if not among:
            return 0, 0
        if bits := holders(keys[-1]) & among:
            return len(keys), bits
        count = bisect_left(keys, True, key=lambda key: not holders(key) & among)
        return count, count and holders(keys[count - 1]) & among


def _random_set_bit(bits: int, random: Random) -> int:
    """Of a set bit, taken at random."""
    count, length = bits.bit_count(), bits.bit_length()
    while 8 * count > length:  # so a guess will soon be right
        if bits >> (place := int(random.random() * length)) & 1:
            return place
    if not (higher := int(random.random() * count)):
        return length - 1
    return bisect_left(range(length), True, key=lambda at: (bits >> at).bit_count() <= higher) - 1
