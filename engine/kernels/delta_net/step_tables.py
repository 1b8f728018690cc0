"""Builds the tables of the kernels in `stepwise.py` on the host, and has the helpers that read them.

A span's *steps* are its replayed tokens and then its own. Before the recurrence, each step gets a row of
`prepared`, float32 [steps, `DeltaNetShape.kept_width`]: the queries, keys and values, then the write
strengths, and then the decays. A token of the batch has its own index as its row. The replayed tokens have
negative rows, with room for a row of `kept` for each speculative span.

The two tables have the same columns: a span's first token, page-table row and number of tokens, its number
among the speculative spans counted from 1 or else 0, and an offset within it. `chunks` has a row for every
`CHUNK` tokens of a span, and `spans` has only those at offset 0. The longest spans come first. In a CUDA
graph most rows may be padding, so a program takes every n-th row and stops at the first row of zeros.
"""

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from ..attention.interface import Ints, Sequences, TableShape
from ..launch import kernel

_COLUMNS = 5  # the kernels' sources repeat this number
CHUNK = tl.constexpr(64)
_NO_SPANS = np.zeros((0, _COLUMNS), np.int32)


def build_tables(sequences: Sequences, is_stepwise: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Returns `spans` and `chunks` for the selected spans, which must include the speculative ones."""
    if not np.count_nonzero(is_stepwise):
        return _NO_SPANS, _NO_SPANS
    spans = np.zeros((len(is_stepwise), _COLUMNS), np.int32)
    spans[:, 0], spans[:, 1], spans[:, 2] = sequences.query_starts, sequences.rows, sequences.query_lens
    spans[: sequences.num_speculative, 3] = np.arange(sequences.num_speculative) + 1
    spans = spans[is_stepwise]
    spans = spans[np.argsort(-spans[:, 2], kind="stable")]
    counts = -(-spans[:, 2] // CHUNK.value)
    chunks = spans.repeat(counts, 0)
    chunks[:, 4] = (np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts)) * CHUNK.value
    return spans, chunks


def graph_table_shapes(num_tokens: int, num_decodes: int, num_prefills: int) -> list[TableShape]:
    """Returns the largest shapes of `spans` and `chunks`. Each prefill span may add one partial chunk."""
    num_spans = num_decodes + num_prefills
    return [
        (num_spans, _COLUMNS),
        (num_spans + (num_tokens // CHUNK.value if num_prefills else 0), _COLUMNS),
    ]


@kernel
def has_entry(table_ptr: tl.tensor, index: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether a table of `rows` rows has anything but padding at `index`."""
    return tl.load(table_ptr + index * 5 + 2, index < rows, other=0) > 0


@kernel
def read_span(
    entry: tl.tensor, positions_ptr: tl.tensor, accepted_ptr: tl.tensor, scratch_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a span's number of replayed tokens, its first step's position, and the steps that are final.

    The stored state is to hold only the final steps. A span of the scratch row has no state and none of them.
    """
    row, count, is_speculative = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3) != 0
    has_state = row != scratch_row
    replayed = tl.load(accepted_ptr + row, has_state & is_speculative, other=0)
    start = tl.where(has_state, tl.load(positions_ptr + tl.load(entry)) - replayed, 0)
    return replayed, start, tl.where(has_state, tl.where(is_speculative, replayed, count), 0)


@kernel
def step_places(
    entry: tl.tensor, replayed: tl.tensor, kept_stride: tl.tensor, WIDTH: tl.constexpr
) -> "tl.tuple":
    """Returns what `prepared_offsets` needs to know about a span."""
    return replayed, tl.load(entry) - replayed, -tl.load(entry + 3) * (kept_stride // WIDTH)


@kernel
def prepared_offsets(steps: tl.tensor, places: "tl.tuple", WIDTH: tl.constexpr) -> tl.tensor:
    """Returns where these steps' rows begin in `prepared`."""
    replayed, first_of_own, first_of_replayed = places
    return (steps + tl.where(steps < replayed, first_of_replayed, first_of_own)).to(tl.int64) * WIDTH
