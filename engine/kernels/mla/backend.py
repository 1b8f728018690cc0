"""The Triton back end for MLA, which builds a step's tables and launches the kernels of this package.

A token takes one of two paths, and a step may use both. Both are driven by tables on the device, so both run
in CUDA graphs.

- Decode tokens, and short chunks on a longer context, attend on the latent (`latent.py`). This is the
  absorbed form, which is MQA with one large KV head.
- Other prefill spans expand their context into keys and values for each head (`expanded.py`), which is MHA.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ....common.errors import SetupError
from ..attention.interface import ForwardBatch, Ints, Sequences, TableShape
from ..attention.metadata import query_groups, tokens_per_program
from ..fp8_quant import as_storage_type
from ..interface import Kernels
from ..launch import Tiling, new_rows
from ..selection import triton_is_tested
from . import expanded, latent, merge, metadata, store
from .interface import WORKSPACE_VALUES, MlaBackend, MlaHeadShape, MlaRope, MlaWeights

if triton_is_tested():
    from . import expanded_hopper, latent_hopper, latent_hopper_wide

# Expanding a key costs as much as 60 to 130 tokens' attention to its latent, depending on how well the step's
# tiles fill the GPU.
_MAX_LATENT_CHUNK = 96
_POWERS_OF_TWO = (16, 32, 64, 128, 256, 512)


class TritonMlaBackend(MlaBackend):
    """The `MlaBackend` of a GPU."""

    def __init__(self, kernels: Kernels, is_tuned: bool, shape: MlaHeadShape) -> None:
        if shape.kv_lora_rank not in _POWERS_OF_TWO or shape.rope_size not in (16, 32, 64):
            raise SetupError(
                "on a GPU kv_lora_rank and qk_rope_head_dim must be powers of two from 16 up to 512 and 64, "
                f"not {shape.kv_lora_rank} and {shape.rope_size}; use --device cpu"
            )
        self._kernels, self._shape, heads = kernels, shape, shape.num_heads
        has_gluon = is_tuned and triton_is_tested()
        self._can_expand = shape.nope_size in range(16, 257, 16) and shape.value_size in _POWERS_OF_TWO[:-1]
        self._has_gluon_expanded = has_gluon and expanded_hopper.supports(shape)
        self._has_gluon_latent = has_gluon and (shape.kv_lora_rank, shape.rope_size) == (512, 64)
        self._workspace_width = heads * (shape.nope_size + shape.value_size) + shape.rope_size
        self._blocks_per_pass = max(1, WORKSPACE_VALUES // (self._workspace_width * metadata.BLOCK_TOKENS))
        # A program of the latent path takes a group of heads, and the groups share the GPU's programs evenly.
        # An SM holds one program of the Gluon kernels, or two of the plain one.
        per_sm, group = (1, latent_hopper_wide.GROUP) if self._has_gluon_latent else (2, latent.GROUP)
        self._programs_per_group = max(1, per_sm * kernels.num_sms // -(-heads // group))
        # When drafts are verified, a span's tokens share a program as far as their heads fit it.
        self._max_queries = group if self._has_gluon_latent else latent.WIDE_GROUP
        if is_tuned:
            # A program of the value projection fills an SM. Wider tiles keep 128 tokens within one wave.
            value_tile = 64 if 2 * heads * shape.value_size // 64 <= kernels.num_sms else 128
            # The absorption's tile stays within 32 KB of shared memory, because the programs that only store
            # tokens are in the same launch and so reserve as much.
            key_tile = 128 if shape.nope_size <= 128 else 64
            self._absorb_tiling = Tiling(32, key_tile, 0, 4, 1)
            self._value_tiling = Tiling(64, value_tile, 0, 8, 1)
            self._expand_tiling = Tiling(128, 128, 64, 4, 3)
        else:
            self._absorb_tiling, self._value_tiling = Tiling(16, 32, 0, 4, 1), Tiling(16, 16, 0, 4, 1)
            self._expand_tiling = Tiling(128, 64, 32, 4, 2)

    def build_metadata(self, sequences: Sequences) -> Sequence[Ints]:
        """Returns the three tables of the latent path, and the two of the expanded path."""
        (tokens, rows, positions, counts), spans = sequences, []
        if np.count_nonzero(counts > 1):
            latent = sequences.stacked()
            for index in np.flatnonzero(~sequences.is_decode).tolist():
                first, row, start, count = latent[index].tolist()
                if leading := self._num_expanded_tokens(start, count):
                    spans.append((first, row, start, leading))
                    latent[index] = first + leading, row, start + leading, count - leading
            rest = Sequences(*latent[latent[:, 3] > 0].T)
            groups = query_groups(rest, self._tokens_per_program(sequences.max_decode_len))
            tokens, rows, positions, counts, _ = groups
        latent_tables, expanded_tables = metadata.NO_LATENT_TOKENS, metadata.NO_EXPANDED_SPANS
        if len(tokens):
            contexts = self._latent_contexts(tokens, rows, positions + counts)
            latent_tables = metadata.build_latent_tables(tokens, counts, *contexts, self._programs_per_group)
        if spans:
            expanded_tables = metadata.build_expanded_tables(spans, self._blocks_per_pass)
        return *latent_tables, *expanded_tables

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        """Returns shapes for one pass. A graph without decode tokens has no room for the latent path."""
        tables = *metadata.NO_LATENT_TOKENS, *metadata.NO_EXPANDED_SPANS
        shapes: list[TableShape] = [table.shape for table in tables]
        if num_decodes:
            splits = num_tokens + self._programs_per_group, metadata.SPLIT_COLUMNS
            shapes[:3] = (num_tokens, metadata.TOKEN_COLUMNS), splits, (self._programs_per_group + 2,)
        if num_prefills and self._can_expand:
            tiles = 1, num_tokens // metadata.BLOCK_TOKENS + num_prefills, metadata.TILE_COLUMNS
            shapes[3:] = (self._blocks_per_pass, metadata.BLOCK_COLUMNS), tiles
        return shapes

    def attend(
        self,
        queries: Tensor,
        latent: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: MlaRope,
        weights: MlaWeights,
    ) -> Tensor:
        shape, cache, num_sms = self._shape, as_storage_type(cache), self._kernels.num_sms
        *tables, key_blocks, tiles = batch.attention_metadata[self]
        absorbed = store.store_and_absorb(
            shape, queries, latent, cache, batch, rope, weights, tables, self._absorb_tiling, num_sms
        )
        out = new_rows(queries, len(queries), shape.num_heads * shape.value_size)
        if len(absorbed):
            self._attend_on_latent(absorbed, queries, cache, batch, weights, out)
        if len(key_blocks):
            self._attend_on_expanded_heads(queries, cache, batch.page_table, weights, out, key_blocks, tiles)
        return out

    def _num_expanded_tokens(self, start: int, count: int) -> int:
        """Returns how many of a prefill span's first tokens attend on expanded heads: all or none."""
        return count if self._can_expand and count > min(start, _MAX_LATENT_CHUNK) else 0

    def _tokens_per_program(self, max_decode_len: int) -> int:
        """Returns the most tokens of a query group."""
        return tokens_per_program(max_decode_len, self._shape.num_heads, self._max_queries)

    def _latent_contexts(self, tokens: Ints, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Returns each query group's row in the table of `_latent_pages`, and its number of keys."""
        return rows, lengths

    def _latent_pages(self, cache: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Returns the pages that the latent path reads, and their page table."""
        return cache, batch.page_table

    def _attend_on_latent(
        self,
        absorbed: Tensor,
        queries: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        weights: MlaWeights,
        out: Tensor,
    ) -> None:
        shape, heads, tables = self._shape, self._shape.num_heads, batch.attention_metadata[self][:3]
        (_, splits, schedule), (cache, page_table) = tables, self._latent_pages(cache, batch)
        tokens = self._tokens_per_program(batch.sequences.max_decode_len)
        rows = len(out) + self._programs_per_group * tokens if tokens > 1 else len(splits)
        partials = queries.new_empty(heads, rows, shape.kv_lora_rank)
        lse = queries.new_empty(heads, rows, dtype=torch.float32)
        arguments = (
            *(absorbed, queries, cache, partials, lse, splits, schedule, batch.positions, page_table),
            *(page_table.stride(0), rows, weights.kv_scale, shape.scale * math.log2(math.e), heads),
            *(shape.nope_size, queries.stride(0), cache.shape[1], *cache.stride()[:2]),
        )
        if not self._has_gluon_latent:
            latent.attend(arguments, shape, tokens, self._programs_per_group, queries)
        elif tokens * heads <= latent_hopper.MAX_QUERIES:
            latent_hopper.attend(arguments, tokens * heads, self._programs_per_group)
        else:
            latent_hopper_wide.attend(arguments, tokens * heads, self._programs_per_group)
        merge.merge_and_project(
            shape, partials, lse, weights, out, tables, self._value_tiling, self._kernels.num_sms
        )

    def _attend_on_expanded_heads(
        self,
        queries: Tensor,
        cache: Tensor,
        page_table: Tensor,
        weights: MlaWeights,
        out: Tensor,
        key_blocks: Tensor,
        tiles: Tensor,
    ) -> None:
        shape, per_pass, num_sms = self._shape, self._blocks_per_pass, self._kernels.num_sms
        num_keys = min(len(key_blocks), per_pass) * metadata.BLOCK_TOKENS
        workspace = queries.new_empty(num_keys, self._workspace_width)
        lse = queries.new_empty(len(queries), shape.num_heads, dtype=torch.float32)
        for index in range(len(tiles)):
            blocks = key_blocks[index * per_pass : (index + 1) * per_pass]
            expanded.expand(
                shape, cache, weights, workspace, blocks, page_table, self._expand_tiling, num_sms
            )
            if self._has_gluon_expanded:
                expanded_hopper.attend(shape, queries, workspace, out, lse, tiles[index])
            else:
                expanded.attend(shape, queries, workspace, out, lse, tiles[index])
