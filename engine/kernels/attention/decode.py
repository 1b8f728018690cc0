"""Split-KV attention for decode: one program for each split of a context and each KV head, then a reduction.

The tensors' shapes are those of `MhaBackend`, and the tables are described in `metadata.py`. Scores and
log-sum-exps (`lse`) are in base 2.

The keys are the rows of each GEMM and the few queries are its columns, which halves the padding on the tensor
cores. FP8 values are read in pairs, because shared memory cannot transpose anything smaller than 16 bits.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..fp8_quant import fp8_to_fp16, storage_type
from ..interface import FP8
from ..launch import (
    kernel,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    pdl_wait_if_first,
    power_of_two,
    without_wgmma,
)
from .interface import ForwardBatch
from .metadata import LOG2_E, MAX_KV_SPLITS, KernelConfig
from .prefill import cap_scores
from .shape import LayerShape

_FEW_SPLITS = 4  # in a large batch few contexts have more splits than this


@kernel
def _convert_fp8_half(
    pairs: tl.tensor, ODD: tl.constexpr, NATIVE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Converts the even or the odd FP8 value of each 16-bit pair to `TYPE`."""
    if NATIVE:
        pick: tl.constexpr = "prmt.b32 t, $1, 0, 0x4431;" if ODD else "prmt.b32 t, $1, 0, 0x4420;"
        code: tl.constexpr = (
            "{.reg .b16 a, b; .reg .b32 t;" + pick + "mov.b32 {a, b}, t; cvt.rn.f16x2.e4m3x2 $0, a;}"
        )
        wide = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        wide = fp8_to_fp16((pairs >> 8 if ODD else pairs).to(tl.uint8))
    return wide.to(TYPE)


@kernel
def _decode_attention(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    splits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends a query group of up to `TOKENS` tokens, for one KV head, to one split of its context.

    A context with one split is written to `out`, [tokens, heads * head size]. Otherwise the result goes to
    `partial`, float32 [splits, TOKENS * heads, head size], and to `lse`, [splits, TOKENS * heads]. Only a
    context's first split adds the `sinks`, so the reduction counts them once.

    With FP8, `kv` is viewed as int16, and the variables named `even` and `odd` hold every second feature.
    """
    fp8: tl.constexpr = kv_scales_ptr is not None
    packed: tl.constexpr = 2 if fp8 else 1  # the features in an element of `kv`
    stored: tl.constexpr = SHAPE.head_size // packed
    # `tl.dot` needs a power of two from 16 up, so features may be read twice, and meet zeros in the queries.
    read: tl.constexpr = max(SHAPE.padded_size // packed, 16)
    split, kv_head = tl.program_id(0) // SHAPE.kv_heads, tl.program_id(0) % SHAPE.kv_heads
    pdl_launch_dependents(PDL)
    entry = splits_ptr + split * 6
    token, index, num_splits = tl.load(entry).to(tl.int64), split - tl.load(entry + 1), tl.load(entry + 2)
    count, row = 1 if TOKENS == 1 else tl.load(entry + 3), tl.load(entry + 4)
    if num_splits == 0:
        pdl_wait_if_first(PDL)
        return
    HEADS: tl.constexpr = SHAPE.group * SHAPE.kv_heads
    members = tl.arange(0, COLUMNS)
    is_query, heads = members < count * SHAPE.group, kv_head * SHAPE.group + members % SHAPE.group
    tokens = 0 if TOKENS == 1 else members // SHAPE.group  # of each column, counted from `token`
    if sinks_ptr is not None:
        has_sink = members < tl.where(index == 0, COLUMNS, 0)
        sinks = tl.load(sinks_ptr + heads, has_sink, other=float("-inf")) * LOG2_E
    position = tl.load(positions_ptr + token)
    oldest = 0 if SHAPE.window is None else tl.maximum(position + 1 - SHAPE.window, 0)
    blocks = tl.cdiv(position + count, KEYS) - oldest // KEYS
    start = (oldest // KEYS + index * blocks // num_splits) * KEYS
    end = tl.minimum((oldest // KEYS + (index + 1) * blocks // num_splits) * KEYS, position + count)
    head_ptr, pages_ptr = kv_ptr + kv_head * (SHAPE.head_stride // packed), table_ptr + row * table_stride
    within, features, last_page = (
        tl.arange(0, KEYS),
        tl.arange(0, read),
        tl.maximum(end - 1, 0) // SHAPE.page_size,
    )
    if read > stored:
        features %= stored
    # Page numbers are read one block ahead. Otherwise that read takes a stage of the loop's pipeline.
    next_pages = tl.load(
        pages_ptr + tl.minimum(start // SHAPE.page_size + within // SHAPE.page_size, last_page)
    )
    scale = SHAPE.scale * tl.load(kv_scales_ptr + kv_head) if fp8 else SHAPE.scale
    value_scale = tl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head) if fp8 else 1.0
    pdl_wait(PDL)

    own = tl.arange(0, packed * read)[None, :]
    mask = is_query[:, None] & (own < SHAPE.head_size)
    sources = qkv_ptr + ((token + tokens) * SHAPE.token_stride + heads * SHAPE.query_stride)[:, None]
    even = tl.load(sources + own, mask, other=0.0)
    if fp8:
        even, odd = tl.split(
            tl.reshape(even.to(tl.float16) if even.dtype == tl.bfloat16 else even, (COLUMNS, read, 2))
        )
        odd_queries = tl.trans(odd)
    queries = tl.trans(even)
    row_max = tl.full((COLUMNS,), -1e30, tl.float32)  # finite, since a query may see none of a split
    sums = tl.zeros((KEYS, COLUMNS), tl.float32)
    acc, odd_acc = tl.zeros((read, COLUMNS), tl.float32), tl.zeros((read, COLUMNS), tl.float32)
    for block in range(start // KEYS, tl.cdiv(end, KEYS)):
        inside = within < end - block * KEYS  # unwritten memory could hold NaN
        if SHAPE.window is not None:
            inside &= within >= oldest - block * KEYS
        offsets = (
            within + block % (SHAPE.page_size // KEYS) * KEYS
            if SHAPE.page_size > KEYS
            else within % SHAPE.page_size
        ) * stored
        pages = head_ptr + next_pages.to(tl.int64) * (SHAPE.page_stride // packed)
        next_page = (
            (block + 1) // (SHAPE.page_size // KEYS)
            if SHAPE.page_size > KEYS
            else (block + 1) * (KEYS // SHAPE.page_size)
        )
        next_pages = tl.load(pages_ptr + tl.minimum(next_page + within // SHAPE.page_size, last_page))
        keys = tl.load(pages[:, None] + (offsets[:, None] + features[None, :]), inside[:, None], other=0)
        at = pages[None, :] + (offsets[None, :] + features[:, None])
        values = tl.load(at + SHAPE.page_size * stored, inside[None, :], other=0)
        if fp8:
            scores = tl.dot(
                _convert_fp8_half(keys, False, NATIVE, queries.dtype), queries, input_precision="ieee"
            )
            scores = tl.dot(_convert_fp8_half(keys, True, NATIVE, queries.dtype), odd_queries, scores, "ieee")
        else:
            scores = tl.dot(keys, queries, input_precision="ieee")
        if SHAPE.softcap is not None:
            scores = cap_scores(scores, scale, SHAPE.softcap)
        visible = inside[:, None]
        if TOKENS > 1:
            distances = (position - block * KEYS + tokens)[None, :] - within[:, None]
            visible &= distances >= 0
            if SHAPE.window is not None:
                visible &= distances < SHAPE.window
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0) * scale)
        weights, alpha = tl.exp2(scores * scale - new_max[None, :]), tl.exp2(row_max - new_max)[None, :]
        sums, row_max, probs = sums * alpha + weights, new_max, weights.to(queries.dtype)
        if fp8:
            acc = tl.dot(_convert_fp8_half(values, False, NATIVE, queries.dtype), probs, acc * alpha, "ieee")
            odd_acc = tl.dot(
                _convert_fp8_half(values, True, NATIVE, queries.dtype), probs, odd_acc * alpha, "ieee"
            )
        else:
            acc = tl.dot(values, probs, acc * alpha, "ieee")

    total, result = tl.maximum(tl.sum(sums, 0), 1e-30), tl.trans(acc)
    if fp8:
        result = tl.reshape(tl.join(result, tl.trans(odd_acc)), (COLUMNS, 2 * read))
    if sinks_ptr is not None:
        max_with_sink = tl.maximum(row_max, sinks)
        rescale = tl.exp2(row_max - max_with_sink)
        result *= rescale[:, None]
        total, row_max = total * rescale + tl.exp2(sinks - max_with_sink), max_with_sink
    result *= (value_scale / total)[:, None]
    if num_splits > 1:
        slots = (split * TOKENS + tokens) * HEADS + heads
        tl.store(partial_ptr + slots[:, None] * SHAPE.head_size + own, result, mask)
        tl.store(lse_ptr + slots, row_max + tl.log2(total), is_query)
    else:
        tl.store(out_ptr + ((token + tokens) * HEADS + heads)[:, None] * SHAPE.head_size + own, result, mask)


@kernel
def _weighted_mean(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    features: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Returns the mean of `count` partial results, each weighted by its share of the softmax."""
    splits = tl.arange(0, SPLITS)
    slots, mask = (first + splits) * HEADS + head, splits < count
    lse = tl.load(lse_ptr + slots, mask, other=float("-inf"))
    inside = mask[:, None] & (features < HEAD_DIM)[None, :]
    partials = tl.load(partial_ptr + slots[:, None] * HEAD_DIM + features[None, :], inside, other=0.0)
    weights = tl.exp2(lse - tl.max(lse))
    return tl.sum(partials * weights[:, None], 0) / tl.sum(weights)


@kernel
def _reduce_splits(
    out_ptr: tl.tensor,
    reductions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    FEW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combines the splits of one query, and writes it to `out`. The grid is (query group, its queries)."""
    QUERIES: tl.constexpr = TOKENS * HEADS
    entry, head = reductions_ptr + tl.program_id(0) * 6, tl.program_id(1)
    pdl_launch_dependents(PDL)
    token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if (count <= 1) | (head >= tl.load(entry + 3) * HEADS):  # a single split has written to `out` itself
        pdl_wait_if_first(PDL)
        return
    pdl_wait(PDL)
    # With fewer features, threads repeat a write to shared memory, which compute-sanitizer calls a race.
    features = tl.arange(0, max(PADDED, 64))
    if count <= FEW:
        result = _weighted_mean(partial_ptr, lse_ptr, first, count, head, features, QUERIES, HEAD_DIM, FEW)
    else:
        result = _weighted_mean(partial_ptr, lse_ptr, first, count, head, features, QUERIES, HEAD_DIM, SPLITS)
    tl.store(out_ptr + (token.to(tl.int64) * HEADS + head) * HEAD_DIM + features, result, features < HEAD_DIM)


def reduce_splits(out: Tensor, reductions: Tensor, partials: Tensor, lse: Tensor) -> None:
    """Combines `partials`, [splits, tokens, heads, head size], into `out` for the listed query groups."""
    if len(reductions):
        _, tokens, heads, head = partials.shape
        padded = power_of_two(head)
        shape, warps = (tokens, heads, head, padded, MAX_KV_SPLITS, _FEW_SPLITS), max(1, padded // 128)
        _reduce_splits[(len(reductions), tokens * heads)](
            out, reductions, partials, lse, *shape, num_warps=warps, **pdl_options(out.device)
        )


def attend(
    qkv: Tensor,
    kv: Tensor,
    kv_scales: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    batch: ForwardBatch,
    splits: Tensor,
    reductions: Tensor,
    shape: LayerShape,
    tokens: int,
    config: KernelConfig,
) -> None:
    """Writes the attention of the step's decode spans to `out`. A query group has at most `tokens`."""
    pages, heads = kv if kv_scales is None else kv.view(torch.int16), shape.group * shape.kv_heads
    partials = qkv.new_empty(len(splits), tokens, heads, shape.head_size, dtype=torch.float32)
    lse = partials.new_empty(len(splits), tokens, heads)
    # Triton 3.9 would choose WGMMA, whose second KV buffer leaves room for fewer programs on an SM.
    with without_wgmma():
        _decode_attention[(len(splits) * shape.kv_heads,)](
            *(qkv, pages, kv_scales, sinks, out, batch.page_table, batch.page_table.stride(0), splits),
            *(batch.positions, partials, lse, shape, tokens),
            *(max(8, power_of_two(tokens * shape.group)), config.block_keys, storage_type(kv.device) == FP8),
            **config.launch_options(qkv.device),
        )
    reduce_splits(out, reductions, partials, lse)
