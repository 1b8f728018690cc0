"""A matrix product for up to 128 rows on Hopper, which is bound by reading the weights.

Weights stream through a ring of buffers that fills a processor's shared memory. A program starts as soon as
one of the product before it has ended, and fills its ring before it waits for its input. So the memory bus
stays busy while the small kernels between two products run. Plain Triton cannot put a wait there, so this is
written in its lower dialect, Gluon.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .interface import Weights
from .launch import power_of_two

MOST_ROWS = 128
_OUTPUTS = gl.constexpr(64)  # of a tile: one instruction of the tensor cores
_SHARED_BYTES = 220_000
_LINE_BYTES = 128  # of a row, the unit in which shared memory is laid out

_part: Callable[..., Any] = gluon.jit
_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["rows", "steps"])


class Tiling(NamedTuple):
    tiles: int  # of a program, which share its inputs
    parts: int  # of the inputs, each with programs and a result of its own
    inputs: int  # of a stage
    stages: int


@functools.cache
def tiling_for(
    rows: int, n: int, k: int, item_bytes: int, has_blocks: bool, in_parts: bool, processors: int
) -> Tiling | None:
    """One program for each processor if that divides well. `rows` is a power of two, from 8 on."""
    count, line = n // _OUTPUTS.value, _LINE_BYTES // item_bytes
    if n % _OUTPUTS.value or k % line or rows > MOST_ROWS:
        return None
    splits = (4, 2) if in_parts else ()
    parts = next((each for each in splits if count * each <= processors and k % (each * line) == 0), 1)
    turns = -(-count * parts // processors)
    divides_well = turns <= 3 and count % turns == 0 and count // turns >= 0.7 * processors
    tiles = turns if divides_well and not has_blocks else 1
    room_bytes = _SHARED_BYTES // min(turns // tiles, 3 if rows <= 64 else 2)
    for inputs in (line,) if has_blocks else (4 * line, 2 * line, line):
        stages = room_bytes // ((tiles * _OUTPUTS.value + rows) * inputs * item_bytes)
        if k % (parts * inputs) == 0 and stages >= (4 if turns == 1 else 3):
            break
    return Tiling(tiles, parts, inputs, min(stages, k // parts // inputs, 12))


@_part
def _ask_for_weights(
    weights: tma.tensor_descriptor,
    ring: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    first: gl.tensor,
    start: gl.tensor,
    step: gl.tensor,
    wanted: gl.tensor,
    x_bytes: gl.constexpr,
) -> None:
    """The stage's barrier opens once its inputs have come too."""
    shape: gl.constexpr = weights.block_type.shape
    tiles: gl.constexpr = ring.shape[0] // barriers.shape[0]
    stage, column = step % barriers.shape[0], start + step * shape[-1]
    mbarrier.expect(barriers.index(stage), tiles * weights.block_type.nbytes + x_bytes, wanted)
    for tile in gl.static_range(tiles):
        row, buffer = first + tile * shape[-2], ring.index(stage * tiles + tile)
        at = (0, row, column) if len(shape) == 3 else (row, column)
        tma.async_copy_global_to_shared(weights, at, barriers.index(stage), buffer, wanted)


@_part
def _store(
    total: gl.tensor,
    out_ptr: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ROWS: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """[outputs, ROWS] goes out transposed. Gated, its first half is the gate."""
    written: gl.constexpr = _OUTPUTS // 2 if GATED else _OUTPUTS
    each: gl.constexpr = 2 if ROWS == 8 else 4 if ROWS == 16 else 8
    across: gl.constexpr = written // each
    layout: gl.constexpr = gl.BlockedLayout([each, 1], [across, 32 // across], [1, 4], [0, 1])
    if GATED:
        pairs: gl.constexpr = gl.BlockedLayout([each, 1, 2], [across, 32 // across, 1], [1, 4, 1], [2, 0, 1])
        halves = gl.permute(gl.reshape(total, [2, written, ROWS]), (1, 2, 0))
        gate, up = gl.split(gl.convert_layout(halves, pairs))
        total = gate / (1 + gl.exp(-gate)) * up
    tokens = gl.arange(0, ROWS, gl.SliceLayout(0, layout))[None, :]
    target = out_ptr + tokens * width + gl.arange(0, written, gl.SliceLayout(1, layout))[:, None]
    gl.store(target, gl.convert_layout(total.to(out_ptr.dtype.element_ty), layout), tokens < rows)


@_kernel
def _ring(
    x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    width: int,
    rows: int,
    steps: int,
    TILES: gl.constexpr,
    STAGES: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> None:
    """`out` is [parts, rows, width]. Gated weights come as [2, width, k]. With `BLOCKS`, a stage is one."""
    ROWS: gl.constexpr = x.block_type.shape[0]
    INPUTS: gl.constexpr = x.block_type.shape[1]
    tile_shape: gl.constexpr = weights.block_type.shape
    written: gl.constexpr = tile_shape[-2]
    gated: gl.constexpr = len(tile_shape) == 3
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, ROWS, 256 // x.dtype.primitive_bitwidth]
    )
    if gated:
        ring = gl.allocate_shared_memory(x.dtype, [STAGES * TILES, 2, written, INPUTS], weights.layout)
    else:
        ring = gl.allocate_shared_memory(x.dtype, [STAGES * TILES, written, INPUTS], weights.layout)
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, INPUTS], x.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(STAGES):
        mbarrier.init(barriers.index(each), count=1)
    hopper.fence_async_shared()

    part, first = gl.program_id(1), gl.program_id(0) * TILES * written
    start = part * steps * INPUTS
    for step in range(STAGES):
        _ask_for_weights(weights, ring, barriers, first, start, step, True, x.block_type.nbytes)
    outputs, tokens = (
        gl.arange(0, _OUTPUTS, gl.SliceLayout(1, layout)),
        gl.arange(0, ROWS, gl.SliceLayout(0, layout)),
    )
    own = first + outputs // written * width + outputs % written
    group_stride = 2 * width if gated else width
    zeros = gl.zeros([_OUTPUTS, ROWS], gl.float32, layout)
    totals: tl.tuple = ()
    scales: tl.tuple = ()
    for tile in gl.static_range(TILES):
        totals += (zeros,)
        if scales_ptr is not None:
            scales += (
                gl.load(scales_ptr + (part * steps * group_stride if BLOCKS else 0) + own + tile * written),
            )

    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for step in range(STAGES):
        tma.async_copy_global_to_shared(
            x, [0, start + step * INPUTS], barriers.index(step), x_ring.index(step)
        )
    if x_scales_ptr is not None:
        x_scales = gl.load(x_scales_ptr + tokens, tokens < rows, other=0.0)[None, :]
    for step in range(steps):
        stage, later = step % STAGES, step + STAGES
        if BLOCKS:
            next_scales = gl.load(
                scales_ptr + (part * steps + gl.minimum(step + 1, steps - 1)) * group_stride + own
            )
        mbarrier.wait(barriers.index(stage), step // STAGES & 1)
        running: tl.tuple = ()
        for tile in gl.static_range(TILES):
            buffer = ring.index(stage * TILES + tile)
            if gated:
                buffer = buffer.reshape([_OUTPUTS, INPUTS])
            inputs, so_far = x_ring.index(stage).permute((1, 0)), zeros if BLOCKS else totals[tile]
            running += (hopper.warpgroup_mma(buffer, inputs, so_far, is_async=True),)
        ended: tl.tuple = ()
        for tile in gl.static_range(TILES):
            ended += (hopper.warpgroup_mma_wait(0, (running[tile],)),)
        _ask_for_weights(weights, ring, barriers, first, start, later, later < steps, x.block_type.nbytes)
        at = [0, start + later * INPUTS]
        tma.async_copy_global_to_shared(x, at, barriers.index(stage), x_ring.index(stage), later < steps)
        if BLOCKS:
            totals, scales = (totals[0] + ended[0] * scales[0][:, None],), (next_scales,)
        else:
            totals = ended
    for each in gl.static_range(STAGES):
        mbarrier.invalidate(barriers.index(each))

    for tile in gl.static_range(TILES):
        total = totals[tile]
        if scales_ptr is not None:
            total *= x_scales if BLOCKS else scales[tile][:, None] * x_scales
        if bias_ptr is not None:
            total += gl.where(part == 0, gl.load(bias_ptr + own + tile * written).to(gl.float32), 0.0)[
                :, None
            ]
        _store(total, out_ptr + part * rows * width + first + tile * written, rows, width, ROWS, gated)


def padded(rows: int) -> int:
    return max(8, power_of_two(rows))


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Weights,
    tiling: Tiling,
    dtype: torch.dtype,
    gated: bool = False,
) -> Tensor:
    """Contiguous [rows, k] by [n, k], to [parts, rows, n] whose sum is the product, or to its `silu_mul`.

    FP8 weights take `x` as `round_rows` gives it. Their blocks, if they have any, are 128 inputs wide.
    Without blocks the sum stays in the tensor cores, as it does in cuBLAS for many rows. They keep about 14
    bits of it, which adds less error than FP8 has.
    """
    (rows, k), n, (tiles, parts, inputs, stages) = x.shape, len(weights.values), tiling

    def in_tiles(tensor: Tensor, *tile: int) -> Any:
        layout = gl.NVMMASharedLayout(_LINE_BYTES, 8 * tensor.itemsize, tensor.dim())
        return TensorDescriptor.from_tensor(tensor, [*tile, inputs], layout)

    outputs, width = _OUTPUTS.value, n // 2 if gated else n
    matrix = (
        in_tiles(weights.values.view(2, -1, k), 2, outputs // 2)
        if gated
        else in_tiles(weights.values, outputs)
    )
    out = x.new_empty(parts, rows, width, dtype=dtype)
    _ring[(n // (outputs * tiles), parts)](
        *(in_tiles(x, padded(rows)), matrix, x_scales, weights.scales, weights.bias, out),
        *(width, rows, k // (parts * inputs), tiles, stages, weights.has_blocks),
        launch_pdl=True,
    )
    return out
