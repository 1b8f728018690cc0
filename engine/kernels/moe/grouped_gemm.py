"""The grouped GEMM in plain Triton, which runs on any GPU. It never reads an expert that has no tokens."""

import triton.language as tl
from torch import Tensor

from ..interface import SILU, ExpertActivation
from ..launch import Tiling, kernel_for_any_rows, new_rows, pdl_launch_and_wait, pdl_options, power_of_two
from .interface import ExpertLists, GroupedGemm, activate, find_tile


def tiling_for(pairs_per_expert: float, tuned: bool) -> Tiling:
    """Returns the grouped GEMM's tiling. In the first GEMM, `block_n` counts gate and up rows together."""
    if not tuned:
        return Tiling(16, 64, 64, 4, 2)
    return Tiling(16, 64, 128, 4, 4) if pairs_per_expert <= 16 else Tiling(64, 128, 64, 4, 4)


@kernel_for_any_rows
def _grouped_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    LOCAL: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `BLOCK_N` columns of `out`, [pairs, N], for one tile of one expert's pairs.

    If `GATED`, `x` is [tokens, K], the weights are [LOCAL, 2 * N, K], and the epilogue is the activation.
    Otherwise `x` is [pairs, K] and the weights are [LOCAL, N, K]. `bias` has one entry for each weight row.
    """
    blocks = (N + BLOCK_N - 1) // BLOCK_N
    pdl_launch_and_wait(PDL)
    expert, position, row, left = find_tile(
        counts_ptr, tl.program_id(0) // blocks, LOCAL, LOCAL_BLOCK, BLOCK_M
    )
    if left <= 0:
        return
    mask, sorted_rows = tl.arange(0, BLOCK_M) < left, row.to(tl.int64) + tl.arange(0, BLOCK_M)
    pairs = tl.load(lists_ptr + expert * rows + position + tl.arange(0, BLOCK_M), mask, other=0).to(tl.int64)
    outputs, inputs = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    xs = x_ptr + (pairs // TOP_K if GATED else sorted_rows)[:, None] * K + inputs[None, :]
    first_row = expert.to(tl.int64) * (2 * N if GATED else N)
    weights = weight_ptr + (first_row + outputs % N)[None, :] * K + inputs[:, None]
    acc, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = inputs < K - start
        x = tl.load(xs + start, mask[:, None] & inside[None, :], other=0.0)
        acc = tl.dot(x, tl.load(weights + start, inside[:, None], other=0.0), acc, input_precision="ieee")
        if GATED:
            ups = tl.load(weights + N * K + start, inside[:, None], other=0.0)
            up = tl.dot(x, ups, up, input_precision="ieee")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + first_row + outputs % N)[None, :]
        if GATED:
            up += tl.load(bias_ptr + first_row + N + outputs % N)[None, :]
    if GATED:
        acc = activate(acc, up, ACTIVATION, ALPHA, LIMIT)
    out_rows = sorted_rows if GATED else pairs
    tl.store(out_ptr + out_rows[:, None] * N + outputs[None, :], acc, mask[:, None] & (outputs < N)[None, :])


class TritonGroupedGemm(GroupedGemm):
    """The general grouped GEMM. With an `activation` it is a gate-up GEMM, and without one a down GEMM."""

    def __init__(
        self, weights: Tensor, bias: Tensor | None, activation: ExpertActivation | None, tuned: bool
    ) -> None:
        self._weights, self._bias, self._activation, self._tuned = weights, bias, activation, tuned

    def forward(self, x: Tensor, lists: ExpertLists) -> Tensor:
        (local, outputs, k), gated = self._weights.shape, self._activation is not None
        block_m, weight_rows, block_k, warps, stages = tiling_for(lists.mean_count, self._tuned)
        n, block_n = outputs // (1 + gated), weight_rows // (1 + gated)
        out = new_rows(x, lists.tokens * lists.top_k, n)
        _grouped_gemm[(lists.max_tiles(block_m) * -(-n // block_n),)](
            *(x, self._weights, self._bias, out, lists.counts, lists.pairs, lists.tokens),
            *(local, power_of_two(local), n, k, lists.top_k, gated, block_m, block_n, block_k),
            *(self._activation or SILU),
            num_warps=warps,
            num_stages=stages,
            **pdl_options(x.device),
        )
        return out
