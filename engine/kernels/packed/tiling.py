"""Chooses the tile sizes and the K splits of the weight-only GEMMs, from the sizes of the problem alone.

`dispatch.py` calls it for both kernels. The constants were measured on an H200.
"""

import functools
from typing import NamedTuple

from ..gemm.split_k import MAX_SPLITS

BLOCK_MS = (8, 16, 32, 64, 128)
# From this many tokens on, a linear layer dequantises its matrix and calls cuBLAS. The fused kernel takes 1.3
# times as long as cuBLAS, and writing out the 16-bit weights takes as long as cuBLAS needs for 250 tokens.
# So the fused kernel wins on up to six blocks of 128 tokens.
MANY_ROWS = 6 * 128 + 1
MANY_ROWS_GENERAL = 256  # the same limit for the general kernel, which is several times slower
# These numbers of tokens reach every tiling of a linear layer, whose K splits change with each block of rows.
WARMUP_ROWS = (*BLOCK_MS, 192, MANY_ROWS_GENERAL - 1, *range(384, MANY_ROWS, 128))
_SM_SHARED_BYTES = 228 << 10
_RESERVED_BYTES = 1 << 10  # of shared memory, for each program


class Tiling(NamedTuple):
    """The launch parameters of a weight-only GEMM of [rows, k] by [n, k]."""

    block_m: int
    block_n: int  # with a fused activation, it counts gate rows and up rows together
    block_k: int
    warps: int
    stages: int
    programs_per_sm: int = 4
    splits: int = 1

    def split_size(self, k: int) -> int:
        """Returns the number of inputs in each K split but the last."""
        return -(-k // (self.splits * self.block_k)) * self.block_k


def _block_m(rows: float) -> int:
    return next((block_m for block_m in BLOCK_MS if block_m >= rows), BLOCK_MS[-1])


def _pipelined(block_m: int, block_n: int, warps: int, programs_per_sm: int, weight_bytes: float) -> Tiling:
    """Returns the tiling with the largest `block_k` for which each program has room for three stages.

    `weight_bytes` is the size of one weight, with its share of the scales and zero points.
    """
    budget = _SM_SHARED_BYTES // programs_per_sm - _RESERVED_BYTES
    input_bytes = 2 * block_m + weight_bytes * block_n
    block_k = next((block_k for block_k in (256, 128) if 3 * block_k * input_bytes <= budget), 64)
    stages = max(3, int(budget / (block_k * input_bytes)))
    return Tiling(block_m, block_n, block_k, warps, stages, programs_per_sm)


def general_tiling(rows: float) -> Tiling:
    """Returns the general kernel's tiling for this many rows in each matrix."""
    return Tiling(16 if rows <= 16 else 64, 64, 64, 4, 2)


# Deterministic mode always uses this one. With 16 rows, the general kernel sums in another order.
INVARIANT_GENERAL_TILING = general_tiling(MANY_ROWS_GENERAL)


def linear_tiling(rows: int, weight_bytes: float) -> Tiling:
    """Returns the Hopper kernel's tiling for a linear layer, without K splits.

    Sixteen warps fill an SM. Up to 16 tokens they form four narrow programs, which spread evenly over the
    SMs. With more tokens they form two, so that the inputs are read half as often. The programs take all of
    the shared memory, or those of the next GEMM, which start early, would crowd onto a few SMs.
    """
    block_m = _block_m(rows)
    block_n, warps, programs_per_sm = (64, 4, 4) if block_m <= 16 else (128, 8, 2)
    return _pipelined(block_m, block_n, warps, programs_per_sm, weight_bytes)


def expert_tiling(tokens: int, mean_count: float, outputs: int, weight_bytes: float, num_sms: int) -> Tiling:
    """Returns the Hopper kernel's tiling for experts that get `mean_count` of the `tokens` on average.

    `outputs` counts the outputs of all experts that are expected to get a token. A block holds one standard
    deviation more than the mean, so that few experts need two. Programs are wide, which takes the fewest
    instructions for each weight, unless there would be too few of them to keep the SMs busy. With the largest
    block, an expert is tiled like a linear layer.
    """
    block_m = _block_m(min(tokens, mean_count + mean_count**0.5))
    if block_m == BLOCK_MS[-1] or (block_m == BLOCK_MS[0] and outputs < 3 * 128 * num_sms):
        return linear_tiling(block_m, weight_bytes)
    return _pipelined(block_m, 128, 4, {8: 6, 16: 5}.get(block_m, 4), weight_bytes)


@functools.lru_cache(maxsize=1024)
def with_splits(tiling: Tiling, row_blocks: int, n: int, k: int, num_sms: int) -> Tiling:
    """Returns `tiling` with the number of K splits that ends soonest on the busiest SM.

    An SM takes about 14 ns to dequantise 1,024 weights, and 0.285 ns to multiply them by each token. It
    runs its programs in waves. A wave with empty places saves only half of their time, because its programs
    hide fewer stalls and may be spread unevenly. Partial sums must be written, read and added.
    """
    tiles, rows = row_blocks * -(-n // tiling.block_n), row_blocks * tiling.block_m
    ns_per_input = (14 + 0.285 * tiling.block_m) * tiling.block_n / 1024

    def cost_ns(split: Tiling) -> float:
        programs = -(-tiles * split.splits // num_sms)
        sums_ns = 0 if split.splits == 1 else 1000 + split.splits * (100 + rows * n / 1000)
        busy = programs + -programs % tiling.programs_per_sm / 2
        return busy * split.split_size(k) * ns_per_input + 800 * programs + sums_ns

    if rows > MANY_ROWS:
        return tiling
    options = (tiling._replace(splits=splits) for splits in range(1, MAX_SPLITS + 1))
    return min((split for split in options if (split.splits - 1) * split.split_size(k) < k), key=cost_ns)
