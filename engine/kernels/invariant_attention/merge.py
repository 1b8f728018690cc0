"""Folds the partial softmaxes of a decode token's KV splits, in the order of their blocks.

Both back ends of this package launch it after their decode kernel. `jobs.py` describes its table.
"""

import triton.language as tl
from torch import Tensor

from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait, pdl_wait_if_first, power_of_two
from .jobs import JobShape, Partials, read_tile
from .softmax import NO_SCORE, OPTIONS, fold, fold_factors, normaliser

_MAX_FEATURES = 128  # of one program, which has a thread for each
_AT_ONCE = 32  # the folds must follow each other, but this many partial softmaxes are loaded together


@kernel
def _invariant_merge(
    out_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    values_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    JOB: tl.constexpr,
    FEATURES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes some features of `out`, [tokens, heads, head size]. The grid is (token, head, features)."""
    pdl_launch_dependents(PDL)
    tile, division, bounds = read_tile((merges_ptr, positions_ptr), tl.program_id(0), None, JOB)
    first, _, _, count, _ = tile
    offset, _, first_slot = division
    num_partials = bounds[2] - bounds[1] + 1
    if num_partials == 1:  # the first split had all the blocks, and has written the output
        pdl_wait_if_first(PDL)
        return
    head, features = tl.program_id(1), tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
    is_feature, own = features < JOB.head_size, (first_slot + offset) * JOB.heads + head
    acc, row_sum = tl.zeros((FEATURES,), tl.float32), tl.zeros((), tl.float32)
    row_max = row_sum + NO_SCORE
    pdl_wait(PDL)
    for done in range(0, num_partials, AT_ONCE):
        loaded: tl.tuple = ()
        for index in tl.static_range(AT_ONCE):
            at, exists = own + (done + index) * count * JOB.heads, done + index < num_partials
            values = tl.load(
                values_ptr + at * JOB.head_size + features, tl.where(exists, is_feature, False), 0.0
            )
            loaded += (
                (tl.load(maxima_ptr + at, exists, NO_SCORE), tl.load(sums_ptr + at, exists, 0.0), values),
            )
        for index in tl.static_range(AT_ONCE):
            row_max, old, new = fold_factors(row_max, loaded[index][0])
            row_sum, acc = fold(row_sum, old, loaded[index][1], new), fold(acc, old, loaded[index][2], new)
    targets = out_ptr + ((first + offset) * JOB.heads + head) * JOB.head_size + features
    tl.store(targets, acc * normaliser(row_sum), is_feature)


def merge_splits(out: Tensor, merges: Tensor, positions: Tensor, partials: Partials, shape: JobShape) -> None:
    """Writes the rows of `out` for the tokens in `merges`."""
    features = min(max(32, power_of_two(shape.head_size)), _MAX_FEATURES)
    _invariant_merge[(len(merges), shape.heads, -(-shape.head_size // features))](
        *(out, merges, positions, *partials, shape, features, _AT_ONCE),
        num_warps=features // 32,
        num_stages=1,
        **OPTIONS,
        **pdl_options(out.device),
    )
