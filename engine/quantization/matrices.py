"""Operations on a weight matrix in any of the three forms that kernels take. The formats use them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.interface import PackedMatrix, ScaledMatrix
from ..kernels.reference.packed import unpacked
from ..kernels.reference.scaled import dequantised

Matrix = Tensor | ScaledMatrix | PackedMatrix
_WEIGHTS_PER_CHUNK = 2**23  # bounds the float32 scratch memory of quantising or dequantising a matrix


def size_bytes(matrix: Matrix) -> int:
    fields = (matrix,) if isinstance(matrix, Tensor) else matrix
    return sum(field.nbytes for field in fields if isinstance(field, Tensor))


def weights_of(matrix: Matrix) -> Tensor:
    """Returns the tensor that holds the weights themselves, without their scales."""
    if isinstance(matrix, Tensor):
        return matrix
    return matrix.values if isinstance(matrix, ScaledMatrix) else matrix.codes


def select_rows(matrix: Matrix, rows: slice, expert: int | None = None) -> Matrix:
    """Returns a view of some output rows of a matrix, or of one expert's matrix in a stack."""
    stack = () if expert is None else (expert,)
    weights, by_row = weights_of(matrix)[*stack, rows], (*stack, ..., rows)
    if isinstance(matrix, Tensor):
        return weights
    if isinstance(matrix, ScaledMatrix):
        return matrix._replace(values=weights, scales=matrix.scales[by_row])
    return matrix._replace(
        codes=weights,
        scales=matrix.scales[by_row],
        zero_points=None if matrix.zero_points is None else matrix.zero_points[by_row],
        output_scales=None if matrix.output_scales is None else matrix.output_scales[by_row],
        column_groups=None if matrix.column_groups is None else matrix.column_groups[stack],
    )


def row_chunks(weights: Tensor) -> Iterator[slice]:
    """Divides the rows of a matrix into slices that are small enough to be converted in float32."""
    step = max(1, _WEIGHTS_PER_CHUNK // weights.shape[1])
    return (slice(start, start + step) for start in range(0, len(weights), step))


def dequantize_into(target: Tensor, matrix: Matrix) -> None:
    """Writes the weights that `matrix` stands for into `target`, [outputs, inputs]."""
    for chunk in row_chunks(target):
        rows = select_rows(matrix, chunk)
        if isinstance(rows, ScaledMatrix):
            rows = dequantised(rows)
        target[chunk] = unpacked(rows) if isinstance(rows, PackedMatrix) else rows


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs uint8 values under 16 in pairs along the last dimension, with the first in the low nibble."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Splits int32 words into uint8 values of 4 or 8 bits along the last dimension, lowest bits first."""
    octets = as_bytes(words)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def as_bytes(words: Tensor) -> Tensor:
    """Returns the bytes of int32 words with any strides, so that the last dimension grows by four times."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
