"""The end of the latent path: it merges each token's KV splits and applies the value up-projection.

A step of a few tokens does both in one kernel, in which every token reads the weights again. A larger step
merges first, and then runs a GEMM. `metadata.py` describes the tables. Log-sum-exps (`lse`) are in base 2.
"""

import triton.language as tl
from torch import Tensor

from ..launch import (
    Tiling,
    kernel,
    kernel_for_any_rows,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    pdl_wait_if_first,
)
from .interface import MlaHeadShape, MlaWeights
from .projection import count_programs, project_by_head

_MAX_FUSED_VECTORS = 64  # tokens times heads; with more, reading the weights again costs more than a launch
_FUSED_OUTPUTS = 16  # the output features of one program of the fused kernel
_FUSED_SPLITS, _SPLITS = 16, 8  # read in one iteration; the contexts of a larger batch have fewer splits
_WARPS = 2  # so that a thread holds 8 of the 512 features of every split, and no sum over splits leaves it
_PROGRAMS_PER_SM = 16


@kernel
def _merged(
    partial_ptr: tl.tensor, lse_ptr: tl.tensor, count: tl.tensor, RANK: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    """Returns the mean of `count` consecutive splits, [1, RANK], weighted by their shares of the softmax."""
    # The first split rescales `total` to 0. It starts at 1 so that a padding row does not divide by zero.
    acc, total = tl.zeros((1, RANK), tl.float32), tl.full((1, 1), 1.0, tl.float32)
    row_max = tl.full((1, 1), float("-inf"), tl.float32)
    for start in range(0, count, SPLITS):
        splits = start + tl.arange(0, SPLITS)[:, None]
        sources = partial_ptr + splits * RANK + tl.arange(0, RANK)[None, :]
        partials = tl.load(sources, splits < count, 0.0, cache_modifier=".cg")
        lse = tl.load(lse_ptr + splits, splits < count, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(lse, 0, keep_dims=True))
        weights, alpha = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * alpha + tl.sum(partials * weights, 0, keep_dims=True)
        total, row_max = total * alpha + tl.sum(weights, 0, keep_dims=True), new_max
    return acc / total


@kernel_for_any_rows
def _mla_merge_and_project(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    kv_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    VALUE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `BLOCK_N` features of `out`, [tokens, HEADS, VALUE]. The grid is (features, head, token)."""
    outputs, head = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    pdl_launch_dependents(PDL)
    own = kv_up_ptr + (HEADS * NOPE + head * VALUE + outputs)[:, None] * RANK + tl.arange(0, RANK)[None, :]
    value_up, entry = tl.load(own, (outputs < VALUE)[:, None], 0.0), tokens_ptr + tl.program_id(2) * 3
    token, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    pdl_wait(PDL)
    row = head * rows + first
    merged = _merged(partial_ptr + row * RANK, lse_ptr + row, end - first, RANK, SPLITS).to(value_up.dtype)
    result = tl.sum(value_up.to(tl.float32) * merged.to(tl.float32), 1)
    is_output = outputs < tl.where(end > 0, VALUE, 0)  # a padding row has no splits
    tl.store(out_ptr + (token * HEADS + head) * VALUE + outputs, result, is_output)


@kernel_for_any_rows
def _mla_merge(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges one head's splits into the token's first row of `partial`, [HEADS, rows, RANK]."""
    head = tl.program_id(0) % HEADS
    pdl_launch_dependents(PDL)
    for slot in range(tl.program_id(0) // HEADS, tl.load(schedule_ptr), tl.num_programs(0) // HEADS):
        first, end = tl.load(tokens_ptr + slot * 3 + 1), tl.load(tokens_ptr + slot * 3 + 2)
        if end - first > 1:
            pdl_wait(PDL)
            row = (head * rows + first).to(tl.int64)
            merged = _merged(partial_ptr + row * RANK, lse_ptr + row, end - first, RANK, SPLITS)
            tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
            tl.store(partial_ptr + row * RANK + tl.arange(0, RANK)[None, :], merged)
    pdl_wait_if_first(PDL)


@kernel_for_any_rows
def _mla_project_values(
    partial_ptr: tl.tensor,
    kv_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Projects the merged rows of `partial` into `out`, [tokens, HEADS, VALUE]."""
    pdl_launch_dependents(PDL)
    project_by_head(
        tl.program_id(0), tl.num_programs(0), partial_ptr, rows * RANK, kv_up_ptr + HEADS * NOPE * RANK,
        out_ptr, tokens_ptr, schedule_ptr, True, HEADS, RANK, VALUE, RANK, BLOCK_M, BLOCK_N, RANK, PDL,
    )  # fmt: skip


def merge_and_project(
    shape: MlaHeadShape,
    partials: Tensor,
    lse: Tensor,
    weights: MlaWeights,
    out: Tensor,
    tables: list[Tensor],
    tiling: Tiling,
    num_sms: int,
) -> None:
    """Writes each latent token's row of `out`. It may overwrite `partials`."""
    (tokens, _, schedule), heads, options = tables, shape.num_heads, pdl_options(out.device)
    rows, sizes = lse.shape[1], (heads, shape.nope_size, shape.kv_lora_rank, shape.value_size)
    merge_options = {"num_warps": _WARPS, "num_stages": 1, **options}
    if len(out) * heads <= _MAX_FUSED_VECTORS:
        grid = -(-shape.value_size // _FUSED_OUTPUTS), heads, len(tokens)
        tensors = partials, lse, weights.kv_up, out, tokens
        _mla_merge_and_project[grid](*tensors, rows, *sizes, _FUSED_SPLITS, _FUSED_OUTPUTS, **merge_options)
        return
    _mla_merge[(heads * min(len(tokens), max(1, _PROGRAMS_PER_SM * num_sms // heads)),)](
        partials, lse, tokens, schedule, rows, heads, shape.kv_lora_rank, _SPLITS, **merge_options
    )
    _mla_project_values[(count_programs(len(tokens), heads, shape.value_size, tiling, num_sms),)](
        *(partials, weights.kv_up, out, tokens, schedule, rows, *sizes, tiling.block_m, tiling.block_n),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **options,
    )
