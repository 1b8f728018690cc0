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

`hopper_jobs.py` numbers the jobs, `hopper_producer.py` fills the pipeline, `hopper_consumer.py` multiplies,
and `hopper_epilogue.py` writes the results.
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
from ..gluon_names import function
from ..interface import Activation, GemmWeights
from ..launch import new_rows, with_spare_rows
from .hopper_consumer import consume
from .hopper_epilogue import Epilogue
from .hopper_jobs import MAX_TILES, Pipeline, Sizes, Sources, job_at
from .hopper_producer import load_first_weights, produce
from .hopper_tiling import BLOCK_N, SWIZZLE_BYTES, Tiling

_LOG2_E = 1.4426950408889634

_UNSPECIALISED = "rows tiles tile_groups steps splits stages scale_blocks gated has_bias after_norm pause"
_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=_UNSPECIALISED.split())


@function
def _start_warpgroups(
    consumer: "tl.tuple",
    sources: Sources,
    HAS_PRODUCER: gl.constexpr,
    BLOCK_M: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Runs a consumer for each tile of a job, and any producer, in one warpgroup each.

    `consumer` holds the arguments of `consume` that all consumers share.
    """
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if HAS_PRODUCER:
        gl.warp_specialize(
            [
                (produce, (sources, consumer[0], consumer[1], BLOCK_M)),
                (consume, consumer + (first,)),
                (consume, consumer + (second,)),
                (consume, consumer + (third,)),
            ],
            [4, 4, 4],
            [REGISTERS, REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, consumer + (first, sources)),
                (consume, consumer + (second,)),
                (consume, consumer + (third,)),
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
    If `gated`, the epilogue applies the activation that `linear` and `cubic` define.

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
        mbarrier.init(empty.index(stage), count=MAX_TILES if HAS_PRODUCER else MAX_TILES - 1)
    hopper.fence_async_shared()

    sources = Sources(weights, xs)
    pipe = Pipeline(buffers, x_buffers, full, empty, stages, gl.cdiv(tiles, tile_groups))
    sizes = Sizes(rows, width, gated, tiles, tile_groups, steps, splits)
    job = job_at(gl.program_id(0), sizes, BLOCK_M)
    if after_norm == 0:
        tl.extra.cuda.gdc_launch_dependents()
    load_first_weights(sources, pipe, sizes, job, pause)
    epilogue = Epilogue(out_ptr, bias_ptr, has_bias, linear, cubic)
    # The tuple must be written inline: in a variable, Gluon would lose its None and constant members.
    _start_warpgroups(
        (pipe, sizes, epilogue, x_scales_ptr, scales_ptr, scale_blocks, BLOCK_SCALES, BLOCK_M),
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
