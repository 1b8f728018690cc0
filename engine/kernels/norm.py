"""RMS norm with the residual sum."""

import triton.language as tl
from torch import Tensor

from .interface import Norm
from .launch import await_earlier, kernel, let_next_start, new_rows, overlap, power_of_two


@kernel
def add_update(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Returns the row of the residual that is this program's, in float32, after it has added to it."""
    inside = tl.arange(0, BLOCK) < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, BLOCK)
    total = tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        for part in tl.static_range(PARTS):
            total += tl.load(update_ptr + part * tl.num_programs(0) * WIDTH + offsets, inside, other=0.0)
        tl.store(residual_ptr + offsets, total, inside)
    return total


def parts_of(update: Tensor | None) -> int:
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
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    let_next_start(OVERLAP)
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    await_earlier(OVERLAP)
    total = add_update(x_ptr, residual_ptr, WIDTH, BLOCK, PARTS)
    tl.store(out_ptr + offsets, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * weight, inside)


def add_norm(x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
    """`residual`, the result and each part of `x` are contiguous [tokens, width]."""
    tokens, width = residual.shape
    out, block = new_rows(residual, tokens, width), power_of_two(width)
    warps = min(max(block // 512, 4), 16)
    _add_norm[(tokens,)](
        x,
        residual,
        norm.weight,
        out,
        norm.eps,
        width,
        block,
        parts_of(x),
        num_warps=warps,
        **overlap(out.device),
    )
    return out
