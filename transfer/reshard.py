"""Which rank sends which layers and heads to which, and the byte ranges that this takes."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ..common.distributed.ranks import Place
from ..common.kv_layout import KvLayout, overlap
from .transports.interface import ByteRange


class PoolShape(NamedTuple):
    """How one rank's pool holds its part of the model's pages. Heads are numbered as in the whole model."""

    layout: KvLayout
    heads: range
    blocks: list[range]

    @classmethod
    def of(cls, whole: KvLayout, place: Place) -> "PoolShape":
        layout = whole.of_stage(place.stage, place.stages).per_rank(place.ranks)
        return cls(layout, whole.heads_of(place.rank, place.ranks), layout.blocks)

    def block_around(self, layers: range) -> range:
        return next(block for block in self.blocks if layers.start in block)

    def extent(self, layers: range, heads: range) -> tuple[int, int]:
        """As `KvLayout.extent`. For one head, `layers` may be a part of a block."""
        block, first = self.block_around(layers), heads.start - self.heads.start
        offset, size = self.layout.extent(block, range(first, first + len(heads)))
        layer_bytes = size // len(block)
        return offset + (layers.start - block.start) * layer_bytes, len(layers) * layer_bytes


def pool_shapes(whole: KvLayout, ranks: int, stages: int) -> list[PoolShape]:
    """Of a worker, by rank."""
    return [PoolShape.of(whole, Place.of(rank, ranks, stages)) for rank in range(ranks)]


class Flow(NamedTuple):
    """What one rank of prefill writes to one rank of decode."""

    source: int
    target: int
    layers: range
    heads: range

    def parts_of(self, blocks: Sequence[range]) -> list[range]:
        return [part for block in blocks if (part := overlap(block, self.layers))]


def flows_between(sources: Sequence[PoolShape], targets: Sequence[PoolShape]) -> list[Flow]:
    """Every target gets each head of each of its layers once. Sources that hold copies share the work."""
    holders: dict[range, dict[int, list[int]]] = {}  # by stage and head
    for rank, shape in enumerate(sources):
        for head in shape.heads:
            holders.setdefault(shape.layout.held_layers, {}).setdefault(head, []).append(rank)
    flows = []
    for target, shape in enumerate(targets):
        for stage, copies in holders.items():
            if layers := overlap(stage, shape.layout.held_layers):
                senders = {head: copies[head][target % len(copies[head])] for head in shape.heads}
                for source, group in groupby(senders, senders.__getitem__):
                    heads = list(group)
                    flows.append(Flow(source, target, layers, range(heads[0], heads[-1] + 1)))
    return flows


def part_ranges(
    sources: Sequence[int],
    targets: Sequence[int],
    ours: PoolShape,
    theirs: PoolShape,
    parts: Sequence[range],
    heads: range,
) -> list[ByteRange]:
    """Some heads of some parts of blocks of each page: one range a page where both ranks hold the same.

    A block that the two hold differently, since a stage ends within it, takes a range for each head.
    """
    within: list[ByteRange] = []
    for layers in parts:
        alike = ours.block_around(layers) == theirs.block_around(layers) == layers
        for some in [heads] if alike else [range(head, head + 1) for head in heads]:
            (source, size), (target, _) = ours.extent(layers, some), theirs.extent(layers, some)
            if within and source - within[-1].source == target - within[-1].target == within[-1].size:
                within[-1] = within[-1]._replace(size=within[-1].size + size)
            else:
                within.append(ByteRange(source, target, size))
    our_bytes, their_bytes = ours.layout.page_bytes, theirs.layout.page_bytes
    if within[0].size == our_bytes == their_bytes:
        return page_ranges(sources, targets, our_bytes)
    return [
        ByteRange(source * our_bytes + part.source, target * their_bytes + part.target, part.size)
        for source, target in zip(sources, targets, strict=True)
        for part in within
    ]


def page_ranges(sources: Sequence[int], targets: Sequence[int], page_bytes: int) -> list[ByteRange]:
    """Pages adjacent on both sides merge, as each range has a cost."""
    starts = [
        index
        for index in range(len(sources))
        if index == 0 or sources[index] - sources[index - 1] != 1 or targets[index] - targets[index - 1] != 1
    ]
    return [
        ByteRange(sources[start] * page_bytes, targets[start] * page_bytes, (end - start) * page_bytes)
        for start, end in pairwise([*starts, len(sources)])
    ]
