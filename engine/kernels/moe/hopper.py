"""The grouped GEMM for many tokens on Hopper, a persistent and warp-specialised Gluon kernel.

It takes 16-bit experts, and FP8 W8A8 experts with scales per channel or per 128 inputs. `layer.py` binds it.

A job multiplies 256 rows of one expert's weights by one tile of that expert's pairs. The weights are WGMMA's
left operand, so a tile can have any multiple of 32 pairs. Each list is cut into nearly equal tiles, and the
kernel has a main loop for each tile size. That pads a list by 16 pairs on average, however long it is.

A program has one producer warpgroup (`hopper_producer.py`) and two consumer warpgroups
(`hopper_consumer.py`). They share a pipeline of stages, and a queue of jobs.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..activation_quant import quantise_rows
from ..gluon_names import function, function_for_any_rows
from ..interface import FP8, ExpertActivation, Kernels, ScaledMatrix
from ..launch import new_rows
from .hopper_consumer import consume
from .hopper_producer import produce
from .hopper_tiling import FEW_PAIRS, HALF, ROW_BYTES, STAGES, problem_for
from .interface import ExpertLists, GroupedGemm

_REGISTERS = gl.constexpr(168)  # a thread's share of the registers when three warpgroups fill an SM
_PRODUCER_THREADS = gl.constexpr(128)


@function
def _allocate_per_pair(
    dtype: gl.constexpr, COPIES: gl.constexpr, ROW: gl.constexpr, layout: gl.constexpr, MAX_M: gl.constexpr
) -> "tl.tuple":
    """Allocates [COPIES, MAX_M] or [COPIES, MAX_M, ROW] as a buffer for 128 pairs and one for the rest."""
    buffers: tl.tuple = ()
    for start in gl.static_range(0, MAX_M, 128):
        if ROW is None:
            buffers += (gl.allocate_shared_memory(dtype, [COPIES, min(128, MAX_M - start)], layout),)
        else:
            buffers += (gl.allocate_shared_memory(dtype, [COPIES, min(128, MAX_M - start), ROW], layout),)
    return buffers


@function
def _allocate_barriers(LENGTH: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [LENGTH, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(LENGTH):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@function_for_any_rows
def _hopper_grouped_gemm(
    weights: tma.tensor_descriptor,
    x_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    next_job_ptr: gl.tensor,
    rows: int,
    PROBLEM: gl.constexpr,
) -> None:
    """Multiplies `x`, [tokens or pairs, k], by `weights`, [experts * weight rows, k], into `out`, [pairs, n].

    `x_scales` has an entry for each row of `x`, `scales` is [experts, 1 or steps, weight rows], and `bias` is
    [experts, weight rows]. `lists` is [experts, rows].

    `pipe` is the stages' weights, inputs and block scales, and their barriers `full` and `empty`. `queue` is
    two jobs' headers, pair numbers and input scales, and their barriers `posted` and `finished`.
    """
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    swizzled: gl.constexpr = weights.layout
    # A barrier that the producer completes counts each thread's `cp.async` copies, and one more arrival.
    pipe = (
        gl.allocate_shared_memory(weights.dtype, [2 * STAGES, HALF, PROBLEM.block_k], swizzled),
        _allocate_per_pair(weights.dtype, STAGES, PROBLEM.block_k, swizzled, PROBLEM.max_m),
        (gl.allocate_shared_memory(gl.float32, [2 * STAGES, HALF], plain),) if PROBLEM.has_blocks else (),
        _allocate_barriers(STAGES, _PRODUCER_THREADS + 1),
        _allocate_barriers(STAGES, PROBLEM.consumers),
    )
    queue = (
        gl.allocate_shared_memory(gl.int32, [2, 4], plain),
        () if PROBLEM.is_gated else _allocate_per_pair(gl.int32, 2, None, plain, PROBLEM.max_m),
        () if x_scales_ptr is None else _allocate_per_pair(gl.float32, 2, None, plain, PROBLEM.max_m),
        _allocate_barriers(2, _PRODUCER_THREADS + 1),
        _allocate_barriers(2, PROBLEM.consumers),
    )
    lists = counts_ptr, lists_ptr, next_job_ptr, rows
    hopper.fence_async_shared()
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    # The arguments must be written inline: in a variable, a tuple would lose its None and constant members.
    if PROBLEM.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (pipe, queue, scales_ptr, bias_ptr, out_ptr, gl.constexpr(0), PROBLEM)),
                (produce, (pipe, queue, lists, weights, x_ptr, x_scales_ptr, scales_ptr, PROBLEM)),
            ],
            [4],
            [PROBLEM.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipe, queue, scales_ptr, bias_ptr, out_ptr, gl.constexpr(0), PROBLEM)),
                (consume, (pipe, queue, scales_ptr, bias_ptr, out_ptr, gl.constexpr(1), PROBLEM)),
                (produce, (pipe, queue, lists, weights, x_ptr, x_scales_ptr, scales_ptr, PROBLEM)),
            ],
            [4, 4],
            [(3 * _REGISTERS - PROBLEM.producer_registers) // 2, PROBLEM.producer_registers],
        )
    for barriers in gl.static_range(3, 5):
        for stage in gl.static_range(STAGES):
            mbarrier.invalidate(pipe[barriers].index(stage))
        for slot in gl.static_range(2):
            mbarrier.invalidate(queue[barriers].index(slot))


class HopperGroupedGemm(GroupedGemm):
    """Runs the Gluon kernel when the lists are long enough, and otherwise `fallback`."""

    def __init__(
        self,
        kernels: Kernels,
        fallback: GroupedGemm,
        matrix: Tensor | ScaledMatrix,
        bias: Tensor | None,
        activation: ExpertActivation | None,
        top_k: int,
    ) -> None:
        values = matrix if isinstance(matrix, Tensor) else matrix.values
        self._scales = None if isinstance(matrix, Tensor) else matrix.scales
        self._kernels, self._fallback, self._bias = kernels, fallback, bias
        self._input_scale = None if isinstance(matrix, Tensor) else matrix.input_scale
        has_blocks = self._scales is not None and self._scales.shape[1] > 1
        self._problem = problem_for(values, activation, has_blocks, top_k)
        layout, box = (
            gl.NVMMASharedLayout(ROW_BYTES, 8 * values.itemsize),
            [HALF.value, self._problem.block_k],
        )
        self._weights = TensorDescriptor.from_tensor(values.view(-1, values.shape[2]), box, layout)

    @staticmethod
    def supports(matrix: Tensor | ScaledMatrix) -> bool:
        """Whether the kernel takes this stack. It loads and stores rows in pieces of 16 bytes."""
        if isinstance(matrix, ScaledMatrix):
            has_known_groups = matrix.scales.shape[1] == 1 or matrix.group == ROW_BYTES
            if not (matrix.values.dtype == FP8 and matrix.quantizes_inputs and has_known_groups):
                return False
        values = matrix if isinstance(matrix, Tensor) else matrix.values
        return values.shape[1] % 16 == 0 and values.shape[2] * values.itemsize % 16 == 0

    def forward(self, x: Tensor, lists: ExpertLists) -> Tensor:
        if lists.mean_count <= FEW_PAIRS:
            return self._fallback.forward(x, lists)
        out, x_scales = new_rows(x, lists.tokens * lists.top_k, self._problem.n), None
        if self._scales is not None:
            x, x_scales = quantise_rows(x, self._input_scale)
        _hopper_grouped_gemm[(self._kernels.num_sms,)](
            *(self._weights, x, x_scales, self._scales, self._bias, out),
            *(lists.counts, lists.pairs, lists.next_job, lists.tokens, self._problem),
            num_warps=8 // self._problem.consumers,
            maxnreg=_REGISTERS.value,
            launch_pdl=True,
        )
        return out
