"""The GEMM for Hopper: a persistent, warp-specialised kernel that uses TMA and WGMMA.

It can fuse the MLP's activation as its epilogue. `hopper_tiling.py` chooses its tiling, and `dispatch.py`
decides when it runs.

Weights and inputs pass through a multi-stage pipeline of buffers that fills an SM's shared memory. With PDL,
a program starts as soon as a program of the previous GEMM has ended, and loads its first weights before it
waits for its input. So the memory bus stays busy while the small kernels between two GEMMs run. Plain Triton
cannot put a wait at that point, so the kernel is written in Gluon, Triton's lower-level dialect.

A program loops over jobs. A job is up to three tiles of 64 outputs, for one block of rows and one split of K.
Each tile has its own warpgroup, which runs independently and so fills the others' stalls. The first warpgroup
also refills the pipeline.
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

from ..interface import GemmWeights
from ..launch import new_rows, with_spare_rows
from .hopper_tiling import BLOCK_N, STORE_BLOCK, SWIZZLE_BYTES, Tiling

_BLOCK_N, _STORE_BLOCK = gl.constexpr(BLOCK_N), gl.constexpr(STORE_BLOCK)
_GROUP_M = gl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2

# Triton 3.6 and 3.7, which torch 2.11 to 2.13 bring, have only the older name.
_tma_load = tma.async_load if hasattr(tma, "async_load") else tma.async_copy_global_to_shared

_function: Callable[..., Any] = gluon.jit
_kernel: Callable[..., Any] = gluon.jit(
    do_not_specialize=["rows", "tiles", "steps", "jobs", "after_norm", "pause"]
)


@_function
def _job_coords(job: gl.tensor, sizes: "tl.tuple", BLOCK_M: gl.constexpr, TILES: gl.constexpr) -> "tl.tuple":
    """Returns a job's K split, first row and first tile."""
    rows, tiles, _, _ = sizes
    blocks, groups = gl.cdiv(rows, BLOCK_M), gl.cdiv(tiles, TILES)
    split, job = job // (blocks * groups), job % (blocks * groups)
    band = job // (_GROUP_M * groups) * _GROUP_M
    within, size = job - band * groups, gl.minimum(blocks - band, _GROUP_M)
    return split, (band + within % size) * BLOCK_M, within // size * TILES


@_function
def _load_weights(
    sources: "tl.tuple",
    pipe: "tl.tuple",
    stage: gl.tensor,
    first: gl.tensor,
    tiles: gl.tensor,
    column: gl.tensor,
    pred: gl.tensor,
) -> None:
    """Starts the TMA loads of a stage's weights, if `pred`. Past the last tile, that tile is loaded again.

    The stage's `full` barrier also expects the bytes of `_load_inputs`.
    """
    weights, xs = sources
    buffers, _, full, _ = pipe
    shape: gl.constexpr = weights.block_type.shape
    TILES: gl.constexpr = buffers.shape[0] // full.shape[0]
    x_bytes: gl.constexpr = xs[0].block_type.nbytes + (xs[-1].block_type.nbytes if len(xs) > 1 else 0)
    mbarrier.expect(full.index(stage), TILES * weights.block_type.nbytes + x_bytes, pred)
    for tile in gl.static_range(TILES):
        row = gl.minimum(first + tile, tiles - 1) * shape[0]
        at = (row, 0, 0, column) if len(shape) == 4 else (row, column)
        buffer = buffers.index(stage * TILES + tile)
        _tma_load(weights, at, full.index(stage), buffer, pred)


@_function
def _load_inputs(
    xs: "tl.tuple", pipe: "tl.tuple", stage: gl.tensor, row: gl.tensor, column: gl.tensor, pred: gl.tensor
) -> None:
    """Starts the TMA loads of a stage's inputs, if `pred`."""
    _, x_buffers, full, _ = pipe
    for piece in gl.static_range(len(xs)):
        at, buffer = (row + piece * x_buffers[0].shape[1], column), x_buffers[piece].index(stage)
        _tma_load(xs[piece], at, full.index(stage), buffer, pred)


@_function
def _pause(cycles: gl.tensor) -> None:
    """Spins for this many clock cycles."""
    code: gl.constexpr = (
        "{.reg .u32 start; .reg .pred more; mov.u32 start, %clock;"
        "again: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 more, $0, $1; @more bra again;}"
    )
    gl.inline_asm_elementwise(code, "=&r,r", [cycles], gl.int32, False, 1)


@_function
def _silu_mul(acc: gl.tensor) -> gl.tensor:
    """Maps [64, rows] to [32, rows].

    Eight gate outputs alternate with eight up outputs, which puts both values of a pair in one thread.
    """
    BLOCK_M: gl.constexpr = acc.shape[1]
    gate, up = gl.split(gl.permute(gl.reshape(acc, [_BLOCK_N // 16, 2, 8, BLOCK_M]), (0, 2, 3, 1)))
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    sigmoid = gl.inline_asm_elementwise(code, "=f,f", [gate * -1.4426950408889634], gl.float32, True, 1)
    return gl.reshape(gate * sigmoid * up, [_BLOCK_N // 2, BLOCK_M])


@_function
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


@_function
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns a zeroed accumulator for one piece of rows, in WGMMA's layout."""
    BLOCK_M: gl.constexpr = inputs.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, BLOCK_M, 256 // inputs.dtype.primitive_bitwidth]
    )
    return gl.zeros([_BLOCK_N, BLOCK_M], gl.float32, layout)


@_function
def _run_jobs(
    pipe: "tl.tuple",
    sizes: "tl.tuple",
    upcoming: "tl.tuple",
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    width: gl.tensor,
    BLOCK_FP8: gl.constexpr,
    tile: gl.tensor,
    sources: "tl.tuple | None" = None,
) -> None:
    """The main loop of one warpgroup, which computes one tile of each of the program's jobs.

    The warpgroup that has the `sources` refills a stage once all warpgroups have used it.
    """
    buffers, x_buffers, full, empty = pipe
    rows, tiles, steps, jobs = sizes
    STAGES: gl.constexpr = full.shape[0]
    TILES: gl.constexpr = buffers.shape[0] // STAGES
    BLOCK_M: gl.constexpr = x_buffers[0].shape[1] + (x_buffers[-1].shape[1] if len(x_buffers) > 1 else 0)
    BLOCK_K: gl.constexpr = x_buffers[0].shape[2]
    GATED: gl.constexpr = len(buffers.shape) == 5
    zeros: tl.tuple = ()
    for piece in gl.static_range(len(x_buffers)):
        zeros += (_zeros(x_buffers[piece]),)
    layout: gl.constexpr = zeros[0].type.layout
    count = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        split, row, first = upcoming
        next_job = job + gl.num_programs(0)
        if next_job < jobs:
            upcoming = _job_coords(next_job, sizes, BLOCK_M, TILES)
        output = gl.minimum(first + tile, tiles - 1) * (_BLOCK_N // 2 if GATED else _BLOCK_N)
        own = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, layout))
        own = output + (own // 8 % 2 * width + own // 16 * 8 + own % 8 if GATED else own)
        if scales_ptr is not None:
            tokens = row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))
            x_scales = gl.load(x_scales_ptr + tokens, tokens < rows, other=0.0)[None, :]
            own_scales = scales_ptr + (split * steps * tiles * _BLOCK_N if BLOCK_FP8 else 0) + own
            scales = gl.load(own_scales)
        accs = zeros
        for step in range(steps):
            stage, phase = count % STAGES, count // STAGES & 1
            if BLOCK_FP8:
                next_scales = gl.load(own_scales + gl.minimum(step + 1, steps - 1) * tiles * _BLOCK_N)
            mbarrier.wait(full.index(stage), phase)
            buffer = buffers.index(stage * TILES + tile)
            if GATED:
                buffer = buffer.reshape([_BLOCK_N, BLOCK_K])
            running: tl.tuple = ()
            for piece in gl.static_range(len(x_buffers)):
                inputs = x_buffers[piece].index(stage).permute((1, 0))
                so_far = zeros[piece] if BLOCK_FP8 else accs[piece]
                running += (hopper.warpgroup_mma(buffer, inputs, so_far, is_async=True),)
            ended: tl.tuple = ()
            for piece in gl.static_range(len(x_buffers)):
                ended += (hopper.warpgroup_mma_wait(0, (running[piece],)),)
            if sources is None:
                mbarrier.arrive(empty.index(stage))
            else:
                if TILES > 1:
                    mbarrier.wait(empty.index(stage), phase)
                same = step + STAGES < steps  # otherwise the stage is refilled for the next job
                column = (
                    gl.where(same, split * steps, upcoming[0] * steps - steps) + step + STAGES
                ) * BLOCK_K
                pred = same | (next_job < jobs)
                _load_weights(sources, pipe, stage, gl.where(same, first, upcoming[2]), tiles, column, pred)
                _load_inputs(sources[1], pipe, stage, gl.where(same, row, upcoming[1]), column, pred)
            if BLOCK_FP8:
                accs, scales = (accs[0] + ended[0] * scales[:, None],), next_scales
            else:
                accs = ended
            count += 1
        for piece in gl.static_range(len(x_buffers)):
            acc, top = accs[piece], row + piece * x_buffers[0].shape[1]
            if scales_ptr is not None:
                acc *= x_scales if BLOCK_FP8 else scales[:, None] * x_scales
            if bias_ptr is not None:
                bias = gl.where(split == 0, gl.load(bias_ptr + own).to(gl.float32), 0.0)
                acc += gl.convert_layout(bias, gl.SliceLayout(1, acc.type.layout))[:, None]
            result = (_silu_mul(acc) if GATED else acc).to(out_ptr.dtype.element_ty)
            _store(result, out_ptr + (split * rows + top).to(gl.int64) * width + output, rows - top, width)


@_function
def _start_warpgroups(
    shared: "tl.tuple", sources: "tl.tuple", TILES: gl.constexpr, REGISTERS: gl.constexpr
) -> None:
    """Runs `_run_jobs` in one warpgroup for each tile of a job."""
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if TILES == 1:
        _run_jobs(*shared, first, sources)
    elif TILES == 2:
        gl.warp_specialize(
            [(_run_jobs, shared + (first, sources)), (_run_jobs, shared + (second,))], [4], [REGISTERS]
        )
    else:
        gl.warp_specialize(
            [
                (_run_jobs, shared + (first, sources)),
                (_run_jobs, shared + (second,)),
                (_run_jobs, shared + (third,)),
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
    steps: int,
    jobs: int,
    after_norm: int,
    pause: int,
    TILES: gl.constexpr,
    STAGES: gl.constexpr,
    BLOCK_FP8: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Multiplies `x`, [rows, k], by `weights`, [n, k], and writes `out`, [splits, rows, width].

    A block's rows come in one or two pieces, `x` and `x_rest`, each a power of two. Gated weights come as
    [width / 8, 2, 8, k]. With `BLOCK_FP8`, each stage is one block of scales wide.

    Loads beyond what the memory bus can carry delay all other loads. So if the GEMM comes `after_norm`, its
    first loads are `pause` cycles apart to let the norm through, and the next kernel, which may be a GEMM
    too, may not start early.
    """
    BLOCK_K: gl.constexpr = x.block_type.shape[1]
    BLOCK_M: gl.constexpr = x.block_type.shape[0] + (0 if x_rest is None else x_rest.block_type.shape[0])
    xs = (x,) if x_rest is None else (x, x_rest)
    buffers = gl.allocate_shared_memory(x.dtype, [STAGES * TILES] + weights.block_type.shape, weights.layout)
    x_buffers: tl.tuple = ()
    for piece in gl.static_range(len(xs)):
        x_buffers += (
            gl.allocate_shared_memory(x.dtype, [STAGES, xs[piece].block_type.shape[0], BLOCK_K], x.layout),
        )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=max(1, TILES - 1))
    hopper.fence_async_shared()

    sources, pipe, sizes = (weights, xs), (buffers, x_buffers, full, empty), (rows, tiles, steps, jobs)
    coords = _job_coords(gl.program_id(0), sizes, BLOCK_M, TILES)
    split, row, first = coords
    if after_norm == 0:
        tl.extra.cuda.gdc_launch_dependents()
    for step in range(STAGES):
        if step > 0:
            _pause(pause)
        _load_weights(sources, pipe, step, first, tiles, (split * steps + step) * BLOCK_K, True)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for step in range(STAGES):
        _load_inputs(xs, pipe, step, row, (split * steps + step) * BLOCK_K, True)
    # The tuple must be written inline: in a variable, Gluon would lose its None and constant members.
    _start_warpgroups(
        (pipe, sizes, coords, x_scales_ptr, scales_ptr, bias_ptr, out_ptr, width, BLOCK_FP8),
        sources, TILES, REGISTERS,
    )  # fmt: skip
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(empty.index(stage))


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    weights: GemmWeights,
    tiling: Tiling,
    dtype: torch.dtype,
    gated: bool = False,
) -> Tensor:
    """Multiplies contiguous [rows, k] by [n, k], and returns split-K partial sums, [splits, rows, n].

    If `gated`, it returns the `silu_mul` of the result instead, as [1, rows, n / 2].

    With FP8 weights, `x` and `x_scales` come from `quantise_rows`, and any blocks of scales are 128 columns
    wide. Without blocks the accumulator stays in the tensor cores, as in cuBLAS's fast accumulation. They
    keep about 14 bits, which adds less error than FP8 itself.
    """
    (rows, k), values, n = x.shape, weights.values, len(weights.values)

    def descriptor(tensor: Tensor, *tile: int) -> Any:
        layout = gl.NVMMASharedLayout(SWIZZLE_BYTES, 8 * tensor.itemsize, tensor.dim())
        return TensorDescriptor.from_tensor(tensor, [*tile, tiling.block_k], layout)

    if gated:
        matrix = descriptor(values.view(2, -1, 8, k).transpose(0, 1), BLOCK_N // 16, 2, 8)
        out = new_rows(x, rows, n // 2, dtype)[None]
    else:
        matrix, out = descriptor(values, BLOCK_N), x.new_empty(tiling.splits, rows, n, dtype=dtype)
    x, most = with_spare_rows(x), 1 << tiling.block_m.bit_length() - 1
    pieces = descriptor(x, most), descriptor(x, tiling.block_m - most) if tiling.block_m > most else None
    _hopper_gemm[(tiling.programs,)](
        *(*pieces, matrix, x_scales, weights.scales, weights.bias, out, out.shape[2], rows, n // BLOCK_N),
        *(k // (tiling.splits * tiling.block_k), tiling.jobs, int(tiling.after_norm), tiling.pause),
        *(tiling.tiles, tiling.stages, weights.has_blocks, tiling.registers),
        launch_pdl=True,
        maxnreg=tiling.registers,
    )
    return out
