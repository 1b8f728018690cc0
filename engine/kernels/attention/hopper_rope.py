"""The Gluon helpers with which `hopper_decode.py` normalises and rotates heads, as `rope.py` does.

RoPE mixes each feature with one partner. A thread loads its features' partners from memory too, so the heads
may have any layout. Heads are [1, heads, features], and `ROTARY` of their features rotate.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from ..gluon_names import function


@function
def _partners(features: gl.tensor, ROTARY: gl.constexpr) -> gl.tensor:
    half: gl.constexpr = ROTARY // 2
    run: gl.constexpr = half & -half  # this many consecutive features have consecutive partners
    partners = gl.where(features < half, features + half, features - half)
    return gl.max_contiguous(gl.multiple_of(partners, [1, 1, run]), [1, 1, run])


@function
def load_pairs(
    heads_ptr: gl.tensor, features: gl.tensor, SHAPE: gl.constexpr, ROTARY: gl.constexpr
) -> "tl.tuple":
    """Loads each feature and its partner, which is 0 for a feature that does not rotate."""
    own = gl.load(heads_ptr + features, features < SHAPE.head_size, other=0.0)
    return own, gl.load(heads_ptr + _partners(features, ROTARY), features < ROTARY, other=0.0)


@function
def load_factors(
    angles_ptr: gl.tensor, norm_ptr: gl.tensor, features: gl.tensor, SHAPE: gl.constexpr, ROTARY: gl.constexpr
) -> "tl.tuple":
    """Returns what multiplies each feature and what multiplies its partner, with the norm's weights in both.

    `angles_ptr` points to a position's row of the table of cosines and sines.
    """
    cosines, rotates = angles_ptr + features % (ROTARY // 2), features < ROTARY
    own, other = gl.load(cosines, rotates, other=1.0), gl.load(cosines + ROTARY // 2, rotates, other=0.0)
    other = gl.where(features < ROTARY // 2, -other, other)
    if norm_ptr is not None:
        own_weights, other_weights = load_pairs(norm_ptr, features, SHAPE, ROTARY)
        own, other = own * own_weights.to(gl.float32), other * other_weights.to(gl.float32)
    return own, other


@function
def inverse_rms(heads: gl.tensor, SHAPE: gl.constexpr, EPS: gl.constexpr) -> gl.tensor:
    wide = heads.to(gl.float32)
    return gl.rsqrt(gl.sum(wide * wide, 2, keep_dims=True) / SHAPE.head_size + EPS)


@function
def rotate(pairs: "tl.tuple", factors: "tl.tuple", SHAPE: gl.constexpr, EPS: gl.constexpr) -> gl.tensor:
    """Returns the rotated heads in the model's dtype. They get an RMSNorm too, unless `EPS` is None."""
    rotated = pairs[0].to(gl.float32) * factors[0] + pairs[1].to(gl.float32) * factors[1]
    if EPS is not None:
        rotated *= inverse_rms(pairs[0], SHAPE, EPS)
    return rotated.to(pairs[0].dtype)
