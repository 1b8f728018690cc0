"""One fused kernel for MHA and GQA: the per-head RMSNorm, the rotary embedding and the KV cache write."""

import triton.language as tl
from torch import Tensor

from ..fp8_quant import round_to_fp8, storage_type, to_fp8
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait
from .interface import ForwardBatch, Rope

_HEADS_PER_PROGRAM = 16


@kernel
def _quantise_kv(
    x: tl.tensor,
    scale: tl.tensor,
    source: tl.tensor,
    is_query: tl.tensor,
    mask: tl.tensor,
    STORED: tl.constexpr,
) -> tl.tensor:
    """Returns `x` in FP8.

    It also writes `x` back to `source`. Queries are written unchanged. Keys and values are written after
    rounding to FP8, so that cuDNN, which reads them from `qkv`, sees the same values as the KV cache holds.
    """
    rounded = round_to_fp8(x.to(source.dtype.element_ty).to(tl.float32) * tl.div_rn(1.0, scale))
    tl.store(source, tl.where(is_query, x, rounded * scale), mask)
    return to_fp8(rounded, STORED)


@kernel
def _rope_and_store(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    EPS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Processes `BLOCK` of one token's query, key and value heads. Values are never rotated.

    `qkv` is [tokens, HEADS + 2 * KV_HEADS, HEAD_DIM], and `kv` is [pages, KV_HEADS, key or value, PAGE_SIZE,
    HEAD_DIM]. Only the first `ROTARY_DIM` features of a head rotate. The kernel pairs up the others too, and
    turns them by an angle of zero.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, HEAD_DIM // 2)[None, :]
    mask = heads < HEADS + 2 * KV_HEADS
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    lower, gap = half, HEAD_DIM // 2  # each pair's first feature, and the distance to its second
    if ROTARY_DIM < HEAD_DIM:
        rotates = half < ROTARY_DIM // 2
        lower = half + tl.where(rotates, 0, ROTARY_DIM // 2)
        gap = tl.where(rotates, ROTARY_DIM // 2, (HEAD_DIM - ROTARY_DIM) // 2)
    source = qkv_ptr + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + lower

    pdl_launch_dependents(PDL)
    position = tl.load(positions_ptr + token)
    row = tl.load(rows_ptr + token)
    page = tl.load(table_ptr + row * table_stride + position // PAGE_SIZE).to(tl.int64)
    if ROTARY_DIM < HEAD_DIM:
        cos = tl.load(cos_sin_ptr + position * ROTARY_DIM + half, rotates, other=1.0)
        sin = tl.load(cos_sin_ptr + position * ROTARY_DIM + ROTARY_DIM // 2 + half, rotates, other=0.0)
    else:
        cos = tl.load(cos_sin_ptr + position * HEAD_DIM + half)
        sin = tl.load(cos_sin_ptr + position * HEAD_DIM + HEAD_DIM // 2 + half)
    if query_norm_ptr is not None:
        upper = gap + lower
        low_norm = tl.where(is_query, tl.load(query_norm_ptr + lower), tl.load(key_norm_ptr + lower))
        high_norm = tl.where(is_query, tl.load(query_norm_ptr + upper), tl.load(key_norm_ptr + upper))
    pdl_wait(PDL)

    raw_low = tl.load(source, mask, other=0.0).to(tl.float32)
    raw_high = tl.load(source + gap, mask, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
        if VALUE_NORM:
            raw_low, raw_high = low * scale, high * scale
        low, high = low * (scale * low_norm), high * (scale * high_norm)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    if kv_scales_ptr is None:
        has_changed = mask if VALUE_NORM else ~is_value
        tl.store(source, new_low, has_changed)
        tl.store(source + gap, new_high, has_changed)
    else:
        kv_scale = tl.load(kv_scales_ptr + heads - HEADS, mask & ~is_query, other=1.0)
        new_low = _quantise_kv(new_low, kv_scale, source, is_query, mask, kv_ptr.dtype.element_ty)
        new_high = _quantise_kv(new_high, kv_scale, source + gap, is_query, mask, kv_ptr.dtype.element_ty)
    plane = (heads - HEADS) * HEAD_STRIDE + tl.where(
        is_value, PAGE_SIZE * HEAD_DIM - KV_HEADS * HEAD_STRIDE, 0
    )
    target = kv_ptr + page * PAGE_STRIDE + plane + position % PAGE_SIZE * HEAD_DIM + lower
    tl.store(target, new_low, mask & ~is_query)
    tl.store(target + gap, new_high, mask & ~is_query)


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None
) -> None:
    """Implements `MhaBackend.rope_and_store`."""
    tokens, all_heads, head = qkv.shape
    _, kv_heads, _, page_size, _ = kv.shape
    pages = kv if kv_scales is None else kv.view(storage_type(kv.device))
    tables = batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0)
    shape = all_heads - 2 * kv_heads, kv_heads, head, page_size, *kv.stride()[:2], rope.cos_sin.shape[1]
    _rope_and_store[(tokens, -(-all_heads // _HEADS_PER_PROGRAM))](
        qkv, pages, kv_scales, *tables, *rope, *shape, _HEADS_PER_PROGRAM, **pdl_options(qkv.device)
    )
