"""Runs FP8 W8A8 GEMMs in cuBLAS, which is faster than our kernels on many tokens. `scaled.py` calls it.

cuBLAS takes weights that have a scale for each output, or one for each block of 128 by 128.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..interface import FP8, ScaledMatrix
from ..launch import with_spare_rows

_BLOCK = 128
_ALIGNMENT = 4  # cuBLAS reads block scales in runs of 16 bytes, along the tokens and along K

Gemm = Callable[[Tensor, Tensor], Tensor]  # maps the results of `quantise_rows` to the layer's output


def bind(matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> Gemm | None:
    """Returns the GEMM with these weights, or None if cuBLAS does not take them."""
    values, scales, (n, k) = matrix.values, matrix.scales, matrix.values.shape
    if not (dtype == torch.bfloat16 and values.dtype == FP8 and matrix.quantizes_inputs):
        return None
    if matrix.group >= k:
        is_aligned = n % 16 == k % 16 == 0
        return functools.partial(_multiply_per_channel, values, scales, bias) if is_aligned else None
    is_regular = matrix.group == _BLOCK and n % _BLOCK == k % (_BLOCK * _ALIGNMENT) == 0
    if not (is_regular and bias is None and _has_block_scales(values.device)):
        return None
    # A TP shard may start inside a block, and a checkpoint's blocks may have fewer than 128 outputs.
    block_scales = scales[:, ::_BLOCK]
    if not torch.equal(block_scales.repeat_interleave(_BLOCK, 1), scales):
        return None
    by_output = block_scales.T.clone(memory_format=torch.contiguous_format)
    return functools.partial(_multiply_blocks, values, by_output)


def _has_block_scales(device: torch.device) -> bool:
    """Whether this build of torch can multiply with block scales, which came with CUDA 12.9."""
    release = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    return device.type == "cuda" and release >= (12, 9)


def _multiply_per_channel(
    values: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor, x_scales: Tensor
) -> Tensor:
    return torch._scaled_mm(
        x, values.T, x_scales, scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _multiply_blocks(values: Tensor, scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
    """`scales` is [n / 128, k / 128]. The tokens are padded with uninitialised rows, as in `new_rows`."""
    (rows, k), padded = x.shape, -(-len(x) // _ALIGNMENT) * _ALIGNMENT
    repeated = x_scales.new_empty(k // _BLOCK, padded)  # cuBLAS wants a token's scale for each block of K
    repeated[:, :rows] = x_scales.T
    x = with_spare_rows(x)[:padded]
    return torch._scaled_mm(x, values.T, repeated.T, scales.T, out_dtype=torch.bfloat16)[:rows]
