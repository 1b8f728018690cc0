"""The Gluon functions that turn repacked codes into an MMA's A operand. `pipeline.py` calls them.

To keep up with an H200's memory, an SM must dequantise about 35 weights a clock, which leaves fewer than four
instructions for each. So the functions work on pairs of 16-bit floats in an int32, and use no conversion
instruction. A mask alone turns a code into a float:

- An integer code in the lowest byte of a float is a subnormal number, equal to the code times 2^-133 in bf16,
  or times 2^-24 in float16.
- An E2M1 code whose bits lie at the float's sign and around the end of its exponent is the E2M1 value times
  2^-126 in bf16, or times 2^-14 in float16.

`repack.py` has enlarged the scales to cancel most of that factor, and the GEMM's epilogue cancels the rest.
A weight is rounded once, as if it had been dequantised to the model's dtype. Only int4 zero points add a
second rounding, which `repack.py` keeps small. Eight weights take 9 instructions in int4, and 14 in FP4.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from ..gluon_names import constexpr_function, function
from . import repack

_fp4_bits = constexpr_function(repack.fp4_bits)
_BOTH_HALVES = gl.constexpr(0x10001)  # multiplying 16 bits by it copies them to both halves of a word
_SIGN_BITS = gl.constexpr(0x80008000 - (1 << 32))


@constexpr_function
def _ptx(operation: str, operands: int, dtype: gl.dtype) -> str:
    registers = ", ".join(f"${index}" for index in range(operands + 1))
    return f"{operation}.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2 {registers};"


@function
def _pairwise(OPERATION: gl.constexpr, operands: "tl.tuple", DTYPE: gl.constexpr) -> gl.tensor:
    """Applies "mul", "sub" or "fma" to int32 tensors that each hold two floats of `DTYPE`."""
    code: gl.constexpr = _ptx(OPERATION, len(operands), DTYPE)
    constraints: gl.constexpr = "=r,r,r" if len(operands) == 2 else "=r,r,r,r"
    return gl.inline_asm_elementwise(code, constraints, operands, gl.int32, True, 1)


@function
def group_constants(tables: "tl.tuple", KIND: gl.constexpr, DTYPE: gl.constexpr) -> "tl.tuple":
    """Prepares what `dequantise` needs of one group. `tables` has each output's scale and any zero point.

    It returns the scale of a word's even pairs, the scale of its odd pairs, and an offset. An int4 code of an
    odd pair is masked in its byte's upper nibble, which saves a shift and makes it 16 times larger. The
    offset is minus the zero point times the scale, except that int8 zero points are returned as they are.
    """
    IS_BF16: gl.constexpr = DTYPE.is_bf16()
    if KIND == "fp4":  # an E5M3 byte becomes the top of a float16, or gets three more exponent bits for bf16
        scale = tables[0].to(gl.int32) * ((16 if IS_BF16 else 128) * _BOTH_HALVES)
        scale += (0x7000 if IS_BF16 else 0) * _BOTH_HALVES
        odd_scale, offset = scale, scale
    else:
        scale = gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [tables[0]], gl.int32, True, 1)
        sixteenth = gl.full_like(scale, (0x3D80 if IS_BF16 else 0x2C00) * _BOTH_HALVES)
        odd_scale = _pairwise("mul", (scale, sixteenth), DTYPE) if KIND == "int4" else scale
        zero = (
            tables[1].to(gl.int32) if len(tables) > 1 else gl.full_like(scale, 8 if KIND == "int4" else 128)
        )
        offset = zero * _BOTH_HALVES
        if KIND == "int4" or len(tables) == 1:
            offset = _pairwise("mul", (scale, offset + _SIGN_BITS), DTYPE)
    return scale, odd_scale, offset


@function
def _masked_pair(words: "tl.tuple", PAIR: gl.constexpr, KIND: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Extracts one of a thread's four pairs of codes, as two tiny floats."""
    if KIND == "int8":
        pair = (words[PAIR // 2] >> PAIR % 2 * 8) & 0xFF * _BOTH_HALVES
    elif KIND == "int4":
        pair = (words[0] >> PAIR // 2 * 8) & (0xF0 if PAIR % 2 else 0x0F) * _BOTH_HALVES
    else:
        target: gl.constexpr = _fp4_bits(0, DTYPE.is_bf16())
        source: gl.constexpr = _fp4_bits(PAIR, DTYPE.is_bf16())
        magnitude_shift: gl.constexpr = target[0] - source[0]
        sign_shift: gl.constexpr = target[1] - source[1]
        mask: gl.constexpr = (7 << target[0]) * _BOTH_HALVES
        if magnitude_shift > sign_shift:  # one multiplication does both shifts
            fields = words[0] & (7 << source[0] | 1 << source[1]) * _BOTH_HALVES
            pair = fields * (1 << magnitude_shift | 1 << sign_shift) & (mask + _SIGN_BITS)
        else:
            magnitudes = words[0] << magnitude_shift if magnitude_shift >= 0 else words[0] >> -magnitude_shift
            pair = magnitudes & mask | words[0] << sign_shift & _SIGN_BITS
    return pair


@function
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
        scale = gl.convert_layout(groups[index // 2][index % 2], layout, assert_trivial=True)[:, None]
        offset = gl.convert_layout(groups[index // 2][2], layout, assert_trivial=True)[:, None]
        if KIND == "fp4":
            pair = _pairwise("mul", (pair, scale), DTYPE)
        elif KIND == "int8" and HAS_ZERO_POINTS:
            pair = _pairwise("mul", (_pairwise("sub", (pair, offset), DTYPE), scale), DTYPE)
        else:
            pair = _pairwise("fma", (pair, scale, offset), DTYPE)
        low, high = gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16, gl.int16), True, 1
        )
        pairs += (gl.join(low, high).to(DTYPE, bitcast=True),)
    weights = gl.join(gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3]))
    return gl.reshape(gl.permute(weights, (0, 4, 3, 1, 2)), [weights.shape[0], 32])
