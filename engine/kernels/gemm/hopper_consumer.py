"""The consumer warpgroups of the Hopper GEMM, each of which multiplies one tile of a job with WGMMA.

`hopper.py` describes the kernel, and starts them.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..gluon_names import constexpr_function, function
from .hopper_epilogue import Epilogue, per_output, write_piece
from .hopper_jobs import BLOCK_N, Pipeline, Sizes, Sources, count_jobs, first_output, job_at, next_stage
from .hopper_producer import load_first_inputs, refill
from .hopper_tiling import SWIZZLE_BYTES

_LINE = gl.constexpr(SWIZZLE_BYTES)  # the columns in a line of 8-bit weights, and in a block of scales
_SCALES_AHEAD = gl.constexpr(8)  # the blocks whose scales a warpgroup loads at once


class _Progress(NamedTuple):
    """What a consumer carries from one step to the next."""

    accs: Any  # an accumulator for each piece of the block of rows
    scales: gl.tensor  # with block scales, those of the current block
    stage: gl.tensor
    phase: gl.tensor


@function
def _weight_rows(output: gl.tensor, sizes: Sizes, layout: gl.constexpr) -> gl.tensor:
    """Returns the 64 rows of the weights that make up the tile which starts at `output`.

    In a gated tile, eight gate rows alternate with eight up rows, which puts each pair in one thread.
    """
    own = gl.arange(0, BLOCK_N, layout)
    return output + gl.where(sizes.gated != 0, own // 8 % 2 * sizes.width + own // 16 * 8 + own % 8, own)


@function
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns a zeroed accumulator for one piece of rows, in WGMMA's layout."""
    BLOCK_M: gl.constexpr = inputs.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, BLOCK_M, 256 // inputs.dtype.primitive_bitwidth]
    )
    return gl.zeros([BLOCK_N, BLOCK_M], gl.int32 if inputs.dtype == gl.int8 else gl.float32, layout)


@function
def _load_next_scales(
    scales_ptr: gl.tensor, own: gl.tensor, sizes: Sizes, block: gl.tensor, end: gl.tensor
) -> gl.tensor:
    """Loads the scales of the rows `own` for the next eight blocks, as [64, 8]. From `end` on they are 1."""
    blocks = block + gl.arange(0, _SCALES_AHEAD, gl.SliceLayout(0, own.type.layout.parent))[None, :]
    return gl.load(
        scales_ptr + (blocks * (sizes.width << sizes.gated) + own[:, None]), blocks < end, other=1.0
    )


@function
def _nonzero(scales: gl.tensor) -> gl.tensor:
    """Makes scales safe to divide by. A block of zeros may have a scale of 0."""
    return gl.where(gl.abs(scales) < 2.0**-60, 2.0**-60, scales)


@function
def _scales_of_block(next_scales: gl.tensor, column: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Returns one block's column of `_load_next_scales`, as [64] in the layout of `like`."""
    picked = gl.gather(next_scales, (gl.zeros_like(like).to(gl.int32) + column)[:, None], 1)
    return _nonzero(gl.convert_layout(gl.reshape(picked, [BLOCK_N]), like.type.layout, assert_trivial=True))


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
    pipe: Pipeline,
    stage: gl.tensor,
    tile: gl.tensor,
    accs: "tl.tuple",
    START: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> "tl.tuple":
    """Starts the WGMMAs for some of a stage's columns. For W8A16, the weights pass through registers."""
    BLOCK_K: gl.constexpr = pipe.inputs[0].shape[2]
    wide: gl.constexpr = pipe.inputs[0].dtype
    weights = pipe.weights.index(stage * pipe.stage_tiles + tile).reshape([BLOCK_N, BLOCK_K])
    if COLUMNS < BLOCK_K:
        weights = weights.slice(START, COLUMNS, 1)
    if pipe.weights.dtype != wide:
        narrow = weights.load(gl.DotOperandLayout(0, _zeros(pipe.inputs[0]).type.layout, 2))
        weights = gl.inline_asm_elementwise(
            _widening_code(pipe.weights.dtype, wide), "=r,=r,r", [narrow], pipe.inputs[0].dtype, True, 4
        )
    running: tl.tuple = ()
    for piece in gl.static_range(len(pipe.inputs)):
        inputs = pipe.inputs[piece].index(stage)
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
        scaled += (accs[piece].to(gl.float32) * per_output(factors, accs[piece]),)
    return scaled


@function
def _sum_steps(
    pipe: Pipeline,
    sizes: Sizes,
    progress: _Progress,
    tile: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    next_scales: gl.tensor | None,
    descriptors: "tl.tuple | None",
    jobs: "tl.tuple",
) -> _Progress:
    """Adds a range of steps to the accumulators.

    With block scales, an accumulator holds the sum so far divided by the current block's scale, so that WGMMA
    can add the block to it directly. That needs half the registers of a second accumulator. `next_scales` has
    the scales of the blocks that follow.

    A consumer that has the `descriptors` also refills the stages, for `jobs`: this job and the next.
    """
    accs, scales, stage, phase = progress
    BLOCK_K: gl.constexpr = pipe.inputs[0].shape[2]
    IS_PLAIN: gl.constexpr = next_scales is None and pipe.weights.dtype == pipe.inputs[0].dtype
    COLUMNS: gl.constexpr = BLOCK_K if IS_PLAIN else _LINE
    for step in range(begin, end):
        mbarrier.wait(pipe.full.index(stage), phase)
        running = accs
        for start in gl.static_range(0, BLOCK_K, COLUMNS):
            running = _start_mma(pipe, stage, tile, running, start, COLUMNS)
            if next_scales is not None:
                column = (step - begin) * (BLOCK_K // _LINE) + start // _LINE
                following = _scales_of_block(next_scales, column, scales)
                ratios, scales = scales / following, following
                running = _rescaled(_wait_for_mma(running), ratios)
        accs = _wait_for_mma(running) if next_scales is None else running
        if descriptors is None:
            mbarrier.arrive(pipe.empty.index(stage))
        else:
            mbarrier.wait(pipe.empty.index(stage), phase)
            refill(Sources(*descriptors), pipe, sizes, jobs[0], jobs[1], stage, step)
        stage, phase = next_stage(pipe, stage, phase)
    return _Progress(accs, scales, stage, phase)


@function
def _load_token_scales(x_scales_ptr: gl.tensor, pipe: Pipeline, sizes: Sizes, row: gl.tensor) -> "tl.tuple":
    """Returns the scales of the inputs, for each piece of the block that starts at `row`."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    pieces: tl.tuple = ()
    for piece in gl.static_range(len(pipe.inputs)):
        tokens = row + piece * pipe.inputs[0].shape[1] + gl.arange(0, pipe.inputs[piece].shape[1], layout)
        pieces += (gl.load(x_scales_ptr + tokens, tokens < sizes.rows, other=0.0),)
    return pieces


@function
def consume(
    pipe: Pipeline,
    sizes: Sizes,
    epilogue: Epilogue,
    x_scales_ptr: gl.tensor | None,
    scales_ptr: gl.tensor,
    scale_blocks: gl.tensor,
    BLOCK_SCALES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    tile: gl.tensor,
    descriptors: "tl.tuple | None" = None,
) -> None:
    """Runs a consumer's loop, which computes one tile of each of the program's jobs.

    A consumer that has the `descriptors` of `Sources` is the producer too. They come without their names,
    which Triton 3.6 drops when it joins tuples.
    """
    LINES: gl.constexpr = pipe.inputs[0].shape[2] // _LINE  # of a step, if it has block scales
    zeros: tl.tuple = ()
    for piece in gl.static_range(len(pipe.inputs)):
        zeros += (_zeros(pipe.inputs[piece]),)
    by_output: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
    stage, phase = 0, 0
    for index in range(gl.program_id(0), count_jobs(sizes, BLOCK_M), gl.num_programs(0)):
        job = job_at(index, sizes, BLOCK_M)
        if descriptors is None and tile >= job.tiles:
            for _step in range(job.begin, job.end):
                mbarrier.wait(pipe.full.index(stage), phase)
                mbarrier.arrive(pipe.empty.index(stage))
                stage, phase = next_stage(pipe, stage, phase)
        else:
            output = first_output(job.first_tile + tile, sizes)
            own = _weight_rows(output, sizes, by_output)
            bias = gl.load(epilogue.bias_ptr + own, (epilogue.has_bias != 0) & (job.split == 0), other=0.0)
            if BLOCK_SCALES:
                end_block = gl.minimum(job.end * LINES, scale_blocks)
                scales = gl.load(scales_ptr + (job.begin * LINES * (sizes.width << sizes.gated) + own))
                upcoming = _load_next_scales(scales_ptr, own, sizes, job.begin * LINES + 1, end_block)
            else:
                scales = 1.0 if scales_ptr is None else gl.load(scales_ptr + own)
            jobs = job, job_at(index + gl.num_programs(0), sizes, BLOCK_M)
            if descriptors is not None and index == gl.program_id(0):
                load_first_inputs(Sources(*descriptors), pipe, job)
            tl.extra.cuda.gdc_wait()
            if x_scales_ptr is not None:
                x_scales = _load_token_scales(x_scales_ptr, pipe, sizes, job.row)
            progress = _Progress(zeros, _nonzero(scales) if BLOCK_SCALES else scales, stage, phase)
            if BLOCK_SCALES:
                for start in range(job.begin, job.end, _SCALES_AHEAD // LINES):
                    next_scales, block = upcoming, start * LINES + _SCALES_AHEAD + 1
                    upcoming = _load_next_scales(scales_ptr, own, sizes, block, end_block)
                    stop = gl.minimum(start + _SCALES_AHEAD // LINES, job.end)
                    progress = _sum_steps(
                        pipe, sizes, progress, tile, start, stop, next_scales, descriptors, jobs
                    )
            else:
                progress = _sum_steps(
                    pipe, sizes, progress, tile, job.begin, job.end, None, descriptors, jobs
                )
            accs, stage, phase = progress.accs, progress.stage, progress.phase
            if scales_ptr is not None and not BLOCK_SCALES:
                accs = _rescaled(accs, scales)
            for piece in gl.static_range(len(accs)):
                write_piece(
                    accs[piece], None if x_scales_ptr is None else x_scales[piece], bias,
                    epilogue, sizes, job.split, job.row + piece * accs[0].shape[1], output,
                )  # fmt: skip
