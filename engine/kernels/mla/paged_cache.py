"""How the MLA kernels find and read a token's entry in the paged cache, which `interface.py` describes."""

import triton.language as tl
from torch import Tensor

from ..fp8_quant import fp8_to_fp16, storage_type
from ..interface import FP8
from ..launch import kernel


def kernel_view(cache: Tensor) -> Tensor:
    """Returns `cache` in the dtype in which this device's kernels take it."""
    return cache.view(storage_type(cache.device)) if cache.dtype == FP8 else cache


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
def load_widened(pointers: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Loads cached values as `TYPE`. It does not apply an FP8 cache's scale."""
    stored = tl.load(pointers)
    if stored.dtype.primitive_bitwidth == 8:
        stored = fp8_to_fp16(stored).to(TYPE)
    return stored
