"""Divides a step's attention into programs of like size, on the host.

A decoding token's context is cut into pieces, as many as it takes to fill the GPU. A longer span is cut
into tiles of tokens. The longest work comes first, so that no program starts late and ends last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..interface import Ints, Sequences

MAX_PIECES = 32  # of one context
NO_PIECES = np.zeros((0, 5), np.int32), np.zeros((0, 3), np.int32)  # and no merges


class Blocks(NamedTuple):
    keys: int
    warps: int
    stages: int


class Tile(NamedTuple):
    rows: int  # tokens times the query heads of one KV head
    blocks: Blocks


@dataclass(frozen=True)
class Tuning:
    piece: Blocks
    piece_target: int  # pieces that fill the GPU; a step has at most this many more than tokens
    tile: Tile
    small_tile: Tile | None = None


def cut_pieces(decoding: Sequences, tuning: Tuning) -> tuple[Ints, Ints]:
    """The `pieces` and `merges` of `AttentionWork`."""
    order = np.argsort(-decoding.starts)
    tokens, rows, lengths = decoding.first_tokens[order], decoding.rows[order], decoding.starts[order] + 1
    keys = tuning.piece.keys
    blocks = (lengths + (keys - 1)) // keys
    fair_blocks = -(-int(blocks.sum()) // tuning.piece_target)
    counts = np.clip((blocks + fair_blocks // 2) // fair_blocks, 1, MAX_PIECES)
    owners, firsts = np.arange(len(counts)).repeat(counts), counts.cumsum() - counts
    index = np.arange(len(owners)) - firsts[owners]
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
    merges[:, 1] = firsts[:split]
    merges[:, 2] = counts[:split]
    return pieces, merges


def cut_tiles(spans: list[tuple[int, int, int, int, int]], tile_tokens: int) -> Ints:
    """The `tiles` of `AttentionWork`, from spans that have the same columns."""
    tiles = [
        (first + offset, row, start + offset, min(count - offset, tile_tokens), past)
        for first, row, start, count, past in spans
        for offset in range(0, count, tile_tokens)
    ]
    return np.array(sorted(tiles, key=lambda tile: tile[4] - tile[2]), np.int32).reshape(-1, 5)
