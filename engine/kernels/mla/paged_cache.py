"""How the MLA kernels find a token's entry in the paged cache, which `interface.py` describes."""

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
