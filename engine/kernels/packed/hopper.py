"""The Hopper GEMM for weight-only quantised matrices, for linear layers and for experts.

`dispatch.py` calls it, with a matrix from `repack.py` and a tiling from `tiling.py`.

The weights are WGMMA's A operand and the tokens its B operand, so a block can have as few as 8 tokens. Codes,
scales and inputs pass through a multi-stage `cp.async` pipeline in shared memory; TMA could not gather an
expert's tokens. Each thread then dequantises its own codes in registers while the previous WGMMA runs.
Several programs share an SM, and fill each other's stalls.

The kernel is written in Gluon, because plain Triton cannot fix which thread holds which weight, or load
weights before it waits for the previous kernel.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..interface import ExpertActivation
from ..launch import power_of_two
from ..moe.interface import ExpertLists, activate
from .dequantise import dequantise, gluon_function, group_constants
from .repack import RepackedMatrix
from .tiling import Tiling

# Triton 3.6 has only the older names.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_constexpr_function: Callable[..., Any] = gluon.constexpr_function
_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["rows", "blocks", "group_shift", "trigger"])
_GROUP_M = gl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2


@_constexpr_function
def _copy_layout(columns: int, each: int, warps: int) -> Any:
    """Returns the layout in which each thread copies `each` consecutive columns of a 2-D tile."""
    across = min(32, columns // each)
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@_constexpr_function
def _output_layout(block_n: int, warps: int) -> Any:
    """Returns the layout of [1, block_n] that gives each thread its own rows of the A operand."""

    def bases(start: int, stop: int) -> list[list[int]]:
        return [[0, 1 << bit] for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]

    registers, lanes = bases(8, 16) + bases(16 * warps, block_n), [[0, 0], [0, 0], *bases(1, 8)]
    return gl.DistributedLinearLayout(registers, lanes, bases(16, 16 * warps), [], [1, block_n])


@gluon_function
def _weight_rows(
    index: gl.tensor, block: gl.tensor, n: gl.tensor, BLOCK_N: gl.constexpr, GATED: gl.constexpr
) -> gl.tensor:
    """Maps positions in a block of `BLOCK_N` to rows of the matrix. Past the last row, earlier rows repeat.

    If `GATED`, eight gate rows alternate with eight up rows, which puts both values of a pair in one thread.
    """
    if GATED:
        eights = gl.minimum(block * (BLOCK_N // 16) + index // 16, n // 16 - 1) + index // 8 % 2 * (n // 16)
    else:
        eights = gl.minimum(block * (BLOCK_N // 8) + index // 8, n // 8 - 1)
    return eights * 8 + index % 8


@gluon_function
def _load_weights(
    sources: "tl.tuple",
    buffers: "tl.tuple",
    stage: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    sizes: "tl.tuple",
) -> None:
    """Starts to copy one stage of codes, scales and any zero points. Past input `end`, it writes zeros."""
    codes, code_inputs, group_inputs, tables = sources
    code_buffers, table_buffers = buffers
    n, group_shift, words_per_input = sizes
    _async_load(code_buffers.index(stage), codes + start * words_per_input, code_inputs < end - start)
    for table in gl.static_range(len(tables)):
        pointers = tables[table] + (start >> group_shift) * n
        _async_load(table_buffers[table].index(stage), pointers, group_inputs < end - start)


@gluon_function
def _load_group(
    tables: "tl.tuple", stage: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr, DTYPE: gl.constexpr
) -> "tl.tuple":
    """Returns the `group_constants` of one of a stage's groups."""
    BLOCK_N: gl.constexpr = tables[0].shape[2]
    layout: gl.constexpr = _output_layout(BLOCK_N, gl.num_warps())
    scales = gl.reshape(tables[0].index(stage).slice(GROUP, 1).load(layout), [BLOCK_N])
    if len(tables) == 1:
        constants = group_constants(scales, None, KIND, DTYPE)
    else:
        zero_points = gl.reshape(tables[1].index(stage).slice(GROUP, 1).load(layout), [BLOCK_N])
        constants = group_constants(scales, zero_points, KIND, DTYPE)
    return constants


@gluon_function
def _load_fragments(
    codes: gl.shared_memory_descriptor, FRAGMENT: gl.constexpr, KIND: gl.constexpr
) -> "tl.tuple":
    """Returns the `words` for `dequantise` of the first 32 inputs of a fragment, and those of the last 32."""
    EACH: gl.constexpr = 4 if KIND == "int8" else 2
    BLOCK_N: gl.constexpr = codes.shape[0] * 8
    layout: gl.constexpr = gl.BlockedLayout([2, EACH], [1, 32], [gl.num_warps(), 1], [1, 0])
    words = codes.slice(FRAGMENT * 32 * EACH, 32 * EACH, 1).load(layout)
    if KIND == "int8":
        first, second = gl.split(gl.permute(gl.reshape(words, [BLOCK_N, 4, 2, 2]), (0, 1, 3, 2)))
        runs = gl.split(first), gl.split(second)
    else:
        first, second = gl.split(gl.reshape(words, [BLOCK_N, 4, 2]))
        runs = (first,), (second,)
    return runs


@gluon_function
def _multiply_stage(
    acc: gl.tensor,
    buffers: "tl.tuple",
    inputs: gl.shared_memory_descriptor,
    stage: gl.tensor,
    KIND: gl.constexpr,
    PENDING: gl.constexpr,
    PIECE: gl.constexpr,
) -> gl.tensor:
    """Adds one stage's product to `acc`. The last `PENDING` WGMMAs may still be running."""
    code_buffers, tables = buffers
    BLOCK_K: gl.constexpr = inputs.shape[1]
    GROUP: gl.constexpr = BLOCK_K // tables[0].shape[1]
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    for start in gl.static_range(0, BLOCK_K, 32):
        if start % 64 == 0:
            runs = _load_fragments(code_buffers.index(stage), start // 64, KIND)
        if start % GROUP == 0:
            first = _load_group(tables, stage, start // GROUP, KIND, inputs.dtype)
        last = _load_group(tables, stage, start // GROUP + 1, KIND, inputs.dtype) if GROUP == 16 else first
        weights = dequantise(runs[start // 32 % 2], (first, last), len(tables) > 1, KIND, inputs.dtype)
        if (start + 32) % PIECE:
            earlier = weights
        else:
            if PIECE == 64:
                weights = gl.reshape(gl.permute(gl.join(earlier, weights), (0, 2, 1)), [weights.shape[0], 64])
            weights = gl.convert_layout(weights, layout, assert_trivial=True)
            piece = inputs.slice(start + 32 - PIECE, PIECE, 1).permute((1, 0))
            acc = hopper.warpgroup_mma(weights, piece, acc, is_async=True)
            if PENDING > 0:
                acc = hopper.warpgroup_mma_wait(PENDING, (acc,))
    if PENDING == 0:
        acc = hopper.warpgroup_mma_wait(0, (acc,))
    return acc


@gluon_function
def _find_tile(
    counts_ptr: gl.tensor,
    tile: gl.tensor,
    LOCAL: gl.constexpr,
    LOCAL_BLOCK: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> "tl.tuple":
    """Is `find_tile` with an explicit layout, in which every warp has all counts and needs no barrier."""
    experts = gl.arange(
        0, LOCAL_BLOCK, gl.BlockedLayout([max(1, LOCAL_BLOCK // 32)], [32], [gl.num_warps()], [0])
    )
    counts = gl.load(counts_ptr + experts, experts < LOCAL, other=0)
    tiles = gl.cdiv(counts, BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = gl.sum(is_earlier.to(gl.int32))
    position = (tile - gl.sum(gl.where(is_earlier, tiles, 0))) * BLOCK_M
    row = gl.sum(gl.where(is_earlier, counts, 0)) + position
    return expert, position, row, gl.sum(gl.where(experts == expert, counts, 0)) - position


@_kernel
def _packed_hopper_gemm(
    x_ptr: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    zero_points_ptr: gl.tensor,
    output_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    rows: int,
    n: int,
    k: int,
    blocks: int,
    span: int,
    group_shift: int,
    trigger: int,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    LOCAL: gl.constexpr,
    LOCAL_BLOCK: gl.constexpr,
    TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    ALPHA: gl.constexpr,
    LIMIT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
    PENDING: gl.constexpr,
    PIECE: gl.constexpr,
) -> None:
    """Multiplies `BLOCK_M` rows of `x`, [rows, k], by one of the `blocks` blocks of the weights, [n, k]."""
    GATED: gl.constexpr = ACTIVATION is not None
    GROUPED: gl.constexpr = counts_ptr is not None
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    WORDS: gl.constexpr = 2 if KIND == "int8" else 1  # for one input of eight outputs
    program, split = gl.program_id(0), gl.program_id(1)
    if trigger == 0:
        tl.extra.cuda.gdc_launch_dependents()
    if GROUPED:
        tl.extra.cuda.gdc_wait()
        if trigger == 1:
            tl.extra.cuda.gdc_launch_dependents()
        expert, position, row, left = _find_tile(counts_ptr, program // blocks, LOCAL, LOCAL_BLOCK, BLOCK_M)
        if left <= 0:
            return
        block, pairs_ptr = program % blocks, lists_ptr + expert * rows + position
        first_output = expert.to(gl.int64) * n
    else:
        band = program // (_GROUP_M * blocks) * _GROUP_M
        within, size = program - band * blocks, gl.minimum(gl.cdiv(rows, BLOCK_M) - band, _GROUP_M)
        block, row, first_output = within // size, (band + within % size) * BLOCK_M, 0
        left = rows - row
    begin = split * span
    end = gl.minimum(begin + span, k)

    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    layout: gl.constexpr = _copy_layout(BLOCK_K * WORDS, 4, WARPS)
    eights = (
        _weight_rows(gl.arange(0, BLOCK_N // 8, gl.SliceLayout(1, layout)) * 8, block, n, BLOCK_N, GATED) // 8
    )
    words = gl.arange(0, BLOCK_K * WORDS, gl.SliceLayout(0, layout))[None, :]
    codes = (
        codes_ptr + (first_output // 8 + eights.to(gl.int64))[:, None] * (gl.cdiv(k, 64) * 64 * WORDS) + words
    )
    code_buffers = gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N // 8, BLOCK_K * WORDS], plain)

    table_layout: gl.constexpr = _copy_layout(BLOCK_N, 8, WARPS)
    groups = gl.arange(0, BLOCK_K // GROUP, gl.SliceLayout(1, table_layout))[:, None]
    outputs = _weight_rows(gl.arange(0, BLOCK_N, gl.SliceLayout(0, table_layout)), block, n, BLOCK_N, GATED)
    outputs = gl.max_contiguous(gl.multiple_of(outputs, 8), 8)
    offsets = first_output * (((k - 1) >> group_shift) + 1) + groups * n + outputs[None, :]
    table_shape: gl.constexpr = [STAGES, BLOCK_K // GROUP, BLOCK_N]
    tables = (scales_ptr + offsets,)
    table_buffers = (gl.allocate_shared_memory(scales_ptr.dtype.element_ty, table_shape, plain),)
    if zero_points_ptr is not None:
        tables += (zero_points_ptr + offsets,)
        table_buffers += (gl.allocate_shared_memory(gl.uint8, table_shape, plain),)
    sources = codes, words // (64 * WORDS) * 64, groups * GROUP, tables
    buffers, sizes = (code_buffers, table_buffers), (n, group_shift, WORDS)

    x_layout: gl.constexpr = _copy_layout(BLOCK_K, 8, WARPS)
    slots = gl.arange(0, BLOCK_M, gl.SliceLayout(1, x_layout))
    x_rows = gl.load(pairs_ptr + slots, slots < left, other=0) // TOP_K if GROUPED and GATED else row + slots
    # A stage is one ahead of the WGMMAs that may still be reading it.
    AHEAD: gl.constexpr = STAGES - 1
    for stage in range(AHEAD):
        _load_weights(sources, buffers, stage, begin + stage * BLOCK_K, end, sizes)
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_M, 16])
    own = first_output + _weight_rows(gl.arange(0, BLOCK_N, gl.SliceLayout(1, mma)), block, n, BLOCK_N, GATED)
    output_scales = gl.load(output_scales_ptr + own)
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + own)
    if not GROUPED:
        tl.extra.cuda.gdc_wait()
        if trigger == 1:
            tl.extra.cuda.gdc_launch_dependents()
    columns = gl.arange(0, BLOCK_K, gl.SliceLayout(0, x_layout))[None, :]
    xs, is_token = x_ptr + x_rows.to(gl.int64)[:, None] * k + columns, (slots < left)[:, None]
    x_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, BLOCK_K], gl.NVMMASharedLayout(128, 16, 2))
    for stage in range(AHEAD):
        start = begin + stage * BLOCK_K
        _async_load(x_buffers.index(stage), xs + start, is_token & (columns < end - start))
        async_copy.commit_group()

    acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, mma)
    stage, free = 0, AHEAD
    for start in range(begin + AHEAD * BLOCK_K, end + AHEAD * BLOCK_K, BLOCK_K):
        async_copy.wait_group(AHEAD - 1)
        _barrier()
        if PENDING == 0:
            _load_weights(sources, buffers, free, start, end, sizes)
            _async_load(x_buffers.index(free), xs + start, is_token & (columns < end - start))
            async_copy.commit_group()
        acc = _multiply_stage(acc, buffers, x_buffers.index(stage), stage, KIND, PENDING, PIECE)
        if PENDING > 0:
            _barrier()
            _load_weights(sources, buffers, free, start, end, sizes)
            _async_load(x_buffers.index(free), xs + start, is_token & (columns < end - start))
            async_copy.commit_group()
        stage, free = gl.where(stage == AHEAD, 0, stage + 1), stage
    tl.extra.cuda.gdc_launch_dependents()
    acc = hopper.warpgroup_mma_wait(0, (acc,))
    async_copy.wait_group(0)
    _barrier()
    x_buffers._keep_alive()

    acc *= output_scales[:, None]
    if bias_ptr is not None:
        acc += gl.where(split == 0, bias.to(gl.float32), 0.0)[:, None]
    if GATED:
        gate, up = gl.split(gl.permute(gl.reshape(acc, [BLOCK_N // 16, 2, 8, BLOCK_M]), (0, 2, 3, 1)))
        result = gl.reshape(activate(gate, up, ACTIVATION, ALPHA, LIMIT), [BLOCK_N // 2, BLOCK_M]).to(DTYPE)
    else:
        result = acc.to(DTYPE)
    WRITTEN: gl.constexpr = result.shape[0]
    out_layout: gl.constexpr = _copy_layout(WRITTEN, min(8, WRITTEN * BLOCK_M // (32 * WARPS)), WARPS)
    out_slots, width = gl.arange(0, BLOCK_M, gl.SliceLayout(1, out_layout)), n // 2 if GATED else n
    if GROUPED and not GATED:
        out_rows = gl.load(pairs_ptr + out_slots, out_slots < left, other=0)
    else:
        out_rows = split * rows + row + out_slots
    out_columns = block * WRITTEN + gl.arange(0, WRITTEN, gl.SliceLayout(0, out_layout))[None, :]
    target = out_ptr + out_rows.to(gl.int64)[:, None] * width + out_columns
    is_inside = (out_slots < left)[:, None] & (out_columns < width)
    gl.store(target, gl.convert_layout(gl.permute(result, (1, 0)), out_layout), is_inside)


def multiply(
    x: Tensor,
    matrix: RepackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    activation: ExpertActivation | None = None,
    lists: ExpertLists | None = None,
) -> Any:
    """Multiplies contiguous [rows, k] by the matrix, and writes `out`."""
    n, k, block_k = matrix.scales.shape[-1], x.shape[1], tiling.block_k
    if lists is None:
        rows, row_blocks, routing, experts = len(x), -(-len(x) // tiling.block_m), (None, None), (0, 0, 0)
    else:
        rows, row_blocks, routing = lists.tokens, lists.max_tiles(tiling.block_m), (lists.counts, lists.pairs)
        experts = len(lists.counts), power_of_two(len(lists.counts)), lists.top_k
    blocks, span = -(-n // tiling.block_n), tiling.span(k)
    return _packed_hopper_gemm[(row_blocks * blocks, tiling.splits)](
        *(x, matrix.codes, matrix.scales, matrix.zero_points, matrix.output_scales, bias, out, *routing),
        *(rows, n, k, blocks, span, matrix.group.bit_length() - 1, tiling.trigger),
        *(matrix.kind, min(matrix.group, block_k), *experts, *(activation or (None, None, None))),
        *(tiling.block_m, tiling.block_n, block_k, tiling.stages, tiling.pending, tiling.piece),
        num_warps=tiling.warps,
        launch_pdl=True,
    )
