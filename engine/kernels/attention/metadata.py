"""Builds the tables that divide a step's attention among Triton programs. It runs on the host.

Decode uses split-KV: a token's context is cut into as many splits as it takes to fill the GPU, and their
partial results are then reduced to one. A prefill span is cut into tiles of consecutive query tokens. Every
table lists the longest work first, so that no long program starts late and finishes last.

`backend.py` uses all three tables, and `hopper_backend.py` has its own for decode. The tables are int32, and
a row of zeros is padding. Their columns are:

- `kv_splits`: token, page-table row, first position, end position, whether the split needs a reduction.
- `split_reductions`: token, first split, number of splits.
- `prefill_tiles`: first token, page-table row, first position, number of tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from ..launch import pdl_options
from .interface import Ints, Sequences, TableShape

LOG2_E = tl.constexpr(1.4426950408889634)  # converts a score to base 2, in which the kernels work
MAX_KV_SPLITS = 32  # of one context
SPLIT_COLUMNS, REDUCTION_COLUMNS, TILE_COLUMNS = 5, 3, 4  # the kernels' sources repeat these numbers
NO_DECODES = np.zeros((0, SPLIT_COLUMNS), np.int32), np.zeros((0, REDUCTION_COLUMNS), np.int32)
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
    is_decode = sequences.query_lens == 1
    if is_decode.all():
        return sequences, _NO_TILES
    # Plain lists beat NumPy for so few items, and an idle GPU may be waiting for the result.
    tiles = [
        (first + offset, row, start + offset, min(count - offset, tile_tokens))
        for first, row, start, count in sequences.stacked()[~is_decode].tolist()
        for offset in range(0, count, tile_tokens)
    ]
    tiles.sort(key=lambda tile: -tile[2])
    return Sequences(*(column[is_decode] for column in sequences)), np.array(tiles, np.int32)


def max_tiles(num_tokens: int, num_prefills: int, tile_tokens: int) -> TableShape:
    """Returns the largest shape of `prefill_tiles`. Each prefill span may add one partial tile."""
    return num_tokens // tile_tokens + num_prefills if num_prefills else 0, TILE_COLUMNS


def count_splits(blocks: Ints, target_splits: int) -> Ints:
    """Returns how many splits each context gets, so that all splits have about as many `blocks` of keys."""
    blocks_per_split = -(-int(blocks.sum()) // target_splits)
    counts: Ints = np.clip((blocks + blocks_per_split // 2) // blocks_per_split, 1, MAX_KV_SPLITS)
    return counts


def max_splits(num_tokens: int, num_decodes: int, target_splits: int) -> int:
    """Returns the most splits that `count_splits` can give a step in all."""
    return min(num_decodes + target_splits, num_tokens * MAX_KV_SPLITS) if num_decodes else 0


def build_kv_splits(decodes: Sequences, block_keys: int, target_splits: int) -> tuple[Ints, Ints]:
    """Returns `kv_splits` and `split_reductions` for spans of one token each.

    The splits have about the same length and begin at multiples of `block_keys`. There are at most
    `target_splits` more splits than tokens.
    """
    order = np.argsort(-decodes.context_lens)
    tokens, rows, lengths = decodes.query_starts[order], decodes.rows[order], decodes.context_lens[order] + 1
    blocks = (lengths + (block_keys - 1)) // block_keys
    counts = count_splits(blocks, target_splits)
    owners, first_splits = np.arange(len(counts)).repeat(counts), counts.cumsum() - counts
    index = np.arange(len(owners)) - first_splits[owners]
    owner_blocks, owner_counts = blocks[owners], counts[owners]
    splits = np.empty((len(owners), SPLIT_COLUMNS), np.int32)
    splits[:, 0] = tokens[owners]
    splits[:, 1] = rows[owners]
    splits[:, 2] = index * owner_blocks // owner_counts * block_keys
    splits[:, 3] = np.minimum((index + 1) * owner_blocks // owner_counts * block_keys, lengths[owners])
    splits[:, 4] = owner_counts > 1
    num_reduced = np.count_nonzero(counts > 1)  # these are the longest contexts, which come first
    reductions = np.empty((num_reduced, REDUCTION_COLUMNS), np.int32)
    reductions[:, 0] = tokens[:num_reduced]
    reductions[:, 1] = first_splits[:num_reduced]
    reductions[:, 2] = counts[:num_reduced]
    return splits, reductions
