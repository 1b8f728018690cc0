"""The Triton kernels of speculation: one completes a batch from the `RowState`, and one finds n-grams.

Their outputs are initialised, because they are used as indices even in a dry run, which launches no kernel.
"""

import triton.language as tl
from torch import Tensor

from .launch import kernel, kernel_for_any_rows

_RESOLVE_BLOCK, _SEARCH_BLOCK = 128, 2048
_MAX_POSITIONS = tl.constexpr(2**26)  # a match's score is its length times this, plus its position


@kernel_for_any_rows
def _resolve_spans(
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    state_rows_ptr: tl.tensor,
    state_ptr: tl.tensor,
    resolved_ptr: tl.tensor,
    rows: tl.tensor,
    state_stride: tl.tensor,
    kept_offset: tl.tensor,
    scratch_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Resolves a block of tokens. It uses no PDL, because later kernels read the positions early."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_batch = indices < rows
    tokens = tl.load(tokens_ptr + indices, in_batch, other=0)
    state_rows = tl.load(state_rows_ptr + indices, in_batch, other=0)
    kept = tl.load(state_ptr + kept_offset + state_rows, in_batch & (state_rows != scratch_row), other=0)
    stored = tl.load(state_ptr + (-1 - tokens) * state_stride + state_rows, tokens < 0, other=0)
    tl.store(positions_ptr + indices, tl.load(positions_ptr + indices, in_batch) + kept, in_batch)
    tl.store(resolved_ptr + indices, tl.maximum(tl.where(tokens < 0, stored, tokens), 0), in_batch)


def resolve_spans(tokens: Tensor, positions: Tensor, rows: Tensor, state: Tensor, scratch_row: int) -> Tensor:
    """Implements `Kernels.resolve_spans`."""
    resolved = tokens.new_zeros(len(tokens))
    sizes = len(tokens), state.stride(0), state[:-1].numel(), scratch_row, _RESOLVE_BLOCK
    _resolve_spans[(-(-len(tokens) // _RESOLVE_BLOCK),)](tokens, positions, rows, state, resolved, *sizes)
    return resolved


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
    ends = lasts.new_full(lasts.shape, -1)
    sizes = history.stride(0), min_length, max_length, _SEARCH_BLOCK
    _find_ngram[(len(rows),)](history, rows, lasts, ends, *sizes, num_warps=8)
    return ends
