"""How the MLA kernels find a token's entry in the paged cache, and the keys and the queries of a KV split.

`interface.py` describes the cache, and `metadata.py` the splits.
"""

import triton.language as tl

from ..launch import kernel


@kernel
def find_entries(
    cache_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    positions: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the entries at `positions` of the request whose page-table row is `pages_ptr`."""
    pages = tl.load(pages_ptr + positions // PAGE_SIZE).to(tl.int64)
    return cache_ptr + (pages * PAGE_STRIDE + positions % PAGE_SIZE * ENTRY_SIZE)


@kernel
def rope_keys(entries: tl.tensor, RANK: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Returns pointers to the entries' RoPE keys, which have the model's dtype in an FP8 cache too."""
    return (entries + RANK).to(tl.pointer_type(TYPE), bitcast=True)


@kernel
def read_split(
    splits_ptr: tl.tensor, positions_ptr: tl.tensor, split: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a split's entry in `kv_splits`, its first and its end position, and its first token's position.

    The host knew only an upper bound of the context's length, so the split may have no keys at all. It then
    gets the context's first key and a position that hides it, and the kernels need no case for that.
    """
    entry = splits_ptr + split * 7
    begin, position = tl.load(entry + 2), tl.load(positions_ptr + tl.load(entry))
    end = tl.minimum(tl.load(entry + 3), position + tl.load(entry + 4))
    is_empty = end <= begin
    return (
        entry,
        tl.where(is_empty, 0, begin),
        tl.where(is_empty, 1, end),
        tl.where(is_empty, -(2**30), position),
    )


@kernel
def rope_queries(
    queries_ptr: tl.tensor,
    token: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the RoPE parts of `queries`, which count all heads from those of `token` on."""
    return queries_ptr + (token + queries // HEADS) * QUERY_STRIDE + (queries % HEADS * (NOPE + ROPE) + NOPE)


@kernel
def partial_rows(entry: tl.tensor, queries: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Returns where a split's `queries` go among the partial results, [HEADS, rows]."""
    return (queries % HEADS * rows + tl.load(entry + 5) + queries // HEADS * tl.load(entry + 6)).to(tl.int64)
