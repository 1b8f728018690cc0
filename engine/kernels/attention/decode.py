"""Attention for decoding tokens: a program for each piece of a context and KV head, and then their merge.

The shapes are those of `attention.py`. Keys are the rows of each product and the few query heads its columns,
which halves the tensor cores' padding. FP8 is read in pairs, since shared memory transposes nothing smaller.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..fp8_quant import storage_type, widen
from ..interface import FP8, ForwardBatch
from ..launch import (
    await_earlier,
    await_if_first,
    kernel,
    let_next_start,
    overlap,
    power_of_two,
    without_wgmma,
)
from .metadata import MAX_PIECES, Blocks

_FEW_PIECES = 4  # in a large batch few contexts have more
_REGISTERS = 128  # of a thread, so that a processor holds 16 warps
_PREFETCHED_KEYS = tl.constexpr(64)


@kernel
def _of_pairs(pairs: tl.tensor, ODD: tl.constexpr, NATIVE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Widens the even or the odd FP8 values."""
    if NATIVE:
        pick: tl.constexpr = "prmt.b32 t, $1, 0, 0x4431;" if ODD else "prmt.b32 t, $1, 0, 0x4420;"
        code: tl.constexpr = (
            "{.reg .b16 a, b; .reg .b32 t;" + pick + "mov.b32 {a, b}, t; cvt.rn.f16x2.e4m3x2 $0, a;}"
        )
        wide = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        wide = widen((pairs >> 8 if ODD else pairs).to(tl.uint8))
    return wide.to(TYPE)


@kernel
def _prefetch(
    head_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
) -> None:
    """A piece's first pages go to the L2 cache while the kernels before this one run, a thread for each."""
    first, last = start // PAGE, (tl.minimum(end, start + _PREFETCHED_KEYS) - 1) // PAGE
    pages = tl.load(pages_ptr + tl.minimum(first + tl.arange(0, 32), last)).to(tl.int64)
    code: tl.constexpr = (
        "{.reg .pred p; .reg .s32 t; mov.u32 t, %tid.x; setp.lt.s32 p, t, $3;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}"
    )
    sizes, count = tl.full((32,), PAGE_BYTES, tl.int32), tl.minimum(last + 1 - first, 32)
    tl.inline_asm_elementwise(
        code, "=r,l,r,r", [head_ptr + pages * PAGE_STRIDE, sizes, count], tl.int32, is_pure=False, pack=1
    )


@kernel
def _attend_piece(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    pieces_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With FP8, `kv` is int16, and what is `even` or `odd` holds every second feature."""
    fp8: tl.constexpr = kv_scales_ptr is not None
    stored: tl.constexpr = HEAD // 2 if fp8 else HEAD
    read: tl.constexpr = max(stored, 16)  # no product is shorter, so a small head is read twice
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    let_next_start(OVERLAP)
    entry = pieces_ptr + piece * 5
    token, row, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    end, needs_merge = tl.load(entry + 3), tl.load(entry + 4)
    if end == 0:
        await_if_first(OVERLAP)
        return
    if WINDOW is not None:  # the piece takes the share of the window that it was given of the context
        length = tl.load(positions_ptr + token) + 1
        oldest = tl.maximum(length - WINDOW, 0)
        blocks, hidden = tl.cdiv(length, KEYS), oldest // KEYS
        start = (hidden + start // KEYS * (blocks - hidden) // blocks) * KEYS
        end = tl.minimum((hidden + tl.cdiv(end, KEYS) * (blocks - hidden) // blocks) * KEYS, length)
    head_ptr, pages_ptr = kv_ptr + kv_head * HEAD_STRIDE, table_ptr + row * table_stride
    within, features, last_page = tl.arange(0, KEYS), tl.arange(0, read), tl.maximum(end - 1, 0) // PAGE
    if read > stored:
        features %= stored
    # Page numbers are read one block ahead. Otherwise that read takes a stage of the loop's pipeline.
    upcoming = tl.load(pages_ptr + tl.minimum(start // PAGE + within // PAGE, last_page))
    scale = SCALE * tl.load(kv_scales_ptr + kv_head) if fp8 else SCALE
    value_scale = tl.load(kv_scales_ptr + KV_HEADS + kv_head) if fp8 else 1.0
    if OVERLAP and PAGE <= KEYS:
        page_bytes: tl.constexpr = PAGE * stored * kv_ptr.dtype.element_ty.primitive_bitwidth // 4
        _prefetch(head_ptr, pages_ptr, start, tl.maximum(end, 1), PAGE, PAGE_STRIDE, page_bytes)
    await_earlier(OVERLAP)

    members, own = tl.arange(0, COLUMNS), tl.arange(0, 2 * read if fp8 else read)[None, :]
    heads, real = kv_head * GROUP + members, (members < GROUP)[:, None] & (own < HEAD)
    even = tl.load(qkv_ptr + (token * (GROUP + 2) * KV_HEADS + heads)[:, None] * HEAD + own, real, other=0.0)
    if fp8:
        even, odd = tl.split(
            tl.reshape(even.to(tl.float16) if even.dtype == tl.bfloat16 else even, (COLUMNS, read, 2))
        )
        odd_queries = tl.trans(odd)
    queries = tl.trans(even)
    best = tl.full((COLUMNS,), -1e30, tl.float32)  # finite, since a window may hide a whole piece
    totals = tl.zeros((KEYS, COLUMNS), tl.float32)
    weighted, odd_weighted = tl.zeros((read, COLUMNS), tl.float32), tl.zeros((read, COLUMNS), tl.float32)
    for block in range(start // KEYS, tl.cdiv(end, KEYS)):
        inside = within < end - block * KEYS  # unwritten memory could hold NaN
        if WINDOW is not None:
            inside &= within >= oldest - block * KEYS
        places = (within + block % (PAGE // KEYS) * KEYS if PAGE > KEYS else within % PAGE) * stored
        pages = head_ptr + upcoming.to(tl.int64) * PAGE_STRIDE
        next_page = (block + 1) // (PAGE // KEYS) if PAGE > KEYS else (block + 1) * (KEYS // PAGE)
        upcoming = tl.load(pages_ptr + tl.minimum(next_page + within // PAGE, last_page))
        keys = tl.load(pages[:, None] + (places[:, None] + features[None, :]), inside[:, None], other=0)
        at = pages[None, :] + (places[None, :] + features[:, None])
        values = tl.load(at + PAGE * stored, inside[None, :], other=0)
        if fp8:
            scores = tl.dot(_of_pairs(keys, False, NATIVE, queries.dtype), queries, input_precision="ieee")
            scores = tl.dot(_of_pairs(keys, True, NATIVE, queries.dtype), odd_queries, scores, "ieee")
        else:
            scores = tl.dot(keys, queries, input_precision="ieee")
        scores = tl.where(inside[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 0) * scale)
        weights, fade = tl.exp2(scores * scale - new_best[None, :]), tl.exp2(best - new_best)[None, :]
        totals, best, narrow = totals * fade + weights, new_best, weights.to(queries.dtype)
        if fp8:
            weighted = tl.dot(
                _of_pairs(values, False, NATIVE, queries.dtype), narrow, weighted * fade, "ieee"
            )
            odd_weighted = tl.dot(
                _of_pairs(values, True, NATIVE, queries.dtype), narrow, odd_weighted * fade, "ieee"
            )
        else:
            weighted = tl.dot(values, narrow, weighted * fade, "ieee")

    total, result = tl.maximum(tl.sum(totals, 0), 1e-30), tl.trans(weighted)
    if fp8:
        result = tl.reshape(tl.join(result, tl.trans(odd_weighted)), (COLUMNS, 2 * read))
    result *= (value_scale / total)[:, None]
    if needs_merge != 0:
        slots = piece * GROUP * KV_HEADS + heads
        tl.store(partial_ptr + slots[:, None] * HEAD + own, result, real)
        tl.store(log_total_ptr + slots, best + tl.log2(total), members < GROUP)
    else:
        tl.store(out_ptr + (token * GROUP * KV_HEADS + heads)[:, None] * HEAD + own, result, real)


@kernel
def _merged(
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    features: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tensor:
    pieces = tl.arange(0, PIECES)
    slots, real = (first + pieces) * HEADS + head, pieces < count
    log_totals = tl.load(log_total_ptr + slots, real, other=float("-inf"))
    inside = real[:, None] & (features < HEAD)[None, :]
    partials = tl.load(partial_ptr + slots[:, None] * HEAD + features[None, :], inside, other=0.0)
    shares = tl.exp2(log_totals - tl.max(log_totals))
    return tl.sum(partials * shares[:, None], 0) / tl.sum(shares)


@kernel
def _merge_pieces(
    out_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PIECES: tl.constexpr,
    FEW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One decoding token and query head: its pieces, weighed by their share of the softmax."""
    entry, head = merges_ptr + tl.program_id(0) * 3, tl.program_id(1)
    let_next_start(OVERLAP)
    token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        await_if_first(OVERLAP)
        return
    await_earlier(OVERLAP)
    # With fewer, lanes repeat a write to shared memory, which compute-sanitizer takes for a race.
    features = tl.arange(0, max(HEAD, 64))
    if count <= FEW:
        result = _merged(partial_ptr, log_total_ptr, first, count, head, features, HEADS, HEAD, FEW)
    else:
        result = _merged(partial_ptr, log_total_ptr, first, count, head, features, HEADS, HEAD, PIECES)
    tl.store(out_ptr + (token * HEADS + head) * HEAD + features, result, features < HEAD)


def merge_pieces(out: Tensor, batch: ForwardBatch, partials: Tensor, log_totals: Tensor) -> None:
    if merges := len(batch.merges):
        _, heads, head = partials.shape
        shape, warps = (heads, head, MAX_PIECES, _FEW_PIECES), max(1, head // 128)
        _merge_pieces[(merges, heads)](
            out, batch.merges, partials, log_totals, *shape, num_warps=warps, **overlap(out.device)
        )


def attend_pieces(
    qkv: Tensor,
    kv: Tensor,
    kv_scales: Tensor | None,
    out: Tensor,
    batch: ForwardBatch,
    blocks: Blocks,
    window: int | None,
) -> None:
    _, kv_heads, _, page_size, head = kv.shape
    heads, pieces = qkv.shape[1] - 2 * kv_heads, len(batch.pieces)
    pages, group = kv if kv_scales is None else kv.view(torch.int16), heads // kv_heads
    partials = qkv.new_empty(pieces, heads, head, dtype=torch.float32)
    log_totals = partials.new_empty(pieces, heads)
    on_hopper = overlap(qkv.device)["OVERLAP"]  # or later
    # Triton 3.9 would choose WGMMA, whose second KV buffer leaves room for 3 programs on an SM instead of 4.
    with without_wgmma():
        _attend_piece[(pieces * kv_heads,)](
            *(qkv, pages, kv_scales, out, batch.page_table, batch.page_table.stride(0), batch.pieces),
            *(None if window is None else batch.positions, partials, log_totals),
            *(math.log2(math.e) / math.sqrt(head), group, kv_heads, head, page_size, *pages.stride()[:2]),
            *(max(8, power_of_two(group)), blocks.keys, window, storage_type(kv.device) == FP8),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            maxnreg=_REGISTERS if on_hopper and qkv.itemsize == 2 and head <= 128 else None,
            **overlap(qkv.device),
        )
    merge_pieces(out, batch, partials, log_totals)
