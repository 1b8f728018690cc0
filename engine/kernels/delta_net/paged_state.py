"""The Triton helpers that the decode and prefill kernels of Gated DeltaNet share.

They find a value of the state in its page, and compute the gates. `interface.py` defines the state's layout.
A state is addressed through a pointer to its head's values in page 0, and one to its row of the page table.
"""

from dataclasses import dataclass

import triton.language as tl

from ..launch import kernel
from . import interface

_L2_NORM_EPS = tl.constexpr(interface.L2_NORM_EPS)


@dataclass(frozen=True)
class StateLayout:
    """A layer's sizes and the strides of its state. Every kernel takes it as the constant `LAYOUT`."""

    heads: int  # state heads
    group: int  # the value heads of each state head
    value_heads: int
    key_size: int
    value_size: int
    channels: int  # of one state head
    conv_width: int
    is_kda: bool
    kept_width: int  # as in `DeltaNetShape`
    page_stride: int
    head_stride: int
    piece: int  # the number of a head's values that one page holds


@kernel
def state_pointers(
    state_ptr: tl.tensor, pages_ptr: tl.tensor, offsets: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns pointers to these offsets of a head's state, of which each page holds `LAYOUT.piece` values."""
    pages = tl.load(pages_ptr + offsets // LAYOUT.piece).to(tl.int64)
    return state_ptr + pages * LAYOUT.page_stride + offsets % LAYOUT.piece


@kernel
def matrix_pointers(
    state_ptr: tl.tensor, pages_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns pointers to `rows`, [n, 1], and `columns`, [1, key size], of a head's stacked matrices."""
    KEY: tl.constexpr = LAYOUT.key_size
    if LAYOUT.piece >= KEY:  # A row lies within one page, so it needs one look-up.
        pages = tl.load(pages_ptr + rows // (LAYOUT.piece // KEY)).to(tl.int64)
        # Triton 3.6 vectorises the accesses only if `KEY` multiplies after the remainder is taken.
        pointers = state_ptr + (pages * LAYOUT.page_stride + (rows % (LAYOUT.piece // KEY) * KEY + columns))
    else:
        pointers = state_pointers(state_ptr, pages_ptr, rows * KEY + columns, LAYOUT)
    return pointers


@kernel
def ring_pointers(
    state_ptr: tl.tensor, pages_ptr: tl.tensor, position: tl.tensor, channels: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns pointers to these channels of the convolution's input at `position`.

    The state keeps the last width - 1 inputs in a ring buffer. `position` may be as low as 1 - width.
    """
    row = (position + (LAYOUT.conv_width - 1)) % (LAYOUT.conv_width - 1)
    offsets = LAYOUT.group * LAYOUT.value_size * LAYOUT.key_size + row * LAYOUT.channels + channels
    return state_pointers(state_ptr, pages_ptr, offsets, LAYOUT)


@kernel
def everywhere_if(condition: tl.tensor) -> tl.tensor:
    """Turns a scalar into a mask for any tile. Triton's interpreter cannot use a scalar comparison as one."""
    return tl.zeros((1, 1), tl.int32) + tl.where(condition, 1, 0) != 0


@kernel
def log_decay(a: tl.tensor, rate: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """Returns -rate * softplus(a + dt_bias)."""
    x = a.to(tl.float32) + dt_bias
    return -rate * (tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x))))


@kernel
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@kernel
def unit_length(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + _L2_NORM_EPS)


@kernel
def gated_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, EPS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns RMSNorm(x) * SiLU(z), or RMSNorm(x) * sigmoid(z) for KDA, for [rows, value size]."""
    scale, z = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / LAYOUT.value_size + EPS), z.to(tl.float32)
    return x * scale * weight * (tl.sigmoid(z) if LAYOUT.is_kda else silu(z))
