"""The Triton helpers that the decode and prefill kernels of Gated DeltaNet share.

They find a value of the state in its page, and compute the gates. `interface.py` defines the state's layout.
A state is addressed through a pointer to its head's values in page 0, and one to its row of the page table.
"""

import triton.language as tl

from ..launch import kernel
from . import interface

_L2_NORM_EPS = tl.constexpr(interface.L2_NORM_EPS)


@kernel
def state_pointers(
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    offsets: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to these offsets of a head's state, of which each page holds `PIECE` values."""
    return state_ptr + tl.load(pages_ptr + offsets // PIECE).to(tl.int64) * PAGE_STRIDE + offsets % PIECE


@kernel
def matrix_pointers(
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    KEY: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to [ROWS, KEY] of a state head's matrices, which are stacked by rows."""
    rows, columns = (first_row + tl.arange(0, ROWS))[:, None], tl.arange(0, KEY)[None, :]
    if PIECE >= KEY:  # A row lies within one page, so it needs one look-up.
        pages = tl.load(pages_ptr + rows // (PIECE // KEY)).to(tl.int64)
        # Triton 3.6 vectorises the accesses only if `KEY` multiplies after the remainder is taken.
        pointers = state_ptr + (pages * PAGE_STRIDE + (rows % (PIECE // KEY) * KEY + columns))
    else:
        pointers = state_pointers(state_ptr, pages_ptr, rows * KEY + columns, PAGE_STRIDE, PIECE)
    return pointers


@kernel
def ring_pointers(
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    position: tl.tensor,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to these channels of the convolution's input at a position of at least 1 - WIDTH."""
    row = (position + (WIDTH - 1)) % (WIDTH - 1)
    offsets = GROUP * VALUE * KEY + row * (2 * KEY + GROUP * VALUE) + channels
    return state_pointers(state_ptr, pages_ptr, offsets, PAGE_STRIDE, PIECE)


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
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, EPS: tl.constexpr, VALUE: tl.constexpr, KDA: tl.constexpr
) -> tl.tensor:
    """Returns RMSNorm(x) * SiLU(z), or RMSNorm(x) * sigmoid(z) for KDA, for each row of [rows, VALUE]."""
    scale, z = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE + EPS), z.to(tl.float32)
    return x * scale * weight * (tl.sigmoid(z) if KDA else silu(z))
