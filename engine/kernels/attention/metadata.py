"""Builds the tables that divide a step's attention among Triton programs. It runs on the host.

Decode uses split-KV: a token's context is cut into as many splits as it takes to fill the GPU, and a second
kernel reduces their partial results. A prefill span is cut into tiles of consecutive query tokens. Every
table lists the longest work first, so that no long program starts late and finishes last.

The three tables are int32, and a row of zeros is padding. Their columns are:

- `kv_splits`: token, page-table row, first position, end position, whether the split needs a reduction.
- `split_reductions`: token, first split, number of splits.
- `prefill_tiles`: first token, page-table row, first position, number of tokens, number of leading keys that
  cuDNN has already attended to.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from ..launch import pdl_options
from .interface import Ints, Sequences

LOG2_E = tl.constexpr(1.4426950408889634)  # converts a score to base 2, in which the kernels work
MAX_KV_SPLITS = 32  # of one context
SPLIT_COLUMNS, REDUCTION_COLUMNS, TILE_COLUMNS = 5, 3, 5  # the kernels' sources repeat these numbers
NO_DECODES = np.zeros((0, SPLIT_COLUMNS), np.int32), np.zeros((0, REDUCTION_COLUMNS), np.int32)


class KernelConfig(NamedTuple):
    """The launch parameters of an attention kernel."""

    block_keys: int  # the keys that one iteration of the kernel's loop reads
    num_warps: int
    num_stages: int
    block_rows: int = 0  # a program's query tokens times its query heads; the MHA decode kernel ignores it

    def launch_options(self, device: torch.device) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **pdl_options(device)}


def build_kv_splits(decodes: Sequences, block_keys: int, target_splits: int) -> tuple[Ints, Ints]:
    """Returns `kv_splits` and `split_reductions` for spans of one token each.

    The splits have about the same length and begin at multiples of `block_keys`. There are at most
    `target_splits` more splits than tokens.
    """
    order = np.argsort(-decodes.context_lens)
    tokens, rows, lengths = decodes.query_starts[order], decodes.rows[order], decodes.context_lens[order] + 1
    blocks = (lengths + (block_keys - 1)) // block_keys
    blocks_per_split = -(-int(blocks.sum()) // target_splits)
    counts = np.clip((blocks + blocks_per_split // 2) // blocks_per_split, 1, MAX_KV_SPLITS)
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


def build_prefill_tiles(spans: list[tuple[int, int, int, int, int]], tile_tokens: int) -> Ints:
    """Returns `prefill_tiles`. Each span has the columns of a tile, but any number of tokens."""
    tiles = [
        (first + offset, row, start + offset, min(count - offset, tile_tokens), keys_done)
        for first, row, start, count, keys_done in spans
        for offset in range(0, count, tile_tokens)
    ]
    return np.array(sorted(tiles, key=lambda tile: tile[4] - tile[2]), np.int32).reshape(-1, TILE_COLUMNS)
