"""Divides a step's deterministic attention into jobs on the host, and reads those jobs in the kernels.

A *tile* is a few consecutive tokens of one request. A job is one of a tile's KV splits, and a kernel runs it
once for each group of query heads. Only decode tiles have several splits. The first split folds its blocks
into one partial softmax, and the others store one for each block. Nothing in this module changes a bit of the
result: see `softmax.py`.

The tables are int32, and a row of zeros is padding. A row of `jobs` holds the tile's first token, its
page-table row, its number of tokens, the split, the number of splits, the tile's first slot in the scratch
memory, and the most partial softmaxes that it may store. A *slot* holds one partial softmax of one token,
and each token has consecutive slots. `merges` has a job's row for each token of a tile with several splits,
with the token's index in the tile in place of the split.

The kernels take positions from the device, so the host needs only upper bounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..attention.interface import PARTIAL_SOFTMAX_BYTES, ForwardBatch, Ints, Sequences, TableShape
from ..launch import kernel

_COLUMNS = tl.constexpr(8)  # the last column is padding, which keeps the rows aligned
_NO_JOBS = np.zeros((0, _COLUMNS.value), np.int32)


@dataclass(frozen=True)
class JobShape:
    """The compile-time sizes of a layer's jobs."""

    heads: int
    group: int  # the query heads that one program computes together
    groups: int
    head_size: int  # of the result
    keys: int  # in a block
    window: int | None = None
    top_k: int | None = None  # in sparse MLA, a token has at most this many keys


class Partials(NamedTuple):
    """The scratch memory for partial softmaxes, in float32."""

    values: Tensor  # [slots, heads, head size]
    maxima: Tensor  # [slots, heads]
    sums: Tensor


class JobPlanner:
    """Builds a back end's three tables: the decode jobs, their merges, and the prefill jobs.

    `prefill_tokens` and `decode_tokens` are the most tokens in a tile, and `num_programs` run at once.
    """

    def __init__(self, shape: JobShape, prefill_tokens: int, num_programs: int) -> None:
        self._shape, self._prefill_tokens = shape, prefill_tokens
        self._max_splits = max(1, num_programs // shape.groups)
        self._max_slots = PARTIAL_SOFTMAX_BYTES // (4 * shape.heads * (shape.head_size + 2))

    def build_tables(self, sequences: Sequences, decode_tokens: int) -> tuple[Ints, Ints, Ints]:
        is_decode, spans = sequences.is_decode, sequences.stacked()
        if is_decode.all():
            return *self._split(_cut_tiles(spans, decode_tokens)), _NO_JOBS
        prefills = _cut_tiles(spans[~is_decode], self._prefill_tokens)
        prefill_jobs = _whole_jobs(prefills[np.argsort(-prefills[:, 2])])
        if not is_decode.any():
            return _NO_JOBS, _NO_JOBS, prefill_jobs
        return *self._split(_cut_tiles(spans[is_decode], decode_tokens)), prefill_jobs

    def table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int, decode_tokens: int
    ) -> list[TableShape]:
        """Implements `AttentionBackend.graph_table_shapes`."""
        length = max(1, max_decode_len)
        tiles = min(num_tokens, num_decodes * -(-length // decode_tokens))
        merges = min(num_tokens, max(1, min(tiles, self._max_splits // 2) * min(length, decode_tokens)))
        decodes = (tiles - 1 + self._max_splits, merges) if tiles else (0, 0)
        prefills = min(num_tokens, num_tokens // self._prefill_tokens + num_prefills) if num_prefills else 0
        return [(rows, _COLUMNS.value) for rows in (*decodes, prefills)]

    def new_partials(self, batch: ForwardBatch, page_size: int, is_needed: bool) -> Partials:
        """Allocates scratch memory for any step with this batch's number of tokens."""
        blocks = -(-batch.page_table.shape[1] * page_size // self._shape.keys)
        slots = min(self._max_slots, len(batch.positions) * blocks) if is_needed else 0
        sizes = slots, self._shape.heads
        maxima = batch.positions.new_empty(sizes, dtype=torch.float32)
        return Partials(maxima.new_empty(*sizes, self._shape.head_size), maxima, torch.empty_like(maxima))

    def _split(self, tiles: Ints) -> tuple[Ints, Ints]:
        """Returns the jobs and the merges of decode tiles. The longest jobs come first.

        A tile gets one split for each whole share of the step's blocks that it has. Rounding up would leave a
        few jobs for a second wave. If the scratch memory is too small, the first splits get more blocks.
        """
        counts, lengths = tiles[:, 3], tiles[:, 2] + tiles[:, 3]
        blocks = -(-np.minimum(lengths, self._shape.top_k or lengths) // self._shape.keys)
        splits = np.clip(blocks * self._max_splits // int(blocks.sum()), 1, blocks)
        first_blocks, jobs = -(-blocks // splits), _whole_jobs(tiles)
        order = np.argsort(-first_blocks)
        if splits.max() == 1:  # `merge.py` still gets a row, so that any decode step warms it up
            return jobs[order], np.zeros((1, _COLUMNS.value), np.int32)
        partials = np.where(splits > 1, blocks - first_blocks + 1, 0).astype(np.int64)
        if (wanted := int(partials @ counts)) > self._max_slots:
            partials = partials * self._max_slots // wanted
        slots = partials * counts
        jobs[:, 4], jobs[:, 5], jobs[:, 6] = splits, slots.cumsum() - slots, partials
        return _numbered(jobs[order], splits[order]), _numbered(jobs, counts * (splits > 1))


def _indices(counts: Ints) -> Ints:
    """Returns the numbers below each of `counts` in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    indices: Ints = (np.arange(ends[-1]) - (ends - counts).repeat(counts)).astype(np.int32)
    return indices


def _cut_tiles(spans: Ints, max_tokens: int) -> Ints:
    """Cuts the rows of `Sequences.stacked` into tiles, which have the same columns."""
    if spans[:, 3].max() <= max_tokens:
        return spans
    counts = -(-spans[:, 3] // max_tokens)
    tiles, offsets = spans.repeat(counts, 0), _indices(counts) * max_tokens
    tiles[:, 0] += offsets
    tiles[:, 2] += offsets
    tiles[:, 3] = np.minimum(tiles[:, 3] - offsets, max_tokens)
    return tiles


def _whole_jobs(tiles: Ints) -> Ints:
    """Returns a job for each tile, with one split."""
    jobs = np.zeros((len(tiles), _COLUMNS.value), np.int32)
    jobs[:, :2], jobs[:, 2], jobs[:, 4] = tiles[:, :2], tiles[:, 3], 1
    return jobs


def _numbered(jobs: Ints, copies: Ints) -> Ints:
    """Repeats each job, and numbers its copies in the column of the split."""
    repeated = jobs.repeat(copies, 0)
    repeated[:, 3] = _indices(copies)
    return repeated


@kernel
def read_tile(
    tables: "tl.tuple", job: tl.tensor, last_visible_ptr: tl.tensor, JOB: tl.constexpr
) -> "tl.tuple":
    """Returns a job's tile, and how its blocks are divided. `tables` are the jobs and the positions.

    The tile is its first token, its page-table row, its first position, its number of tokens, and the end of
    the keys that it sees. The first split has the blocks from `low` to `middle`, and the others share those
    from `middle` to `high`. Padding has no blocks.
    """
    entry = tables[0] + job * _COLUMNS
    first, row, count = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)
    split, num_splits = tl.load(entry + 3), tl.maximum(tl.load(entry + 4), 1)
    first_slot, max_partials = tl.load(entry + 5), tl.maximum(tl.load(entry + 6), 1)
    start = tl.load(tables[1] + first)
    if JOB.top_k is not None:
        start = tl.minimum(start, JOB.top_k - 1)
    end = start + count
    if last_visible_ptr is not None:
        end = tl.load(last_visible_ptr + first + tl.maximum(count - 1, 0)) + 1
    low = start * 0
    if JOB.window is not None:
        low = tl.maximum(start + 1 - JOB.window, 0) // JOB.keys
    high = tl.where(count > 0, (end + JOB.keys - 1) // JOB.keys, low)
    middle = tl.maximum(low + (high - low + num_splits - 1) // num_splits, high + 1 - max_partials)
    return (first, row, start, count, end), (split, num_splits, first_slot, max_partials), (low, middle, high)


@kernel
def read_job(
    tables: "tl.tuple", job: tl.tensor, last_visible_ptr: tl.tensor, JOB: tl.constexpr
) -> "tl.tuple":
    """Returns a job's tile, its blocks, and where its results go.

    The blocks are the first, the end, and how many of them are folded into each result. The slots are that of
    the first token's first result, and the distance to the next token's. The former is -1 if the job computes
    the whole tile, and so writes the output.
    """
    tile, division, bounds = read_tile(tables, job, last_visible_ptr, JOB)
    split, num_splits, first_slot, max_partials = division
    low, middle, high = bounds
    others, is_first = tl.maximum(num_splits - 1, 1), split == 0
    begin = tl.where(is_first, low, middle + (split - 1) * (high - middle) // others)
    stop = middle + split * (high - middle) // others
    slot = first_slot + tl.where(is_first, 0, begin - middle + 1)
    run = tl.where(is_first, tl.maximum(stop - begin, 1), 1)
    return tile, (begin, stop, run), is_first, (tl.where(middle == high, -1, slot), max_partials)
