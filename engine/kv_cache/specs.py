"""KV cache specs: what each group of layers stores, in the role of vLLM's `KVCacheSpec`.

Most models have one group. If full-attention and sliding-window layers alternate, the layers repeat in a
pattern, and each place in the pattern is a group: five sliding-window layers followed by one full-attention
layer make six groups. Recurrent layers form groups in the same way. Every group has pages of the same size,
so one pool serves them all, and the transports and the storage back ends need to know nothing about groups.

The allocator, the prefix lookup, HiCache, the hand-off and the memory plan ask the specs, and never test what
kind of attention a group has. A *position* is the index of a page within its sequence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from typing import Self

from ...common.distributed.ranks import RankPosition
from ...common.kv_layout import KvLayout


@dataclass(frozen=True)
class KvCacheSpec(ABC):
    """Describes the cache of one group of layers.

    `layout` is the shape of a page over all ranks together, as the fingerprint and the hand-off state it.
    """

    layout: KvLayout

    def rank_layout(self, place: RankPosition) -> KvLayout:
        """Returns the part of a page that one rank stores, whose `page_bytes` is the page's size there.

        Pipeline parallelism divides a page by layer, and tensor parallelism by KV head.
        """
        return self.layout.of_stage(place.stage, place.stages).per_rank(place.ranks)

    @abstractmethod
    def first_page_to_resume(self, position: int) -> int:
        """Returns the first position whose page is needed to compute the tokens from `position` on."""

    @abstractmethod
    def max_pages(self, num_tokens: int, tokens_in_flight: int) -> int:
        """Returns the most pages that a request holds at once while it computes its first `num_tokens`."""

    @abstractmethod
    def longest_prefix(self, max_length: int, is_cached: Callable[[int], bool]) -> int:
        """Returns the last position up to `max_length` at which the cached pages let a request resume."""

    def held_positions(self, num_tokens: int) -> range:
        """Returns the positions at which a request keeps a page once it has computed `num_tokens`.

        A hand-off sends these pages, apart from those that the decode worker has cached. They are enough to
        recompute the last page, so the same prompt can later be resumed from the prefix cache.
        """
        last = (num_tokens - 1) // self.layout.page_size
        return range(self.first_page_to_resume(last), last + 1)


class FullAttentionSpec(KvCacheSpec):
    """Layers that attend to the whole context, and so keep the keys and values of every token.

    MLA keeps one latent vector and one RoPE key instead. The layout describes them as a single KV head, whose
    "key" and "value" are the two halves of those numbers. A single head cannot be divided, so every
    tensor-parallel rank stores a copy of the whole page.
    """

    def first_page_to_resume(self, position: int) -> int:
        return 0

    def max_pages(self, num_tokens: int, tokens_in_flight: int) -> int:
        return -(-num_tokens // self.layout.page_size)

    def longest_prefix(self, max_length: int, is_cached: Callable[[int], bool]) -> int:
        return next(filterfalse(is_cached, range(max_length)), max_length)


@dataclass(frozen=True)
class SlidingWindowSpec(KvCacheSpec):
    """Layers in which a token attends to the last `window` tokens, itself included."""

    window: int

    def first_page_to_resume(self, position: int) -> int:
        page_size = self.layout.page_size
        return max(0, position * page_size + 1 - self.window) // page_size

    def max_pages(self, num_tokens: int, tokens_in_flight: int) -> int:
        # Both ends of the window lie inside pages, and pages are allocated and freed whole: hence four more.
        in_window = (self.window + tokens_in_flight) // self.layout.page_size + 4
        return min(self.layout.pages_for(num_tokens), in_window)

    def longest_prefix(self, max_length: int, is_cached: Callable[[int], bool]) -> int:
        """Searches backwards for a whole window of cached pages. The pages before it may be missing."""
        length = position = max_length
        while position > self.first_page_to_resume(length):
            position -= 1
            if not is_cached(position):
                length = position
        return length


@dataclass(frozen=True)
class RecurrentStateSpec(KvCacheSpec):
    """Recurrent layers, such as Gated DeltaNet, which keep one state of a fixed size for a whole sequence.

    The state is cut into `num_pages` pages, and a *position* in this group is the index of one of them. Every
    step overwrites those pages, so they are never shared. A prefix can resume only from a *checkpoint*, which
    is a copy of the state after a multiple of `checkpoint_tokens` tokens (see `checkpoints.py`).
    """

    num_pages: int
    checkpoint_tokens: int = 128

    @property
    def checkpoint_interval(self) -> int:
        """The distance in pages of tokens between the points at which a checkpoint may be saved."""
        return self.layout.pages_for(self.checkpoint_tokens)

    def first_page_to_resume(self, position: int) -> int:
        return 0

    def max_pages(self, num_tokens: int, tokens_in_flight: int) -> int:
        """Counts the request's own state, and the state that its first step copies."""
        return 2 * self.num_pages

    def longest_prefix(self, max_length: int, is_cached: Callable[[int], bool]) -> int:
        """Searches backwards. `is_cached` says if there is a checkpoint at the end of a page of tokens."""
        step = self.checkpoint_interval
        return next((n for n in range(max_length // step * step, 0, -step) if is_cached(n - 1)), 0)

    def held_positions(self, num_tokens: int) -> range:
        return range(self.num_pages)


class KvCacheSpecs(tuple[KvCacheSpec, ...]):
    """The specs of a model, indexed by group number. All of them have the same layout."""

    @classmethod
    def from_layout(cls, layout: KvLayout, windows: Iterable[int | None]) -> Self:
        """Makes a group for each of `windows`, in which None means full attention, then the state groups.

        The full-attention groups are numbered first. Group numbers are on the wire and in the names of stored
        pages, so this order must stay.
        """
        full = FullAttentionSpec(layout)
        paged = [SlidingWindowSpec(layout, n) if n else full for n in sorted(windows, key=bool)]
        states = [RecurrentStateSpec(layout, each.state_pages) for each in layout.groups if each.state_pages]
        return cls([*paged, *states])

    @cached_property
    def groups_by_spec(self) -> dict[KvCacheSpec, list[int]]:
        """The group numbers of each distinct spec, so that equal specs are asked only once."""
        return {spec: [group for group, other in enumerate(self) if other == spec] for spec in self}

    @cached_property
    def state(self) -> RecurrentStateSpec | None:
        """The spec that all groups of recurrent layers share, if there are any. Those groups come last."""
        return self[-1] if isinstance(self[-1], RecurrentStateSpec) else None

    @cached_property
    def paged(self) -> "KvCacheSpecs":
        """The leading groups, which are those with a page for every `page_size` tokens."""
        return KvCacheSpecs(spec for spec in self if not isinstance(spec, RecurrentStateSpec))

    @cached_property
    def state_groups(self) -> range:
        return range(len(self.paged), len(self))

    @cached_property
    def num_state_pages(self) -> int:
        """The pages of one request's recurrent state, in all groups together."""
        return self.state.num_pages * len(self.state_groups) if self.state else 0

    def first_pages_to_resume(self, position: int) -> tuple[int, ...]:
        """Returns `first_page_to_resume` for each of the `paged` groups."""
        return tuple(spec.first_page_to_resume(position) for spec in self.paged)

    def num_held_pages(self, num_tokens: int) -> int:
        """Returns the pages that a request keeps in all groups once it has computed `num_tokens`."""
        return sum(len(spec.held_positions(num_tokens)) for spec in self)

    def max_pages(self, num_tokens: int, tokens_in_flight: int) -> int:
        return sum(spec.max_pages(num_tokens, tokens_in_flight) for spec in self)
