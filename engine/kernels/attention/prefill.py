"""Paged causal attention for prefill: one program for each tile of query tokens and each KV head.

The tensors' shapes are those of `MhaBackend`, and the tiles are described in `metadata.py`. The query heads
that share a KV head are rows of one GEMM, so each key is read once for all of them. Scores are in base 2. FP8
pages are converted to 16 bits as they are read, and their scales are applied to the scores and the result.

With a sliding window, a token sees only that many tokens, itself included. A program reads nothing before
the window of its first token, because those pages may belong to another request by now. In a
bidirectional layer, a token also sees the keys after it, up to its entry of `last_visible`.
"""

import triton.language as tl
from torch import Tensor

from ..fp8_quant import as_storage_type, load_widened
from ..launch import kernel, pdl_launch_dependents, pdl_wait, pdl_wait_if_first
from .metadata import LOG2_E, KernelConfig
from .shape import LayerShape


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
    last_visible: tl.tensor,
    head_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    scale: float,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the keys from `start` to `end` to an online softmax, and returns its new `state`.

    The state is the weighted sum of values, [rows, head size], and each row's maximum score and sum of
    weights. Unless `MASKED`, the range must consist of whole blocks that every query sees.
    """
    acc, row_max, row_sum = state
    if head_ptr.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # one instruction converts FP8 to float16, but not to bfloat16
    within = tl.arange(0, KEYS)
    # The padding features repeat real ones, which is harmless because the queries are zero there.
    features = tl.arange(0, SHAPE.padded_size)[None, :] % SHAPE.head_size
    # Page numbers are read one block ahead. Otherwise that read takes a stage of the loop's pipeline.
    next_pages = tl.load(
        pages_ptr + tl.maximum(tl.minimum(start + within, end - 1), oldest) // SHAPE.page_size
    )
    for block in range(start, end, KEYS):
        positions = tl.multiple_of(block, KEYS) + within
        # Past the end the last token is read again: unwritten memory could hold NaN.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        if MASKED and SHAPE.window is not None:
            read = tl.maximum(read, oldest)
        pages = next_pages.to(tl.int64)
        next_pages = tl.load(pages_ptr + tl.minimum(positions + KEYS, end - 1) // SHAPE.page_size)
        vectors = (
            head_ptr
            + (pages * SHAPE.page_stride + read % SHAPE.page_size * SHAPE.head_size)[:, None]
            + features
        )
        scores = tl.dot(queries, tl.trans(load_widened(vectors, queries.dtype)), input_precision="ieee")
        if SHAPE.softcap is not None:
            scores = cap_scores(scores, scale, SHAPE.softcap)
        if MASKED:
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, float("-inf"))
            if SHAPE.window is not None:
                inside = positions[None, :] > query_positions[:, None] - SHAPE.window
                scores = tl.where(inside, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        values = load_widened(vectors + SHAPE.page_size * SHAPE.head_size, queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        row_max = new_max
    return acc, row_max, row_sum


@kernel
def _prefill_attention(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    tiles_ptr: tl.tensor,
    last_visible_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends a tile of consecutive prefill tokens, for one KV head, to all the keys that they see.

    It writes to `out`, [tokens, heads * head size]. The `sinks` are added last.
    """
    entry, kv_head = tiles_ptr + tl.program_id(0) // SHAPE.kv_heads * 4, tl.program_id(0) % SHAPE.kv_heads
    pdl_launch_dependents(PDL)
    first, row, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if count == 0:
        pdl_wait_if_first(PDL)
        return
    members = tl.arange(0, ROWS)
    offsets, heads = members // SHAPE.group, kv_head * SHAPE.group + members % SHAPE.group
    tokens, features = (first + offsets).to(tl.int64), tl.arange(0, SHAPE.padded_size)[None, :]
    mask = (offsets < count)[:, None] & (features < SHAPE.head_size)
    own = (tokens * SHAPE.token_stride + heads * SHAPE.query_stride)[:, None] + features
    head_ptr, pages_ptr = kv_ptr + kv_head * SHAPE.head_stride, table_ptr + row * table_stride
    scale = SHAPE.scale if kv_scales_ptr is None else SHAPE.scale * tl.load(kv_scales_ptr + kv_head)
    seen_by_all, last_visible, end = start // KEYS * KEYS, start + offsets, start + count
    if last_visible_ptr is not None:
        last_visible = tl.load(last_visible_ptr + first + tl.minimum(offsets, count - 1))
        end = tl.load(last_visible_ptr + first + count - 1) + 1
    pdl_wait(PDL)
    queries = tl.load(qkv_ptr + own, mask, other=0.0)
    slots = tokens * SHAPE.group * SHAPE.kv_heads + heads
    value_scale = 1.0 if kv_scales_ptr is None else tl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head)
    SIZE: tl.constexpr = SHAPE.padded_size  # Triton 3.6 refuses the plain attribute in a tuple
    row_sum = tl.zeros((ROWS,), tl.float32)
    # The maximum is finite, since a window may hide a whole block of keys from a row.
    state = tl.zeros((ROWS, SIZE), tl.float32), row_sum - 1e30, row_sum
    inputs, oldest, first_key = (queries, start + offsets, last_visible, head_ptr, pages_ptr), 0, 0
    if SHAPE.window is not None:
        oldest = tl.maximum(start + 1 - SHAPE.window, 0)
        first_key = tl.minimum(tl.cdiv(tl.maximum(start + count - SHAPE.window, 0), KEYS) * KEYS, seen_by_all)
        state = _accumulate(
            state, *inputs, oldest // KEYS * KEYS, first_key, oldest, scale, SHAPE, KEYS, True
        )
    state = _accumulate(state, *inputs, first_key, seen_by_all, oldest, scale, SHAPE, KEYS, False)
    state = _accumulate(state, *inputs, seen_by_all, end, oldest, scale, SHAPE, KEYS, True)
    acc, final_max, row_sum = state
    if sinks_ptr is not None:  # if this overflows, the result is 0, as it should be
        row_sum += tl.exp2(tl.load(sinks_ptr + heads) * LOG2_E - final_max)
    tl.store(
        out_ptr + slots[:, None] * SHAPE.head_size + features, acc * (value_scale / row_sum)[:, None], mask
    )


def attend(
    qkv: Tensor,
    kv: Tensor,
    kv_scales: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    page_table: Tensor,
    tiles: Tensor,
    last_visible: Tensor | None,
    shape: LayerShape,
    config: KernelConfig,
) -> None:
    """Writes the attention of the step's prefill tiles to their rows of `out`."""
    _prefill_attention[(len(tiles) * shape.kv_heads,)](
        *(qkv, as_storage_type(kv), kv_scales, sinks, out, page_table, page_table.stride(0), tiles),
        *(last_visible, shape, config.block_rows, config.block_keys),
        **config.launch_options(qkv.device),
    )
