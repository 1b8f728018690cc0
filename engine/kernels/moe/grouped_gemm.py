"""The grouped GEMM in plain Triton, for 16-bit, FP8 and INT8 experts on any GPU. `layer.py` binds it.

A program multiplies a block of one expert's weights by a tile of its pairs. The weights are the left operand,
so that Hopper's tensor cores can take as few as 16 pairs. An expert that has no tokens is never read.
"""

from functools import partial

import triton.language as tl
from torch import Tensor

from ..activation_quant import quantise_rows
from ..fp8_quant import as_storage_type, fp8_to_fp16
from ..interface import SILU, ExpertActivation, ScaledMatrix
from ..launch import (
    MIN_BLOCK_K,
    Tiling,
    kernel,
    kernel_for_any_rows,
    new_rows,
    pdl_launch_and_wait,
    pdl_options,
    power_of_two,
)
from .interface import ExpertLists, GroupedGemm, activate, find_tile


def tiling_for(mean_count: float, item_bytes: int, tuned: bool) -> Tiling:
    """Returns the grouped GEMM's tiling. In the gate-up GEMM, `block_n` counts gate and up rows together.

    A tile holds about twice the expected list, so that few experts are read twice. The stages are small, so
    that several programs share an SM, and their loads hide the time that each one takes to find its tile.
    """
    if not tuned:
        return Tiling(16 if mean_count <= 8 else 64, 64, 64, 4, 3)
    if mean_count > 16:
        return Tiling(64, 128, 128 // item_bytes, 4, 3)
    if mean_count > 8:  # popular experts have several tiles, and wider blocks read those tokens less often
        return Tiling(32, 128, 128 // item_bytes, 4, 4)
    return Tiling(16 if mean_count <= 4 else 32, 64, 128, 4, 3 if item_bytes == 2 else 4)


@kernel
def _dot(weights: tl.tensor, x: tl.tensor, acc: tl.tensor | None) -> tl.tensor:
    """Multiplies tiles of any pair of types. Without `acc`, INT8 tiles give int32."""
    if x.dtype == tl.uint8:  # FP8 on a GPU that lacks the type
        weights, x = fp8_to_fp16(weights), fp8_to_fp16(x)
    elif weights.dtype != x.dtype:
        weights = (weights if weights.dtype == tl.int8 else fp8_to_fp16(weights)).to(x.dtype)
    if x.dtype.is_fp8():  # Hopper's FP8 accumulator keeps only about 14 bits
        product = tl.dot(weights, x, acc, max_num_imprecise_acc=None if acc is None else x.shape[0])
    else:
        wide: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
        product = tl.dot(weights, x, acc, input_precision="ieee", out_dtype=wide)
    return product


@kernel_for_any_rows
def _grouped_gemm(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    LOCAL: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `BLOCK_N` rows of the weights, [LOCAL, N, K], by one tile of one expert's pairs.

    `GroupedGemm.forward` gives the shapes of `x` and `out`. `x` has the weights' type if it has `x_scales`,
    one for each row. The weights' scales are [LOCAL, groups, N], and `bias` is [LOCAL, N]. A pipeline stage
    holds `STEPS` slices of `STEP` inputs. Each lies within one group of scales, and is padded to `BLOCK_K`.
    """
    width: tl.constexpr = N // 2 if GATED else N
    written: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    blocks: tl.constexpr = (width + written - 1) // written
    pdl_launch_and_wait(PDL)
    expert, position, row, left = find_tile(
        counts_ptr, tl.program_id(0) // blocks, LOCAL, LOCAL_BLOCK, BLOCK_M
    )
    if left <= 0:
        return
    first, lanes, inputs = tl.program_id(0) % blocks * written, tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    own = tl.minimum(first + lanes % written, width - 1) + lanes // written * width
    mask, sorted_rows = tl.arange(0, BLOCK_M) < left, row.to(tl.int64) + tl.arange(0, BLOCK_M)
    pairs = tl.load(lists_ptr + expert * rows + position + tl.arange(0, BLOCK_M), mask, other=0).to(tl.int64)
    x_rows = pairs // TOP_K if GATED else sorted_rows
    xs = x_ptr + x_rows[None, :] * K + inputs[:, None]
    weights = weight_ptr + (expert.to(tl.int64) * N + own)[:, None] * K + inputs[None, :]
    if scales_ptr is not None:
        scales = scales_ptr + expert * ((K + GROUP - 1) // GROUP * N) + own
    is_int32: tl.constexpr = x_ptr.dtype.element_ty == tl.int8 and GROUP >= K
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if is_int32 else tl.float32)
    for stage in tl.range(0, K, STEPS * STEP, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            start = stage + step * STEP
            if STEP == BLOCK_K and K % (STEPS * STEP) == 0:
                tile, x = tl.load(weights + start), tl.load(xs + start, mask[None, :], other=0.0)
            else:
                inside = (inputs < STEP) & (inputs < K - start)
                tile = tl.load(weights + start, inside[None, :], other=0.0)
                x = tl.load(xs + start, mask[None, :] & inside[:, None], other=0.0)
            if GROUP < K:
                group = tl.minimum(start, K - 1) // GROUP
                acc += _dot(tile, x, None) * tl.load(scales + group * N)[:, None]
            else:
                acc = _dot(tile, x, acc)
    if scales_ptr is not None and GROUP >= K:
        acc = acc.to(tl.float32) * tl.load(scales)[:, None]
    if x_scales_ptr is not None:
        acc *= tl.load(x_scales_ptr + x_rows, mask, other=0.0)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * N + own)[:, None]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (2, written, BLOCK_M)), (1, 2, 0)))
        acc = activate(gate, up, ACTIVATION, ALPHA, LIMIT)
    out_rows, outputs = sorted_rows if GATED else pairs, first + tl.arange(0, written)[:, None]
    tl.store(out_ptr + out_rows[None, :] * width + outputs, acc, mask[None, :] & (outputs < width))


class TritonGroupedGemm(GroupedGemm):
    """The general grouped GEMM. With an `activation` it is a gate-up GEMM, and without one a down GEMM."""

    def __init__(
        self,
        matrix: Tensor | ScaledMatrix,
        bias: Tensor | None,
        activation: ExpertActivation | None,
        tuned: bool,
    ) -> None:
        values, scales = (matrix, None) if isinstance(matrix, Tensor) else matrix[:2]
        (local, n, k), self._gated, self._tuned = values.shape, activation is not None, tuned
        group = k if isinstance(matrix, Tensor) else min(matrix.group, k)
        self._w8a8 = matrix if isinstance(matrix, ScaledMatrix) and matrix.quantizes_inputs else None
        self._width, self._item_bytes = n // (1 + self._gated), values.itemsize
        # A slice of K lies within one group of scales, so it is a power of two that divides the group's size.
        self._max_step = group & -group if group < k else max(MIN_BLOCK_K, power_of_two(k))
        sizes = local, power_of_two(local), n, k, group, self._gated
        self._arguments = as_storage_type(values), scales, bias, *sizes, *(activation or SILU)

    def forward(self, x: Tensor, lists: ExpertLists) -> Tensor:
        out, x_scales = new_rows(x, lists.tokens * lists.top_k, self._width), None
        if matrix := self._w8a8:
            by_row = partial(lists.max_across_ranks, matrix.all_reduce_max) if matrix.all_reduce_max else None
            x, x_scales = quantise_rows(x, matrix.input_scale, matrix.values.dtype, by_row)
        tiling = tiling_for(lists.mean_count, self._item_bytes, self._tuned)
        block_m, block_n, block_k, warps, stages = tiling
        step = min(block_k, self._max_step)
        blocks = -(-self._width * (1 + self._gated) // block_n)
        _grouped_gemm[(lists.max_tiles(block_m) * blocks,)](
            *(x, x_scales, out, lists.counts, lists.pairs, lists.tokens, lists.top_k),
            *(block_m, block_n, max(step, MIN_BLOCK_K), step, min(2, block_k // step), stages),
            *self._arguments,
            num_warps=warps,
            num_stages=stages,
            **pdl_options(x.device),
        )
        return out
