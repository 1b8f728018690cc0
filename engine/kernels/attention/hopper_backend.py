"""The MHA and GQA back end of 16-bit models on Hopper.

`triton_backend.py` chooses it for the head shapes that `supports` accepts. It launches `hopper_decode.py` and
`hopper_prefill.py`. Three of its four tables are described in `metadata.py`. The other, `arrivals`, is zeros,
[splits, KV heads]. The decode kernel counts a context's finished splits there, so that the last one to finish
can merge them.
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
from .widened_cache import widen_contexts

_TILE_ROWS = 128  # a prefill tile's tokens times the query heads that share a KV head
_BLOCK_KEYS = 64  # the keys that a decode program with four warps reads in one iteration
_MAX_QUERIES = 64  # of a decode program: its tokens times the query heads that share a KV head
_MAX_MERGED_SPLITS = 8  # of a speculative span; with more, a second kernel merges them faster
_NO_DECODES = metadata.NO_SPLITS, metadata.NO_SPLITS, np.zeros((0, 1), np.int32)


class _DecodeConfig(NamedTuple):
    """The launch parameters of the decode kernel."""

    warps: int
    stages: int
    max_registers: int | None
    merges_splits: bool = True  # otherwise a second kernel merges the splits
    sharing: int = 1  # the warps that read the same keys, and divide the queries
    tokens: int = 1  # the most in a query group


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
        self._group, self._tile_tokens, padded_group = group, _TILE_ROWS // group, max(8, power_of_two(group))
        # `per_sm` programs of four warps and three stages fit an SM's shared memory. Its registers hold four
        # programs at 128 registers a thread, or two if a KV head has over 8 query heads and so needs more.
        key_bytes = power_of_two(spec.head_size) * (1 if spec.has_fp8_cache else 2)
        per_sm = min(512 // key_bytes, 4 if padded_group == 8 else 2)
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
        is_measured = key_bytes == 256 and padded_group == 8 and not spec.has_fp8_cache
        self._on_partition = _DecodeConfig(2, 2, None) if is_measured else self._large_batch

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints, Ints]:
        decodes, tiles = metadata.separate_prefills(sequences, self._tile_tokens)
        if not len(decodes.rows):
            return *_NO_DECODES, tiles
        if sequences.max_decode_len > 1:
            config, target = self._verification(sequences.max_decode_len)
            groups = metadata.query_groups(decodes, config.tokens)
            splits = metadata.build_kv_splits(groups, _BLOCK_KEYS, target)
            reductions = metadata.build_split_reductions(splits)
        else:
            is_small = 1 < len(decodes.rows) <= self._max_small_batch
            target = self._max_small_batch if is_small else self._max_splits
            splits = metadata.build_kv_splits(metadata.query_groups(decodes, 1), _BLOCK_KEYS, target)
            reductions = metadata.NO_SPLITS
        return splits, reductions, np.zeros((len(splits), self._spec.num_kv_heads), np.int32), tiles

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        groups, target, reductions = num_decodes, self._max_splits, 0
        if max_decode_len > 1:
            config, target = self._verification(max_decode_len)
            groups = metadata.max_query_groups(num_tokens, num_decodes, max_decode_len, config.tokens)
            reductions = min(groups, target)
        splits, columns = metadata.max_splits(groups, target), metadata.SPLIT_COLUMNS
        tiles = metadata.max_tiles(num_tokens, num_prefills, self._tile_tokens)
        return [(splits, columns), (reductions, columns), (splits, self._spec.num_kv_heads), tiles]

    def _verification(self, max_decode_len: int) -> tuple[_DecodeConfig, int]:
        """Returns the launch parameters for spans of several tokens, and how many splits fill the GPU.

        A warp is fastest with up to 2,048 features of queries, as 16 heads of 128 have, so up to four warps
        share each run of keys. An SM holds two programs of four warps, if their stages fit its shared memory.
        """
        size = power_of_two(self._spec.head_size)
        # The kernel for one token would miss its span's earlier keys, so a program takes at least two.
        max_queries = max(_MAX_QUERIES, 2 * self._group)
        tokens = metadata.tokens_per_program(max_decode_len, self._group, max_queries)
        sharing = min(4, max(1, power_of_two(tokens * self._group) * size // 2048))
        warps = max(4, 2 * sharing)
        per_sm = 2 if warps == 4 and size // sharing <= 128 else 1
        config = _DecodeConfig(warps, 3, None, True, sharing, tokens)
        return config, max(1, per_sm * self._total_sms // self._spec.num_kv_heads)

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
        splits, *_, tiles = batch.attention_metadata[self]
        shape = layer_shape(self._spec, kv, window)
        out = new_rows(qkv, qkv.shape[0], self._spec.num_heads * shape.head_size)
        arguments = qkv, kv, kv_scales, sinks, out, batch.page_table, batch.page_table.stride(0)
        if rope is not None and tiles.shape[0]:
            self.rope_and_store(qkv, kv, batch, rope, kv_scales)
            rope = None
        if splits.shape[0]:
            # Only a decode graph, whose `sequences` are empty, gets launch parameters for its batch size. The
            # warm-up compiles those variants when it captures the graphs, and would miss them in eager steps.
            is_decode_graph = rope is not None and not len(batch.sequences.rows)
            config = self._decode_config(qkv.shape[0], batch.sequences.max_decode_len, shape, is_decode_graph)
            self._decode(arguments, out, batch, rope, shape, config)
        if tiles.shape[0]:
            if kv_scales is not None and (widened := widen_contexts(kv, batch, window)):
                kv, page_table = widened
                shape = layer_shape(self._spec, kv, window)
                arguments = qkv, kv, kv_scales, sinks, out, page_table, page_table.stride(0)
            self._prefill(arguments, tiles, self._spec.last_visible(batch), shape)
        return out

    def _decode_config(
        self, num_tokens: int, max_decode_len: int, shape: LayerShape, is_decode_graph: bool
    ) -> _DecodeConfig:
        if max_decode_len > 1:
            config, target = self._verification(max_decode_len)
            has_many_splits = is_decode_graph and target * max_decode_len > _MAX_MERGED_SPLITS * num_tokens
            return config._replace(merges_splits=shape.has_narrow_window or not has_many_splits)
        if not is_decode_graph:
            return self._large_batch
        if num_tokens == 1:  # the kernel does not split a narrow window, which leaves nothing to merge
            return self._one_token._replace(merges_splits=shape.has_narrow_window)
        if num_tokens <= self._max_small_batch:
            return self._small_batch
        return self._on_partition if self._kernels.num_sms < self._total_sms else self._large_batch

    def _decode(
        self,
        arguments: tuple[object, ...],
        out: Tensor,
        batch: ForwardBatch,
        rope: Rope | None,
        shape: LayerShape,
        config: _DecodeConfig,
    ) -> None:
        splits, reductions, arrivals, _ = batch.attention_metadata[self]
        queries = splits.shape[0], config.tokens, self._spec.num_heads
        partials = out.new_empty(*queries, shape.head_size, dtype=torch.float32)
        rotation: tuple[object, ...] = (None,) * 7
        if rope is not None:
            eps = None if rope.query_norm is None else rope.eps
            rotation = batch.cos_sin_rows, *rope[:3], eps, rope.value_norm, rope.cos_sin.shape[1]
        lse, columns = partials.new_empty(queries), max(8, power_of_two(config.tokens * shape.group))
        _hopper_decode_attention[(splits.shape[0] * shape.kv_heads,)](
            *(*arguments, splits, batch.positions, arrivals, partials, lse, *rotation, shape, config.tokens),
            *(columns, config.warps // config.sharing, config.stages, config.merges_splits),
            num_warps=config.warps,
            maxnreg=config.max_registers,
            launch_pdl=True,
        )
        if not config.merges_splits:  # of plain steps, only that of a single token gets here
            reduce_splits(out, reductions if config.tokens > 1 else splits[:1], partials, lse)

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
