"""Per-token quantisation of activations to FP8 or INT8, for the W8A8 GEMMs.

The kernel can include the RMSNorm or the activation that produces its input. `reference/scaled.py` defines
the rounding.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from .fp8_quant import dynamic_scale, storage_type, to_fp8
from .interface import FP8, AllReduceMax, Norm
from .launch import kernel, new_rows, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two
from .norm import add_to_residual, count_splits, warps_for
from .reference.scaled import largest_magnitudes


@kernel
def _to_int8(row: tl.tensor, largest: tl.tensor, fixed_scale: float | None) -> "tuple[tl.tensor, tl.tensor]":
    """Returns a float32 row as INT8, and its scale. `largest` is the row's largest magnitude."""
    if fixed_scale is None:
        scale = tl.maximum(largest, 2.0**-100) * (1 / 127.5)
        steps = tl.where((row == -largest) & (row < 0), -128.0, row * tl.div_rn(1.0, scale))
    else:
        scale = tl.where(largest == float("inf"), largest, fixed_scale)
        steps = row * tl.div_rn(1.0, scale)
    # Adding 1.5 * 2**23 rounds to the nearest integer, and leaves that integer in the lowest bits.
    rounded = tl.minimum(tl.maximum(steps, -128.0), 127.0) + 12582912.0
    return rounded.to(tl.int32, bitcast=True).to(tl.int8), scale


@kernel
def _quantise_row(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    fixed_scale: float | None,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Quantises one token to `out`, [tokens, WIDTH], and writes its scale to `scales`, [tokens].

    With a `residual`, the input is the result of `add_norm`. If `GATED`, it is the result of `silu_mul`.
    Either is first rounded to the model's dtype, as it would be between two kernels. `largest`, [tokens],
    may give the largest magnitude of each token across the ranks.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, token * WIDTH + columns
    pdl_launch_dependents(PDL)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, mask, other=0.0)
    pdl_wait(PDL)
    if residual_ptr is not None:
        total = add_to_residual(x_ptr, residual_ptr, WIDTH, BLOCK, SPLITS)
        row = (total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * weight).to(
            residual_ptr.dtype.element_ty
        )
    elif GATED:
        gate = tl.load(x_ptr + token * WIDTH + offsets, mask, other=0.0).to(tl.float32)
        up = tl.load(x_ptr + (token + 1) * WIDTH + offsets, mask, other=0.0)
        row = (gate * tl.sigmoid(gate) * up).to(up.dtype)
    else:
        row = tl.load(x_ptr + offsets, mask, other=0.0)
    wide = row.to(tl.float32)
    if out_ptr.dtype.element_ty == tl.int8:
        if largest_ptr is None:
            largest = tl.max(tl.where(wide == wide, tl.abs(wide), float("inf")))
        else:
            largest = tl.load(largest_ptr + token)
        values, scale = _to_int8(wide, largest, fixed_scale)
    else:
        if fixed_scale is None:
            scale = dynamic_scale(tl.max(tl.abs(wide)), residual_ptr is not None)
        else:
            scale = tl.full((), fixed_scale, tl.float32)
        values = to_fp8(wide * tl.div_rn(1.0, scale), out_ptr.dtype.element_ty)
    tl.store(scales_ptr + token, scale)
    tl.store(out_ptr + offsets, values, mask)


def quantise_rows(
    x: Tensor, fixed_scale: float | None, dtype: torch.dtype = FP8, all_reduce_max: AllReduceMax | None = None
) -> tuple[Tensor, Tensor]:
    """Maps contiguous [tokens, width] to `dtype` (FP8 or INT8), with float32 scales, [tokens, 1]."""
    largest = all_reduce_max(largest_magnitudes(x)) if all_reduce_max else None
    return _launch(x, (x, None, None, largest), fixed_scale, dtype)


def norm_quantise(
    x: Tensor | None, residual: Tensor, norm: Norm, fixed_scale: float | None, dtype: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    """Runs `add_norm` and `quantise_rows` in one kernel."""
    return _launch(residual, (x, residual, norm.weight, None), fixed_scale, dtype, eps=norm.eps)


def act_quantise(
    gate_up: Tensor, fixed_scale: float | None, dtype: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    """Runs `silu_mul` and `quantise_rows` in one kernel."""
    return _launch(gate_up, (gate_up, None, None, None), fixed_scale, dtype, gated=True)


def _launch(
    like: Tensor,
    inputs: Sequence[Tensor | None],
    scale: float | None,
    dtype: torch.dtype,
    eps: float = 0.0,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    tokens, width = len(like), like.shape[1] // 2 if gated else like.shape[1]
    stored = dtype if dtype == torch.int8 else storage_type(like.device)
    out, block = new_rows(like, tokens, width, stored), power_of_two(width)
    scales = like.new_empty(tokens, 1, dtype=torch.float32)
    arguments = *inputs, out, scales, scale, eps, gated, width, block, count_splits(inputs[0])
    _quantise_row[(tokens,)](*arguments, num_warps=warps_for(block), **pdl_options(like.device))
    return out, scales
