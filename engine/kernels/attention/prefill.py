"""Paged causal attention for prefill: one program for each tile of query tokens and each KV head.

The tensors' shapes are those of `MhaBackend`, and the tiles are described in `metadata.py`. The query heads
that share a KV head are rows of one GEMM, so each key is read once for all of them. Scores and log-sum-exps
(`lse`) are in base 2. FP8 pages are converted to 16 bits as they are read, and their scales are applied to
the scores and the result.

With a sliding `WINDOW`, a token sees only that many tokens, itself included. A program reads nothing before
the window of its first token, because those pages may belong to another request by now.
"""

import math

import triton.language as tl
from torch import Tensor

from ..fp8_quant import fp8_to_fp16, storage_type
from ..launch import kernel, pdl_launch_dependents, pdl_wait, pdl_wait_if_first
from .metadata import LOG2_E, KernelConfig


@kernel
def _read(pointers: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers)
    if stored.dtype.primitive_bitwidth == 8:
        stored = fp8_to_fp16(stored).to(TYPE)
    return stored


@kernel
def cap_scores(scores: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Applies the soft cap to scores that `scale` has yet to multiply. tanh(x) is 2 * sigmoid(2x) - 1."""
    cap = SOFTCAP * LOG2_E / scale
    return cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)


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
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the keys from `start` to `end` to an online softmax, and returns its new `state`.

    The state is the weighted sum of values, [ROWS, HEAD_DIM], and each row's maximum score and sum of
    weights. Unless `MASKED`, the range must consist of whole blocks that every query sees.
    """
    acc, row_max, row_sum = state
    if head_ptr.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # one instruction converts FP8 to float16, but not to bfloat16
    within = tl.arange(0, KEYS)
    features = tl.arange(0, HEAD_DIM)[None, :]
    # Page numbers are read one block ahead. Otherwise that read takes a stage of the loop's pipeline.
    next_pages = tl.load(pages_ptr + tl.maximum(tl.minimum(start + within, end - 1), oldest) // PAGE_SIZE)
    for block in range(start, end, KEYS):
        positions = tl.multiple_of(block, KEYS) + within
        # Past the end the last token is read again: unwritten memory could hold NaN.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        if MASKED and WINDOW is not None:
            read = tl.maximum(read, oldest)
        pages = next_pages.to(tl.int64)
        next_pages = tl.load(pages_ptr + tl.minimum(positions + KEYS, end - 1) // PAGE_SIZE)
        vectors = head_ptr + (pages * PAGE_STRIDE + read % PAGE_SIZE * HEAD_DIM)[:, None] + features
        scores = tl.dot(queries, tl.trans(_read(vectors, queries.dtype)), input_precision="ieee")
        if SOFTCAP is not None:
            scores = cap_scores(scores, scale, SOFTCAP)
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, float("-inf"))
            if WINDOW is not None:
                inside = positions[None, :] > query_positions[:, None] - WINDOW
                scores = tl.where(inside, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        values = _read(vectors + PAGE_SIZE * HEAD_DIM, queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        row_max = new_max
    return acc, row_max, row_sum


@kernel
def _empty_state(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max = tl.full((ROWS,), float("-inf"), tl.float32)
    return tl.zeros((ROWS, HEAD_DIM), tl.float32), row_max, tl.zeros((ROWS,), tl.float32)


@kernel
def _windowed_state(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the initial softmax state for a sliding window.

    A window may hide a whole block of keys from a row. Starting with one key of negligible weight avoids a
    NaN.
    """
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, HEAD_DIM), tl.float32), row_max, tl.full((ROWS,), 1.0, tl.float32)


@kernel
def _prefill_attention(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    tiles_ptr: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends a tile of consecutive prefill tokens, for one KV head, to all the keys that they see.

    It writes to `out`, [tokens, heads * head size]. With `lse`, [tokens, heads], a tile whose first keys
    cuDNN has already attended to resumes the softmax from `out` and `lse`. The `sinks` are added last.
    """
    entry, kv_head = tiles_ptr + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    pdl_launch_dependents(PDL)
    first, row, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if count == 0:
        pdl_wait_if_first(PDL)
        return
    members = tl.arange(0, ROWS)
    offsets, heads = members // GROUP, kv_head * GROUP + members % GROUP
    tokens, mask = (first + offsets).to(tl.int64), (offsets < count)[:, None]
    features = tl.arange(0, HEAD_DIM)[None, :]
    own = (tokens * (GROUP + 2) * KV_HEADS + heads)[:, None] * HEAD_DIM + features
    head_ptr, pages_ptr = kv_ptr + kv_head * HEAD_STRIDE, table_ptr + row * table_stride
    scale = SCALE if kv_scales_ptr is None else SCALE * tl.load(kv_scales_ptr + kv_head)
    seen_by_all = start // KEYS * KEYS
    pdl_wait(PDL)
    queries = tl.load(qkv_ptr + own, mask, other=0.0)
    slots = tokens * GROUP * KV_HEADS + heads
    value_scale = 1.0 if kv_scales_ptr is None else tl.load(kv_scales_ptr + KV_HEADS + kv_head)
    if lse_ptr is not None:
        oldest, first_key = 0, tl.load(entry + 4)
        resumes = offsets < tl.where(first_key > 0, count, 0)
        so_far = tl.load(out_ptr + slots[:, None] * HEAD_DIM + features, resumes[:, None], other=0.0)
        row_max = tl.load(lse_ptr + slots, resumes, other=float("-inf"))
        state = so_far.to(tl.float32) / value_scale, row_max, resumes.to(tl.float32)
    elif WINDOW is None:
        state, oldest, first_key = _empty_state(ROWS, HEAD_DIM), 0, 0
    else:
        oldest = tl.maximum(start + 1 - WINDOW, 0)
        first_key = tl.minimum(tl.cdiv(tl.maximum(start + count - WINDOW, 0), KEYS) * KEYS, seen_by_all)
        state = _accumulate(
            _windowed_state(ROWS, HEAD_DIM), queries, start + offsets, head_ptr, pages_ptr,
            oldest // KEYS * KEYS, first_key, oldest, scale, HEAD_DIM, PAGE_SIZE, PAGE_STRIDE, KEYS, WINDOW,
            SOFTCAP, True,
        )  # fmt: skip
    state = _accumulate(
        state, queries, start + offsets, head_ptr, pages_ptr, first_key, seen_by_all, oldest,
        scale, HEAD_DIM, PAGE_SIZE, PAGE_STRIDE, KEYS, WINDOW, SOFTCAP, False,
    )  # fmt: skip
    acc, final_max, row_sum = _accumulate(
        state, queries, start + offsets, head_ptr, pages_ptr, seen_by_all, start + count, oldest,
        scale, HEAD_DIM, PAGE_SIZE, PAGE_STRIDE, KEYS, WINDOW, SOFTCAP, True,
    )  # fmt: skip
    if sinks_ptr is not None:  # if this overflows, the result is 0, as it should be
        row_sum += tl.exp2(tl.load(sinks_ptr + heads) * LOG2_E - final_max)
    tl.store(out_ptr + slots[:, None] * HEAD_DIM + features, acc * (value_scale / row_sum)[:, None], mask)


def attend(
    qkv: Tensor,
    kv: Tensor,
    kv_scales: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    page_table: Tensor,
    tiles: Tensor,
    config: KernelConfig,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> None:
    """Writes the attention of the step's prefill tiles to their rows of `out`."""
    _, kv_heads, _, page_size, head = kv.shape
    group = qkv.shape[1] // kv_heads - 2
    pages = kv if kv_scales is None else kv.view(storage_type(kv.device))
    _prefill_attention[(len(tiles) * kv_heads,)](
        *(qkv, pages, kv_scales, sinks, out, lse, page_table, page_table.stride(0), tiles),
        *(math.log2(math.e) / math.sqrt(head), group, kv_heads, head, page_size, *kv.stride()[:2]),
        *(config.block_rows, config.block_keys, window, softcap),
        **config.launch_options(qkv.device),
    )
