"""Builds the tables that divide a step's MLA among Triton programs. `backend.py` calls it on the host.

All tables are int32, and a CUDA graph pads them with zeros, which the kernels skip.

Tokens that attend on the latent use split-KV. A *query group* is the tokens of a span whose heads one program
attends together, and so read the context once. It has several tokens only in a step that verifies drafts.
There are three tables:

- `latent_tokens` has a row for each such token: its index in the step, and the first and the end row of its
  partial results.
- `kv_splits` has a row for each split: the query group's first token, its page-table row, the first position,
  the end position, the number of tokens, the first token's row of partial results, and the distance to the
  next token's row. The end is an upper bound, which `read_split` in `paged_cache.py` corrects.
- `schedule` holds the number of these tokens, then each program's first split, and then the number of splits.

Prefill spans that attend on expanded heads have two tables:

- `key_blocks` has a row for each block of `BLOCK_TOKENS` keys to expand: the page-table row, the first
  position, the end of the span's context, and the number of blocks in its pass. A *pass* expands as many
  blocks as the workspace holds, and attends to them. Most steps need one pass.
- `tiles`, [passes, tiles, columns], has a row for each tile of up to `BLOCK_TOKENS` queries: the first token,
  the number of tokens, the first token's position, the workspace row of the first key, the number of keys,
  and whether an earlier pass has attended to earlier keys. The position counts from that first key.
"""

import numpy as np
from numpy.typing import NDArray

from ..attention.interface import Ints

SPLIT_KEYS = 64  # a split starts at a multiple of this many keys
BLOCK_TOKENS = 128
# The kernels' sources repeat these numbers. A tile's last two columns are padding, to keep 16-byte alignment.
TOKEN_COLUMNS, SPLIT_COLUMNS, BLOCK_COLUMNS, TILE_COLUMNS = 3, 7, 4, 8

NO_LATENT_TOKENS = tuple(np.zeros(shape, np.int32) for shape in ((0, TOKEN_COLUMNS), (0, SPLIT_COLUMNS), 0))
NO_EXPANDED_SPANS = tuple(np.zeros(shape, np.int32) for shape in ((0, BLOCK_COLUMNS), (0, 0, TILE_COLUMNS)))


def build_latent_tables(
    tokens: Ints, counts: Ints, rows: Ints, lengths: Ints, num_programs: int
) -> tuple[Ints, ...]:
    """Returns the three tables for query groups of `counts` tokens and `lengths` keys.

    The contexts are laid end to end and cut into one equal share for each program, so all programs finish
    together however the lengths differ. Each context counts one more block, for the cost of starting it.
    """
    costs = (lengths + (2 * SPLIT_KEYS - 1)) // SPLIT_KEYS
    ends = costs.cumsum()
    starts, total = ends - costs, int(ends[-1])
    cuts = np.minimum(np.arange(num_programs + 1) * total // min(num_programs, total), total)
    bounds = np.union1d(starts, cuts)
    owners = ends.searchsorted(bounds[:-1], "right")
    begins = (bounds[:-1] - starts[owners]) * SPLIT_KEYS
    has_keys = begins < lengths[owners]
    sizes, bounds, owners = (bounds[1:] - bounds[:-1])[has_keys], bounds[:-1][has_keys], owners[has_keys]
    begins, first_splits = begins[has_keys], bounds.searchsorted(starts)
    num_splits = bounds.searchsorted(ends) - first_splits
    keys = begins, np.minimum(begins + sizes * SPLIT_KEYS, lengths[owners])
    queries = counts[owners], np.arange(len(owners)), num_splits[owners]
    splits, first_rows = _table(tokens[owners], rows[owners], *keys, *queries), first_splits
    if np.count_nonzero(counts > 1):  # a token's partial results lie together, after the previous token's
        first_tokens, num_splits = counts.cumsum() - counts, num_splits.repeat(counts)
        first_rows = num_splits.cumsum() - num_splits
        splits[:, 5] += (first_rows[first_tokens] - first_splits)[owners]
        tokens = (tokens - first_tokens).repeat(counts) + np.arange(len(num_splits), dtype=np.int32)
    latent_tokens = _table(tokens, first_rows, first_rows + num_splits)
    schedule = np.empty(num_programs + 2, np.int32)
    schedule[0], schedule[1:] = len(tokens), bounds.searchsorted(cuts)
    return latent_tokens, splits, schedule


def build_expanded_tables(spans: list[tuple[int, int, int, int]], blocks_per_pass: int) -> tuple[Ints, ...]:
    """Returns `key_blocks` and `tiles`. A span is its first token, page-table row, start and length.

    Each pass lists its longest tiles first, so that no long program starts late and finishes last.
    """
    blocks: list[tuple[int, int, int, int]] = []
    passes: list[list[tuple[int, ...]]] = []
    for first, row, start, count in spans:
        begin = 0
        while begin < start + count:
            if (used := len(blocks) % blocks_per_pass) == 0:
                passes.append([])
            end = min(start + count, begin + (blocks_per_pass - used) * BLOCK_TOKENS)
            blocks += [(row, position, end, 0) for position in range(begin, end, BLOCK_TOKENS)]
            for offset in range(0, count, BLOCK_TOKENS):
                size, position = min(count - offset, BLOCK_TOKENS), start + offset - begin
                if (keys := min(position + size, end - begin)) > 0:
                    tile = first + offset, size, position, used * BLOCK_TOKENS, keys, begin > 0, 0, 0
                    passes[-1].append(tile)
            begin = end
    key_blocks = np.array(blocks, np.int32)
    tiles = np.zeros((len(passes), max(map(len, passes)), TILE_COLUMNS), np.int32)
    for index, own in enumerate(passes):
        tiles[index, : len(own)] = sorted(own, key=lambda tile: -tile[4])
        own_blocks = key_blocks[index * blocks_per_pass :][:blocks_per_pass]
        own_blocks[:, 3] = len(own_blocks)
    return key_blocks, tiles


def _table(*columns: NDArray[np.integer]) -> Ints:
    """Returns the columns as a row-major table, because the kernels take no strides for their tables."""
    return np.array(columns, np.int32).T.copy()
