"""Runs a repacked linear layer on many tokens, by dequantising its matrix into scratch memory for cuBLAS.

`dispatch.py` calls it for long prompts. The fused kernel in `hopper.py` would dequantise every weight once
for each 128 tokens, and that work does not overlap with the tensor cores' work.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..gluon_names import barrier
from .hopper import store_tile
from .pipeline import allocate_buffers, load_weights, read_weights, weight_pointers, weight_rows
from .repack import RepackedMatrix
from .tiling import SCRATCH_WEIGHTS

_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["group_shift", "first_block"])
_BLOCK_N, _BLOCK_K = 64, 256
_CUBLAS_TILE = 256  # a piece of the matrix is a whole number of cuBLAS's widest tiles


@_kernel
def _dequantise_matrix(
    matrix: "tl.tuple",
    output_scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    n: int,
    k: int,
    group_shift: int,
    first_block: int,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
) -> None:
    """Writes one tile of the weights, [n, k], to `out`, whose first row is that of block `first_block`."""
    WORDS: gl.constexpr = 2 if KIND == "int8" else 1
    sizes, start, block = (n, k, group_shift), gl.program_id(0) * BLOCK_K, first_block + gl.program_id(1)
    tl.extra.cuda.gdc_launch_dependents()
    buffers = allocate_buffers(matrix, 1, BLOCK_N, BLOCK_K, GROUP, WORDS)
    load_weights(
        weight_pointers(matrix, buffers, sizes, 0, block, False, WORDS), buffers, sizes, 0, start, k, WORDS
    )
    async_copy.commit_group()
    layout: gl.constexpr = gl.DotOperandLayout(
        0, gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8]), 2
    )
    own = weight_rows(gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout)), block, n, BLOCK_N, False)
    output_scales = gl.load(output_scales_ptr + own)[:, None]
    tl.extra.cuda.gdc_wait()  # an earlier kernel may still use the memory of `out`
    async_copy.wait_group(0)
    barrier()
    held: tl.tuple = ()
    for offset in gl.static_range(0, BLOCK_K, 64):
        weights, held = read_weights(buffers, 0, held, offset, 64, KIND, out_ptr.dtype.element_ty)
        tile = gl.convert_layout(weights, layout, assert_trivial=True).to(gl.float32) * output_scales
        store_tile(tile, out_ptr, None, gl.program_id(1) * BLOCK_N, n - block * BLOCK_N, start + offset, k)


def multiply(x: Tensor, matrix: RepackedMatrix, bias: Tensor | None) -> Tensor:
    """Maps [rows, k] to [rows, n]. A large matrix is dequantised and multiplied in pieces of similar size."""
    n, k = matrix.scales.shape[-1], x.shape[1]
    tiles, most_tiles = -(-n // _CUBLAS_TILE), max(1, SCRATCH_WEIGHTS // (_CUBLAS_TILE * k))
    piece = -(-tiles // -(-tiles // most_tiles)) * _CUBLAS_TILE
    scratch, out = x.new_empty(min(piece, n), k), x.new_empty(len(x), n)
    for first in range(0, n, piece):
        weights, columns = scratch[: n - first], slice(first, first + piece)
        _dequantise_matrix[(-(-k // _BLOCK_K), -(-len(weights) // _BLOCK_N))](
            *(matrix.tensors, matrix.output_scales, weights, n, k, matrix.group_shift, first // _BLOCK_N),
            *(matrix.kind, min(1 << matrix.group_shift, _BLOCK_K), _BLOCK_N, _BLOCK_K),
            launch_pdl=True,
        )
        if bias is None:
            torch.mm(x, weights.T, out=out[:, columns])
        else:
            torch.addmm(bias[columns], x, weights.T, out=out[:, columns])
    return out
