"""The Hopper GEMM for weight-only quantised matrices, for linear layers and for experts.

`dispatch.py` calls it, with a matrix from `repack.py` and a tiling from `tiling.py`.

The weights are the MMA's A operand and the tokens its B operand, so a block can have as few as 8 tokens.
Codes, scales and inputs pass through a multi-stage `cp.async` pipeline in shared memory; TMA could not gather
an expert's tokens. Each thread then dequantises its own codes in registers while the previous WGMMA runs.
Several programs share an SM, and fill each other's stalls. A block of 8 tokens uses `mma.sync`, which takes
fewer instructions than WGMMA at that size.

The kernel is written in Gluon, because plain Triton cannot fix which thread holds which weight, or load
weights before it waits for the previous kernel.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..gluon_names import async_load, barrier, function
from ..interface import ExpertActivation
from ..launch import pdl_launch_dependents
from ..moe.interface import ExpertLists, activate, find_tile_among
from .general import row_arguments
from .pipeline import allocate_buffers, copy_layout, load_weights, read_weights, weight_pointers, weight_rows
from .repack import RepackedMatrix
from .tiling import Tiling

_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["rows", "blocks", "group_shift"])
_GROUP_M = gl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2
_MAX_REGISTERS = 128  # for programs of eight warps, so that two of them fit an SM


@function
def _linear_tile(rows: gl.tensor, blocks: gl.tensor, BLOCK_M: gl.constexpr) -> "tl.tuple":
    """Returns this program's block of weights and its first row, in a linear layer."""
    band = gl.program_id(0) // (_GROUP_M * blocks) * _GROUP_M
    within, size = gl.program_id(0) - band * blocks, gl.minimum(gl.cdiv(rows, BLOCK_M) - band, _GROUP_M)
    return within // size, (band + within % size) * BLOCK_M


@function
def _load_inputs(
    pointers: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    left: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
) -> None:
    """Starts to copy `left` tokens from input `start` on, and closes the stage's group of copies.

    Past the last token and past input `end`, it writes zeros.
    """
    slots = gl.arange(0, pointers.shape[0], gl.SliceLayout(1, pointers.type.layout))[:, None]
    columns = gl.arange(0, pointers.shape[1], gl.SliceLayout(0, pointers.type.layout))[None, :]
    async_load(buffer, pointers + start, (slots < left) & (columns < end - start))
    async_copy.commit_group()


@function
def _multiply_stage(
    acc: gl.tensor,
    buffers: "tl.tuple",
    inputs: gl.shared_memory_descriptor,
    stage: gl.tensor,
    KIND: gl.constexpr,
) -> gl.tensor:
    """Adds one stage's product to `acc`, [BLOCK_N, BLOCK_M]. The last WGMMA may still be running.

    A stage must have at least two WGMMAs. With one, the next stage's weights would overwrite the registers
    that the running WGMMA reads, and the compiler would not notice.
    """
    BLOCK_M: gl.constexpr = inputs.shape[0]
    BLOCK_K: gl.constexpr = inputs.shape[1]
    WIDTH: gl.constexpr = 64 if BLOCK_K > 64 and BLOCK_M > 8 and acc.shape[0] == 16 * gl.num_warps() else 32
    layout: gl.constexpr = acc.type.layout
    held: tl.tuple = ()
    for start in gl.static_range(0, BLOCK_K, WIDTH):
        weights, held = read_weights(buffers, stage, held, start, WIDTH, KIND, inputs.dtype)
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
        columns = inputs.slice(start, WIDTH, 1).permute((1, 0))
        if BLOCK_M == 8:
            acc = ampere.mma_v2(weights, columns.load(gl.DotOperandLayout(1, layout, 2)), acc)
        else:
            acc = hopper.warpgroup_mma_wait(1, (hopper.warpgroup_mma(weights, columns, acc, is_async=True),))
    return acc


@function
def _accumulate(
    acc: gl.tensor,
    weights: "tl.tuple",
    buffers: "tl.tuple",
    sizes: "tl.tuple",
    xs: gl.tensor,
    left: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    KIND: gl.constexpr,
    WORDS: gl.constexpr,
) -> gl.tensor:
    """Runs the main loop over the inputs from `begin` to `end`, on the first `left` rows of `xs`.

    The caller has already started to load the weights of all stages but one.
    """
    BLOCK_M: gl.constexpr = xs.shape[0]
    BLOCK_K: gl.constexpr = xs.shape[1]
    AHEAD: gl.constexpr = buffers[0].shape[0] - 1
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    inputs = gl.allocate_shared_memory(xs.dtype.element_ty, [AHEAD + 1, BLOCK_M, BLOCK_K], layout)
    for stage in range(AHEAD):
        _load_inputs(xs, inputs.index(stage), left, begin + stage * BLOCK_K, end)
    stage, free = 0, AHEAD
    # The maximum tells the compiler that the loop runs. Otherwise ptxas would serialise the WGMMAs.
    for step in range(gl.maximum(gl.cdiv(end - begin, BLOCK_K), 1)):
        async_copy.wait_group(AHEAD - 1)
        if BLOCK_M > 8:  # WGMMA reads the inputs through the async proxy
            hopper.fence_async_shared()
        barrier()
        if BLOCK_M > 8:  # a WGMMA may read the previous stage until the first of this stage has started
            acc = _multiply_stage(acc, buffers, inputs.index(stage), stage, KIND)
            barrier()
        start = begin + (step + AHEAD) * BLOCK_K
        load_weights(weights, buffers, sizes, free, start, end, WORDS)
        _load_inputs(xs, inputs.index(free), left, start, end)
        if BLOCK_M == 8:
            acc = _multiply_stage(acc, buffers, inputs.index(stage), stage, KIND)
        stage, free = gl.where(stage == AHEAD, 0, stage + 1), stage
    if BLOCK_M > 8:
        acc = hopper.warpgroup_mma_wait(0, (acc,))
    async_copy.wait_group(0)  # the epilogue reuses the buffers' memory
    barrier()
    return acc


@function
def store_tile(
    tile: gl.tensor,
    out_ptr: gl.tensor,
    rows_ptr: gl.tensor | None,
    row: gl.tensor,
    left: gl.tensor,
    column: gl.tensor,
    width: gl.tensor,
) -> None:
    """Stores the first `left` rows of a 2-D tile in `out`, [rows, width], from `column` on.

    They go to the rows that `rows_ptr` lists, or without it to consecutive rows from `row` on.
    """
    each: gl.constexpr = min(8, tile.numel // (32 * gl.num_warps()))
    layout: gl.constexpr = copy_layout(tile.shape[1], each, gl.num_warps())
    slots = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    rows = row + slots if rows_ptr is None else gl.load(rows_ptr + slots, slots < left, other=0)
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    values = gl.convert_layout(tile.to(out_ptr.dtype.element_ty), layout)
    gl.store(
        out_ptr + rows.to(gl.int64)[:, None] * width + columns,
        values,
        (slots < left)[:, None] & (columns < width),
    )


@_kernel
def _packed_hopper_gemm(
    x_ptr: gl.tensor,
    matrix: "tl.tuple",
    output_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    n: int,
    k: int,
    group_shift: int,
    blocks: int,
    split_size: int,
    counts_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    rows: int,
    LOCAL: gl.constexpr,
    LOCAL_BLOCK: gl.constexpr,
    TOP_K: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    ACTIVATION: gl.constexpr,
    ALPHA: gl.constexpr,
    LIMIT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Multiplies `BLOCK_M` rows of `x`, [rows, k], by one of the `blocks` blocks of the weights, [n, k].

    The grid's second axis splits k into ranges of `split_size` inputs, and `out` is [splits, rows, n]. With
    an `ACTIVATION`, it is half as wide. With `counts_ptr`, the weights are a stack of experts, and the rows
    are those of `GroupedGemm.forward`.
    """
    GATED: gl.constexpr = ACTIVATION is not None
    WARPS: gl.constexpr = gl.num_warps()
    WORDS: gl.constexpr = 2 if KIND == "int8" else 1
    x_layout: gl.constexpr = copy_layout(BLOCK_K, 8, WARPS)
    slots, split = gl.arange(0, BLOCK_M, gl.SliceLayout(1, x_layout)), gl.program_id(1)
    if counts_ptr is None:
        block, row = _linear_tile(rows, blocks, BLOCK_M)
        first_output, left, x_rows = 0, rows - row, row + slots
    else:
        tl.extra.cuda.gdc_wait()
        # In this layout every warp has all the counts, so the search needs no barrier.
        experts = gl.arange(0, LOCAL_BLOCK, gl.BlockedLayout([max(1, LOCAL_BLOCK // 32)], [32], [WARPS], [0]))
        tile, block = gl.program_id(0) // blocks, gl.program_id(0) % blocks
        expert, position, row, left = find_tile_among(experts, counts_ptr, tile, LOCAL, BLOCK_M)
        if left <= 0:
            return
        first_output, pairs_ptr = expert.to(gl.int64) * n, lists_ptr + expert * rows + position
        x_rows = gl.load(pairs_ptr + slots, slots < left, other=0) // TOP_K if GATED else row + slots
    xs = (
        x_ptr + x_rows.to(gl.int64)[:, None] * k + gl.arange(0, BLOCK_K, gl.SliceLayout(0, x_layout))[None, :]
    )

    sizes, begin = (n, k, group_shift), split * split_size
    end = gl.minimum(split * split_size + split_size, k)
    buffers = allocate_buffers(matrix, STAGES, BLOCK_N, BLOCK_K, GROUP, WORDS)
    weights = weight_pointers(matrix, buffers, sizes, first_output, block, GATED, WORDS)
    for stage in range(STAGES - 1):
        load_weights(weights, buffers, sizes, stage, begin + stage * BLOCK_K, end, WORDS)
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [2 if BLOCK_M == 8 else 3, 0], [WARPS, 1], [16, 8] if BLOCK_M == 8 else [16, BLOCK_M, 16]
    )
    own = first_output + weight_rows(
        gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout)), block, n, BLOCK_N, GATED
    )
    output_scales = gl.load(output_scales_ptr + own)
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + own, split == 0, other=0.0)
    tl.extra.cuda.gdc_wait()
    # After a linear layer, the next GEMM loads its first weights early. An expert's GEMM could not do that.
    pdl_launch_dependents(counts_ptr is None)
    acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, layout)
    acc = _accumulate(acc, weights, buffers, sizes, xs, left, begin, end, KIND, WORDS)
    pdl_launch_dependents(counts_ptr is not None)

    acc *= output_scales[:, None]
    if bias_ptr is not None:
        acc += bias.to(gl.float32)[:, None]
    if GATED:
        gate, up = gl.split(gl.permute(gl.reshape(acc, [BLOCK_N // 16, 2, 8, BLOCK_M]), (3, 0, 2, 1)))
        activated = gl.reshape(activate(gate, up, ACTIVATION, ALPHA, LIMIT), [BLOCK_M, BLOCK_N // 2])
        store_tile(activated, out_ptr, None, row, left, block * (BLOCK_N // 2), n // 2)
    else:
        rows_ptr = None if counts_ptr is None else pairs_ptr
        store_tile(gl.permute(acc, (1, 0)), out_ptr, rows_ptr, split * rows + row, left, block * BLOCK_N, n)


def multiply(
    x: Tensor,
    matrix: RepackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    activation: ExpertActivation | None = None,
    lists: ExpertLists | None = None,
) -> Any:
    """Implements `PackedGemm.multiply` for a repacked matrix."""
    n, k = matrix.scales.shape[-1], x.shape[1]
    blocks, (row_blocks, rows) = -(-n // tiling.block_n), row_arguments(x, lists, tiling.block_m)
    return _packed_hopper_gemm[(row_blocks * blocks, tiling.splits)](
        *(x, matrix.tensors, matrix.output_scales, bias, out),
        *(n, k, matrix.group_shift, blocks, tiling.split_size(k), *rows),
        *(matrix.kind, min(1 << matrix.group_shift, tiling.block_k), *(activation or (None, None, None))),
        *(tiling.block_m, tiling.block_n, tiling.block_k, tiling.stages),
        num_warps=tiling.warps,
        maxnreg=_MAX_REGISTERS if tiling.warps == 8 else None,
        launch_pdl=True,
    )
