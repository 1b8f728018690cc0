"""Maps KV pages between a prefill and a decode worker whose tensor or pipeline parallelism may differ.

`flows_between` decides which prefill rank sends which layers and KV heads to which decode rank, and
`part_ranges` turns a flow's pages into the byte ranges that a transport writes. No staging buffer is needed.
Both work on one KV cache group at a time, because groups may differ in their heads. A draft head's part of a
page is mapped like one more group, which has a single layer.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ..common.distributed.ranks import RankPosition
from ..common.kv_layout import DRAFT_HEAD, KvLayout, adjacent_runs, heads_of, overlap
from .transports.interface import ByteRange


class PoolShape(NamedTuple):
    """The part of one group's pages that a rank's pool holds. Heads keep their numbers in the whole model."""

    layout: KvLayout
    heads: range
    slices: list[range]
    group: int

    @classmethod
    def of(cls, whole: KvLayout, place: RankPosition, group: int = 0) -> "PoolShape":
        layout = whole.of_stage(place.stage, place.stages).per_rank(place.ranks)
        heads = heads_of(whole.shape_of(group).heads, place.rank, place.ranks)
        return cls(layout, heads, layout.slices_of(group), group)

    @property
    def layers(self) -> range:
        return range(self.slices[0].start, self.slices[-1].stop)

    def slice_around(self, layers: range) -> range:
        """Returns the slice, as this rank holds it, in which `layers` start."""
        return next(layer_slice for layer_slice in self.slices if layers.start in layer_slice)

    def extent(self, layers: range, heads: range) -> tuple[int, int]:
        """Returns the byte offset and size within a page. For one head, `layers` may be part of a slice."""
        layer_slice, first = self.slice_around(layers), heads.start - self.heads.start
        offset, size = self.layout.extent(layer_slice, range(first, first + len(heads)), self.group)
        layer_bytes = size // len(layer_slice)
        return offset + (layers.start - layer_slice.start) * layer_bytes, len(layers) * layer_bytes


def pool_shapes(whole: KvLayout, ranks: int, stages: int, group: int = 0) -> list[PoolShape]:
    """Returns the pool shape of each of a worker's ranks."""
    return [PoolShape.of(whole, RankPosition.of(rank, ranks, stages), group) for rank in range(ranks)]


class Flow(NamedTuple):
    """The layers and KV heads that one prefill rank (`source`) writes to one decode rank (`target`)."""

    source: int
    target: int
    layers: range
    heads: range

    def parts_of(self, slices: Sequence[range]) -> list[range]:
        """Returns the layers that this flow carries of each of `slices`, leaving out the empty ones."""
        return [part for layer_slice in slices if (part := overlap(layer_slice, self.layers))]


def flows_between(sources: Sequence[PoolShape], targets: Sequence[PoolShape]) -> list[Flow]:
    """Returns flows that give every target each head of each of its layers exactly once.

    If several sources replicate a head, the targets are spread over them.
    """
    holders: dict[range, dict[int, list[int]]] = {}  # the source ranks, by a stage's layers and by head
    for rank, shape in enumerate(sources):
        for head in shape.heads:
            holders.setdefault(shape.layers, {}).setdefault(head, []).append(rank)
    flows = []
    for target, shape in enumerate(targets):
        for stage, copies in holders.items():
            if layers := overlap(stage, shape.layers):
                senders = {head: copies[head][target % len(copies[head])] for head in shape.heads}
                for source, group in groupby(senders, senders.__getitem__):
                    heads = list(group)
                    flows.append(Flow(source, target, layers, range(heads[0], heads[-1] + 1)))
    return flows


def flows_by_shape(whole: KvLayout, sender: tuple[int, int], receiver: tuple[int, int]) -> list[list[Flow]]:
    """Returns the flows for each of `whole.all_shapes`. Each worker is given as its ranks and its stages."""
    return [
        flows_between(pool_shapes(whole, *sender, group), pool_shapes(whole, *receiver, group))
        for group in whole.shape_indices
    ]


def contents_of_write(whole: KvLayout, group: int, slices: tuple[int, int]) -> list[tuple[int, list[range]]]:
    """Returns what a write of some layer slices of a group carries: indices in `all_shapes`, with slices.

    The draft head runs after the model's last layer, so its KV goes with the last slice.
    """
    contents = [(whole.shape_index(group), whole.layer_slices[slice(*slices)])]
    if DRAFT_HEAD in whole.contents_of(group) and slices[1] == len(whole.layer_slices):
        contents.append((DRAFT_HEAD, whole.slices_of(DRAFT_HEAD)))
    return contents


def part_ranges(
    sources: Sequence[int],
    targets: Sequence[int],
    ours: PoolShape,
    theirs: PoolShape,
    parts: Sequence[range],
    heads: range,
) -> list[ByteRange]:
    """Returns the byte ranges that copy `heads` of the layers in `parts` from source pages to target pages.

    Each of `parts` lies within one slice. If both ranks hold the same layers and heads, a page takes one
    range. A slice in which a pipeline stage ends is laid out differently on the two, and takes one per head.
    The end of a page that the group does not use is never sent.
    """
    in_page: list[ByteRange] = []
    for layers in parts:
        alike = ours.slice_around(layers) == theirs.slice_around(layers) == layers
        for some in [heads] if alike else [range(head, head + 1) for head in heads]:
            (source, size), (target, _) = ours.extent(layers, some), theirs.extent(layers, some)
            if in_page and source - in_page[-1].source == target - in_page[-1].target == in_page[-1].size:
                in_page[-1] = in_page[-1]._replace(size=in_page[-1].size + size)
            else:
                in_page.append(ByteRange(source, target, size))
    our_bytes, their_bytes = ours.layout.page_bytes, theirs.layout.page_bytes
    if in_page[0].size == our_bytes == their_bytes:
        return page_ranges(sources, targets, our_bytes)
    return [
        ByteRange(source * our_bytes + part.source, target * their_bytes + part.target, part.size)
        for source, target in zip(sources, targets, strict=True)
        for part in in_page
    ]


def page_ranges(sources: Sequence[int], targets: Sequence[int], page_bytes: int) -> list[ByteRange]:
    """Returns ranges that copy whole pages. Adjacent pages are merged, as each range has a fixed cost."""
    runs = adjacent_runs(sources, targets)
    return [ByteRange(source * page_bytes, target * page_bytes, n * page_bytes) for source, target, n in runs]
