"""Builds the tables that divide a step's attention among Triton programs. It runs on the host.

Decode uses split-KV: a context is cut into as many splits as it takes to fill the GPU, and their partial
results are then reduced to one. A *query group* is the tokens of a decode span that one program attends
together, and so read the context once. It is the whole span, unless that has more queries than a program
holds. A prefill span is cut into tiles of consecutive query tokens. Every table lists the longest work first,
so that no long program starts late and finishes last.

The host only chooses how many splits a context gets, for which an upper bound of its length is enough. The
kernels find each split's keys from `ForwardBatch.positions`.

`backend.py` and `hopper_backend.py` use these tables. They are int32, and a row of zeros is padding. Their
columns are:

- `kv_splits`: the query group's first token, its first split, its number of splits, its number of tokens,
  its page-table row, and the number of its span's tokens that precede it.
- `split_reductions`: the first row of `kv_splits` of each query group that has several splits.
- `prefill_tiles`: first token, page-table row, first position, number of tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from ..launch import pdl_options, power_of_two
from .interface import Ints, Sequences, TableShape

LOG2_E = tl.constexpr(1.4426950408889634)  # converts a score to base 2, in which the kernels work
MAX_KV_SPLITS = 32  # of one context
SPLIT_COLUMNS, TILE_COLUMNS = 6, 4  # the kernels' sources repeat these numbers
NO_SPLITS = np.zeros((0, SPLIT_COLUMNS), np.int32)
_NO_TILES = np.zeros((0, TILE_COLUMNS), np.int32)


class KernelConfig(NamedTuple):
    """The launch parameters of an attention kernel."""

    block_keys: int  # the keys that one iteration of the kernel's loop reads
    num_warps: int
    num_stages: int
    block_rows: int = 0  # a program's query tokens times its query heads; the MHA decode kernel ignores it

    def launch_options(self, device: torch.device) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **pdl_options(device)}


def separate_prefills(sequences: Sequences, tile_tokens: int) -> tuple[Sequences, Ints]:
    """Returns a step's decode spans, and the `prefill_tiles` of its other spans."""
    is_decode = sequences.is_decode
    if is_decode.all():
        return sequences, _NO_TILES
    # Plain lists beat NumPy for so few items, and an idle GPU may be waiting for the result.
    tiles = [
        (first + offset, row, start + offset, min(count - offset, tile_tokens))
        for first, row, start, count in sequences.stacked()[~is_decode].tolist()
        for offset in range(0, count, tile_tokens)
    ]
    tiles.sort(key=lambda tile: -tile[2])
    firsts, rows, starts, counts = (column[is_decode] for column in sequences)
    return Sequences(firsts, rows, starts, counts), np.array(tiles, np.int32)


def max_tiles(num_tokens: int, num_prefills: int, tile_tokens: int) -> TableShape:
    """Returns the largest shape of `prefill_tiles`. Each prefill span may add one partial tile."""
    return num_tokens // tile_tokens + num_prefills if num_prefills else 0, TILE_COLUMNS


def count_splits(blocks: Ints, target_splits: int) -> Ints:
    """Returns how many splits each context gets, so that all splits have about as many `blocks` of keys."""
    blocks_per_split = -(-int(blocks.sum()) // target_splits)
    counts: Ints = np.clip((blocks + blocks_per_split // 2) // blocks_per_split, 1, MAX_KV_SPLITS)
    return counts


def tokens_per_program(max_decode_len: int, heads: int, max_queries: int) -> int:
    """Returns the most tokens of a query group, if each has `heads` queries and a program `max_queries`.

    A program's queries are padded to a power of two, and the result uses up that padding. So spans of
    different lengths share a compiled kernel where they can.
    """
    if max_decode_len <= 1:
        return 1
    return max(1, min(power_of_two(max_decode_len * heads), max_queries) // heads)


def query_groups(spans: Sequences, max_tokens: int) -> Ints:
    """Cuts spans into query groups. The result has their four columns, and their offsets in their spans."""
    groups = np.zeros((5, len(spans.rows)), np.int32)
    groups[:4] = tuple(spans)
    if np.count_nonzero(spans.query_lens > max_tokens):
        counts = -(-spans.query_lens // max_tokens)
        groups = groups.repeat(counts, 1)
        offsets = (np.arange(groups.shape[1]) - (counts.cumsum() - counts).repeat(counts)) * max_tokens
        groups[0] += offsets
        groups[2] += offsets
        groups[3], groups[4] = np.minimum(groups[3] - offsets, max_tokens), offsets
    return groups


def max_query_groups(num_tokens: int, num_decodes: int, max_decode_len: int, max_tokens: int) -> int:
    """Returns the most query groups that a step's decode spans can have."""
    return min(num_tokens, num_decodes * -(-max(max_decode_len, 1) // max_tokens))


def max_splits(num_groups: int, target_splits: int) -> int:
    """Returns the most splits that `count_splits` can give this many query groups in all."""
    return min(num_groups + target_splits, num_groups * MAX_KV_SPLITS)


def build_kv_splits(groups: Ints, block_keys: int, target_splits: int) -> Ints:
    """Returns `kv_splits` for `query_groups`. It has at most `target_splits` more splits than groups."""
    tokens, rows, positions, lengths, offsets = groups[:, np.argsort(-groups[2])]
    counts = count_splits(positions // block_keys + 1, target_splits)
    columns = tokens, counts.cumsum() - counts, counts, lengths, rows, offsets
    return np.array(columns, np.int32).T.repeat(counts, 0)


def build_split_reductions(splits: Ints) -> Ints:
    reductions: Ints = splits[(splits[:, 1] == np.arange(len(splits))) & (splits[:, 2] > 1)]
    return reductions
