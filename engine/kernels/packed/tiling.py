"""Chooses the tile sizes and the K splits of the weight-only GEMMs, from the sizes of the problem alone.

`dispatch.py` calls it for both kernels.
"""

from typing import NamedTuple

from ..launch import power_of_two

MAX_SPLITS = 8


class Tiling(NamedTuple):
    """The launch parameters of a weight-only GEMM of [rows, k] by [n, k]."""

    block_m: int
    block_n: int  # with a fused activation, it counts gate rows and up rows together
    block_k: int
    warps: int
    stages: int
    pending: int = 1
    piece: int = 32
    splits: int = 1
    trigger: int = 1

    def span(self, k: int) -> int:
        """Returns the number of inputs in each K split but the last."""
        return -(-k // (self.splits * self.block_k)) * self.block_k


def general_tiling(rows: float) -> Tiling:
    """Returns the general kernel's tiling for this many rows in each matrix."""
    return Tiling(16 if rows <= 16 else 64, 64, 64, 4, 2)


def hopper_tiling(rows: float) -> Tiling:
    """Returns the Hopper kernel's tiling for this many rows in each matrix."""
    block_m = min(128, power_of_two(max(8, round(rows))))
    if block_m <= 16:
        return Tiling(block_m, 128, 128, 4, 3)
    return Tiling(block_m, 128, 64, 4, 5)


def with_splits(tiling: Tiling, rows: int, n: int, k: int, num_sms: int) -> Tiling:
    """Splits K until every SM has several programs, as long as each split keeps a few steps."""
    programs = -(-rows // tiling.block_m) * -(-n // tiling.block_n)
    wanted = (3 if tiling.block_m <= 64 else 2) * num_sms // programs
    return tiling._replace(splits=max(1, min(wanted, MAX_SPLITS, k // (4 * tiling.block_k))))
