"""The softmax of deterministic attention. Every kernel of this package does its arithmetic here.

A token's keys are cut into blocks at fixed positions, such as 0 to 127 and 128 to 255. Each block gets a
*partial softmax* that depends on no other block: its maximum score in base 2, its sum of weights, and its
weighted sum of values. `fold` then adds the partial softmaxes to a running one, from the first block to the
last. Three things follow:

- Any program may compute any block, so decode can split the KV. It stores the blocks' partial softmaxes, and
  `merge.py` folds them in the order in which prefill folds them in registers.
- Folding a block whose keys are all masked changes no bit. So a token's result does not depend on the other
  tokens of its tile, which may need earlier or later blocks.
- A row of an MMA does not depend on the other rows, so a token may have any place in its tile.

The kernels are compiled with `OPTIONS`, so only the multiply-adds that are written as such are fused. The
functions work in Gluon too. Maxima and sums are [rows].
"""

import triton.language as tl

from ..attention.metadata import LOG2_E
from ..launch import kernel

OPTIONS = {"enable_fp_fusion": False}
NO_SCORE = tl.constexpr(-1e30)  # the maximum of no keys; it is finite, so that subtracting it gives no NaN


@kernel
def load_scales(
    kv_scales_ptr: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the `scale` and the `unit` of `block_softmax` for a KV head of MHA."""
    scale, unit = SHAPE.scale, 1.0
    if kv_scales_ptr is not None:
        scale *= tl.load(kv_scales_ptr + kv_head)
        unit = tl.div_rn(1.0, tl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head))
    return scale, unit


@kernel
def first_softmax(
    zeros: tl.tensor, sinks_ptr: tl.tensor, heads: tl.tensor, has_sink: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the maximum and the sum before the first block. They hold the heads' sinks, if any."""
    row_max, row_sum = zeros + NO_SCORE, zeros
    if sinks_ptr is not None and has_sink:
        row_max, row_sum = tl.load(sinks_ptr + heads) * LOG2_E, zeros + unit
    return row_max, row_sum


@kernel
def block_softmax(
    scores: tl.tensor, scale: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the weights, the maximum and the sum of a block's `scores`, [rows, keys].

    `scale` converts a score to base 2. The sum is multiplied by `unit`, which is 1 over the scale of an FP8
    cache's values.
    """
    block_max = tl.maximum(tl.max(scores, 1) * scale, NO_SCORE)
    weights = tl.exp2(tl.fma(scores, scale, -block_max[:, None]))
    # The weights are summed as integers, so the compiler's order of summation does not matter. The mantissa
    # of 2 + w is w in units of 2**-22, and the exponents of any four such numbers overflow to 0.
    total = tl.sum((weights + 2.0).to(tl.int32, bitcast=True), 1)
    return weights, block_max, total.to(tl.float32) * (unit * 2.0**-22)


@kernel
def fold_factors(row_max: tl.tensor, block_max: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the maximum after a block, and the factors of the running softmax and of the block."""
    new_max = tl.maximum(row_max, block_max)
    return new_max, tl.exp2(row_max - new_max), tl.exp2(block_max - new_max)


@kernel
def fold(running: tl.tensor, old: tl.tensor, block: tl.tensor, new: tl.tensor) -> tl.tensor:
    """Adds a block's sum of weights, or of values, to the running one, with the factors of `fold_factors`."""
    return tl.fma(block, new, running * old)


@kernel
def normaliser(row_sum: tl.tensor) -> tl.tensor:
    """Returns what multiplies the weighted sum of values after the last block."""
    return tl.div_rn(1.0, row_sum)
