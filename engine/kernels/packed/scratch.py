"""Runs a weight-only linear layer on many tokens, by dequantising its matrix into scratch memory for cuBLAS.

`dispatch.py` calls it for long prompts. The fused kernels would dequantise every weight again for each block
of tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor

SCRATCH_WEIGHTS = 1 << 27  # the most weights that are dequantised at once; the memory plan counts them
_CUBLAS_TILE = 256  # a piece of the matrix is a whole number of cuBLAS's widest tiles


def multiply(x: Tensor, n: int, unpack_rows: Callable[[int, Tensor], None], bias: Tensor | None) -> Tensor:
    """Maps [tokens, k] to [tokens, n]. A large matrix is dequantised and multiplied in pieces of equal size.

    `unpack_rows(first, out)` must fill `out` with the matrix's rows from `first` on.
    """
    k = x.shape[1]
    tiles, most_tiles = -(-n // _CUBLAS_TILE), max(1, SCRATCH_WEIGHTS // (_CUBLAS_TILE * k))
    pieces = -(-tiles // most_tiles)
    piece_rows = -(-tiles // pieces) * _CUBLAS_TILE
    scratch, out = x.new_empty(min(piece_rows, n), k), x.new_empty(len(x), n)
    for first in range(0, n, piece_rows):
        weights, columns = scratch[: n - first], slice(first, first + piece_rows)
        unpack_rows(first, weights)
        if bias is None:
            torch.mm(x, weights.T, out=out[:, columns])
        else:
            torch.addmm(bias[columns], x, weights.T, out=out[:, columns])
    return out
