"""FP8 (E4M3) in Triton: the conversions, and per-token quantisation of activations.

The quantisation kernel can include the RMSNorm or the activation that produces its input. Before Ada, Triton
has no FP8 type, so there a kernel takes FP8 as bytes and converts them with integer operations.
"""

import functools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from .interface import FP8, Norm
from .launch import kernel, new_rows, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two
from .norm import add_to_residual, count_splits, warps_for


@functools.cache
def storage_type(device: torch.device) -> torch.dtype:
    """Returns the dtype in which kernels on this device take FP8 tensors."""
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return FP8 if has_fp8 else torch.uint8


@kernel
def round_to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest FP8 value, and returns it as float32. It saturates, and NaN stays NaN.

    A kernel that also stores the FP8 value must use this instead of `fp8_to_fp16(to_fp8(x))`, for which ptxas
    12.8 assigns wrong registers.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    # Adding 2**20 times the leading bit leaves three mantissa bits. Below 2**-6, FP8 is subnormal.
    leading = tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
    large = (leading + (20 << 23)).to(tl.float32, bitcast=True)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    rounded = ((size + large - large).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@kernel
def to_fp8(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Converts float32 to the nearest FP8 value, in the type `STORED`."""
    if STORED.is_fp8() and tl.target_info.cuda_capability_geq(9):  # on Ada, Triton rounds to float16 first
        stored = x.to(STORED)
    else:
        half = (tl.abs(round_to_fp8(x)) * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(x == x, half.to(tl.int32) >> 7, 0x7F) | sign).to(tl.uint8).to(STORED, bitcast=True)
    return stored


@kernel
def fp8_to_fp16(stored: tl.tensor) -> tl.tensor:
    """Converts FP8 to float16, which holds every value exactly."""
    if stored.dtype.is_fp8():
        wide = stored.to(tl.float16)
    else:
        size, sign = stored.to(tl.uint16) & 0x7F, stored.to(tl.uint16) & 0x80
        bits = tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16) | (sign << 8)
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    return wide


@kernel
def dynamic_scale(largest: tl.tensor, NORMED: tl.constexpr) -> tl.tensor:
    """Returns a row's scale from its largest magnitude. The reference `quantise_rows` explains the rule."""
    largest = tl.maximum(largest, 2.0**-100)
    leading = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return largest * (1 / 448) if NORMED else leading * (1 / 128)


@kernel
def _quantise_row(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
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
    Either is first rounded to the model's dtype, as it would be between two kernels.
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
    if fixed_scale is None:
        scale = dynamic_scale(tl.max(tl.abs(row.to(tl.float32))), residual_ptr is not None)
    else:
        scale = tl.full((), fixed_scale, tl.float32)
    tl.store(scales_ptr + token, scale)
    tl.store(
        out_ptr + offsets,
        to_fp8(row.to(tl.float32) * tl.div_rn(1.0, scale), out_ptr.dtype.element_ty),
        mask,
    )


def quantise_rows(x: Tensor, fixed_scale: float | None) -> tuple[Tensor, Tensor]:
    """Maps contiguous [tokens, width] to FP8 of that shape, and float32 scales, [tokens, 1]."""
    return _launch(x, (x, None, None), fixed_scale)


def norm_quantise(
    x: Tensor | None, residual: Tensor, norm: Norm, fixed_scale: float | None
) -> tuple[Tensor, Tensor]:
    """Runs `add_norm` and `quantise_rows` in one kernel."""
    return _launch(residual, (x, residual, norm.weight), fixed_scale, eps=norm.eps)


def act_quantise(gate_up: Tensor, fixed_scale: float | None) -> tuple[Tensor, Tensor]:
    """Runs `silu_mul` and `quantise_rows` in one kernel."""
    return _launch(gate_up, (gate_up, None, None), fixed_scale, gated=True)


def _launch(
    like: Tensor, inputs: Sequence[Tensor | None], scale: float | None, eps: float = 0.0, gated: bool = False
) -> tuple[Tensor, Tensor]:
    tokens, width = len(like), like.shape[1] // 2 if gated else like.shape[1]
    out, block = new_rows(like, tokens, width, storage_type(like.device)), power_of_two(width)
    scales = like.new_empty(tokens, 1, dtype=torch.float32)
    arguments = *inputs, out, scales, scale, eps, gated, width, block, count_splits(inputs[0])
    _quantise_row[(tokens,)](*arguments, num_warps=warps_for(block), **pdl_options(like.device))
    return out, scales
