"""The Triton kernel of n-gram drafting, which searches each request's tokens for its last few."""

import triton.language as tl
from torch import Tensor

from .launch import kernel

_BLOCK = 2048
_MAX_POSITIONS = tl.constexpr(2**26)  # a match's score is its length times this, plus its position


@kernel
def _find_ngram(
    history_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lasts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    row_stride: tl.tensor,
    MIN_LENGTH: tl.constexpr,
    MAX_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Searches one request per program."""
    tokens_ptr = history_ptr + tl.load(rows_ptr + tl.program_id(0)).to(tl.int64) * row_stride
    last = tl.load(lasts_ptr + tl.program_id(0))
    best = tl.full((BLOCK,), -1, tl.int32)
    for first in range(0, last, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matches, lengths = ends < last, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(MAX_LENGTH):
            wanted = tl.load(tokens_ptr + last - back, back <= last, other=-1)
            matches &= tl.load(tokens_ptr + ends - back, (ends >= back) & (ends < last), other=-2) == wanted
            lengths += matches.to(tl.int32)
        best = tl.maximum(best, tl.where(lengths >= MIN_LENGTH, lengths * _MAX_POSITIONS + ends, -1))
    score = tl.max(best)
    tl.store(ends_ptr + tl.program_id(0), tl.where(score < 0, -1, score % _MAX_POSITIONS))


def find_ngram(history: Tensor, rows: Tensor, lasts: Tensor, min_length: int, max_length: int) -> Tensor:
    """Implements `Kernels.find_ngram`."""
    ends = lasts.new_full(lasts.shape, -1)  # it is used as an index even in a dry run, which launches nothing
    sizes = history.stride(0), min_length, max_length, _BLOCK
    _find_ngram[(len(rows),)](history, rows, lasts, ends, *sizes, num_warps=8)
    return ends
