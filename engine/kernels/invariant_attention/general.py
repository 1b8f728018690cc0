"""Deterministic attention in plain Triton: one kernel for MHA and GQA, and one for MLA.

They serve every GPU and head shape that the Hopper kernels do not, and float32. Prefill and decode launch the
same compiled kernel, with one program for each job of `jobs.py` and each group of query heads.
"""

import triton.language as tl

from ..attention.prefill import cap_scores
from ..fp8_quant import load_widened
from ..launch import kernel, pdl_launch_and_wait
from ..mla.paged_cache import find_entries, rope_keys
from .jobs import read_job
from .rows import describe_rows, mask_scores, store_result
from .softmax import block_softmax, first_softmax, fold, fold_factors, load_scales


@kernel
def _add_block(
    state: "tl.tuple", scores: tl.tensor, values: tl.tensor, scale: tl.tensor, unit: tl.tensor
) -> "tl.tuple":
    """Folds a block into the running softmax, which is a maximum, a sum and a weighted sum of values."""
    row_max, row_sum, acc = state
    weights, block_max, block_sum = block_softmax(scores, scale, unit)
    product = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    row_max, old, new = fold_factors(row_max, block_max)
    return row_max, fold(row_sum, old, block_sum, new), fold(acc, old[:, None], product, new[:, None])


@kernel
def _invariant_attention(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    positions_ptr: tl.tensor,
    last_visible_ptr: tl.tensor,
    partials: "tl.tuple",
    jobs_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    JOB: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Runs one job for one KV head. The tensors' shapes are those of `MhaBackend`."""
    SIZE: tl.constexpr = SHAPE.padded_size
    job, kv_head = tl.program_id(0) // JOB.groups, tl.program_id(0) % JOB.groups
    tile, blocks, is_first, slots = read_job((jobs_ptr, positions_ptr), job, last_visible_ptr, JOB)
    first, row, start, _, end = tile
    begin, stop, run = blocks
    pdl_launch_and_wait(PDL)
    if begin == stop:
        return
    rows = describe_rows(tl.arange(0, ROWS), kv_head, tile, last_visible_ptr, JOB)
    features, keys = tl.arange(0, SIZE)[None, :], tl.arange(0, JOB.keys)
    sources = qkv_ptr + ((first + rows[0]) * SHAPE.token_stride + rows[1] * SHAPE.query_stride)[:, None]
    queries = tl.load(sources + features, features < SHAPE.head_size, 0.0)
    if kv_scales_ptr is not None and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # one instruction converts FP8 to float16, but not to bfloat16
    scale, unit = load_scales(kv_scales_ptr, kv_head, SHAPE)
    head_ptr, pages_ptr = kv_ptr + kv_head * SHAPE.head_stride, table_ptr + row * table_stride
    oldest = 0 if JOB.window is None else start + 1 - JOB.window
    for leading in range(begin, stop, run):
        row_max, row_sum = first_softmax(tl.zeros((ROWS,), tl.float32), sinks_ptr, rows[1], is_first, unit)
        state = row_max, row_sum, tl.zeros((ROWS, SIZE), tl.float32)
        for block in range(leading, leading + run):
            # A masked key repeats a real one, since other memory could hold NaN. So do the padding features.
            read = tl.maximum(tl.minimum(block * JOB.keys + keys, end - 1), oldest)
            entries = find_entries(
                head_ptr, pages_ptr, read, SHAPE.page_size, SHAPE.page_stride, SHAPE.head_size
            )
            vectors = entries[:, None] + features % SHAPE.head_size
            scores = tl.dot(queries, tl.trans(load_widened(vectors, queries.dtype)), input_precision="ieee")
            if SHAPE.softcap is not None:
                scores = cap_scores(scores, scale, SHAPE.softcap)
            values = load_widened(vectors + SHAPE.page_size * SHAPE.head_size, queries.dtype)
            scores = mask_scores(scores, keys[None, :], block, tile, rows, JOB)
            state = _add_block(state, scores, values, scale, unit)
        own_slots = slots[0] + leading - begin, slots[1]
        store_result(state, features, (out_ptr, partials), first, own_slots, rows, JOB)


@kernel
def _invariant_mla(
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    positions_ptr: tl.tensor,
    partials: "tl.tuple",
    kv_scale: float,
    jobs_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    JOB: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Runs one job for one group of heads, on the latent.

    `absorbed` and `out` are [tokens, heads, rank], and may share their memory. `queries` supplies the RoPE
    part, and `SHAPE` is a `LatentShape`.
    """
    RANK: tl.constexpr = JOB.head_size
    job, group = tl.program_id(0) // JOB.groups, tl.program_id(0) % JOB.groups
    tile, blocks, is_first, slots = read_job((jobs_ptr, positions_ptr), job, None, JOB)
    first, row, _, _, end = tile
    begin, stop, run = blocks
    pdl_launch_and_wait(PDL)
    if begin == stop:
        return
    rows = describe_rows(tl.arange(0, ROWS), group, tile, None, JOB)
    tokens, heads, keys = first + rows[0], rows[1], tl.arange(0, JOB.keys)
    features, rotary = tl.arange(0, RANK)[None, :], tl.arange(0, SHAPE.rope_size)[None, :]
    absorbed = tl.load(absorbed_ptr + (tokens * JOB.heads + heads)[:, None] * RANK + features)
    own = tokens * SHAPE.token_stride + heads * (SHAPE.nope_size + SHAPE.rope_size) + SHAPE.nope_size
    rotated, unit = tl.load(queries_ptr + own[:, None] + rotary), tl.div_rn(1.0, kv_scale)
    pages_ptr = table_ptr + row * table_stride
    for leading in range(begin, stop, run):
        row_max, row_sum = first_softmax(tl.zeros((ROWS,), tl.float32), None, heads, is_first, unit)
        state = row_max, row_sum, tl.zeros((ROWS, RANK), tl.float32)
        for block in range(leading, leading + run):
            read = tl.minimum(block * JOB.keys + keys, end - 1)  # unwritten memory could hold NaN
            entries = find_entries(
                cache_ptr, pages_ptr, read, SHAPE.page_size, SHAPE.page_stride, SHAPE.entry_size
            )
            latents = load_widened(entries[:, None] + features, absorbed.dtype)
            rope = tl.load(rope_keys(entries[:, None], RANK, rotated.dtype) + rotary)
            scores = tl.dot(absorbed, tl.trans(latents), input_precision="ieee") * kv_scale
            scores = tl.dot(rotated, tl.trans(rope), scores, input_precision="ieee")
            scores = mask_scores(scores, keys[None, :], block, tile, rows, JOB)
            state = _add_block(state, scores, latents, SHAPE.scale, unit)
        own_slots = slots[0] + leading - begin, slots[1]
        store_result(state, features, (out_ptr, partials), first, own_slots, rows, JOB)
