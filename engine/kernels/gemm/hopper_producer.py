"""The TMA loads that fill the pipeline of the Hopper GEMM. `hopper.py` describes the kernel.

The kernel itself loads the first weights. After that a producer warpgroup runs `produce`, or with blocks of
256 rows the first consumer calls `refill`.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..gluon_names import function, tma_load
from .hopper_jobs import (
    MAX_TILES,
    Job,
    Pipeline,
    Sizes,
    Sources,
    count_jobs,
    first_output,
    job_at,
    next_stage,
)


@function
def _pause(cycles: gl.tensor) -> None:
    """Spins for this many clock cycles."""
    code: gl.constexpr = (
        "{.reg .u32 start; .reg .pred more; mov.u32 start, %clock;"
        "again: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 more, $0, $1; @more bra again;}"
    )
    gl.inline_asm_elementwise(code, "=&r,r", [cycles], gl.int32, False, 1)


@function
def _load_weights(
    sources: Sources, pipe: Pipeline, sizes: Sizes, job: Job, stage: gl.tensor, step: gl.tensor
) -> None:
    """Starts the loads of a stage's weights. Its `full` barrier also expects the bytes of `_load_inputs`."""
    xs = sources.inputs
    x_bytes: gl.constexpr = xs[0].block_type.nbytes + (xs[-1].block_type.nbytes if len(xs) > 1 else 0)
    for tiles in gl.static_range(1, MAX_TILES + 1):
        if job.tiles == tiles:  # the number of bytes must be a constant
            mbarrier.expect(pipe.full.index(stage), tiles * sources.weights.block_type.nbytes + x_bytes)
            for tile in gl.static_range(tiles):
                at = first_output(job.first_tile + tile, sizes), 0, 0, 0, step * pipe.weights.shape[5]
                buffer = pipe.weights.index(stage * pipe.stage_tiles + tile)
                tma_load(sources.weights, at, pipe.full.index(stage), buffer)


@function
def _load_inputs(sources: Sources, pipe: Pipeline, job: Job, stage: gl.tensor, step: gl.tensor) -> None:
    """Starts the loads of a stage's inputs."""
    for piece in gl.static_range(len(pipe.inputs)):
        at = job.row + piece * pipe.inputs[0].shape[1], step * pipe.inputs[0].shape[2]
        tma_load(sources.inputs[piece], at, pipe.full.index(stage), pipe.inputs[piece].index(stage))


@function
def load_first_weights(sources: Sources, pipe: Pipeline, sizes: Sizes, job: Job, pause: gl.tensor) -> None:
    """Starts to load the weights of all stages, `pause` cycles apart. The previous kernel may still run."""
    for stage in range(pipe.stages):
        if stage > 0:
            _pause(pause)
        _load_weights(sources, pipe, sizes, job, stage, job.begin + stage)


@function
def load_first_inputs(sources: Sources, pipe: Pipeline, job: Job) -> None:
    """Waits for the previous kernel, and then loads the inputs that go with `load_first_weights`."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for stage in range(pipe.stages):
        _load_inputs(sources, pipe, job, stage, job.begin + stage)


@function
def produce(sources: Sources, pipe: Pipeline, sizes: Sizes, BLOCK_M: gl.constexpr) -> None:
    """Runs the producer's loop, which refills each stage once all consumers have used it."""
    stage, phase = 0, 0
    for index in range(gl.program_id(0), count_jobs(sizes, BLOCK_M), gl.num_programs(0)):
        # Triton 3.6 miscompiles an inner loop whose bounds the outer loop carries, so they come from `index`.
        job = job_at(index, sizes, BLOCK_M)
        begin = job.begin
        if index == gl.program_id(0):
            load_first_inputs(sources, pipe, job)
            begin += pipe.stages
        for step in range(begin, job.end):
            mbarrier.wait(pipe.empty.index(stage), phase)
            _load_weights(sources, pipe, sizes, job, stage, step)
            _load_inputs(sources, pipe, job, stage, step)
            stage, phase = next_stage(pipe, stage, phase)


@function
def refill(
    sources: Sources, pipe: Pipeline, sizes: Sizes, job: Job, next_job: Job, stage: gl.tensor, used: gl.tensor
) -> None:
    """Refills the stage of the step `used`, for the same job or for the program's next job, if it has one."""
    is_same = used + pipe.stages < job.end
    fields: tl.tuple = ()
    for field in gl.static_range(len(job)):
        fields += (gl.where(is_same, job[field], next_job[field]),)
    target = Job(*fields)
    step = used + pipe.stages + gl.where(is_same, 0, target.begin - job.end)
    _load_weights(sources, pipe, sizes, target, stage, step)
    if target.tiles > 0:
        _load_inputs(sources, pipe, target, stage, step)
