"""The MHA and GQA back end of 16-bit models on Hopper.

`triton_backend.py` chooses it for the head shapes that `supports` accepts. It launches `hopper_decode.py` and
`hopper_prefill.py`. Its four tables are int32, and a row of zeros is padding:

- `splits` has a row for each KV split of a decode token: the token, its first split, its number of splits,
  its page-table row, its position, and the number of its request's tokens that earlier steps have cached.
- `previous` has an entry for each token. With speculation, a request has several decode tokens in one step,
  and a draft token's entry is the index of the token before it.
- `arrivals` is zeros, [splits, KV heads]. The decode kernel counts a context's finished splits there, so that
  the last one to finish can merge them.
- `prefill_tiles` is described in `metadata.py`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface import Kernels
from ..launch import new_rows, power_of_two
from . import metadata
from .decode import reduce_splits
from .hopper_decode import _hopper_decode_attention
from .hopper_prefill import _hopper_prefill_attention
from .interface import ForwardBatch, Ints, MhaBackend, MhaHeadShape, Rope, Sequences, TableShape
from .rope import rope_and_store
from .shape import LayerShape, layer_shape

_SPLIT_COLUMNS = 6  # the decode kernel's source repeats this number
_TILE_ROWS = 128  # a prefill tile's tokens times the query heads that share a KV head
_BLOCK_KEYS = 64  # the keys that a decode program with four warps reads in one iteration
_NO_DECODES = np.zeros((0, _SPLIT_COLUMNS), np.int32), np.zeros(0, np.int32), np.zeros((0, 1), np.int32)


class _DecodeConfig(NamedTuple):
    """The launch parameters of the decode kernel."""

    warps: int
    stages: int
    max_registers: int | None
    merges_splits: bool = True  # otherwise a second kernel merges_splits the splits


def supports(spec: MhaHeadShape) -> bool:
    """Whether these kernels take the head shape. Other shapes go to `backend.py`.

    A head must fill a 128-byte row of WGMMA's swizzled layout, and the results of all the query heads that
    share a KV head must fit one warp's registers.
    """
    size, group = power_of_two(spec.head_size), power_of_two(spec.num_heads // spec.num_kv_heads)
    return spec.head_size % 16 == 0 and 64 <= size <= 256 and size * group <= 4096


class HopperMhaBackend(MhaBackend):
    """The `MhaBackend` of Hopper. In a step without prefill, a layer's attention is one launch."""

    def __init__(self, kernels: Kernels, spec: MhaHeadShape) -> None:
        self._kernels, self._spec = kernels, spec
        group = spec.num_heads // spec.num_kv_heads
        self._padded_group, self._tile_tokens = max(8, power_of_two(group)), _TILE_ROWS // group
        # `per_sm` programs of four warps and three stages fit an SM's shared memory. Its registers hold four
        # programs at 128 registers a thread, or two if a KV head has over 8 query heads and so needs more.
        key_bytes = power_of_two(spec.head_size) * (1 if spec.has_fp8_cache else 2)
        per_sm = min(512 // key_bytes, 4 if self._padded_group == 8 else 2)
        self._max_splits = max(1, per_sm * kernels.num_sms // spec.num_kv_heads)  # these all run at once
        self._large_batch = _DecodeConfig(4, 3, 128 if per_sm == 4 else None)
        # Merging splits costs about 2 us. So a small batch fills the SMs with programs of eight warps, which
        # need half as many splits. A batch is small if all of those programs run at once.
        self._small_batch, self._max_small_batch = (
            self._large_batch._replace(warps=8),
            self._max_splits // 2 if per_sm > 1 else 0,
        )
        # A single token runs between GEMVs, which slow down by a tenth if a kernel's shared memory has left
        # little L1. Its many splits also merge faster on many SMs than in one program.
        self._one_token = _DecodeConfig(4, 1, None, merges_splits=False)
        # On a pdmux partition the SMs are the limit, not the memory. An SM holds three times as many programs
        # of two warps and two stages, which shortens the whole step by a tenth. That was measured only for
        # 16-bit heads of 128, so other shapes keep the usual parameters.
        self._total_sms = kernels.num_sms
        is_measured = key_bytes == 256 and self._padded_group == 8 and not spec.has_fp8_cache
        self._on_partition = _DecodeConfig(2, 2, None) if is_measured else self._large_batch

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints, Ints]:
        decodes, tiles = metadata.separate_prefills(sequences, self._tile_tokens)
        if not len(decodes.rows):
            return *_NO_DECODES, tiles
        previous, num_cached = _link_draft_tokens(decodes)
        order = np.argsort(-decodes.context_lens)
        tokens, rows, positions, num_cached = np.array((*decodes, num_cached), np.int32)[[0, 1, 2, 4]][
            :, order
        ]
        target = self._max_small_batch if 1 < len(order) <= self._max_small_batch else self._max_splits
        counts = metadata.count_splits(positions // _BLOCK_KEYS + 1, target)
        columns = tokens, counts.cumsum() - counts, counts, rows, positions, num_cached
        splits = np.array(columns, np.int32).T.repeat(counts, 0)
        return splits, previous, np.zeros((len(splits), self._spec.num_kv_heads), np.int32), tiles

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        num_splits = metadata.max_splits(num_tokens, num_decodes, self._max_splits)
        tiles = metadata.max_tiles(num_tokens, num_prefills, self._tile_tokens)
        return [(num_splits, _SPLIT_COLUMNS), (num_tokens,), (num_splits, self._spec.num_kv_heads), tiles]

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
        return self.store_and_attend(qkv, kv, batch, None, kv_scales, window, sinks)

    def store_and_attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        rope: Rope | None,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Implements `MhaBackend.store_and_attend`, or without `rope`, `attend`."""
        *decode_tables, tiles = batch.attention_metadata[self]
        shape = layer_shape(self._spec, kv, window)
        out = new_rows(qkv, qkv.shape[0], self._spec.num_heads * shape.head_size)
        arguments = qkv, kv, kv_scales, sinks, out, batch.page_table, batch.page_table.stride(0)
        if rope is not None and tiles.shape[0]:
            self.rope_and_store(qkv, kv, batch, rope, kv_scales)
            rope = None
        if decode_tables[0].shape[0]:
            # Only a decode graph, whose `sequences` are empty, gets launch parameters for its batch size. The
            # warm-up compiles those variants when it captures the graphs, and would miss them in eager steps.
            is_decode_graph = rope is not None and not len(batch.sequences.rows)
            config = self._decode_config(qkv.shape[0], shape) if is_decode_graph else self._large_batch
            self._decode(arguments, out, decode_tables, rope, shape, config)
        if tiles.shape[0]:
            self._prefill(arguments, tiles, self._spec.last_visible(batch), shape)
        return out

    def _decode_config(self, num_tokens: int, shape: LayerShape) -> _DecodeConfig:
        if num_tokens == 1:  # the kernel does not split a narrow window, which leaves nothing to merge
            return self._one_token._replace(merges_splits=shape.has_narrow_window)
        if num_tokens <= self._max_small_batch:
            return self._small_batch
        return self._on_partition if self._kernels.num_sms < self._total_sms else self._large_batch

    def _decode(
        self,
        arguments: tuple[object, ...],
        out: Tensor,
        tables: list[Tensor],
        rope: Rope | None,
        shape: LayerShape,
        config: _DecodeConfig,
    ) -> None:
        num_splits, heads = tables[0].shape[0], self._spec.num_heads
        partials = out.new_empty(num_splits, heads, shape.head_size, dtype=torch.float32)
        rotation: tuple[object, ...] = (None,) * 6
        if rope is not None:
            eps = None if rope.query_norm is None else rope.eps
            rotation = *rope[:3], eps, rope.value_norm, rope.cos_sin.shape[1]
        lse = partials.new_empty(num_splits, heads)
        _hopper_decode_attention[(num_splits * shape.kv_heads,)](
            *(*arguments, *tables, partials, lse, *rotation),
            *(shape, self._padded_group, config.stages, config.merges_splits),
            num_warps=config.warps,
            maxnreg=config.max_registers,
            launch_pdl=True,
        )
        if not config.merges_splits:
            # The step has one token, and its first row of `splits` has the columns of `split_reductions`.
            reduce_splits(out, tables[0][:1], partials, lse)

    def _prefill(
        self, arguments: tuple[object, ...], tiles: Tensor, last_visible: Tensor | None, shape: LayerShape
    ) -> None:
        jobs, size = tiles.shape[0] * shape.kv_heads, shape.padded_size
        # Blocks of 128 keys are the fastest, but with heads of 256 they do not fit, and a narrow window would
        # hide most of them.
        keys = 64 if size > 128 or shape.has_narrow_window else 128
        # The keys and values get 128 KiB of shared memory, and the queries 64 KiB.
        kv_stages, query_stages = min(4, 2**15 // (keys * size)), 2 if size <= 128 else 1
        # Ping-pong gains 3% with heads of 128, where a block's softmax and its GEMMs take about as long.
        pingpong = size == 128
        _hopper_prefill_attention[(min(jobs, self._kernels.num_sms),)](
            *(*arguments, tiles, jobs, last_visible, shape, keys, kv_stages, query_stages, pingpong),
            maxnreg=168,  # a third of the SM's registers for each warpgroup, which they then share out
            launch_pdl=True,
        )


def _link_draft_tokens(decodes: Sequences) -> tuple[Ints, Ints]:
    """Returns `previous`, and for each span the position of its request's first token in this step."""
    tokens, rows, positions, _ = decodes
    previous, row_list = np.zeros(tokens[-1] + 1, np.int32), rows.tolist()
    if len(set(row_list)) == len(row_list):
        return previous, positions
    num_cached, spans = positions.copy(), {}
    for span, (row, position) in enumerate(zip(row_list, positions.tolist(), strict=True)):
        spans[row, position] = span
        if (before := spans.get((row, position - 1))) is not None:
            previous[tokens[span]], num_cached[span] = tokens[before], num_cached[before]
    return previous, num_cached
