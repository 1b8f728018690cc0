"""Which rank sends which heads to which, and the byte ranges that this takes."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ..common.kv_layout import KvLayout
from .transports.interface import Range


class Flow(NamedTuple):
    """The heads that one rank of prefill writes to one rank of decode."""

    source: int
    target: int
    heads: range


def flows_between(layout: KvLayout, sources: int, targets: int) -> list[Flow]:
    """Every target gets each of its heads once. Sources that hold copies of a head share the work."""
    flows = []
    for target in range(targets):

        def holder(head: int, target: int = target) -> int:
            copies = max(1, sources // layout.kv_heads)
            return head * sources // layout.kv_heads + target % copies

        for source, group in groupby(layout.heads_of(target, targets), holder):
            heads = list(group)
            flows.append(Flow(source, target, range(heads[0], heads[-1] + 1)))
    return flows


class PoolShape(NamedTuple):
    """How one rank's pool holds its part of the model's pages."""

    layout: KvLayout
    first_head: int

    @classmethod
    def of(cls, whole: KvLayout, rank: int, ranks: int) -> "PoolShape":
        return cls(whole.per_rank(ranks), whole.heads_of(rank, ranks).start)

    def extent(self, block: range, heads: range) -> tuple[int, int]:
        """As `KvLayout.extent`, for heads numbered as in the whole model."""
        return self.layout.extent(block, range(heads.start - self.first_head, heads.stop - self.first_head))


def part_ranges(
    sources: Sequence[int],
    targets: Sequence[int],
    ours: PoolShape,
    theirs: PoolShape,
    blocks: Sequence[range],
    heads: range,
) -> list[Range]:
    """Some blocks and heads of each page: one range a page where both ranks hold the same heads."""
    within: list[Range] = []
    for block in blocks:
        (source, size), (target, _) = ours.extent(block, heads), theirs.extent(block, heads)
        if within and source - within[-1].source == target - within[-1].target == within[-1].size:
            within[-1] = within[-1]._replace(size=within[-1].size + size)
        else:
            within.append(Range(source, target, size))
    our_bytes, their_bytes = ours.layout.page_bytes, theirs.layout.page_bytes
    if within[0].size == our_bytes == their_bytes:
        return page_ranges(sources, targets, our_bytes)
    return [
        Range(source * our_bytes + part.source, target * their_bytes + part.target, part.size)
        for source, target in zip(sources, targets, strict=True)
        for part in within
    ]


def page_ranges(sources: Sequence[int], targets: Sequence[int], page_bytes: int) -> list[Range]:
    """Pages adjacent on both sides merge, as each range has a cost."""
    starts = [
        index
        for index in range(len(sources))
        if index == 0 or sources[index] - sources[index - 1] != 1 or targets[index] - targets[index - 1] != 1
    ]
    return [
        Range(sources[start] * page_bytes, targets[start] * page_bytes, (end - start) * page_bytes)
        for start, end in pairwise([*starts, len(sources)])
    ]
