"""The Triton kernel for RMSNorm, fused with the residual add before it."""

import triton.language as tl
from torch import Tensor

from .interface import Norm
from .launch import kernel, new_rows, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two

MAX_SMALL_BLOCK = 8192  # the widest row that a program can hold under the register limit of `row_options`


@kernel
def add_to_residual(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Adds `update`, [SPLITS, tokens, WIDTH], to this program's row of `residual`, and returns the sum.

    The sum is returned as it was stored, so a norm gives the same bits if another kernel or an earlier
    pipeline stage has done the addition.
    """
    mask = tl.arange(0, BLOCK) < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, BLOCK)
    total = tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)
    if update_ptr is not None:
        for split in tl.static_range(SPLITS):
            total += tl.load(update_ptr + split * tl.num_programs(0) * WIDTH + offsets, mask, other=0.0)
        stored = total.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offsets, stored, mask)
        total = stored.to(tl.float32)
    return total


def warps_for(block: int) -> int:
    """Returns the number of warps for a program that holds a row of `block` features."""
    return min(max(block // 512, 4), 16)


def row_options(block: int) -> dict[str, int]:
    """Returns the launch options of a program that holds `block` features in its registers.

    Where it can, the program keeps to the quarter of an SM's registers that the Hopper GEMM leaves free.
    Otherwise the next GEMM could not start on that SM and load its weights in the meantime.
    """
    if block > MAX_SMALL_BLOCK:
        return {"num_warps": warps_for(block)}
    return {"num_warps": min(warps_for(block), 8), "maxnreg": 64}


def count_splits(update: Tensor | None) -> int:
    """Returns the number of split-K partial sums that `update` consists of."""
    return len(update) if update is not None and update.dim() == 3 else 1


@kernel
def _add_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds one token's `x` to `residual`, and writes the sum's RMSNorm to `out`. Both are [tokens, WIDTH]."""
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    pdl_launch_dependents(PDL)
    weight = tl.load(weight_ptr + columns, mask).to(tl.float32)
    pdl_wait(PDL)
    total = add_to_residual(x_ptr, residual_ptr, WIDTH, BLOCK, SPLITS)
    tl.store(out_ptr + offsets, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * weight, mask)


def add_norm(x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
    """Implements `Kernels.add_norm`. `residual` and each split of `x` are contiguous [tokens, width]."""
    tokens, width = residual.shape
    out, block = new_rows(residual, tokens, width), power_of_two(width)
    tensors, shape = (x, residual, norm.weight, out), (width, block, count_splits(x))
    _add_norm[(tokens,)](*tensors, norm.eps, *shape, **row_options(block), **pdl_options(out.device))
    return out
