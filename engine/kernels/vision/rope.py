"""The rotary embedding of a vision tower's queries and keys, whose angles are given for each patch."""

import triton.language as tl
from torch import Tensor

from ..launch import kernel

_BLOCK = 256


@kernel
def _rotate_halves(
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates all pairs of one token. Feature `i` of a head is paired with feature `HALF + i`."""
    token = tl.program_id(0).to(tl.int64)
    for start in tl.static_range(0, HEADS * HALF, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mask, angles = pairs < HEADS * HALF, token * 2 * HALF + pairs % HALF
        cos, sin = tl.load(cos_ptr + angles, mask), tl.load(sin_ptr + angles, mask)
        first_ptr = x_ptr + token * STRIDE + pairs // HALF * 2 * HALF + pairs % HALF
        first, second = (
            tl.load(first_ptr, mask).to(tl.float32),
            tl.load(first_ptr + HALF, mask).to(tl.float32),
        )
        tl.store(first_ptr, first * cos - second * sin, mask)
        tl.store(first_ptr + HALF, second * cos + first * sin, mask)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Implements `Kernels.rotate_halves`."""
    tokens, heads, size = x.shape
    _rotate_halves[(tokens,)](x, cos, sin, x.stride(0), heads, size // 2, _BLOCK, num_warps=2)
