"""Paged causal attention, on the work that `attention_work.py` divides. The kernel here is for prompts.

The query heads that share a KV head are rows of one product, so each key is read once for all of them.
`qkv` is contiguous [tokens, heads + 2 * kv heads, head], `kv` is [pages, kv heads, 2, page, head], and
`out` is contiguous [tokens, heads * head]. Scores are kept in base 2.

FP8 pages are widened as they are read, and their scales go into the scores and the result.

With a `WINDOW`, a token sees only that many, itself included. Nothing before the window of a program's first
token is read, since those pages may have a new owner. Layers with and without one share a step's work tables.
"""

import math

import triton.language as tl
from torch import Tensor

from ..fp8_quant import storage_type, widen
from ..interface import ForwardBatch
from ..launch import await_earlier, await_if_first, kernel, let_next_start, overlap
from .metadata import Tile


@kernel
def _read(pointers: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers)
    if stored.dtype.primitive_bitwidth == 8:
        stored = widen(stored).to(TYPE)
    return stored


@kernel
def _accumulate(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",  # quoted, or Triton would evaluate it
    queries: tl.tensor,
    query_positions: tl.tensor,
    head_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    scale: float,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds positions `start` to `end` into an online softmax. Unmasked, they must be whole blocks."""
    weighted, best, total = state
    if head_ptr.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # to which one instruction widens FP8
    within = tl.arange(0, KEYS)
    features = tl.arange(0, HEAD)[None, :]
    # Page numbers are read one block ahead. Otherwise that read takes a stage of the loop's pipeline.
    upcoming = tl.load(pages_ptr + tl.maximum(tl.minimum(start + within, end - 1), oldest) // PAGE)
    for block in range(start, end, KEYS):
        positions = tl.multiple_of(block, KEYS) + within
        # Past the end the last token is read again: unwritten memory could hold NaN.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        if MASKED and WINDOW is not None:
            read = tl.maximum(read, oldest)
        pages = upcoming.to(tl.int64)
        upcoming = tl.load(pages_ptr + tl.minimum(positions + KEYS, end - 1) // PAGE)
        vectors = head_ptr + (pages * PAGE_STRIDE + read % PAGE * HEAD)[:, None] + features
        scores = tl.dot(queries, tl.trans(_read(vectors, queries.dtype)), input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, float("-inf"))
            if WINDOW is not None:
                inside = positions[None, :] > query_positions[:, None] - WINDOW
                scores = tl.where(inside, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_best[:, None])
        fade = tl.exp2(best - new_best)
        values = _read(vectors + PAGE * HEAD, queries.dtype)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        best = new_best
    return weighted, best, total


@kernel
def _empty_state(ROWS: tl.constexpr, HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best = tl.full((ROWS,), float("-inf"), tl.float32)
    return tl.zeros((ROWS, HEAD), tl.float32), best, tl.zeros((ROWS,), tl.float32)


@kernel
def _faint_state(ROWS: tl.constexpr, HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A window may hide all of a block from a row. One key that weighs nothing keeps NaN out."""
    best = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, HEAD), tl.float32), best, tl.full((ROWS,), 1.0, tl.float32)


@kernel
def _attend_tile(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    tiles_ptr: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A few consecutive prompt tokens and one KV head, over all that they see."""
    entry, kv_head = tiles_ptr + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    let_next_start(OVERLAP)
    first, row, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if count == 0:
        await_if_first(OVERLAP)
        return
    members = tl.arange(0, ROWS)
    steps, heads = members // GROUP, kv_head * GROUP + members % GROUP
    tokens, real = (first + steps).to(tl.int64), (steps < count)[:, None]
    features = tl.arange(0, HEAD)[None, :]
    own = (tokens * (GROUP + 2) * KV_HEADS + heads)[:, None] * HEAD + features
    head_ptr, pages_ptr = kv_ptr + kv_head * HEAD_STRIDE, table_ptr + row * table_stride
    scale = SCALE if kv_scales_ptr is None else SCALE * tl.load(kv_scales_ptr + kv_head)
    seen_by_all = start // KEYS * KEYS
    await_earlier(OVERLAP)
    queries = tl.load(qkv_ptr + own, real, other=0.0)
    slots = tokens * GROUP * KV_HEADS + heads
    value_scale = 1.0 if kv_scales_ptr is None else tl.load(kv_scales_ptr + KV_HEADS + kv_head)
    if log_total_ptr is not None:
        oldest, past_edge = 0, tl.load(entry + 4)
        goes_on = (steps < count) & (past_edge > 0)
        so_far = tl.load(out_ptr + slots[:, None] * HEAD + features, goes_on[:, None], other=0.0)
        best = tl.load(log_total_ptr + slots, goes_on, other=float("-inf"))
        state = so_far.to(tl.float32) / value_scale, best, goes_on.to(tl.float32)
    elif WINDOW is None:
        state, oldest, past_edge = _empty_state(ROWS, HEAD), 0, 0
    else:
        oldest = tl.maximum(start + 1 - WINDOW, 0)
        past_edge = tl.minimum(tl.cdiv(tl.maximum(start + count - WINDOW, 0), KEYS) * KEYS, seen_by_all)
        state = _accumulate(
            _faint_state(ROWS, HEAD), queries, start + steps, head_ptr, pages_ptr, oldest // KEYS * KEYS,
            past_edge, oldest, scale, HEAD, PAGE, PAGE_STRIDE, KEYS, WINDOW, True,
        )  # fmt: skip
    state = _accumulate(
        state, queries, start + steps, head_ptr, pages_ptr, past_edge, seen_by_all, oldest,
        scale, HEAD, PAGE, PAGE_STRIDE, KEYS, WINDOW, False,
    )  # fmt: skip
    weighted, _, total = _accumulate(
        state, queries, start + steps, head_ptr, pages_ptr, seen_by_all, start + count, oldest,
        scale, HEAD, PAGE, PAGE_STRIDE, KEYS, WINDOW, True,
    )  # fmt: skip
    tl.store(out_ptr + slots[:, None] * HEAD + features, weighted * (value_scale / total)[:, None], real)


def attend_tiles(
    qkv: Tensor,
    kv: Tensor,
    kv_scales: Tensor | None,
    out: Tensor,
    log_totals: Tensor | None,
    batch: ForwardBatch,
    tile: Tile,
    window: int | None,
) -> None:
    """A tile whose first keys are done goes on from what `out` and `log_totals` have."""
    _, kv_heads, _, page_size, head = kv.shape
    group, (keys, warps, stages) = qkv.shape[1] // kv_heads - 2, tile.blocks
    pages = kv if kv_scales is None else kv.view(storage_type(kv.device))
    _attend_tile[(len(batch.tiles) * kv_heads,)](
        *(qkv, pages, kv_scales, out, log_totals, batch.page_table, batch.page_table.stride(0), batch.tiles),
        *(math.log2(math.e) / math.sqrt(head), group, kv_heads, head, page_size, *kv.stride()[:2]),
        *(tile.rows, keys, window),
        num_warps=warps,
        num_stages=stages,
        **overlap(qkv.device),
    )
