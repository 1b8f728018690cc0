"""The general MHA and GQA back end, in plain Triton, for whatever `hopper_backend.py` does not take.

That is every other GPU, float32, the interpreter, and unusual head shapes on Hopper. It chooses the kernels'
launch parameters, builds the tables of `metadata.py`, and launches `rope.py`, `decode.py` and `prefill.py`.
"""

from torch import Tensor

from ....common.errors import SetupError
from ..launch import new_rows, power_of_two
from . import decode, metadata, prefill
from .interface import ForwardBatch, Ints, MhaBackend, MhaHeadShape, Rope, Sequences, TableShape
from .metadata import KernelConfig
from .rope import rope_and_store
from .shape import layer_shape

_MAX_HEAD_SIZE = 512


def check_head_size(spec: MhaHeadShape) -> None:
    """Refuses a head size that no GPU kernel takes."""
    if spec.head_size % 16 or spec.head_size > _MAX_HEAD_SIZE:
        raise SetupError(
            f"on a GPU head_dim must be a multiple of 16 up to {_MAX_HEAD_SIZE}, "
            f"not {spec.head_size}; use --device cpu"
        )


class TritonMhaBackend(MhaBackend):
    """The `MhaBackend` of any GPU. Unless `is_tuned`, its blocks are small enough for any shared memory."""

    def __init__(self, num_sms: int, is_tuned: bool, spec: MhaHeadShape) -> None:
        check_head_size(spec)
        self._spec, self._target_splits = spec, max(1, 4 * num_sms // spec.num_kv_heads)
        group, size = spec.num_heads // spec.num_kv_heads, power_of_two(spec.head_size)
        min_rows = power_of_two(group)  # a tile holds at least one token
        if is_tuned and size <= 128:
            self._decode, self._prefill = KernelConfig(64, 4, 2), KernelConfig(128, 8, 3, max(128, min_rows))
        elif is_tuned and size == 256:  # each large head gets the largest tile that fits
            self._decode, self._prefill = KernelConfig(32, 4, 3), KernelConfig(32, 8, 3, max(128, min_rows))
        elif is_tuned:  # with 64 rows Triton would choose WGMMA, whose accumulator of 512 columns spills
            self._decode, self._prefill = KernelConfig(16, 4, 3), KernelConfig(32, 8, 3, max(32, min_rows))
        elif size == 512:
            self._decode, self._prefill = KernelConfig(16, 4, 2), KernelConfig(16, 4, 2, max(16, min_rows))
        else:
            self._decode, self._prefill = KernelConfig(32, 4, 2), KernelConfig(32, 4, 2, max(32, min_rows))
        self._tile_tokens = self._prefill.block_rows // group
        # A decode program's results take at most 64 registers a thread, or half that beside float32 operands.
        self._max_decode_queries = min(64, (8192 if is_tuned else 4096) // size)

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        """Returns the step's KV splits, split reductions and prefill tiles."""
        decodes, tiles = metadata.separate_prefills(sequences, self._tile_tokens)
        if not len(decodes.rows):
            return metadata.NO_SPLITS, metadata.NO_SPLITS, tiles
        groups = metadata.query_groups(decodes, self._decode_tokens(sequences.max_decode_len))
        splits = metadata.build_kv_splits(groups, self._decode.block_keys, self._target_splits)
        return splits, metadata.build_split_reductions(splits), tiles

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        tokens = self._decode_tokens(max_decode_len)
        groups = metadata.max_query_groups(num_tokens, num_decodes, max_decode_len, tokens)
        return [
            (metadata.max_splits(groups, self._target_splits), metadata.SPLIT_COLUMNS),
            (min(groups, self._target_splits), metadata.SPLIT_COLUMNS),
            metadata.max_tiles(num_tokens, num_prefills, self._tile_tokens),
        ]

    def _decode_tokens(self, max_decode_len: int) -> int:
        group = self._spec.num_heads // self._spec.num_kv_heads
        return metadata.tokens_per_program(max_decode_len, group, self._max_decode_queries)

    def rope_and_store(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None
    ) -> None:
        rope_and_store(qkv, kv, batch, rope, kv_scales, layer_shape(self._spec, kv, None))

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (splits, reductions, tiles), shape = (
            batch.attention_metadata[self],
            layer_shape(self._spec, kv, window),
        )
        out = new_rows(qkv, len(qkv), self._spec.num_heads * shape.head_size)
        if len(splits):
            tokens, tensors = self._decode_tokens(batch.sequences.max_decode_len), (qkv, kv, kv_scales, sinks)
            decode.attend(*tensors, out, batch, splits, reductions, shape, tokens, self._decode)
        if len(tiles):
            tables = batch.page_table, tiles, self._spec.last_visible(batch)
            prefill.attend(qkv, kv, kv_scales, sinks, out, *tables, shape, self._prefill)
        return out
