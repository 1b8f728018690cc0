"""FP8 (E4M3) in Triton: the conversions, and the rounding of activations with the kernel that makes them.

Before Ada, Triton has no such type. Given FP8 as bytes, a kernel converts them with integer operations.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from .interface import FP8, Norm
from .launch import await_earlier, kernel, let_next_start, new_rows, overlap, power_of_two
from .norm import add_update, parts_of


@functools.cache
def storage_type(device: torch.device) -> torch.dtype:
    """The type in which kernels take FP8 there."""
    return (
        FP8 if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9) else torch.uint8
    )


@kernel
def nearest(x: tl.tensor) -> tl.tensor:
    """The FP8 value for a float32, as a float32. It saturates, and NaN stays NaN.

    If the FP8 is stored too, use this and not `widen(narrow(x))`, for which ptxas 12.8 takes wrong registers.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    # A sum with 2**20 times the leading bit keeps three more bits. Below 2**-6 the steps stop shrinking.
    leading = tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
    large = (leading + (20 << 23)).to(tl.float32, bitcast=True)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    rounded = ((size + large - large).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@kernel
def narrow(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """From float32, to the `nearest` value."""
    if STORED.is_fp8() and tl.target_info.cuda_capability_geq(9):  # on Ada, Triton rounds to float16 first
        stored = x.to(STORED)
    else:
        half = (tl.abs(nearest(x)) * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(x == x, half.to(tl.int32) >> 7, 0x7F) | sign).to(tl.uint8).to(STORED, bitcast=True)
    return stored


@kernel
def widen(stored: tl.tensor) -> tl.tensor:
    """To float16, which holds every value exactly."""
    if stored.dtype.is_fp8():
        wide = stored.to(tl.float16)
    else:
        size, sign = stored.to(tl.uint16) & 0x7F, stored.to(tl.uint16) & 0x80
        bits = tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16) | (sign << 8)
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    return wide


@kernel
def scale_for(largest: tl.tensor, NORMED: tl.constexpr) -> tl.tensor:
    """Of a row, as the twin of `round_rows` explains."""
    largest = tl.maximum(largest, 2.0**-100)
    leading = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return largest * (1 / 448) if NORMED else leading * (1 / 128)


@kernel
def _round_row(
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
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row is first rounded to the model's type, as it would be between two kernels."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, token * WIDTH + columns
    let_next_start(OVERLAP)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, inside, other=0.0)
    await_earlier(OVERLAP)
    if residual_ptr is not None:
        total = add_update(x_ptr, residual_ptr, WIDTH, BLOCK, PARTS)
        row = (total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * weight).to(
            residual_ptr.dtype.element_ty
        )
    elif GATED:
        gate = tl.load(x_ptr + token * WIDTH + offsets, inside, other=0.0).to(tl.float32)
        up = tl.load(x_ptr + (token + 1) * WIDTH + offsets, inside, other=0.0)
        row = (gate * tl.sigmoid(gate) * up).to(up.dtype)
    else:
        row = tl.load(x_ptr + offsets, inside, other=0.0)
    if fixed_scale is None:
        scale = scale_for(tl.max(tl.abs(row.to(tl.float32))), residual_ptr is not None)
    else:
        scale = tl.full((), fixed_scale, tl.float32)
    tl.store(scales_ptr + token, scale)
    tl.store(
        out_ptr + offsets,
        narrow(row.to(tl.float32) * tl.div_rn(1.0, scale), out_ptr.dtype.element_ty),
        inside,
    )


def round_rows(x: Tensor, fixed_scale: float | None) -> tuple[Tensor, Tensor]:
    """Contiguous [tokens, width] to FP8, and float32 scales of [tokens, 1]. The twin explains those."""
    return _launch(x, x.shape[1], (x, None, None), fixed_scale)


def round_norm(
    x: Tensor | None, residual: Tensor, norm: Norm, fixed_scale: float | None
) -> tuple[Tensor, Tensor]:
    """`add_norm`, and then `round_rows`."""
    return _launch(residual, residual.shape[1], (x, residual, norm.weight), fixed_scale, eps=norm.eps)


def round_gated(gate_up: Tensor, fixed_scale: float | None) -> tuple[Tensor, Tensor]:
    """`silu_mul`, and then `round_rows`."""
    return _launch(gate_up, gate_up.shape[1] // 2, (gate_up, None, None), fixed_scale, gated=True)


def _launch(
    like: Tensor,
    width: int,
    inputs: tuple[Tensor | None, ...],
    fixed_scale: float | None,
    eps: float = 0.0,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    tokens, block = len(like), power_of_two(width)
    out = new_rows(like, tokens, width, storage_type(like.device))
    scales, warps = like.new_empty(tokens, 1, dtype=torch.float32), min(max(block // 512, 4), 16)
    _round_row[(tokens,)](
        *(*inputs, out, scales, fixed_scale, eps, gated, width, block, parts_of(inputs[0])),
        num_warps=warps,
        **overlap(like.device),
    )
    return out, scales
