"""Divides a step's attention into programs of like size, on the host.

A decoding token's context is cut into pieces, as many as it takes to fill the GPU. A longer span is cut
into tiles of tokens. The longest work comes first, so that no program starts late and ends last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .interface import Ints, Sequences

MAX_PIECES = 32  # of one context


class Blocks(NamedTuple):
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # the most of a thread, so that more programs fit a processor


@dataclass(frozen=True)
class Tuning:
    piece: Blocks
    piece_target: int  # pieces that fill the GPU; a step has at most this many more than tokens
    tile: Blocks
    tile_rows: int  # tokens times the query heads of one KV head


def _number_within(counts: Ints) -> tuple[Ints, Ints]:
    """For owners of `counts` items each: every item's owner, and its index among that owner's items."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (np.cumsum(counts, dtype=np.int32) - counts)[
        owners
    ]


def cut_pieces(decoding: Sequences, tuning: Tuning) -> tuple[Ints, Ints]:
    """The `pieces` and `merges` of `AttentionWork`."""
    if not len(decoding.rows):
        return np.zeros((0, 5), np.int32), np.zeros((0, 3), np.int32)
    order = np.argsort(-decoding.starts)
    tokens, rows, lengths = decoding.first_tokens[order], decoding.rows[order], decoding.starts[order] + 1
    keys = tuning.piece.keys
    blocks = (lengths + (keys - 1)) // keys
    fair_blocks = -(-int(blocks.sum()) // tuning.piece_target)
    counts = np.clip((blocks + fair_blocks // 2) // fair_blocks, 1, MAX_PIECES)
    owners, index = _number_within(counts)
    own_blocks, own_counts = blocks[owners], counts[owners]
    pieces = np.empty((len(owners), 5), np.int32)
    pieces[:, 0] = tokens[owners]
    pieces[:, 1] = rows[owners]
    pieces[:, 2] = index * own_blocks // own_counts * keys
    pieces[:, 3] = np.minimum((index + 1) * own_blocks // own_counts * keys, lengths[owners])
    pieces[:, 4] = own_counts > 1
    split = np.count_nonzero(counts > 1)  # the longest contexts, which come first
    merges = np.empty((split, 3), np.int32)
    merges[:, 0] = tokens[:split]
    merges[:, 1] = np.flatnonzero(index == 0)[:split]
    merges[:, 2] = counts[:split]
    return pieces, merges


def cut_tiles(spans: Sequences, tile_tokens: int) -> Ints:
    """The `tiles` of `AttentionWork`."""
    if not len(spans.rows):
        return np.zeros((0, 4), np.int32)
    owners, index = _number_within((spans.counts + (tile_tokens - 1)) // tile_tokens)
    offsets = index * tile_tokens
    tiles = np.empty((len(owners), 4), np.int32)
    tiles[:, 0] = spans.first_tokens[owners] + offsets
    tiles[:, 1] = spans.rows[owners]
    tiles[:, 2] = spans.starts[owners] + offsets
    tiles[:, 3] = np.minimum(spans.counts[owners] - offsets, tile_tokens)
    return tiles[np.argsort(-tiles[:, 2])]
