"""The MLA and sparse MLA back ends of deterministic mode on a GPU. `invariant/gpu.py` creates them.

Attention on expanded heads rounds differently from attention on the latent, so here prefill attends on the
latent too, which takes it several times more arithmetic. A layer launches `mla/store.py`, runs the jobs of
`jobs.py` with the kernel of `hopper_mla.py` or of `general.py`, and applies the value up-projection. Both
projections have one tiling, and do not split K.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import triton.language as tl
from torch import Tensor

from ..attention.interface import ForwardBatch, Ints, Sequences, TableShape
from ..fp8_quant import as_storage_type
from ..interface import Kernels
from ..launch import kernel, new_rows, pdl_launch_dependents, pdl_options, without_wgmma
from ..mla import store
from ..mla.backend import TritonMlaBackend
from ..mla.interface import MlaHeadShape, MlaRope, MlaWeights
from ..mla.metadata import TOKEN_COLUMNS
from ..mla.projection import count_programs, project_by_head
from ..mla.sparse import TritonSparseMlaBackend
from ..selection import triton_is_tested
from .general import _invariant_mla
from .jobs import JobPlanner, JobShape
from .merge import merge_splits
from .softmax import OPTIONS

if triton_is_tested():
    from .hopper_mla import _invariant_mla_hopper


@dataclass(frozen=True)
class LatentShape:
    """The compile-time sizes of one MLA layer that `JobShape` lacks. Strides count elements."""

    nope_size: int
    rope_size: int
    scale: float  # converts a dot product to a score in base 2
    token_stride: int  # in the queries
    page_size: int
    page_stride: int
    entry_size: int


@kernel
def _invariant_project_values(
    latents_ptr: tl.tensor,
    value_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    count_ptr: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Projects `latents`, [tokens, HEADS, RANK], into `out`, [tokens, HEADS, VALUE]."""
    pdl_launch_dependents(PDL)
    project_by_head(
        tl.program_id(0), tl.num_programs(0), latents_ptr, tl.full((), RANK, tl.int32), value_up_ptr, out_ptr,
        tokens_ptr, count_ptr, True, HEADS, RANK, VALUE, HEADS * RANK, BLOCK_M, BLOCK_N, RANK, PDL,
    )  # fmt: skip


class InvariantMlaBackend(TritonMlaBackend):
    """An `MlaBackend` whose result for a token has the same bits in any step."""

    def __init__(self, kernels: Kernels, is_tuned: bool, shape: MlaHeadShape) -> None:
        super().__init__(kernels, is_tuned, shape)
        self._rows, keys, per_sm = (64, 64, 1) if self._has_gluon_latent else (16, 16, 2)
        groups, top_k = -(-shape.num_heads // self._rows), shape.indexer.top_k if shape.indexer else None
        group = -(-shape.num_heads // groups)
        self._job = JobShape(shape.num_heads, group, groups, shape.kv_lora_rank, keys, top_k=top_k)
        self._tile_tokens = 1 if top_k else self._rows // group  # in sparse MLA each token has its own keys
        self._planner = JobPlanner(self._job, self._tile_tokens, per_sm * kernels.num_sms)

    def build_metadata(self, sequences: Sequences) -> Sequence[Ints]:
        """Returns the tables of `jobs.py`, the `latent_tokens` of `mla/metadata.py`, and their number."""
        tables = self._planner.build_tables(sequences, self._tile_tokens)
        tokens = np.arange(sequences.query_lens.sum(), dtype=np.int32)
        if self._job.top_k:  # a token's selection is its row of the page table
            for table in tables:
                table[:, 1] = table[:, 0]
        every_token = tokens[:, None].repeat(TOKEN_COLUMNS, 1)
        return *tables, every_token, np.array([len(tokens)], np.int32)

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        shapes = self._planner.table_shapes(
            num_tokens, num_decodes, num_prefills, max_decode_len, self._tile_tokens
        )
        return [*shapes, (num_tokens, TOKEN_COLUMNS), (1,)]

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
        decodes, merges, prefills, tokens, count = batch.attention_metadata[self]
        inputs = queries, latent, cache, batch, rope, weights, [tokens, tokens, count]
        absorbed = store.store_and_absorb(shape, *inputs, self._absorb_tiling, num_sms, is_invariant=True)
        attended = absorbed.view(queries.dtype)  # a job's result replaces its queries, which saves memory
        partials = self._planner.new_partials(batch, cache.shape[1], len(decodes) > 0)
        pages, table = self._latent_pages(cache, batch)
        sizes = shape.nope_size, shape.rope_size, shape.scale * math.log2(math.e), queries.stride(0)
        latent_shape = LatentShape(*sizes, pages.shape[1], *pages.stride()[:2])
        tensors = absorbed, queries, pages, attended, table, table.stride(0), batch.positions, tuple(partials)
        if len(decodes):
            self._launch((*tensors, weights.kv_scale), decodes, latent_shape)
            merge_splits(attended, merges, batch.positions, partials, self._job)
        if len(prefills):
            self._launch((*tensors, weights.kv_scale), prefills, latent_shape)
        heads, tiling = shape.num_heads, self._value_tiling
        out = new_rows(queries, len(queries), heads * shape.value_size)
        _invariant_project_values[(count_programs(len(tokens), heads, shape.value_size, tiling, num_sms),)](
            *(attended, weights.kv_up[heads * shape.nope_size :], out, tokens, count),
            *(heads, shape.kv_lora_rank, shape.value_size, tiling.block_m, tiling.block_n),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **pdl_options(out.device),
        )
        return out

    def _launch(self, arguments: tuple[object, ...], jobs: Tensor, shape: LatentShape) -> None:
        programs = len(jobs) * self._job.groups
        if self._has_gluon_latent:
            _invariant_mla_hopper[(min(programs, self._kernels.num_sms),)](
                *(*arguments, jobs, len(jobs), shape, self._job), maxnreg=168, launch_pdl=True, **OPTIONS
            )
            return
        with without_wgmma():
            _invariant_mla[(programs,)](
                *(*arguments, jobs, shape, self._job, self._rows),
                num_warps=8 if self._job.head_size > 256 else 4,
                num_stages=2,
                **OPTIONS,
                **pdl_options(jobs.device),
            )


class InvariantSparseMlaBackend(InvariantMlaBackend, TritonSparseMlaBackend):
    """Adds the usual indexer, whose scores and selection already treat every token alike."""
