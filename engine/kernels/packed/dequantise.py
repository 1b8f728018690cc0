"""The Gluon functions that turn repacked codes into WGMMA's A operand, in registers. `hopper.py` calls them.

To keep up with an H200's memory, an SM must dequantise about 35 weights a clock, which leaves fewer than four
instructions for each. So the functions work on pairs of 16-bit floats in an int32, and use no conversion
instruction. A mask alone turns a code into a float:

- An integer code in the lowest byte of a float is a subnormal number, equal to the code times 2^-133 in bf16,
  or times 2^-24 in float16.
- An E2M1 code whose bits lie at the float's sign and around the end of its exponent is the E2M1 value times
  2^-126 in bf16, or times 2^-14 in float16.

`repack.py` has enlarged the scales to cancel most of that factor, and the GEMM's epilogue cancels the rest.
Every weight is rounded once, as if it had been dequantised to the model's dtype. Eight weights take 9
instructions in symmetric int4, 13 with zero points, and 15 in FP4.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import repack

gluon_function: Callable[..., Any] = gluon.jit
_constexpr_function: Callable[..., Any] = gluon.constexpr_function
_fp4_bits = _constexpr_function(repack.fp4_bits)
_BOTH_HALVES = gl.constexpr(0x10001)  # multiplying 16 bits by it copies them to both halves of a word


@_constexpr_function
def _ptx(operation: str, operands: int, dtype: gl.dtype) -> str:
    registers = ", ".join(f"${index}" for index in range(operands + 1))
    return f"{operation}.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2 {registers};"


@gluon_function
def _pairwise(OPERATION: gl.constexpr, operands: "tl.tuple", DTYPE: gl.constexpr) -> gl.tensor:
    """Applies "mul", "sub" or "fma" to int32 tensors that each hold two floats of `DTYPE`."""
    code: gl.constexpr = _ptx(OPERATION, len(operands), DTYPE)
    constraints: gl.constexpr = "=r,r,r" if len(operands) == 2 else "=r,r,r,r"
    return gl.inline_asm_elementwise(code, constraints, operands, gl.int32, True, 1)


@gluon_function
def _shift_left(words: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    return words << BITS if BITS >= 0 else words >> -BITS


@gluon_function
def group_constants(
    scales: gl.tensor, zero_points: gl.tensor | None, KIND: gl.constexpr, DTYPE: gl.constexpr
) -> "tl.tuple":
    """Prepares what `dequantise` needs of one group, from its scale and zero point for each output.

    It returns two (scale, offset) tuples, for the even and the odd pairs of a word. An int4 code of an odd
    pair is masked in the byte's upper nibble, which saves a shift and makes it 16 times larger.
    """
    IS_BF16: gl.constexpr = DTYPE.is_bf16()
    if KIND == "fp4":  # an E5M3 byte becomes the top of a float16, or gets three more exponent bits for bf16
        scale = scales.to(gl.int32) * ((16 if IS_BF16 else 128) * _BOTH_HALVES)
        scale += (0x7000 if IS_BF16 else 0) * _BOTH_HALVES
        even, odd = (scale, scale), (scale, scale)
    else:
        scale = gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [scales], gl.int32, True, 1)
        if zero_points is None:  # the offset is minus the middle code times the scale, which is exact
            minus_middle: gl.constexpr = (0x8008 if KIND == "int4" else 0x8080) * _BOTH_HALVES - (1 << 32)
            offset = _pairwise("mul", (scale, gl.full_like(scale, minus_middle)), DTYPE)
        else:
            offset = zero_points.to(gl.int32) * _BOTH_HALVES
        even, odd = (scale, offset), (scale, offset)
        if KIND == "int4":
            sixteenth = gl.full_like(scale, (0x3D80 if IS_BF16 else 0x2C00) * _BOTH_HALVES)
            odd = _pairwise("mul", (scale, sixteenth), DTYPE), offset if zero_points is None else offset << 4
    return even, odd


@gluon_function
def _masked_pair(words: "tl.tuple", PAIR: gl.constexpr, KIND: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Extracts one of a thread's four pairs of codes, as two tiny floats."""
    if KIND == "int8":
        pair = (words[PAIR // 2] >> PAIR % 2 * 8) & 0xFF * _BOTH_HALVES
    elif KIND == "int4":
        pair = (words[0] >> PAIR // 2 * 8) & (0xF0 if PAIR % 2 else 0x0F) * _BOTH_HALVES
    else:
        target: gl.constexpr = _fp4_bits(0, DTYPE.is_bf16())
        source: gl.constexpr = _fp4_bits(PAIR, DTYPE.is_bf16())
        magnitudes = _shift_left(words[0], target[0] - source[0]) & (7 << target[0]) * _BOTH_HALVES
        pair = magnitudes | (words[0] << target[1] - source[1]) & 0x8000 * _BOTH_HALVES - (1 << 32)
    return pair


@gluon_function
def dequantise(
    words: "tl.tuple",
    groups: "tl.tuple",
    HAS_ZERO_POINTS: gl.constexpr,
    KIND: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Returns the weights for 32 inputs, [outputs, 32].

    `words` has one tensor of [outputs, 4 threads] for 4-bit codes, and two for int8. `groups` has the
    `group_constants` of the first 16 inputs and of the last 16.
    """
    layout: gl.constexpr = gl.SliceLayout(1, words[0].type.layout)
    pairs: tl.tuple = ()
    for index in gl.static_range(4):
        pair = _masked_pair(words, index, KIND, DTYPE)
        scale = gl.convert_layout(groups[index // 2][index % 2][0], layout, assert_trivial=True)[:, None]
        offset = gl.convert_layout(groups[index // 2][index % 2][1], layout, assert_trivial=True)[:, None]
        if KIND == "fp4":
            pair = _pairwise("mul", (pair, scale), DTYPE)
        elif HAS_ZERO_POINTS:
            pair = _pairwise("mul", (_pairwise("sub", (pair, offset), DTYPE), scale), DTYPE)
        else:
            pair = _pairwise("fma", (pair, scale, offset), DTYPE)
        low, high = gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16, gl.int16), True, 1
        )
        pairs += (gl.join(low, high).to(DTYPE, bitcast=True),)
    weights = gl.join(gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3]))
    return gl.reshape(gl.permute(weights, (0, 4, 3, 1, 2)), [weights.shape[0], 32])
