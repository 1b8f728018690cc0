"""The GEMM for Hopper: a persistent, warp-specialised kernel that uses TMA and WGMMA.

It can fuse the MLP's activation as its epilogue. `hopper_tiling.py` chooses its tiling, and `dispatch.py`
decides when it runs.

Weights and inputs pass through a multi-stage pipeline of buffers that fills an SM's shared memory. With PDL,
a program starts as soon as a program of the previous GEMM has ended, and loads its first weights before it
waits for its input. So the memory bus stays busy while the small kernels between two GEMMs run. Plain Triton
cannot put a wait at that point, so the kernel is written in Gluon, Triton's lower-level dialect.

A program loops over jobs. A job is up to three tiles of 64 outputs, for one block of rows and one split of K.
Each tile has a consumer warpgroup, which runs independently and so fills the others' stalls. A producer
warpgroup refills the pipeline, except with blocks of 256 rows, where the first consumer does.

A "line" is 128 bytes of a row of weights, and a "step" is the part of K that one stage holds: one, two or
four lines. Gluon's shapes are powers of two, so a block of 96 rows comes in two "pieces" of 64 and 32.

The matrix's shape, the division into jobs, the bias and the activation are run-time arguments. A model thus
compiles one variant of the kernel for each size of row block.

The functions pass two tuples around. `pipe` is the weights' buffers, the inputs' buffers, the `full` and
`empty` barriers, and the tiles of a stage. `sizes` is `rows`, `tiles`, `tile_groups`, `steps`, `splits`,
`stages`, `width` and `gated`, as `_hopper_gemm` receives them.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..activation import SIGMOID_COEFFICIENTS
from ..gluon_names import constexpr_function, function, tma_load
from ..interface import Activation, GemmWeights
from ..launch import new_rows, with_spare_rows
from .hopper_tiling import BLOCK_N, MAX_TILES, STORE_BLOCK, SWIZZLE_BYTES, Tiling

_BLOCK_N, _STORE_BLOCK = gl.constexpr(BLOCK_N), gl.constexpr(STORE_BLOCK)
_LINE = gl.constexpr(SWIZZLE_BYTES)  # the columns in a line of 8-bit weights, and in a block of scales
_MAX_TILES = gl.constexpr(MAX_TILES)
_GROUP_M = gl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2
_SCALES_AHEAD = gl.constexpr(8)  # the blocks whose scales a warpgroup loads at once
_LOG2_E = 1.4426950408889634

_UNSPECIALISED = "rows tiles tile_groups steps splits stages scale_blocks gated has_bias after_norm pause"
_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=_UNSPECIALISED.split())


@function
def _job(index: gl.tensor, sizes: "tl.tuple", BLOCK_M: gl.constexpr) -> "tl.tuple":
    """Returns a job's first and end step along K, first row, first tile, number of tiles, and K split.

    The tiles are divided evenly among the `tile_groups`, and the steps among the `splits`. Past the last
    job, the number of tiles is 0.
    """
    rows, tiles, tile_groups, steps, splits, _, _, _ = sizes
    row_blocks = gl.cdiv(rows, BLOCK_M)
    split, index = index // (row_blocks * tile_groups), index % (row_blocks * tile_groups)
    band = index // (_GROUP_M * tile_groups) * _GROUP_M
    within, size = index - band * tile_groups, gl.minimum(row_blocks - band, _GROUP_M)
    group, each, spare = within // size, tiles // tile_groups, tiles % tile_groups
    first, count = group * each + gl.minimum(group, spare), each + (group < spare).to(gl.int32)
    row = (band + within % size) * BLOCK_M
    begin, end = split * steps // splits, (split + 1) * steps // splits
    return begin, end, row, first, gl.where(split < splits, count, 0), split


@function
def _count_jobs(sizes: "tl.tuple", BLOCK_M: gl.constexpr) -> gl.tensor:
    rows, _, tile_groups, _, splits, _, _, _ = sizes
    return gl.cdiv(rows, BLOCK_M) * tile_groups * splits


@function
def _next_stage(stage: gl.tensor, phase: gl.tensor, sizes: "tl.tuple") -> "tl.tuple":
    _, _, _, _, _, stages, _, _ = sizes
    wraps = stage + 1 == stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@function
def _first_output(tile: gl.tensor, sizes: "tl.tuple") -> gl.tensor:
    """Returns the first output column of a tile. A ragged last tile overlaps the one before it."""
    _, _, _, _, _, _, width, gated = sizes
    tile_width = gl.where(gated != 0, _BLOCK_N // 2, _BLOCK_N)
    return gl.minimum(tile * tile_width, width - tile_width)


@function
def _load_weights(
    sources: "tl.tuple",
    pipe: "tl.tuple",
    sizes: "tl.tuple",
    job: "tl.tuple",
    stage: gl.tensor,
    step: gl.tensor,
) -> None:
    """Starts the TMA loads of a stage's weights. Its `full` barrier also expects `_load_inputs`' bytes."""
    weights, xs = sources
    buffers, _, full, _, stage_tiles = pipe
    _, _, _, first, count, _ = job
    x_bytes: gl.constexpr = xs[0].block_type.nbytes + (xs[-1].block_type.nbytes if len(xs) > 1 else 0)
    for tiles in gl.static_range(1, _MAX_TILES + 1):
        if count == tiles:  # the number of bytes must be a constant
            mbarrier.expect(full.index(stage), tiles * weights.block_type.nbytes + x_bytes)
            for tile in gl.static_range(tiles):
                at = _first_output(first + tile, sizes), 0, 0, 0, step * buffers.shape[5]
                tma_load(weights, at, full.index(stage), buffers.index(stage * stage_tiles + tile))


@function
def _load_inputs(xs: "tl.tuple", pipe: "tl.tuple", row: gl.tensor, stage: gl.tensor, step: gl.tensor) -> None:
    """Starts the TMA loads of a stage's inputs."""
    _, x_buffers, full, _, _ = pipe
    for piece in gl.static_range(len(xs)):
        at = row + piece * x_buffers[0].shape[1], step * x_buffers[0].shape[2]
        tma_load(xs[piece], at, full.index(stage), x_buffers[piece].index(stage))


@function
def _load_first_inputs(xs: "tl.tuple", pipe: "tl.tuple", sizes: "tl.tuple", job: "tl.tuple") -> None:
    """Waits for the previous kernel, and then loads the inputs for the weights that fill the pipeline."""
    begin, _, row, _, _, _ = job
    _, _, _, _, _, stages, _, _ = sizes
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for stage in range(stages):
        _load_inputs(xs, pipe, row, stage, begin + stage)


@function
def _produce(sources: "tl.tuple", pipe: "tl.tuple", sizes: "tl.tuple", BLOCK_M: gl.constexpr) -> None:
    """The producer's loop, which refills each stage once all consumers have used it."""
    _, _, _, empty, _ = pipe
    _, _, _, _, _, stages, _, _ = sizes
    stage, phase = 0, 0
    for index in range(gl.program_id(0), _count_jobs(sizes, BLOCK_M), gl.num_programs(0)):
        # Triton 3.6 miscompiles an inner loop whose bounds the outer loop carries, so they come from `index`.
        job = _job(index, sizes, BLOCK_M)
        begin, end, row, _, _, _ = job
        if index == gl.program_id(0):
            _load_first_inputs(sources[1], pipe, sizes, job)
            begin += stages
        for step in range(begin, end):
            mbarrier.wait(empty.index(stage), phase)
            _load_weights(sources, pipe, sizes, job, stage, step)
            _load_inputs(sources[1], pipe, row, stage, step)
            stage, phase = _next_stage(stage, phase, sizes)


@function
def _refill(
    loader: "tl.tuple", pipe: "tl.tuple", sizes: "tl.tuple", stage: gl.tensor, used: gl.tensor
) -> None:
    """Refills the stage of the step `used`, for the same job or for the program's next job, if any."""
    sources, job, next_job = loader
    _, _, _, _, _, stages, _, _ = sizes
    _, end, _, _, _, _ = job
    is_same = used + stages < end
    target: tl.tuple = ()
    for field in gl.static_range(len(job)):
        target += (gl.where(is_same, job[field], next_job[field]),)
    begin, _, row, _, count, _ = target
    step = used + stages + gl.where(is_same, 0, begin - end)
    _load_weights(sources, pipe, sizes, target, stage, step)
    if count > 0:
        _load_inputs(sources[1], pipe, row, stage, step)


@function
def _pause(cycles: gl.tensor) -> None:
    """Spins for this many clock cycles."""
    code: gl.constexpr = (
        "{.reg .u32 start; .reg .pred more; mov.u32 start, %clock;"
        "again: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 more, $0, $1; @more bra again;}"
    )
    gl.inline_asm_elementwise(code, "=&r,r", [cycles], gl.int32, False, 1)


@function
def _weight_rows(output: gl.tensor, sizes: "tl.tuple", layout: gl.constexpr) -> gl.tensor:
    """Returns the 64 rows of the weights that make up the tile which starts at `output`.

    In a gated tile, eight gate rows alternate with eight up rows, which puts each pair in one thread.
    """
    _, _, _, _, _, _, width, gated = sizes
    own = gl.arange(0, _BLOCK_N, layout)
    return output + gl.where(gated != 0, own // 8 % 2 * width + own // 16 * 8 + own % 8, own)


@function
def _act_and_mul(acc: gl.tensor, linear: gl.tensor, cubic: gl.tensor) -> gl.tensor:
    """Maps a gated tile, [64, rows], to gate * up / (1 + 2 ** (linear * gate + cubic * gate ** 3))."""
    BLOCK_M: gl.constexpr = acc.shape[1]
    gate, up = gl.split(gl.permute(gl.reshape(acc, [_BLOCK_N // 16, 2, 8, BLOCK_M]), (0, 2, 3, 1)))
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    exponent = gate * (cubic * gate * gate + linear)
    sigmoid = gl.inline_asm_elementwise(code, "=f,f", [exponent], gl.float32, True, 1)
    return gl.reshape(gate * sigmoid * up, [_BLOCK_N // 2, BLOCK_M])


@function
def _store(acc: gl.tensor, out_ptr: gl.tensor, rows: gl.tensor, width: gl.tensor) -> None:
    """Stores [outputs, rows] transposed. It halves a large block, so that it needs little shared memory."""
    written: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[1]
    if written * BLOCK_M > _STORE_BLOCK:
        first, second = gl.split(gl.permute(gl.reshape(acc, [written, 2, BLOCK_M // 2]), (0, 2, 1)))
        _store(first, out_ptr, rows, width)
        _store(second, out_ptr + BLOCK_M // 2 * width, rows - BLOCK_M // 2, width)
    else:
        each: gl.constexpr = min(8, written * BLOCK_M // 128)
        across: gl.constexpr = written // each
        layout: gl.constexpr = gl.BlockedLayout([each, 1], [across, 32 // across], [1, 4], [0, 1])
        tokens = gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))[None, :]
        target = out_ptr + (tokens * width + gl.arange(0, written, gl.SliceLayout(1, layout))[:, None])
        gl.store(target, gl.convert_layout(acc, layout), tokens < rows)


@function
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns a zeroed accumulator for one piece of rows, in WGMMA's layout."""
    BLOCK_M: gl.constexpr = inputs.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, BLOCK_M, 256 // inputs.dtype.primitive_bitwidth]
    )
    return gl.zeros([_BLOCK_N, BLOCK_M], gl.int32 if inputs.dtype == gl.int8 else gl.float32, layout)


@function
def _per_output(values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Shapes one value for each output, [64], so that it broadcasts over `acc`."""
    return gl.convert_layout(values, gl.SliceLayout(1, acc.type.layout))[:, None]


@function
def _load_next_scales(source: "tl.tuple", block: gl.tensor) -> gl.tensor:
    """Loads a tile's scales for eight blocks from `block` on, as [64, 8]. Past the job's end they are 1."""
    scales_ptr, own, n, end = source
    blocks = block + gl.arange(0, _SCALES_AHEAD, gl.SliceLayout(0, own.type.layout.parent))[None, :]
    return gl.load(scales_ptr + (blocks * n + own[:, None]), blocks < end, other=1.0)


@function
def _nonzero(scales: gl.tensor) -> gl.tensor:
    """Makes scales safe to divide by. A block of zeros may have a scale of 0."""
    return gl.where(gl.abs(scales) < 2.0**-60, 2.0**-60, scales)


@function
def _scales_of_block(next_scales: gl.tensor, column: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Returns one block's column of `_load_next_scales`, as [64] in the layout of `like`."""
    picked = gl.gather(next_scales, (gl.zeros_like(like).to(gl.int32) + column)[:, None], 1)
    return _nonzero(gl.convert_layout(gl.reshape(picked, [_BLOCK_N]), like.type.layout, assert_trivial=True))


@constexpr_function
def _widening_code(narrow: gl.dtype, wide: gl.dtype) -> str:
    """Returns PTX that converts the four 8-bit values in $2 to two pairs, $0 and $1, exactly.

    The hardware's own conversions, apart from FP8 to float16, are too slow to keep up with the memory bus.
    """
    kind = "bf16x2" if wide.is_bf16() else "f16x2"
    if narrow.is_fp8():  # moves sign, exponent and mantissa into place, and corrects the exponent's bias
        shift, mask, factor = (4, "87F0", "7B80") if wide.is_bf16() else (7, "BF80", "5C00")
        pair = (
            f"prmt.b32 a, $2, 0, PICK; shl.b32 a, a, {shift}; and.b32 a, a, 0x{mask}{mask};"
            f"mov.b32 b, 0x{factor}{factor}; mul.rn.{kind} OUT, a, b;"
        )
        first, second = "0x9180", "0xB3A2"
    else:  # puts the low seven bits, and the sign bit, in the last places of two floats, and subtracts those
        base = "4300" if wide.is_bf16() else "6400"
        pair = (
            f"prmt.b32 b, $2, 0x{base}, PICK; and.b32 a, b, 0xFF7FFF7F; and.b32 b, b, 0xFF80FF80;"
            f"sub.rn.{kind} OUT, a, b;"
        )
        first, second = "0x5150", "0x5352"
    low = pair.replace("PICK", first).replace("OUT", "low")  # $0 may share its register with $2
    high = pair.replace("PICK", second).replace("OUT", "$1")
    return f"{{.reg .b32 a, b, low; {low} {high} mov.b32 $0, low;}}"


@function
def _start_mma(
    pipe: "tl.tuple",
    stage: gl.tensor,
    tile: gl.tensor,
    accs: "tl.tuple",
    START: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> "tl.tuple":
    """Starts the WGMMAs for some of a stage's columns. For W8A16, the weights pass through registers."""
    buffers, x_buffers, _, _, stage_tiles = pipe
    BLOCK_K: gl.constexpr = x_buffers[0].shape[2]
    wide: gl.constexpr = x_buffers[0].dtype
    weights = buffers.index(stage * stage_tiles + tile).reshape([_BLOCK_N, BLOCK_K])
    if COLUMNS < BLOCK_K:
        weights = weights.slice(START, COLUMNS, 1)
    if buffers.dtype != wide:
        narrow = weights.load(gl.DotOperandLayout(0, _zeros(x_buffers[0]).type.layout, 2))
        weights = gl.inline_asm_elementwise(
            _widening_code(buffers.dtype, wide), "=r,=r,r", [narrow], x_buffers[0].dtype, True, 4
        )
    running: tl.tuple = ()
    for piece in gl.static_range(len(x_buffers)):
        inputs = x_buffers[piece].index(stage)
        if COLUMNS < BLOCK_K:
            inputs = inputs.slice(START, COLUMNS, 1)
        running += (hopper.warpgroup_mma(weights, inputs.permute((1, 0)), accs[piece], is_async=True),)
    return running


@function
def _wait_for_mma(running: "tl.tuple") -> "tl.tuple":
    accs: tl.tuple = ()
    for piece in gl.static_range(len(running)):
        accs += (hopper.warpgroup_mma_wait(0, (running[piece],)),)
    return accs


@function
def _rescaled(accs: "tl.tuple", factors: gl.tensor) -> "tl.tuple":
    scaled: tl.tuple = ()
    for piece in gl.static_range(len(accs)):
        scaled += (accs[piece].to(gl.float32) * _per_output(factors, accs[piece]),)
    return scaled


@function
def _sum_steps(
    pipe: "tl.tuple",
    sizes: "tl.tuple",
    state: "tl.tuple",
    tile: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    next_scales: gl.tensor | None,
    loader: "tl.tuple | None",
) -> "tl.tuple":
    """Adds a range of steps to the accumulators. `state` is those, the scales, the stage and the phase.

    With block scales, an accumulator holds the sum so far divided by the current block's scale, so that WGMMA
    can add the block to it directly. That needs half the registers of a second accumulator. `next_scales` has
    the scales of the blocks that follow. A consumer with a `loader` also refills the stages.
    """
    buffers, x_buffers, full, empty, _ = pipe
    accs, scales, stage, phase = state
    BLOCK_K: gl.constexpr = x_buffers[0].shape[2]
    COLUMNS: gl.constexpr = BLOCK_K if next_scales is None and buffers.dtype == x_buffers[0].dtype else _LINE
    for step in range(begin, end):
        mbarrier.wait(full.index(stage), phase)
        running = accs
        for start in gl.static_range(0, BLOCK_K, COLUMNS):
            running = _start_mma(pipe, stage, tile, running, start, COLUMNS)
            if next_scales is not None:
                column = (step - begin) * (BLOCK_K // _LINE) + start // _LINE
                following = _scales_of_block(next_scales, column, scales)
                ratios, scales = scales / following, following
                running = _rescaled(_wait_for_mma(running), ratios)
        accs = _wait_for_mma(running) if next_scales is None else running
        if loader is None:
            mbarrier.arrive(empty.index(stage))
        else:
            mbarrier.wait(empty.index(stage), phase)
            _refill(loader, pipe, sizes, stage, step)
        stage, phase = _next_stage(stage, phase, sizes)
    return accs, scales, stage, phase


@function
def _consume(
    pipe: "tl.tuple",
    sizes: "tl.tuple",
    epilogue: "tl.tuple",
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    BLOCK_SCALES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    tile: gl.tensor,
    sources: "tl.tuple | None" = None,
) -> None:
    """A consumer's loop, which computes one tile of each of the program's jobs.

    A consumer that has the `sources` is the producer too.
    """
    _, x_buffers, full, empty, _ = pipe
    rows, _, _, _, _, _, width, gated = sizes
    bias_ptr, has_bias, out_ptr, scale_blocks, linear, cubic = epilogue
    zeros: tl.tuple = ()
    for piece in gl.static_range(len(x_buffers)):
        zeros += (_zeros(x_buffers[piece]),)
    by_output: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
    by_token: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    stage, phase = 0, 0
    for index in range(gl.program_id(0), _count_jobs(sizes, BLOCK_M), gl.num_programs(0)):
        job = _job(index, sizes, BLOCK_M)
        begin, end, row, first, count, split = job
        if sources is None and tile >= count:
            for _step in range(begin, end):
                mbarrier.wait(full.index(stage), phase)
                mbarrier.arrive(empty.index(stage))
                stage, phase = _next_stage(stage, phase, sizes)
        else:
            output = _first_output(first + tile, sizes)
            own = _weight_rows(output, sizes, by_output)
            bias = gl.load(bias_ptr + own, (has_bias != 0) & (split == 0), other=0.0)
            if BLOCK_SCALES:
                LINES: gl.constexpr = x_buffers[0].shape[2] // _LINE
                source = scales_ptr, own, width << gated, gl.minimum(end * LINES, scale_blocks)
                scales = gl.load(scales_ptr + (begin * LINES * source[2] + own))
                upcoming = _load_next_scales(source, begin * LINES + 1)
            else:
                scales = 1.0 if scales_ptr is None else gl.load(scales_ptr + own)
            if sources is not None:
                loader = sources, job, _job(index + gl.num_programs(0), sizes, BLOCK_M)
                if index == gl.program_id(0):
                    _load_first_inputs(sources[1], pipe, sizes, job)
            tl.extra.cuda.gdc_wait()
            x_scales: tl.tuple = ()
            if x_scales_ptr is not None:
                for piece in gl.static_range(len(x_buffers)):
                    tokens = (
                        row
                        + piece * x_buffers[0].shape[1]
                        + gl.arange(0, x_buffers[piece].shape[1], by_token)
                    )
                    x_scales += (gl.load(x_scales_ptr + tokens, tokens < rows, other=0.0),)
            state = zeros, _nonzero(scales) if BLOCK_SCALES else scales, stage, phase
            if BLOCK_SCALES:
                for start in range(begin, end, _SCALES_AHEAD // LINES):
                    next_scales = upcoming
                    upcoming = _load_next_scales(source, start * LINES + _SCALES_AHEAD + 1)
                    stop = gl.minimum(start + _SCALES_AHEAD // LINES, end)
                    state = _sum_steps(
                        pipe, sizes, state, tile, start, stop, next_scales,
                        None if sources is None else loader,
                    )  # fmt: skip
            else:
                state = _sum_steps(
                    pipe, sizes, state, tile, begin, end, None, None if sources is None else loader
                )
            accs, _scales, stage, phase = state
            if scales_ptr is not None and not BLOCK_SCALES:
                accs = _rescaled(accs, scales)
            for piece in gl.static_range(len(x_buffers)):
                acc, top = accs[piece], row + piece * x_buffers[0].shape[1]
                if x_scales_ptr is not None:
                    acc *= gl.convert_layout(x_scales[piece], gl.SliceLayout(0, acc.type.layout))[None, :]
                acc += _per_output(bias.to(gl.float32), acc)
                target = out_ptr + (split * rows + top).to(gl.int64) * width + output
                if gated != 0:
                    _store(
                        _act_and_mul(acc, linear, cubic).to(out_ptr.dtype.element_ty),
                        target,
                        rows - top,
                        width,
                    )
                else:
                    _store(acc.to(out_ptr.dtype.element_ty), target, rows - top, width)


@function
def _start_warpgroups(
    consumer: "tl.tuple",
    sources: "tl.tuple",
    HAS_PRODUCER: gl.constexpr,
    BLOCK_M: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Runs a consumer for each tile of a job, and any producer, in one warpgroup each."""
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if HAS_PRODUCER:
        gl.warp_specialize(
            [
                (_produce, (sources, consumer[0], consumer[1], BLOCK_M)),
                (_consume, consumer + (first,)),
                (_consume, consumer + (second,)),
                (_consume, consumer + (third,)),
            ],
            [4, 4, 4],
            [REGISTERS, REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, consumer + (first, sources)),
                (_consume, consumer + (second,)),
                (_consume, consumer + (third,)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )


@_kernel
def _hopper_gemm(
    x: tma.tensor_descriptor,
    x_rest: tma.tensor_descriptor | None,
    weights: tma.tensor_descriptor,
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    width: int,
    rows: int,
    tiles: int,
    tile_groups: int,
    steps: int,
    splits: int,
    stages: int,
    scale_blocks: int,
    has_bias: int,
    gated: int,
    linear: float,
    cubic: float,
    after_norm: int,
    pause: int,
    HAS_PRODUCER: gl.constexpr,
    TILE_SLOTS: gl.constexpr,
    MAX_STAGES: gl.constexpr,
    BLOCK_SCALES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Multiplies `x`, [rows, k], by `weights`, [n, k], and writes `out`, [splits, rows, width].

    A block's rows come in one or two pieces, `x` and `x_rest`, each a power of two. `multiply` describes the
    view of the weights. With `BLOCK_SCALES`, `scales` is [scale_blocks, n], with a block for each line of K.
    If `gated`, `_act_and_mul` applies the activation that `linear` and `cubic` define.

    If the GEMM comes `after_norm`, its early loads would saturate the memory bus and delay the norm that it
    waits for. So it spaces them `pause` cycles apart, and lets the next kernel start only after the norm.
    """
    BLOCK_M: gl.constexpr = x.block_type.shape[0] + (0 if x_rest is None else x_rest.block_type.shape[0])
    xs = (x,) if x_rest is None else (x, x_rest)
    buffers = gl.allocate_shared_memory(
        weights.dtype, [TILE_SLOTS] + weights.block_type.shape, weights.layout
    )
    x_buffers: tl.tuple = ()
    for piece in gl.static_range(len(xs)):
        x_buffers += (
            gl.allocate_shared_memory(x.dtype, [MAX_STAGES] + xs[piece].block_type.shape, x.layout),
        )
    full = gl.allocate_shared_memory(gl.int64, [MAX_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [MAX_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(MAX_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=_MAX_TILES if HAS_PRODUCER else _MAX_TILES - 1)
    hopper.fence_async_shared()

    sources, pipe = (weights, xs), (buffers, x_buffers, full, empty, gl.cdiv(tiles, tile_groups))
    sizes = rows, tiles, tile_groups, steps, splits, stages, width, gated
    job = _job(gl.program_id(0), sizes, BLOCK_M)
    if after_norm == 0:
        tl.extra.cuda.gdc_launch_dependents()
    for step in range(stages):
        if step > 0:
            _pause(pause)
        _load_weights(sources, pipe, sizes, job, step, job[0] + step)
    epilogue = bias_ptr, has_bias, out_ptr, scale_blocks, linear, cubic
    # The tuple must be written inline: in a variable, Gluon would lose its None and constant members.
    _start_warpgroups(
        (pipe, sizes, epilogue, x_scales_ptr, scales_ptr, BLOCK_SCALES, BLOCK_M),
        sources, HAS_PRODUCER, BLOCK_M, REGISTERS,
    )  # fmt: skip
    for stage in gl.static_range(MAX_STAGES):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(empty.index(stage))


def _descriptor(tensor: Tensor, shape: list[int], strides: list[int], block: list[int]) -> Any:
    layout = gl.NVMMASharedLayout(SWIZZLE_BYTES, 8 * tensor.itemsize, len(shape))
    return TensorDescriptor(tensor, shape, strides, block, layout)


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    weights: GemmWeights,
    tiling: Tiling,
    dtype: torch.dtype,
    activation: Activation | None = None,
) -> Tensor:
    """Multiplies contiguous [rows, k] by [n, k], and returns split-K partial sums, [splits, rows, n].

    With an `activation`, it returns the activation of the gate times `up` instead, as [1, rows, n / 2].

    For W8A8, `x` and `x_scales` come from `quantise_rows`. Any blocks of scales are 128 columns wide. An FP8
    accumulator stays in the tensor cores, as in cuBLAS's fast accumulation. They keep about 14 bits, which
    adds less error than FP8 itself.
    """
    (rows, k), (values, bias, scales), variant = x.shape, weights, tiling.variant
    n, block_k = len(values), variant.lines * SWIZZLE_BYTES // values.itemsize
    width, tile_width = (n // 2, BLOCK_N // 2) if activation else (n, BLOCK_N)
    # A tile may start at any row. It is four runs of 16 rows, each of which is two runs of 8: consecutive
    # rows, or gate rows and their up rows.
    strides = [k, tile_width // 4 * k, (width if activation else 8) * k, k, 1]
    matrix = _descriptor(values, [width - tile_width + 1, 4, 2, 8, k], strides, [1, 4, 2, 8, block_k])
    if activation:
        out = new_rows(x, rows, width, dtype)[None]
    else:
        out = x.new_empty(tiling.splits, rows, n, dtype=dtype)
    x_shape, largest_piece = [len(with_spare_rows(x)), k], 1 << variant.block_m.bit_length() - 1
    pieces = [
        _descriptor(x, x_shape, [k, 1], [size, block_k]) if size else None
        for size in (largest_piece, variant.block_m - largest_piece)
    ]
    tensors = *pieces, matrix, x_scales, scales, out if bias is None else bias, out
    jobs = -(-n // BLOCK_N), tiling.tile_groups, -(-k // block_k), tiling.splits, tiling.stages
    coefficients = (-_LOG2_E * each for each in SIGMOID_COEFFICIENTS[activation or "silu"])
    epilogue = -(-k // SWIZZLE_BYTES), int(bias is not None), int(activation is not None), *coefficients
    _hopper_gemm[(tiling.programs,)](
        *(*tensors, width, rows, *jobs, *epilogue, int(tiling.after_norm), tiling.pause),
        *(variant.has_producer, variant.tile_slots, variant.max_stages),
        *(weights.has_blocks, variant.registers),
        launch_pdl=True,
        maxnreg=variant.launch_registers,
    )
    return out
