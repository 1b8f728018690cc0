"""The Hopper kernel that writes rows of a repacked matrix out as 16-bit weights, for `scratch.py`."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..gluon_names import barrier
from .hopper import store_tile
from .pipeline import allocate_buffers, load_weights, read_weights, weight_pointers, weight_rows
from .repack import RepackedMatrix

_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["group_shift", "first_block"])
_BLOCK_N, _BLOCK_K = 64, 256


@_kernel
def _hopper_unpack_rows(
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


def unpack_rows(matrix: RepackedMatrix, first: int, out: Tensor) -> None:
    """Fills `out`, [rows, k], with the weights from row `first` on.

    `first` is a multiple of 64, and so is `rows` unless `out` ends at the matrix's last row.
    """
    (rows, k), n = out.shape, matrix.scales.shape[-1]
    _hopper_unpack_rows[(-(-k // _BLOCK_K), -(-rows // _BLOCK_N))](
        *(matrix.tensors, matrix.output_scales, out, n, k, matrix.group_shift, first // _BLOCK_N),
        *(matrix.kind, min(1 << matrix.group_shift, _BLOCK_K), _BLOCK_N, _BLOCK_K),
        launch_pdl=True,
    )
