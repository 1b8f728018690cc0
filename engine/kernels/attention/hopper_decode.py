"""Decode attention for Hopper, in Gluon: RoPE, the KV write, split-KV attention and the merge in one launch.

`hopper_backend.py` launches it, and describes its tables. A program has one split of one token's context and
one KV head. Each of its warps takes its own runs of 16 keys and keeps a softmax of its own, so the main
loop has no reduction across warps. The keys are the rows of each GEMM and the few query heads are its
columns.

A dot product does not depend on the order of its terms. So a thread takes its features in the order in which
they lie in memory, 16 bytes at a time, and the queries are permuted to match. FP8 then needs no
transposition, which shared memory cannot do for single bytes.

A partial softmax is a maximum score in base 2, a sum of weights, and a weighted sum of values. Outside the
main loop these are [parts, heads, 1], [parts, heads, 1] and [parts, heads, features].
"""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..fp8_quant import round_to_fp8
from ..gluon_names import async_load, barrier, constexpr_function, function
from .hopper_pages import RUN, block_pointers, indices, page_numbers
from .hopper_rope import inverse_rms, load_factors, load_pairs, rotate
from .metadata import LOG2_E
from .prefill import cap_scores


@constexpr_function
def _key_layout(warps: int, vector: int) -> Any:
    """Returns a layout that gives each thread whole vectors of the keys that it needs for `mma.sync`."""
    return gl.BlockedLayout([1, 1, vector], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@constexpr_function
def _value_layout(warps: int, size: int, vector: int) -> Any:
    """Returns the same for values, of which thread t of a quad has keys 2t, 2t + 1, 2t + 8 and 2t + 9."""
    features, lanes = [[0, 0, 1 << bit] for bit in range(size.bit_length() - 1)], vector.bit_length() - 1
    return gl.DistributedLinearLayout(
        reg_bases=[*features[:lanes], *features[lanes + 3 :], [0, 1, 0], [0, 8, 0]],
        lane_bases=[[0, 2, 0], [0, 4, 0], *features[lanes : lanes + 3]],
        warp_bases=[[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[warps, 16, size],
    )


@function
def _swap_digits(x: gl.tensor, HIGH: gl.constexpr, LOW: gl.constexpr, UNIT: gl.constexpr) -> gl.tensor:
    """Views the last axis as [any, HIGH, LOW, UNIT], and swaps the two in the middle. No data moves."""
    rest: gl.constexpr = x.shape[2] // (HIGH * LOW * UNIT)
    digits = gl.reshape(x, [x.shape[0], x.shape[1], rest, HIGH, LOW, UNIT])
    return gl.reshape(gl.permute(digits, (0, 1, 2, 4, 3, 5)), x.shape)


@function
def _empty_softmax(COLUMNS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> "tl.tuple":
    """Returns a softmax over no keys. Its maximum is finite, so that combining two gives no NaN."""
    zeros = gl.zeros([1, COLUMNS, 1], gl.float32, LAYOUT)
    return zeros - 1e30, zeros, gl.zeros([1, COLUMNS, SIZE], gl.float32, LAYOUT)


@function
def _combine(softmax: "tl.tuple", maxima: gl.tensor, sums: gl.tensor, accs: gl.tensor) -> "tl.tuple":
    """Adds partial softmaxes, which are stacked along the first axis, to `softmax`."""
    row_max, row_sum, acc = softmax
    new_max = gl.maximum(row_max, gl.max(maxima, 0, keep_dims=True))
    old, weights = gl.exp2(row_max - new_max), gl.exp2(maxima - new_max)
    row_sum = row_sum * old + gl.sum(weights * sums, 0, keep_dims=True)
    return new_max, row_sum, acc * old + gl.sum(accs * weights, 0, keep_dims=True)


@function
def _start_copies(
    buffers: "tl.tuple",
    stage: gl.tensor,
    split: "tl.tuple",
    pages: gl.tensor,
    first: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Starts to copy the keys and values of the block at position `first` into a stage."""
    head_ptr, _, oldest, _, end = split
    keys, values, mask = block_pointers(head_ptr, pages, first, oldest, end, SHAPE)
    async_load(buffers[0].index(stage), keys, mask)
    async_load(buffers[1].index(stage), values, mask)
    async_copy.commit_group()


@function
def _fill_pipeline(split: "tl.tuple", SHAPE: gl.constexpr, STAGES: gl.constexpr) -> "tl.tuple":
    """Starts the first copies, and returns the buffers and the pages of the next block.

    One stage stays empty for the loop's first copy, unless there is only one.
    """
    head_ptr, pages_ptr, _, start, end = split
    WARPS: gl.constexpr = gl.num_warps()
    STORED: gl.constexpr = head_ptr.dtype.element_ty
    VECTOR: gl.constexpr = 128 // STORED.primitive_bitwidth
    ROW: gl.constexpr = SHAPE.padded_size // VECTOR  # the vectors of 16 bytes in a key
    layout: gl.constexpr = gl.BlockedLayout([1, 1, VECTOR], [1, 32 // ROW, ROW], [WARPS, 1, 1], [2, 1, 0])
    # These swizzles let `_key_layout` and `_value_layout` read without bank conflicts.
    for_keys: gl.constexpr = gl.SwizzledSharedLayout(4 * VECTOR, 1, min(2, ROW // 4), [2, 1, 0])
    for_values: gl.constexpr = gl.SwizzledSharedLayout(2 * VECTOR, 2, min(4, ROW // 2), [2, 1, 0])
    keys = gl.allocate_shared_memory(STORED, [STAGES, WARPS, RUN, SHAPE.padded_size], for_keys)
    values = gl.allocate_shared_memory(STORED, [STAGES, WARPS, RUN, SHAPE.padded_size], for_values)
    AHEAD: gl.constexpr = max(STAGES - 1, 1)
    pages: tl.tuple = ()
    for stage in gl.static_range(AHEAD + 1):
        pages += (page_numbers(pages_ptr, start + stage * WARPS * RUN, end, WARPS, SHAPE, layout),)
    for stage in gl.static_range(AHEAD):
        _start_copies((keys, values), stage, split, pages[stage], start + stage * WARPS * RUN, SHAPE)
    return (keys, values), pages[AHEAD]


@function
def _attend_to_cache(
    queries: gl.tensor, pipeline: "tl.tuple", split: "tl.tuple", scale: gl.tensor, SHAPE: gl.constexpr
) -> "tl.tuple":
    """Runs the main loop, and returns each warp's partial softmax in the layout of `queries`."""
    buffers, pages = pipeline
    _, pages_ptr, oldest, start, end = split
    STAGES: gl.constexpr = buffers[0].shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = WARPS * RUN
    COLUMNS: gl.constexpr = queries.shape[1]
    SIZE: gl.constexpr = SHAPE.padded_size
    # One instruction converts FP8 to float16, but not to bfloat16.
    OPERAND: gl.constexpr = gl.float16 if buffers[0].dtype.is_fp8() else queries.dtype
    KEY_VECTOR: gl.constexpr = 128 // buffers[0].dtype.primitive_bitwidth
    VALUE_VECTOR: gl.constexpr = min(KEY_VECTOR, SIZE // 8)
    copy_layout: gl.constexpr = pages.type.layout
    key_layout: gl.constexpr = _key_layout(WARPS, KEY_VECTOR)
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, mma, 2)

    like_keys = gl.convert_layout(queries.to(OPERAND).reshape([COLUMNS, SIZE]), gl.SliceLayout(0, key_layout))
    by_warp = gl.broadcast(like_keys[None, :, :], indices(WARPS, 0, key_layout))[0]
    columns = gl.convert_layout(_swap_digits(by_warp, 4, KEY_VECTOR // 2, 2).permute((0, 2, 1)), right, True)
    zeros = gl.zeros([WARPS, RUN, COLUMNS], gl.float32, mma)
    row_max = gl.full([WARPS, 1, COLUMNS], -1e30, gl.float32, mma)
    sums, acc = zeros, gl.zeros([WARPS, SIZE, COLUMNS], gl.float32, mma)
    within = indices(WARPS, 0, mma) * RUN + indices(RUN, 1, mma)
    stage, free = 0, STAGES - 1
    for first in range(start, end, STEP):
        async_copy.wait_group(max(STAGES - 2, 0))
        if STAGES > 1:
            _start_copies(buffers, free, split, pages, first + (STAGES - 1) * STEP, SHAPE)
            pages = page_numbers(pages_ptr, first + STAGES * STEP, end, WARPS, SHAPE, copy_layout)
        keys = _swap_digits(buffers[0].index(stage).load(key_layout).to(OPERAND), 4, KEY_VECTOR // 2, 2)
        scores = mma_v2(gl.convert_layout(keys, left, True), columns, zeros)
        if SHAPE.softcap is not None:
            scores = cap_scores(scores, scale, SHAPE.softcap)
        inside = within < end - first
        if SHAPE.window is not None:
            inside &= within >= oldest - first
        scores = gl.where(inside, scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1, keep_dims=True) * scale)
        weights, alpha = gl.exp2(scores * scale - new_max), gl.exp2(row_max - new_max)
        sums, row_max = sums * alpha + weights, new_max
        values = buffers[1].index(stage).load(_value_layout(WARPS, SIZE, VALUE_VECTOR)).to(OPERAND)
        if STAGES == 1 and first + STEP < end:
            _start_copies(buffers, stage, split, pages, first + STEP, SHAPE)
            pages = page_numbers(pages_ptr, first + 2 * STEP, end, WARPS, SHAPE, copy_layout)
        rows = gl.convert_layout(_swap_digits(values, 8, VALUE_VECTOR, 1).permute((0, 2, 1)), left, True)
        acc = mma_v2(rows, gl.convert_layout(weights.to(OPERAND), right), acc * alpha)
        stage, free = gl.where(stage == STAGES - 1, 0, stage + 1), stage
    # The last copies only write zeros, but the conversions below reuse the buffers' memory.
    async_copy.wait_group(0)
    buffers[0]._keep_alive()
    buffers[1]._keep_alive()
    layout: gl.constexpr = queries.type.layout
    accs = gl.convert_layout(_swap_digits(acc.permute((0, 2, 1)), VALUE_VECTOR, 8, 1), layout)
    totals = gl.convert_layout(gl.sum(sums, 1, keep_dims=True).permute((0, 2, 1)), layout)
    return gl.convert_layout(row_max.permute((0, 2, 1)), layout), totals, accs


@function
def _load_key_and_value(
    key_ptr: gl.tensor, features: gl.tensor, SHAPE: gl.constexpr, ROTARY: gl.constexpr
) -> "tl.tuple":
    """Loads a token's key, with its features' partners, and its value from `qkv`."""
    value_ptr = key_ptr + SHAPE.kv_heads * SHAPE.head_size
    value = gl.load(value_ptr + features, features < SHAPE.head_size, other=0.0)
    return load_pairs(key_ptr, features, SHAPE, ROTARY), value


@function
def _as_stored(head: gl.tensor, scale: gl.tensor, STORED: gl.constexpr) -> gl.tensor:
    """Rounds a key or a value to what the KV cache holds, and returns it in float32."""
    wide = head.to(gl.float32)
    if STORED.is_fp8():
        wide = round_to_fp8(wide * gl.div_rn(1.0, scale))
    return wide


@function
def _merge_splits(
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    slots: gl.tensor,
    num_splits: gl.tensor,
    features: gl.tensor,
    mask: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    """Returns the weighted mean of a context's partial results. `slots` are its first split's heads."""
    layout: gl.constexpr = features.type.layout
    COLUMNS: gl.constexpr = slots.shape[1]
    HEADS: gl.constexpr = SHAPE.group * SHAPE.kv_heads
    AT_ONCE: gl.constexpr = min(16, 64 * 32 * gl.num_warps() // (COLUMNS * SHAPE.padded_size))  # 64 registers
    merged, splits = _empty_softmax(COLUMNS, SHAPE.padded_size, layout), indices(AT_ONCE, 0, layout)
    for done in range(0, num_splits, AT_ONCE):
        firsts, exists = slots + done * HEADS, splits < num_splits - done
        # Other SMs wrote these, so the loads bypass L1.
        lse = gl.load(lse_ptr + firsts + splits * HEADS, exists, other=float("-inf"), cache_modifier=".cg")
        sources = partial_ptr + (firsts * SHAPE.head_size + features) + splits * (HEADS * SHAPE.head_size)
        merged = _combine(merged, lse, 1.0, gl.load(sources, exists & mask, other=0.0, cache_modifier=".cg"))
    return merged[2] / merged[1]


@function
def _hopper_decode_attention(
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    splits_ptr: gl.tensor,
    previous_ptr: gl.tensor,
    arrivals_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    cos_sin_ptr: gl.tensor,
    query_norm_ptr: gl.tensor,
    key_norm_ptr: gl.tensor,
    EPS: gl.constexpr,
    VALUE_NORM: gl.constexpr,
    ROTARY: gl.constexpr,
    SHAPE: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
    MERGE: gl.constexpr,
) -> None:
    """Attends one decode token's query heads, for one KV head, to one split of its context.

    It writes to `out`, [tokens, heads * head size]. If the context has several splits, each writes to
    `partial`, float32 [splits, heads, head size], and `lse`, [splits, heads], and with `MERGE` the last one
    to finish merges them.

    `COLUMNS` is the number of query heads that share a KV head, rounded up to a power of two from 8.

    With `cos_sin`, the kernel applies RoPE itself. It then reads only earlier steps' keys from the cache, and
    so starts before the QKV projection has ended. The context's last split takes this step's keys from `qkv`,
    and stores the token's own. Without `cos_sin`, `rope.py` has done all that.
    """
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = WARPS * RUN
    SIZE: gl.constexpr = SHAPE.padded_size
    HEADS: gl.constexpr = SHAPE.group * SHAPE.kv_heads
    STORED: gl.constexpr = kv_ptr.dtype.element_ty
    layout: gl.constexpr = gl.BlockedLayout([1, 1, min(SIZE // 32, 4)], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])
    tl.extra.cuda.gdc_launch_dependents()
    own_split, kv_head = gl.program_id(0) // SHAPE.kv_heads, gl.program_id(0) % SHAPE.kv_heads
    entry = splits_ptr + own_split * 6
    token, first_split, num_splits = gl.load(entry).to(gl.int64), gl.load(entry + 1), gl.load(entry + 2)
    row, position = gl.load(entry + 3), gl.load(entry + 4)
    num_cached = position + 1 if cos_sin_ptr is None else gl.load(entry + 5)
    oldest = gl.to_tensor(0) if SHAPE.window is None else gl.maximum(position + 1 - SHAPE.window, 0)
    origin, index = oldest // RUN * RUN, own_split - first_split
    steps = gl.cdiv(gl.maximum(num_cached - origin, 1), STEP)
    if MERGE:  # the host has counted the splits for the whole context, and for programs of four warps
        num_splits = gl.minimum(num_splits, 1 if SHAPE.has_narrow_window else steps)
    if index >= num_splits:
        if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
            tl.extra.cuda.gdc_wait()
        return
    start = origin + index * steps // num_splits * STEP
    end = gl.minimum(origin + (index + 1) * steps // num_splits * STEP, num_cached)
    head_ptr, pages_ptr = kv_ptr + kv_head * SHAPE.head_stride, table_ptr + row * table_stride
    split = head_ptr, pages_ptr, oldest, start, end
    if cos_sin_ptr is None:
        tl.extra.cuda.gdc_wait()
    pipeline = _fill_pipeline(split, SHAPE, STAGES)

    members, features = indices(COLUMNS, 1, layout), indices(SIZE, 2, layout)
    heads, is_feature = (
        kv_head * SHAPE.group + gl.minimum(members, SHAPE.group - 1),
        features < SHAPE.head_size,
    )
    key_scale = 1.0 if kv_scales_ptr is None else gl.load(kv_scales_ptr + kv_head)
    value_scale = 1.0 if kv_scales_ptr is None else gl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head)
    scale, softmax = SHAPE.scale * key_scale, _empty_softmax(COLUMNS, SIZE, layout)
    if sinks_ptr is not None:
        sinks = gl.where(index == 0, gl.load(sinks_ptr + heads) * LOG2_E, float("-inf"))
        softmax = _combine(softmax, sinks, 1.0, 0.0)
    queries_ptr = qkv_ptr + token * SHAPE.token_stride + heads * SHAPE.query_stride
    if cos_sin_ptr is None:
        queries = gl.load(queries_ptr + features, is_feature, other=0.0)
    else:
        angles_ptr = cos_sin_ptr + position.to(gl.int64) * ROTARY
        query_factors = load_factors(angles_ptr, query_norm_ptr, features, SHAPE, ROTARY)
        key_factors = load_factors(angles_ptr, key_norm_ptr, features, SHAPE, ROTARY)
        page = gl.load(pages_ptr + position // SHAPE.page_size).to(gl.int64)
        slot = head_ptr + page * SHAPE.page_stride + position % SHAPE.page_size * SHAPE.head_size + features
        keys_ptr, source = qkv_ptr + SHAPE.key_offset + kv_head * SHAPE.head_size, token
        tl.extra.cuda.gdc_wait()
        query_pairs = load_pairs(queries_ptr, features, SHAPE, ROTARY)
        key_pairs, value = _load_key_and_value(keys_ptr + token * SHAPE.token_stride, features, SHAPE, ROTARY)
        queries = rotate(query_pairs, query_factors, SHAPE, EPS)
        # The last split walks back from its own token through the request's other tokens of this step.
        for back in range(
            gl.where(index == num_splits - 1, position + 1 - gl.maximum(num_cached, oldest), 0)
        ):
            if back > 0:  # only a draft token follows other tokens of its request in the same step
                source = gl.load(previous_ptr + source).to(gl.int64)
                key_factors = load_factors(angles_ptr - back * ROTARY, key_norm_ptr, features, SHAPE, ROTARY)
                key_ptr = keys_ptr + source * SHAPE.token_stride
                key_pairs, value = _load_key_and_value(key_ptr, features, SHAPE, ROTARY)
            if VALUE_NORM:
                value = (value * inverse_rms(value, SHAPE, EPS)).to(value.dtype)
            new_key = _as_stored(rotate(key_pairs, key_factors, SHAPE, EPS), key_scale, STORED)
            new_value = _as_stored(value, value_scale, STORED)
            if back == 0:
                gl.store(slot, new_key.to(STORED), is_feature)
                gl.store(slot + SHAPE.page_size * SHAPE.head_size, new_value.to(STORED), is_feature)
            score = gl.sum(queries.to(gl.float32) * new_key, 2, keep_dims=True)
            if SHAPE.softcap is not None:
                score = cap_scores(score, scale, SHAPE.softcap)
            softmax = _combine(softmax, score * scale, 1.0, new_value)

    row_max, row_sum, acc = _combine(softmax, *_attend_to_cache(queries, pipeline, split, scale, SHAPE))
    row_sum, is_head = gl.maximum(row_sum, 1e-30), members < SHAPE.group
    result, mask = acc * (value_scale / row_sum), is_head & is_feature
    if num_splits > 1:
        gl.store(partial_ptr + (own_split * HEADS + heads) * SHAPE.head_size + features, result, mask)
        gl.store(lse_ptr + own_split * HEADS + heads, row_max + gl.log2(row_sum), is_head)
        if not MERGE:
            return
        barrier()  # one thread then publishes the stores of all
        counter = arrivals_ptr + first_split * SHAPE.kv_heads + kv_head
        if gl.atomic_add(counter, 1, sem="acq_rel") < num_splits - 1:
            return
        gl.store(counter, 0)  # for the next layer
        slots = first_split * HEADS + heads
        result = _merge_splits(partial_ptr, lse_ptr, slots, num_splits, features, mask, SHAPE)
    targets = out_ptr + (token * HEADS + heads) * SHAPE.head_size + features
    gl.store(targets, result.to(out_ptr.dtype.element_ty), mask)
