"""Rewrites a `PackedMatrix`, once at load time, into the layout that the Hopper kernel reads.

`dispatch.py` calls it. `dequantise.py` is its counterpart on the GPU, and explains the bit patterns.

An MMA takes its A operand from registers. Four threads share a row of weights, and of every 32 consecutive
inputs, thread `t` holds the four pairs that start at `2t`, `2t + 8`, `2t + 16` and `2t + 24`. The repacked
codes keep those eight weights together, so that a thread loads exactly its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import PackedMatrix
from ..reference.packed import float_scales

FRAGMENT_N, FRAGMENT_K = 8, 64  # the outputs and inputs of a fragment, which a warp loads in one instruction
_SLAB_BYTES = 8 << 20  # codes are converted this many at a time, which bounds the temporary memory
_WHOLE_ROW_SHIFT = 30  # the `group_shift` of a matrix with one scale for each output


class RepackedMatrix(NamedTuple):
    """A `PackedMatrix` in the Hopper kernel's layout. A stack of experts has one more leading dimension."""

    kind: str
    # int32 [outputs / 8, words]. Each row is a sequence of fragments, and a fragment is [8 outputs, 4
    # threads, words of a thread]. The inputs are padded to a whole fragment.
    codes: Tensor
    # [groups, outputs]. Each output's scales are multiplied by a power of two that moves the largest one near
    # the top of the model's dtype. For "fp4" they are then stored as unsigned E5M3 bytes.
    scales: Tensor
    group_shift: int  # log2 of the group size
    zero_points: Tensor | None
    output_scales: Tensor  # float32 [outputs]; it undoes the powers of two in `scales` and in the codes

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The codes, the scales and any zero points, as the kernels take them."""
        return (self.codes, self.scales, *(() if self.zero_points is None else (self.zero_points,)))

    @property
    def weight_bytes(self) -> float:
        """The size of one weight, with its share of the scales and zero points."""
        group_bytes = sum(table.itemsize for table in self.tensors[1:])
        return (1 if self.kind == "int8" else 0.5) + group_bytes / min(1 << self.group_shift, FRAGMENT_K)


def _one_code_per_byte(codes: Tensor, kind: str) -> Tensor:
    return codes if kind == "int8" else torch.stack((codes & 15, codes >> 4), -1).flatten(1)


def sort_columns(matrix: PackedMatrix) -> tuple[PackedMatrix, Tensor | None]:
    """Undoes GPTQ's activation order, if sorting the columns by group gives whole, consecutive groups.

    It returns the sorted matrix, and the order in which to gather the inputs. A rank that holds only a range
    of the inputs has parts of many groups. It gets back its own matrix, and None.
    """
    if matrix.column_groups is None:
        return matrix, None
    groups, order = matrix.column_groups.sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(len(groups), device=groups.device) // matrix.group):
        return matrix, None
    codes = _one_code_per_byte(matrix.codes, matrix.kind)[:, order]
    codes = codes if matrix.kind == "int8" else codes[:, ::2] | codes[:, 1::2] << 4
    return matrix._replace(codes=codes, column_groups=None), order.int()


def can_repack(matrix: PackedMatrix, inputs: int) -> bool:
    """Whether the Hopper kernel can run this matrix.

    It copies 16 bytes at a time, and applies one scale to at least 16 consecutive inputs. Its FP4 scales
    have no sign.
    """
    groups, outputs = matrix.scales.shape[-2:]
    has_regular_groups = groups == 1 or (matrix.group >= 16 and matrix.group.bit_count() == 1)
    if not has_regular_groups or matrix.column_groups is not None or inputs % 16 or outputs % 16:
        return False
    return matrix.kind != "fp4" or bool((float_scales(matrix.scales) >= 0).all())


def _interleave(codes: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Converts codes from uint8 [outputs, bytes] to int32 [outputs / 8, words]."""
    codes = _one_code_per_byte(codes, kind)
    codes = functional.pad(codes, (0, -codes.shape[1] % FRAGMENT_K))
    # The dimensions become [outputs / 8, fragment, output, thread, run of 32 inputs, pair, half of the pair].
    codes = codes.view(len(codes) // FRAGMENT_N, FRAGMENT_N, -1, 2, 4, 4, 2).permute(0, 2, 1, 5, 3, 4, 6)
    if kind == "int8":
        return codes.reshape(*codes.shape[:-2], 2, 2, 2).mT.flatten(1).view(torch.int32)
    halves = torch.zeros_like(codes[..., 0, :], dtype=torch.int16, memory_format=torch.contiguous_format)
    for pair in range(4):
        code = codes[..., pair, :].short()
        if kind == "int4":
            halves |= code << 4 * pair
        else:
            magnitude_bit, sign_bit = fp4_bits(pair, dtype == torch.bfloat16)
            halves |= (code & 7) << magnitude_bit | (code >> 3) << sign_bit
    return halves.flatten(1).view(torch.int32)


def fp4_bits(pair: int, is_bf16: bool) -> tuple[int, int]:
    """Returns the lowest bit of a pair's 3-bit magnitude, and its sign bit, in each half of a word.

    Pair 0 lies where the 16-bit type has its own sign and the boundary between its exponent and mantissa.
    Pair 1 gets there with one shift, and the other two pairs need separate shifts for the two fields.
    """
    return ((6 if is_bf16 else 9) - 3 * pair) % 12, (15, 12, 14, 13)[pair]


def _normalise(matrix: PackedMatrix, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the `scales` and the `output_scales` of the repacked matrix."""
    scales = float_scales(matrix.scales)
    exponents = torch.frexp(scales.abs().amax(-2)).exponent
    powers = torch.ldexp(torch.ones_like(scales[..., 0, :]), exponents)
    scales = scales / powers.unsqueeze(-2)  # now below 1
    if matrix.kind == "fp4":
        scales, factor = (scales.mul_(2.0**15).half().view(torch.int16) >> 7).byte(), 2.0**-1
    elif dtype == torch.bfloat16:
        scales, factor = scales.mul_(2.0**127).to(dtype), 2.0**6
    else:
        scales, factor = scales.mul_(2.0**15).to(dtype), 2.0**9
    output_scales = powers * factor * (1.0 if matrix.output_scales is None else matrix.output_scales)
    return scales, output_scales.contiguous()


def _should_mirror(scales: Tensor, zero_points: Tensor) -> Tensor:
    """Returns the groups of an int4 matrix to store with 15 - code, 15 - zero point and minus the scale.

    That leaves every weight as it is. The kernel computes `code * scale + offset` in one instruction, so the
    offset, minus the zero point times the scale, is rounded to 16 bits. This picks the form that rounds less.
    One of the two is exact for ten of the 16 zero points, among them the commonest, 7 and 8. For the others,
    the error is at most that of rounding a weight of six times the scale.
    """
    mantissas = torch.frexp(scales.float()).mantissa

    def error(points: Tensor) -> Tensor:
        exact = mantissas * points
        return (exact.to(scales.dtype) - exact).abs()

    return (zero_points < 16) & (error(15 - zero_points) < error(zero_points))


def repack(matrix: PackedMatrix, dtype: torch.dtype) -> RepackedMatrix:
    """Repacks a matrix that `can_repack` accepts, for a model in bf16 or float16."""
    *experts, outputs, row_bytes = matrix.codes.shape
    slab_rows = max(1, _SLAB_BYTES // (FRAGMENT_N * row_bytes)) * FRAGMENT_N
    fragment_bytes = FRAGMENT_K if matrix.kind == "int8" else FRAGMENT_K // 2
    words = FRAGMENT_N * -(-row_bytes // fragment_bytes) * fragment_bytes // 4
    codes = matrix.codes.new_empty(*experts, outputs // FRAGMENT_N, words, dtype=torch.int32)
    scales, output_scales = _normalise(matrix, dtype)
    group_shift = matrix.group.bit_length() - 1 if scales.shape[-2] > 1 else _WHOLE_ROW_SHIFT
    zero_points, flips = matrix.zero_points, None
    if zero_points is not None and matrix.kind == "int4":
        mirror = _should_mirror(scales, zero_points)
        scales, zero_points = scales.where(~mirror, -scales), zero_points.where(~mirror, 15 - zero_points)
        flips = (mirror.byte() * 255).mT.flatten(0, -2)
    sources, targets = matrix.codes.flatten(0, -2), codes.view(-1, words)
    group_of_byte = torch.arange(0, 2 * row_bytes, 2, device=codes.device) >> group_shift
    for first in range(0, len(sources), slab_rows):
        rows = slice(first, first + slab_rows)
        slab = sources[rows] if flips is None else sources[rows] ^ flips[rows, group_of_byte]
        targets[rows.start // FRAGMENT_N : rows.stop // FRAGMENT_N] = _interleave(slab, matrix.kind, dtype)
    zero_points = None if zero_points is None else zero_points.contiguous()
    return RepackedMatrix(matrix.kind, codes, scales.contiguous(), group_shift, zero_points, output_scales)
