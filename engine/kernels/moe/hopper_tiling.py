"""The tiling of the Hopper grouped GEMM. `hopper.py` passes it to the kernel as one constant."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from ..interface import SILU, ExpertActivation
from ..launch import power_of_two

# Up to this expected length of a list, the general kernel's many small programs read the weights faster.
FEW_PAIRS = 16
ROW_BYTES = 128  # the bytes of each row in a stage, which is also the width of the swizzle
HALF = tl.constexpr(128)  # a job's weights are two halves of this many rows: gate and up, or adjacent outputs
M_MULTIPLE = tl.constexpr(32)  # a tile is padded to a multiple of this many pairs
STAGES = tl.constexpr(4)


@dataclass(frozen=True)
class Problem:
    """The kernel's compile-time constants.

    The derived ones are fields too, because Triton's cache key includes a field but not a property.
    """

    experts: int
    experts_block: int  # the next power of two
    weight_rows: int
    n: int  # the width of the output, which is half of the weight rows in the gate-up GEMM
    k: int
    top_k: int
    is_gated: bool
    activation: ExpertActivation
    has_blocks: bool  # whether the weights have a scale for each `block_k` inputs
    max_m: int  # the pairs of the largest tile
    block_n: int  # the outputs of a job
    block_k: int
    second_half: int  # the distance in weight rows between a job's two halves
    steps: int  # the stages of a job
    consumers: int  # 2 if the two consumer warpgroups run independently, or 1 if they run as eight warps
    producer_registers: int


def problem_for(values: Tensor, activation: ExpertActivation | None, has_blocks: bool, top_k: int) -> Problem:
    """Chooses the tiling for a stack of weights, [experts, weight rows, k].

    Four stages of 160 pairs fill shared memory. Block scales need a second accumulator, for which the
    registers suffice up to 128 pairs. With block scales the consumers also run independently, so that one
    applies its scales while the other multiplies. Otherwise running them as one is as fast, and compiles
    faster.

    The FP8 down GEMM leaves as little as 252 bytes of shared memory free, so the kernel has no room for
    another buffer.
    """
    (experts, weight_rows, k), half, is_gated = values.shape, HALF.value, activation is not None
    n, block_k = weight_rows // 2 if is_gated else weight_rows, ROW_BYTES // values.itemsize
    return Problem(
        experts=experts,
        experts_block=power_of_two(experts),
        weight_rows=weight_rows,
        n=n,
        k=k,
        top_k=top_k,
        is_gated=is_gated,
        activation=activation or SILU,
        has_blocks=has_blocks,
        max_m=128 if has_blocks else 160,
        block_n=half if is_gated else 2 * half,
        block_k=block_k,
        second_half=n if is_gated else half,
        steps=-(-k // block_k),
        consumers=2 if has_blocks else 1,
        producer_registers=56 if has_blocks else 72,
    )
