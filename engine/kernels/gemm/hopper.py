"""A matrix product for Hopper, with the MLP's activation in it. `ring_tiling.py` divides its work.

Weights and inputs stream through a ring of buffers that fills a processor's shared memory. A program starts
as soon as one of the product before it has ended, and asks for its first weights before it waits for its
input. So the memory bus stays busy while the small kernels between two products run. Plain Triton cannot put
a wait there, so this is written in its lower dialect, Gluon.

A program takes jobs in turn: a few tiles of outputs, by a block of rows, over a part of the inputs. Each tile
has four warps that run apart from the others and so fill their pauses. The first four also refill the ring.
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
from .hopper_tiling import LINE_BYTES, OUTPUTS, STORED_AT_ONCE, Tiling

_OUTPUTS, _STORED_AT_ONCE = gl.constexpr(OUTPUTS), gl.constexpr(STORED_AT_ONCE)
_BAND = gl.constexpr(8)  # blocks of rows that take turns on the same weights, while those are in the L2 cache

# Triton 3.6 and 3.7, which torch 2.11 to 2.13 bring, have only the older name.
_tma_load = tma.async_load if hasattr(tma, "async_load") else tma.async_copy_global_to_shared

_part: Callable[..., Any] = gluon.jit
_kernel: Callable[..., Any] = gluon.jit(
    do_not_specialize=["rows", "tiles", "steps", "jobs", "after_norm", "pause"]
)


@_part
def _place(job: gl.tensor, sizes: "tl.tuple", ROWS: gl.constexpr, TILES: gl.constexpr) -> "tl.tuple":
    """A job's part, first row and first tile."""
    rows, tiles, _, _ = sizes
    blocks, groups = gl.cdiv(rows, ROWS), gl.cdiv(tiles, TILES)
    part, job = job // (blocks * groups), job % (blocks * groups)
    band = job // (_BAND * groups) * _BAND
    within, size = job - band * groups, gl.minimum(blocks - band, _BAND)
    return part, (band + within % size) * ROWS, within // size * TILES


@_part
def _ask_for_weights(
    sources: "tl.tuple",
    ring: "tl.tuple",
    stage: gl.tensor,
    first: gl.tensor,
    tiles: gl.tensor,
    column: gl.tensor,
    wanted: gl.tensor,
) -> None:
    """The stage is full once its inputs have come too. Beyond the last tile, that one is repeated."""
    weights, xs = sources
    buffers, _, full, _ = ring
    shape: gl.constexpr = weights.block_type.shape
    TILES: gl.constexpr = buffers.shape[0] // full.shape[0]
    x_bytes: gl.constexpr = xs[0].block_type.nbytes + (xs[-1].block_type.nbytes if len(xs) > 1 else 0)
    mbarrier.expect(full.index(stage), TILES * weights.block_type.nbytes + x_bytes, wanted)
    for tile in gl.static_range(TILES):
        row = gl.minimum(first + tile, tiles - 1) * shape[0]
        at = (row, 0, 0, column) if len(shape) == 4 else (row, column)
        buffer = buffers.index(stage * TILES + tile)
        _tma_load(weights, at, full.index(stage), buffer, wanted)


@_part
def _ask_for_inputs(
    xs: "tl.tuple", ring: "tl.tuple", stage: gl.tensor, row: gl.tensor, column: gl.tensor, wanted: gl.tensor
) -> None:
    _, x_buffers, full, _ = ring
    for piece in gl.static_range(len(xs)):
        at, buffer = (row + piece * x_buffers[0].shape[1], column), x_buffers[piece].index(stage)
        _tma_load(xs[piece], at, full.index(stage), buffer, wanted)


@_part
def _pause(cycles: gl.tensor) -> None:
    code: gl.constexpr = (
        "{.reg .u32 start; .reg .pred more; mov.u32 start, %clock;"
        "again: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 more, $0, $1; @more bra again;}"
    )
    gl.inline_asm_elementwise(code, "=&r,r", [cycles], gl.int32, False, 1)


@_part
def _gated(total: gl.tensor) -> gl.tensor:
    """Eight outputs of the gate and eight of the other half take turns, which puts a pair in one thread."""
    ROWS: gl.constexpr = total.shape[1]
    gate, up = gl.split(gl.permute(gl.reshape(total, [_OUTPUTS // 16, 2, 8, ROWS]), (0, 2, 3, 1)))
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    sigmoid = gl.inline_asm_elementwise(code, "=f,f", [gate * -1.4426950408889634], gl.float32, True, 1)
    return gl.reshape(gate * sigmoid * up, [_OUTPUTS // 2, ROWS])


@_part
def _store(total: gl.tensor, out_ptr: gl.tensor, rows: gl.tensor, width: gl.tensor) -> None:
    """[outputs, rows] goes out transposed, through a little shared memory."""
    written: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1]
    if written * ROWS > _STORED_AT_ONCE:
        first, second = gl.split(gl.permute(gl.reshape(total, [written, 2, ROWS // 2]), (0, 2, 1)))
        _store(first, out_ptr, rows, width)
        _store(second, out_ptr + ROWS // 2 * width, rows - ROWS // 2, width)
    else:
        each: gl.constexpr = min(8, written * ROWS // 128)
        across: gl.constexpr = written // each
        layout: gl.constexpr = gl.BlockedLayout([each, 1], [across, 32 // across], [1, 4], [0, 1])
        tokens = gl.arange(0, ROWS, gl.SliceLayout(0, layout))[None, :]
        target = out_ptr + (tokens * width + gl.arange(0, written, gl.SliceLayout(1, layout))[:, None])
        gl.store(target, gl.convert_layout(total, layout), tokens < rows)


@_part
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """The sum for one piece of rows, as the tensor cores hold it."""
    ROWS: gl.constexpr = inputs.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, ROWS, 256 // inputs.dtype.primitive_bitwidth]
    )
    return gl.zeros([_OUTPUTS, ROWS], gl.float32, layout)


@_part
def _work(
    ring: "tl.tuple",
    sizes: "tl.tuple",
    upcoming: "tl.tuple",
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    width: gl.tensor,
    BLOCKS: gl.constexpr,
    tile: gl.tensor,
    sources: "tl.tuple | None" = None,
) -> None:
    """One tile of each job. The warps that have the `sources` refill a stage once all have used it."""
    buffers, x_buffers, full, used = ring
    rows, tiles, steps, jobs = sizes
    STAGES: gl.constexpr = full.shape[0]
    TILES: gl.constexpr = buffers.shape[0] // STAGES
    ROWS: gl.constexpr = x_buffers[0].shape[1] + (x_buffers[-1].shape[1] if len(x_buffers) > 1 else 0)
    INPUTS: gl.constexpr = x_buffers[0].shape[2]
    GATED: gl.constexpr = len(buffers.shape) == 5
    zeros: tl.tuple = ()
    for piece in gl.static_range(len(x_buffers)):
        zeros += (_zeros(x_buffers[piece]),)
    layout: gl.constexpr = zeros[0].type.layout
    count = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        part, row, first = upcoming
        following = job + gl.num_programs(0)
        if following < jobs:
            upcoming = _place(following, sizes, ROWS, TILES)
        output = gl.minimum(first + tile, tiles - 1) * (_OUTPUTS // 2 if GATED else _OUTPUTS)
        own = gl.arange(0, _OUTPUTS, gl.SliceLayout(1, layout))
        own = output + (own // 8 % 2 * width + own // 16 * 8 + own % 8 if GATED else own)
        if scales_ptr is not None:
            tokens = row + gl.arange(0, ROWS, gl.SliceLayout(0, layout))
            x_scales = gl.load(x_scales_ptr + tokens, tokens < rows, other=0.0)[None, :]
            own_scales = scales_ptr + (part * steps * tiles * _OUTPUTS if BLOCKS else 0) + own
            scales = gl.load(own_scales)
        totals = zeros
        for step in range(steps):
            stage, phase = count % STAGES, count // STAGES & 1
            if BLOCKS:
                next_scales = gl.load(own_scales + gl.minimum(step + 1, steps - 1) * tiles * _OUTPUTS)
            mbarrier.wait(full.index(stage), phase)
            buffer = buffers.index(stage * TILES + tile)
            if GATED:
                buffer = buffer.reshape([_OUTPUTS, INPUTS])
            running: tl.tuple = ()
            for piece in gl.static_range(len(x_buffers)):
                inputs = x_buffers[piece].index(stage).permute((1, 0))
                so_far = zeros[piece] if BLOCKS else totals[piece]
                running += (hopper.warpgroup_mma(buffer, inputs, so_far, is_async=True),)
            ended: tl.tuple = ()
            for piece in gl.static_range(len(x_buffers)):
                ended += (hopper.warpgroup_mma_wait(0, (running[piece],)),)
            if sources is None:
                mbarrier.arrive(used.index(stage))
            else:
                if TILES > 1:
                    mbarrier.wait(used.index(stage), phase)
                same = step + STAGES < steps  # or the stage goes to the upcoming job
                column = (gl.where(same, part * steps, upcoming[0] * steps - steps) + step + STAGES) * INPUTS
                wanted = same | (following < jobs)
                _ask_for_weights(
                    sources, ring, stage, gl.where(same, first, upcoming[2]), tiles, column, wanted
                )
                _ask_for_inputs(sources[1], ring, stage, gl.where(same, row, upcoming[1]), column, wanted)
            if BLOCKS:
                totals, scales = (totals[0] + ended[0] * scales[:, None],), next_scales
            else:
                totals = ended
            count += 1
        for piece in gl.static_range(len(x_buffers)):
            total, top = totals[piece], row + piece * x_buffers[0].shape[1]
            if scales_ptr is not None:
                total *= x_scales if BLOCKS else scales[:, None] * x_scales
            if bias_ptr is not None:
                bias = gl.where(part == 0, gl.load(bias_ptr + own).to(gl.float32), 0.0)
                total += gl.convert_layout(bias, gl.SliceLayout(1, total.type.layout))[:, None]
            result = (_gated(total) if GATED else total).to(out_ptr.dtype.element_ty)
            _store(result, out_ptr + (part * rows + top).to(gl.int64) * width + output, rows - top, width)


@_part
def _divide(shared: "tl.tuple", sources: "tl.tuple", TILES: gl.constexpr, REGISTERS: gl.constexpr) -> None:
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if TILES == 1:
        _work(*shared, first, sources)
    elif TILES == 2:
        gl.warp_specialize(
            [(_work, shared + (first, sources)), (_work, shared + (second,))], [4], [REGISTERS]
        )
    else:
        gl.warp_specialize(
            [(_work, shared + (first, sources)), (_work, shared + (second,)), (_work, shared + (third,))],
            [4, 4],
            [REGISTERS, REGISTERS],
        )


@_kernel
def _ring(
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
    BLOCKS: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """`out` is [parts, rows, width]. A block's rows come in one or two pieces, each a power of two.

    Gated weights come as [width / 8, 2, 8, k]. With `BLOCKS` of scales, a stage is one.

    Requests beyond what the bus carries hold up all others. So `after_norm`, the first come with a `pause`
    that lets the norm through, and the next kernel, which may be a product too, does not start early.
    """
    INPUTS: gl.constexpr = x.block_type.shape[1]
    ROWS: gl.constexpr = x.block_type.shape[0] + (0 if x_rest is None else x_rest.block_type.shape[0])
    xs = (x,) if x_rest is None else (x, x_rest)
    buffers = gl.allocate_shared_memory(x.dtype, [STAGES * TILES] + weights.block_type.shape, weights.layout)
    x_buffers: tl.tuple = ()
    for piece in gl.static_range(len(xs)):
        x_buffers += (
            gl.allocate_shared_memory(x.dtype, [STAGES, xs[piece].block_type.shape[0], INPUTS], x.layout),
        )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    used = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(used.index(stage), count=max(1, TILES - 1))
    hopper.fence_async_shared()

    sources, ring, sizes = (weights, xs), (buffers, x_buffers, full, used), (rows, tiles, steps, jobs)
    place = _place(gl.program_id(0), sizes, ROWS, TILES)
    part, row, first = place
    if after_norm == 0:
        tl.extra.cuda.gdc_launch_dependents()
    for step in range(STAGES):
        if step > 0:
            _pause(pause)
        _ask_for_weights(sources, ring, step, first, tiles, (part * steps + step) * INPUTS, True)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for step in range(STAGES):
        _ask_for_inputs(xs, ring, step, row, (part * steps + step) * INPUTS, True)
    # In a variable, a tuple's None and constants would not survive.
    _divide(
        (ring, sizes, place, x_scales_ptr, scales_ptr, bias_ptr, out_ptr, width, BLOCKS),
        sources, TILES, REGISTERS,
    )  # fmt: skip
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(used.index(stage))


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    weights: GemmWeights,
    tiling: Tiling,
    dtype: torch.dtype,
    gated: bool = False,
) -> Tensor:
    """Contiguous [rows, k] by [n, k], to [parts, rows, n] whose sum is the product, or to its `silu_mul`.

    FP8 weights take `x` as `round_rows` gives it. Their blocks, if they have any, are 128 inputs wide.
    Without blocks the sum stays in the tensor cores, as it does in cuBLAS for many rows. They keep about 14
    bits of it, which adds less error than FP8 has.
    """
    (rows, k), values, n = x.shape, weights.values, len(weights.values)

    def in_tiles(tensor: Tensor, *tile: int) -> Any:
        layout = gl.NVMMASharedLayout(LINE_BYTES, 8 * tensor.itemsize, tensor.dim())
        return TensorDescriptor.from_tensor(tensor, [*tile, tiling.inputs], layout)

    if gated:
        matrix = in_tiles(values.view(2, -1, 8, k).transpose(0, 1), OUTPUTS // 16, 2, 8)
        out = new_rows(x, rows, n // 2, dtype)[None]
    else:
        matrix, out = in_tiles(values, OUTPUTS), x.new_empty(tiling.parts, rows, n, dtype=dtype)
    x, most = with_spare_rows(x), 1 << tiling.rows.bit_length() - 1
    pieces = in_tiles(x, most), in_tiles(x, tiling.rows - most) if tiling.rows > most else None
    _ring[(tiling.programs,)](
        *(*pieces, matrix, x_scales, weights.scales, weights.bias, out, out.shape[2], rows, n // OUTPUTS),
        *(k // (tiling.parts * tiling.inputs), tiling.jobs, int(tiling.after_norm), tiling.pause),
        *(tiling.tiles, tiling.stages, weights.has_blocks, tiling.registers),
        launch_pdl=True,
        maxnreg=tiling.registers,
    )
    return out
