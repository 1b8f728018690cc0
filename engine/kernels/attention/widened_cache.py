"""Converts the FP8 pages of long prefill chunks to float16 before attention. `hopper_backend.py` calls it.

The prefill kernel can convert FP8 as it reads, but it then converts each key again for every tile of queries,
which makes it a quarter slower. So a step with a long chunk converts its contexts once in each layer, into
scratch pages with a page table of their own. The results keep their bits.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..launch import kernel, pdl_launch_and_wait, pdl_options, power_of_two
from .interface import WIDENED_CACHE_BYTES, ForwardBatch

MIN_CHUNK_TOKENS = 1024  # a shorter chunk gains too little to repay the host's work
_MAX_BLOCK = 4096  # the values that one program converts


@kernel
def _widen_pages(
    kv_ptr: tl.tensor,
    widened_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `widened`, [pages, KV heads, VALUES], from the pages in `sources`. The grid has the same axes."""
    page, head, within = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    source = kv_ptr + tl.load(sources_ptr + page).to(tl.int64) * PAGE_STRIDE + head * HEAD_STRIDE
    pdl_launch_and_wait(PDL)
    values = tl.load(source + within, within < VALUES).to(tl.float16)
    tl.store(widened_ptr + (page * tl.num_programs(1) + head) * VALUES + within, values, within < VALUES)


def widen_contexts(kv: Tensor, batch: ForwardBatch, window: int | None) -> tuple[Tensor, Tensor] | None:
    """Returns a float16 cache with the contexts of the step's prefill spans, and its page table.

    It returns None in a CUDA graph, if all chunks are short, or if the contexts outgrow the scratch memory.
    """
    if (key := (widen_contexts, kv.shape, window)) not in batch.memo:
        batch.memo[key] = _build_tables(kv, batch, window)
    if batch.memo[key] is None:
        return None
    (sources, page_table), values = batch.memo[key], kv[0, 0].numel()
    widened, block = (
        kv.new_empty(len(sources), *kv.shape[1:], dtype=torch.float16),
        min(power_of_two(values), _MAX_BLOCK),
    )
    _widen_pages[(len(sources), kv.shape[1], -(-values // block))](
        kv, widened, sources, *kv.stride()[:2], values, block, **pdl_options(kv.device)
    )
    return widened, page_table


def _build_tables(kv: Tensor, batch: ForwardBatch, window: int | None) -> tuple[Tensor, Tensor] | None:
    """Returns the page of `kv` from which each scratch page is filled, and the scratch pages' page table."""
    spans, page_size = batch.sequences.stacked()[~batch.sequences.is_decode], kv.shape[3]
    _, rows, starts, counts = spans.T
    if counts.max(initial=0) < MIN_CHUNK_TOKENS:
        return None
    firsts = np.maximum(starts + 1 - window, 0) // page_size if window else np.zeros_like(starts)
    lengths = -(-(starts + counts) // page_size) - firsts
    total = int(lengths.sum())
    if total * kv[0].numel() * 2 > WIDENED_CACHE_BYTES:
        return None
    columns = np.arange(total) + (firsts - (lengths.cumsum() - lengths)).repeat(lengths)
    on_host = torch.tensor(np.stack((rows.repeat(lengths), columns)), device="cpu")
    places = tuple((on_host.pin_memory() if kv.is_cuda else on_host).to(kv.device, non_blocking=True))
    page_table = batch.page_table.new_empty(batch.page_table.shape)
    page_table[places] = torch.arange(total, dtype=torch.int32, device=kv.device)
    return batch.page_table[places], page_table
