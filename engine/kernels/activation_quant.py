"""Per-token quantisation of activations to FP8 or INT8, for the W8A8 GEMMs.

The kernel can include the RMSNorm or the activation that produces its input. `reference/scaled.py` defines
the rounding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .activation import gated
from .fp8_quant import dynamic_scale, storage_type, to_fp8
from .interface import FP8, Activation, AllReduceMax, Kernels, Norm
from .launch import kernel, new_rows, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two
from .norm import MAX_SMALL_BLOCK, add_to_residual, count_splits, row_options
from .reference.scaled import largest_magnitudes

_CHUNK = 4096  # the columns that `_quantise_row` loads at once from a row that it reads twice


@kernel
def _magnitudes(row: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Returns the absolute values in float32. INT8 has no NaN, so for it a NaN counts as infinity."""
    magnitudes = tl.abs(row.to(tl.float32))
    return tl.where(magnitudes == magnitudes, magnitudes, float("inf")) if tl.int8 == STORED else magnitudes


@kernel
def _scale_for(
    largest: tl.tensor, fixed_scale: float | None, NORMED: tl.constexpr, STORED: tl.constexpr
) -> tl.tensor:
    """Returns a row's scale, given its largest magnitude."""
    if tl.int8 == STORED and fixed_scale is None:
        scale = tl.maximum(largest, 2.0**-100) * (1 / 127.5)
    elif tl.int8 == STORED:
        scale = tl.where(largest == float("inf"), largest, fixed_scale)
    elif fixed_scale is None:
        scale = dynamic_scale(largest, NORMED)
    else:
        scale = tl.full((), fixed_scale, tl.float32)
    return scale


@kernel
def _rounded(
    row: tl.tensor, scale: tl.tensor, largest: tl.tensor, DYNAMIC: tl.constexpr, STORED: tl.constexpr
) -> tl.tensor:
    """Divides by `scale`, and rounds to the type `STORED`."""
    wide = row.to(tl.float32)
    quotients = wide * tl.div_rn(1.0, scale)
    if tl.int8 == STORED:
        if DYNAMIC:
            quotients = tl.where((wide == -largest) & (wide < 0), -128.0, quotients)
        # Adding 1.5 * 2**23 rounds to the nearest integer, and leaves that integer in the lowest bits.
        shifted = tl.minimum(tl.maximum(quotients, -128.0), 127.0) + 12582912.0
        values = shifted.to(tl.int32, bitcast=True).to(tl.int8)
    else:
        values = to_fp8(quotients, STORED)
    return values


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
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Quantises one token to `out`, [tokens, WIDTH], and writes its scale to `scales`, [tokens].

    With a `residual`, the input is the result of `add_norm`. With an `ACTIVATION`, it is that of
    `act_and_mul`. Either is first rounded to the model's dtype, as it would be between two kernels.
    `largest`, [tokens], may give the largest magnitude of each token across the ranks. A plain input may be
    wider than `BLOCK`, and is then read twice, which takes fewer registers.
    """
    # With runs of 8, each thread stores the values that it has loaded, and no shared memory is needed.
    token, columns = tl.program_id(0).to(tl.int64), tl.max_contiguous(tl.arange(0, BLOCK), 8)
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
    elif ACTIVATION is not None:
        gate = tl.load(x_ptr + token * WIDTH + offsets, mask, other=0.0).to(tl.float32)
        up = tl.load(x_ptr + (token + 1) * WIDTH + offsets, mask, other=0.0)
        row = gated(gate, up, ACTIVATION).to(up.dtype)
    else:
        row = tl.load(x_ptr + offsets, mask, other=0.0)
    stored: tl.constexpr = out_ptr.dtype.element_ty
    magnitudes = _magnitudes(row, stored)
    for start in tl.static_range(BLOCK, WIDTH, BLOCK):
        chunk = tl.load(x_ptr + offsets + start, columns < WIDTH - start, other=0.0)
        magnitudes = tl.maximum(magnitudes, _magnitudes(chunk, stored))
    largest = tl.max(magnitudes) if largest_ptr is None else tl.load(largest_ptr + token)
    scale = _scale_for(largest, fixed_scale, residual_ptr is not None, stored)
    tl.store(scales_ptr + token, scale)
    chunks: tl.tuple = (row,)
    for index in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        # The loads stay a few chunks ahead, because none may be moved before an earlier store.
        for start in tl.static_range(len(chunks) * BLOCK, min(WIDTH, (index + 4) * BLOCK), BLOCK):
            chunks += (tl.load(x_ptr + offsets + start, columns < WIDTH - start, other=0.0),)
        values = _rounded(chunks[index], scale, largest, fixed_scale is None, stored)
        tl.store(out_ptr + offsets + index * BLOCK, values, columns < WIDTH - index * BLOCK)


def quantise_rows(
    x: Tensor, fixed_scale: float | None, dtype: torch.dtype = FP8, all_reduce_max: AllReduceMax | None = None
) -> tuple[Tensor, Tensor]:
    """Maps contiguous [tokens, width] to `dtype` (FP8 or INT8), with float32 scales, [tokens, 1]."""
    largest = all_reduce_max(largest_magnitudes(x)) if all_reduce_max else None
    return _launch_quantise_row(x, (x, None, None, largest), fixed_scale, dtype)


def norm_quantise(
    x: Tensor | None, residual: Tensor, norm: Norm, fixed_scale: float | None, dtype: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    """Runs `add_norm` and `quantise_rows` in one kernel."""
    return _launch_quantise_row(residual, (x, residual, norm.weight, None), fixed_scale, dtype, eps=norm.eps)


def act_quantise(
    gate_up: Tensor, fixed_scale: float | None, dtype: torch.dtype = FP8, activation: Activation = "silu"
) -> tuple[Tensor, Tensor]:
    """Runs `act_and_mul` and `quantise_rows` in one kernel."""
    return _launch_quantise_row(
        gate_up, (gate_up, None, None, None), fixed_scale, dtype, activation=activation
    )


class InputQuantiser(NamedTuple):
    """Prepares the input of one GEMM. Each method returns the input and its scales, if it is quantised."""

    kernels: Kernels
    dtype: torch.dtype | None = None  # FP8 or INT8 for W8A8; None leaves the input in the model's dtype
    fixed_scale: float | None = None
    all_reduce_max: AllReduceMax | None = None

    def plain(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return (
            quantise_rows(x, self.fixed_scale, self.dtype, self.all_reduce_max) if self.dtype else (x, None)
        )

    def after_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
        if self.dtype:
            return norm_quantise(x, residual, norm, self.fixed_scale, self.dtype)
        return self.kernels.add_norm(x, residual, norm), None

    def after_activation(self, gate_up: Tensor, activation: Activation) -> tuple[Tensor, Tensor | None]:
        if self.dtype and not self.all_reduce_max:
            return act_quantise(gate_up, self.fixed_scale, self.dtype, activation)
        return self.plain(self.kernels.act_and_mul(gate_up, activation))


def _launch_quantise_row(
    like: Tensor,
    inputs: Sequence[Tensor | None],
    scale: float | None,
    dtype: torch.dtype,
    eps: float = 0.0,
    activation: Activation | None = None,
) -> tuple[Tensor, Tensor]:
    """`inputs` are the kernel's first four arguments, and `like` gives the shape and the device."""
    tokens, width = len(like), like.shape[1] // 2 if activation else like.shape[1]
    stored = dtype if dtype == torch.int8 else storage_type(like.device)
    out, block = new_rows(like, tokens, width, stored), power_of_two(width)
    if block > MAX_SMALL_BLOCK and inputs[1] is None and not activation:
        block = _CHUNK
    scales = like.new_empty(tokens, 1, dtype=torch.float32)
    arguments = *inputs, out, scales, scale, eps, activation, width, block, count_splits(inputs[0])
    _quantise_row[(tokens,)](*arguments, **row_options(block), **pdl_options(like.device))
    return out, scales
