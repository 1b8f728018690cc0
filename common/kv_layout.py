"""The byte layout of a KV page, and the fingerprint that two workers must share to exchange pages.

Both structs are on the wire and are hashed into the names of stored pages, so their fields must not change.
The engine builds its cache specs (`engine/kv_cache/specs.py`) on the layout, and `transfer/` computes the
byte ranges of a hand-off from it.
"""

from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise
from typing import Literal

import msgspec

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_MAX_LAYER_SLICES = 4


def _split_layers(layers: int, parts: int) -> list[range]:
    """Splits the layers evenly, longest part first. So two or four stages end exactly where slices do."""
    return [range(*ends) for ends in pairwise(-(-layers * n // parts) for n in range(parts + 1))]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def adjacent_runs(sources: Sequence[int], targets: Sequence[int]) -> list[tuple[int, int, int]]:
    """Merges page copies that are adjacent on both sides, into (first source, first target, count)."""
    starts = [
        index
        for index in range(len(sources))
        if index == 0 or sources[index] - sources[index - 1] != 1 or targets[index] - targets[index - 1] != 1
    ]
    return [(sources[start], targets[start], end - start) for start, end in pairwise([*starts, len(sources)])]


class KvLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The shape of a page. A page holds every layer, so it is one contiguous range of bytes in the pool.

    The layers are divided into at most four *layer slices*. Within a page the order is: slice, KV head,
    layer, key or value, token, feature. So the heads that another rank needs, or the layers that a forward
    pass has finished, take one range in each slice.

    A pipeline stage holds only its own layers, so its first and last slices may be cut short. Layers keep
    their numbers in the whole model. If a model has several layer groups, a page belongs to one of them, and
    `layers` counts only the layers of one group.
    """

    layers: int
    kv_heads: int
    page_size: int
    head_size: int
    dtype: str  # of the model, and of the cache too unless `kv_cache_dtype` is FP8
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    stage: tuple[int, int] | None = None  # a pipeline stage's first layer, and the one after its last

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
        return len(self.held_layers) * self.kv_heads * self._head_bytes

    @property
    def _head_bytes(self) -> int:
        return 2 * self.page_size * self.head_size * (1 if self.is_fp8 else _ITEM_BYTES[self.dtype])

    def extent(self, layer_slice: range, heads: range) -> tuple[int, int]:
        """Returns the byte offset and size, within a page, of some heads of one of the `layer_slices`."""
        before = (layer_slice.start - self.held_layers.start) * self.kv_heads + heads.start * len(layer_slice)
        return before * self._head_bytes, len(heads) * len(layer_slice) * self._head_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def divides_among(self, ranks: int) -> bool:
        """Whether the KV heads can be divided, or replicated, evenly over so many tensor-parallel ranks."""
        return self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0

    def heads_of(self, rank: int, ranks: int) -> range:
        """Returns a rank's KV heads. If ranks outnumber the heads, neighbouring ranks replicate a head."""
        first = rank * self.kv_heads // ranks
        return range(first, first + max(1, self.kv_heads // ranks))

    def per_rank(self, ranks: int) -> "KvLayout":
        """Returns the layout on one of so many tensor-parallel ranks."""
        return msgspec.structs.replace(self, kv_heads=len(self.heads_of(0, ranks)))

    def of_stage(self, stage: int, stages: int) -> "KvLayout":
        """Returns the layout on one pipeline stage."""
        layers = _split_layers(self.layers, stages)[stage]
        return msgspec.structs.replace(self, stage=(layers.start, layers.stop)) if stages > 1 else self


class Fingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies what a page's bytes mean. Workers exchange and share pages only if theirs are equal."""

    config: str  # a digest of the model's configuration
    weights: str  # a digest of its weights
    layout: KvLayout
    quantization: str | None = None

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def parts(self) -> dict[str, object]:
        """Returns the fields as one flat table, so that a mismatch can name the one that differs."""
        model = {"config": self.config, "weights": self.weights, "quantization": self.quantization or "none"}
        return {**model, **msgspec.structs.asdict(self.layout)}
