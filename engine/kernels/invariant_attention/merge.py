"""Folds the partial softmaxes of a decode token's KV splits, in the order of their blocks.

Both back ends of this package launch it after their decode kernel. `jobs.py` describes its table.
"""

import triton.language as tl
from torch import Tensor

from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait, pdl_wait_if_first
from .jobs import JobShape, Partials, read_tile
from .softmax import NO_SCORE, OPTIONS, fold, fold_factors, normaliser

_AT_ONCE = 32  # the partial softmaxes that are loaded together, one for each thread of a warp


@kernel
def _load_partials(
    partials: "tl.tuple",
    own: tl.tensor,
    done: tl.tensor,
    count: tl.tensor,
    features: tl.tensor,
    JOB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> "tl.tuple":
    """Loads the next partial softmaxes after `done` of `count`. Those past the end are empty.

    It returns the maximum of each one's predecessor, their own maxima and sums, and a tuple of their values.
    """
    values_ptr, maxima_ptr, sums_ptr = partials
    indices = done + tl.arange(0, AT_ONCE)
    at, exists = own + indices * JOB.heads, indices < count
    previous = tl.load(maxima_ptr + at - JOB.heads, (indices > 0) & (indices <= count), NO_SCORE)
    sources = values_ptr + (own + done * JOB.heads) * JOB.head_size + features
    remaining = tl.where(features < JOB.head_size, count - done, 0)
    values: tl.tuple = ()
    for index in tl.static_range(AT_ONCE):
        values += (tl.load(sources + index * JOB.heads * JOB.head_size, remaining > index, 0.0),)
    return previous, tl.load(maxima_ptr + at, exists, NO_SCORE), tl.load(sums_ptr + at, exists, 0.0), values


@kernel
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@kernel
def _invariant_merge(
    out_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partials: "tl.tuple",
    JOB: tl.constexpr,
    FEATURES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes some features of `out`, [tokens, heads, head size]. The grid is (token, head, features)."""
    pdl_launch_dependents(PDL)
    tile, division, bounds = read_tile((merges_ptr, positions_ptr), tl.program_id(0), None, JOB)
    offset, _, first_slot, max_partials = division
    count = bounds[2] - bounds[1] + 1
    if count == 1:  # the first split had all the blocks, and has written the output
        pdl_wait_if_first(PDL)
        return
    head, features = tl.program_id(1), tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
    own = (first_slot + offset * max_partials) * JOB.heads + head
    acc, row_sum = tl.zeros((FEATURES,), tl.float32), tl.zeros((FEATURES,), tl.float32)
    row_max = tl.full((), NO_SCORE, tl.float32)
    pdl_wait(PDL)
    loaded = _load_partials(partials, own, count * 0, count, features, JOB, AT_ONCE)
    for done in range(0, count, AT_ONCE):
        previous, maxima, sums, values = loaded
        loaded = _load_partials(partials, own, done + AT_ONCE, count, features, JOB, AT_ONCE)
        # A maximum is exact in any order, so all the factors are computed at once.
        before = tl.maximum(tl.associative_scan(previous, 0, _larger), row_max)
        after, olds, news = fold_factors(before, maxima)
        row_max = tl.max(after)
        for index in tl.static_range(AT_ONCE):
            at = tl.full((FEATURES,), index, tl.int32)
            old, new = tl.gather(olds, at, 0), tl.gather(news, at, 0)
            row_sum, acc = fold(row_sum, old, tl.gather(sums, at, 0), new), fold(acc, old, values[index], new)
    targets = out_ptr + ((tile[0] + offset) * JOB.heads + head) * JOB.head_size + features
    tl.store(targets, acc * normaliser(row_sum), features < JOB.head_size)


def merge_splits(out: Tensor, merges: Tensor, positions: Tensor, partials: Partials, shape: JobShape) -> None:
    """Writes the rows of `out` for the tokens in `merges`."""
    features = 32 if shape.head_size <= 256 else 64
    _invariant_merge[(len(merges), shape.heads, -(-shape.head_size // features))](
        *(out, merges, positions, tuple(partials), shape, features, _AT_ONCE),
        num_warps=1,
        num_stages=1,
        **OPTIONS,
        **pdl_options(out.device),
    )
