"""The byte layout of a KV page, and the fingerprint that two workers must share to exchange pages.

The structs are on the wire and are hashed into the names of stored pages, so their fields must not change.
The engine builds its cache specs (`engine/kv_cache/specs.py`) on the layout, and `transfer/` computes the
byte ranges of a hand-off from it.
"""

import math
from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise
from typing import Literal

import msgspec
from msgspec.structs import replace

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_MAX_LAYER_SLICES = 4
DRAFT_HEAD = -1  # in place of a group's number, it selects the draft head's part of group 0's pages


def _split_layers(layers: int, parts: int) -> list[range]:
    """Splits the layers evenly, longest part first. So two or four stages end exactly where slices do."""
    return [range(*ends) for ends in pairwise(-(-layers * n // parts) for n in range(parts + 1))]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def heads_of(heads: int, rank: int, ranks: int) -> range:
    """Returns a rank's share of `heads`. If ranks outnumber them, neighbouring ranks replicate a head."""
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


def adjacent_runs(sources: Sequence[int], targets: Sequence[int]) -> list[tuple[int, int, int]]:
    """Merges page copies that are adjacent on both sides, into (first source, first target, count)."""
    starts = [
        index
        for index in range(len(sources))
        if index == 0 or sources[index] - sources[index - 1] != 1 or targets[index] - targets[index - 1] != 1
    ]
    return [(sources[start], targets[start], end - start) for start, end in pairwise([*starts, len(sources)])]


class GroupShape(msgspec.Struct, frozen=True):
    """What one layer of a KV cache group keeps in a page. Tensor parallelism divides it by head."""

    heads: int
    head_bytes: int
    state_pages: int = 0  # the number of pages into which a recurrent state is cut, or 0 for attention


class KvLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The shape of a page. A page holds every layer, so it is one contiguous range of bytes in the pool.

    The layers are divided into at most four *layer slices*. Within a page the order is: slice, KV head,
    layer, key or value, token, feature. So the heads that another rank needs, or the layers that a forward
    pass has finished, take one range in each slice.

    A pipeline stage holds only its own layers, so its first and last slices may be cut short. Layers keep
    their numbers in the whole model. If a model has several layer groups, a page belongs to one of them, and
    `layers` counts only the layers of one group.

    Groups may differ in their heads, as Gemma 4's do, or hold recurrent state. `groups` then gives the shape
    of each. All pages on a rank have the size that its largest group needs, and a smaller group uses only the
    start of a page.

    The one layer of an MTP or EAGLE-3 head follows the model's layers in the pages of group 0, ordered by
    KV head too. So it adds one layer to the size of a page, and needs no page table of its own.
    """

    layers: int
    kv_heads: int
    page_size: int
    head_size: int
    dtype: str  # of the model, and of the cache too unless `kv_cache_dtype` is FP8
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    stage: tuple[int, int] | None = None  # a pipeline stage's first layer, and the one after its last
    groups: tuple[GroupShape, ...] = ()  # empty if every group has `kv_heads` heads of `head_size`
    draft_head: GroupShape | None = None  # a layout that has one is never divided into pipeline stages

    @property
    def is_fp8(self) -> bool:
        return self.kv_cache_dtype == "fp8_e4m3"

    @property
    def held_layers(self) -> range:
        return range(*self.stage) if self.stage else range(self.layers)

    @property
    def model_layer_slices(self) -> list[range]:
        """The layers of each slice of the whole model."""
        return _split_layers(self.layers, min(_MAX_LAYER_SLICES, self.layers))

    @property
    def layer_slices(self) -> list[range]:
        """The layers of each slice that this pipeline stage holds."""
        return [
            held
            for layer_slice in self.model_layer_slices
            if (held := overlap(layer_slice, self.held_layers))
        ]

    @property
    def page_bytes(self) -> int:
        """The size of a page. It is a whole number of each attention group's heads, as the kernels assume."""
        unit = math.lcm(*(shape.head_bytes for shape in self.all_shapes if not shape.state_pages))
        size = max(self.used_bytes(group, ranks=1) for group in range(len(self.shapes)))
        return -(-size // unit) * unit

    @property
    def shapes(self) -> tuple[GroupShape, ...]:
        """The shape of each group, or the one shape that all groups have."""
        return self.groups or (self.attention_shape(self.kv_heads, self.head_size),)

    @property
    def all_shapes(self) -> tuple[GroupShape, ...]:
        """`shapes`, and then the draft head's if there is one, so that `DRAFT_HEAD` is its index."""
        return (*self.shapes, self.draft_head) if self.draft_head else self.shapes

    @property
    def shape_indices(self) -> list[int]:
        """The index of each of `all_shapes`, which is also a group that has this shape."""
        return [*range(len(self.shapes)), *([DRAFT_HEAD] if self.draft_head else [])]

    def attention_shape(self, kv_heads: int, head_size: int) -> GroupShape:
        """Returns the shape of a group that stores keys and values with this page size and data type."""
        item_bytes = 1 if self.is_fp8 else ITEM_BYTES[self.dtype]
        return GroupShape(kv_heads, 2 * self.page_size * head_size * item_bytes)

    def shape_index(self, group: int) -> int:
        """Returns the index in `all_shapes` of a group's shape."""
        return group if self.groups or group == DRAFT_HEAD else 0

    def shape_of(self, group: int) -> GroupShape:
        return self.all_shapes[self.shape_index(group)]

    def slices_of(self, group: int) -> list[range]:
        """Returns the `layer_slices` of a group. The draft head has one slice of one layer."""
        return [range(1)] if group == DRAFT_HEAD else self.layer_slices

    def contents_of(self, group: int) -> list[int]:
        """Returns the indices in `all_shapes` of what one of a group's pages holds."""
        return [0, DRAFT_HEAD] if self.draft_head and group == 0 else [self.shape_index(group)]

    def extent(self, layer_slice: range, heads: range, group: int = 0) -> tuple[int, int]:
        """Returns the byte offset and size, within a page, of some heads of one of the `layer_slices`."""
        shape = self.shape_of(group)
        if group == DRAFT_HEAD:
            start = len(self.held_layers) * self.layer_bytes(0, ranks=1)
            return start + heads.start * shape.head_bytes, len(heads) * shape.head_bytes
        before = (layer_slice.start - self.held_layers.start) * shape.heads + heads.start * len(layer_slice)
        return before * shape.head_bytes, len(heads) * len(layer_slice) * shape.head_bytes

    def used_bytes(self, group: int, ranks: int) -> int:
        """Returns the bytes that a group uses of one page, summed over so many tensor-parallel ranks."""
        size = len(self.held_layers) * self.layer_bytes(group, ranks)
        return size + self.layer_bytes(DRAFT_HEAD, ranks) if self.draft_head and group == 0 else size

    def layer_bytes(self, group: int, ranks: int) -> int:
        """Returns the bytes of one layer of a group in a page, summed over so many tensor-parallel ranks."""
        shape = self.shape_of(group)
        return max(shape.heads, ranks) * shape.head_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def divides_among(self, ranks: int) -> bool:
        """Whether every group's heads can be divided, or replicated, evenly over so many ranks."""
        return all(shape.heads % ranks == 0 or ranks % shape.heads == 0 for shape in self.all_shapes)

    def describe_heads(self) -> str:
        """Lists the distinct numbers of heads for an error, such as "2 KV heads and 16 state heads"."""
        counts = (f"{shape.heads} {'state' if shape.state_pages else 'KV'} heads" for shape in self.shapes)
        of_head = [f"its draft head's {self.draft_head.heads} KV heads"] if self.draft_head else []
        return " and ".join([*dict.fromkeys(counts), *of_head])

    def per_rank(self, ranks: int) -> "KvLayout":
        """Returns the layout on one of so many tensor-parallel ranks."""

        def divided(shape: GroupShape) -> GroupShape:
            return replace(shape, heads=max(1, shape.heads // ranks))

        groups, head = tuple(map(divided, self.groups)), self.draft_head and divided(self.draft_head)
        return replace(self, kv_heads=max(1, self.kv_heads // ranks), groups=groups, draft_head=head)

    def of_stage(self, stage: int, stages: int) -> "KvLayout":
        """Returns the layout on one pipeline stage."""
        layers = _split_layers(self.layers, stages)[stage]
        return replace(self, stage=(layers.start, layers.stop)) if stages > 1 else self


class Fingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies what a page's bytes mean. Workers exchange and share pages only if theirs are equal."""

    config: str  # a digest of the model's configuration
    weights: str  # a digest of its weights
    layout: KvLayout
    quantization: str | None = None
    # With --enable-deterministic-inference: the device, the TP size and whatever else decides a page's bits.
    deterministic: str | None = None
    draft_head: str | None = None  # the kind of the head whose KV the pages hold, with a digest of it

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def parts(self) -> dict[str, object]:
        """Returns the fields as one flat table, so that a mismatch can name the one that differs."""
        model = {"config": self.config, "weights": self.weights, "quantization": self.quantization or "none"}
        model["--enable-deterministic-inference"] = (
            f"on ({self.deterministic})" if self.deterministic else "off"
        )
        model["the draft head (--speculative-algorithm)"] = self.draft_head or "none"
        layout = msgspec.structs.asdict(self.layout)
        del layout["draft_head"]  # The head's shape follows from the head.
        return {**model, **layout}
