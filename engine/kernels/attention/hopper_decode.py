"""Decode attention for Hopper, in Gluon: RoPE, the KV write, split-KV attention and the merge in one launch.

`hopper_backend.py` launches it, and `metadata.py` describes its tables. A program has one split of a query
group's context and one KV head. Each of its warps takes its own runs of 16 keys and keeps a softmax of its
own, so the main loop has no reduction across warps. The keys are the rows of each GEMM and the few queries
are its columns. If a speculative span has more queries than a warp's registers hold, several warps read each
run from shared memory and divide the columns.

A dot product does not depend on the order of its terms. So a thread takes its features in the order in which
they lie in memory, 16 bytes at a time, and the queries are permuted to match. FP8 then needs no
transposition, which shared memory cannot do for single bytes.

A partial softmax is a maximum score in base 2, a sum of weights, and a weighted sum of values. Outside the
main loop these are [parts, queries, 1], [parts, queries, 1] and [parts, queries, features].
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
from .rope import is_finite


@constexpr_function
def _operand_layout(warps: int, runs: int, size: int, vector: int, is_value: bool) -> Any:
    """Returns a layout that gives each thread whole vectors of the keys or values that `mma.sync` wants.

    Of values, thread t of a quad has keys 2t, 2t + 1, 2t + 8 and 2t + 9. Neighbouring warps share a run.
    """
    features, low = [[0, 0, 1 << bit] for bit in range(size.bit_length() - 1)], vector.bit_length() - 1
    if is_value:
        registers = [*features[:low], *features[low + 3 :], [0, 1, 0], [0, 8, 0]]
        lanes = [[0, 2, 0], [0, 4, 0], *features[low : low + 3]]
    else:
        registers = [*features[:low], *features[low + 2 :], [0, 8, 0]]
        lanes = [*features[low : low + 2], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    by_warp = [[(1 << bit) * runs // warps, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [runs, 16, size])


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
def _fill_pipeline(
    buffers: "tl.tuple", split: "tl.tuple", copy_end: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """Starts the first copies, which stop at position `copy_end`, and returns the pages of the next block.

    One stage stays empty for the loop's first copy, unless there is only one.
    """
    head_ptr, pages_ptr, oldest, start, end = split
    RUNS: gl.constexpr = buffers[0].shape[1]
    VECTOR: gl.constexpr = 128 // buffers[0].dtype.primitive_bitwidth
    ROW: gl.constexpr = SHAPE.padded_size // VECTOR
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, VECTOR], [1, 32 // ROW, ROW], [RUNS, gl.num_warps() // RUNS, 1], [2, 1, 0]
    )
    AHEAD: gl.constexpr = max(buffers[0].shape[0] - 1, 1)
    pages: tl.tuple = ()
    for stage in gl.static_range(AHEAD + 1):
        pages += (page_numbers(pages_ptr, start + stage * RUNS * RUN, end, RUNS, SHAPE, layout),)
    copied = head_ptr, pages_ptr, oldest, start, copy_end
    for stage in gl.static_range(AHEAD):
        _start_copies(buffers, stage, copied, pages[stage], start + stage * RUNS * RUN, SHAPE)
    return pages[AHEAD]


@function
def _allocate_stages(
    STORED: gl.constexpr, STAGES: gl.constexpr, RUNS: gl.constexpr, SIZE: gl.constexpr
) -> "tl.tuple":
    """Returns the buffers of keys and values. Their swizzles spare `_operand_layout` any bank conflict."""
    VECTOR: gl.constexpr = 128 // STORED.primitive_bitwidth
    ROW: gl.constexpr = SIZE // VECTOR  # the vectors of 16 bytes in a key
    for_keys: gl.constexpr = gl.SwizzledSharedLayout(4 * VECTOR, 1, min(2, ROW // 4), [2, 1, 0])
    for_values: gl.constexpr = gl.SwizzledSharedLayout(2 * VECTOR, 2, min(4, ROW // 2), [2, 1, 0])
    keys = gl.allocate_shared_memory(STORED, [STAGES, RUNS, RUN, SIZE], for_keys)
    return keys, gl.allocate_shared_memory(STORED, [STAGES, RUNS, RUN, SIZE], for_values)


@function
def _attend_to_cache(
    queries: gl.tensor,
    buffers: "tl.tuple",
    pages: gl.tensor,
    split: "tl.tuple",
    position: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
    TOKENS: gl.constexpr,
) -> "tl.tuple":
    """Runs the main loop, and returns a partial softmax for each run of a block, laid out as `queries`."""
    _, pages_ptr, oldest, start, end = split
    STAGES: gl.constexpr = buffers[0].shape[0]
    RUNS: gl.constexpr = buffers[0].shape[1]
    SHARING: gl.constexpr = gl.num_warps() // RUNS  # the warps that read the same run
    STEP: gl.constexpr = RUNS * RUN
    COLUMNS: gl.constexpr = queries.shape[1]
    SIZE: gl.constexpr = SHAPE.padded_size
    # One instruction converts FP8 to float16, but not to bfloat16.
    OPERAND: gl.constexpr = gl.float16 if buffers[0].dtype.is_fp8() else queries.dtype
    KEY_VECTOR: gl.constexpr = 128 // buffers[0].dtype.primitive_bitwidth
    VALUE_VECTOR: gl.constexpr = min(KEY_VECTOR, SIZE // 8)
    copy_layout: gl.constexpr = pages.type.layout
    key_layout: gl.constexpr = _operand_layout(gl.num_warps(), RUNS, SIZE, KEY_VECTOR, False)
    value_layout: gl.constexpr = _operand_layout(gl.num_warps(), RUNS, SIZE, VALUE_VECTOR, True)
    like_keys: gl.constexpr = gl.BlockedLayout([1, 1, KEY_VECTOR], [1, 8, 4], [RUNS, SHARING, 1], [2, 1, 0])
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [RUNS, 1, SHARING], [1, 16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, mma, 2)

    flat = gl.convert_layout(queries.to(OPERAND).reshape([COLUMNS, SIZE]), gl.SliceLayout(0, like_keys))
    by_run = gl.broadcast(flat[None, :, :], indices(RUNS, 0, like_keys))[0]
    columns = gl.convert_layout(_swap_digits(by_run, 4, KEY_VECTOR // 2, 2).permute((0, 2, 1)), right, True)
    zeros = gl.zeros([RUNS, RUN, COLUMNS], gl.float32, mma)
    row_max = gl.full([RUNS, 1, COLUMNS], -1e30, gl.float32, mma)
    sums, acc = zeros, gl.zeros([RUNS, SIZE, COLUMNS], gl.float32, mma)
    within = indices(RUNS, 0, mma) * RUN + indices(RUN, 1, mma)
    stage, free = 0, STAGES - 1
    for first in range(start, end, STEP):
        async_copy.wait_group(max(STAGES - 2, 0))
        if SHARING > 1:
            barrier()
        if STAGES > 1:
            _start_copies(buffers, free, split, pages, first + (STAGES - 1) * STEP, SHAPE)
            pages = page_numbers(pages_ptr, first + STAGES * STEP, end, RUNS, SHAPE, copy_layout)
        keys = _swap_digits(buffers[0].index(stage).load(key_layout).to(OPERAND), 4, KEY_VECTOR // 2, 2)
        scores = mma_v2(gl.convert_layout(keys, left, True), columns, zeros)
        if SHAPE.softcap is not None:
            scores = cap_scores(scores, scale, SHAPE.softcap)
        if TOKENS == 1:
            inside = within < end - first
            if SHAPE.window is not None:
                inside &= within >= oldest - first
        else:  # a column of padding may see keys past the end, which are zeros
            distances = position - first + (indices(COLUMNS, 2, mma) // SHAPE.group - within)
            inside = distances >= 0
            if SHAPE.window is not None:
                inside &= distances < SHAPE.window
        scores = gl.where(inside, scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1, keep_dims=True) * scale)
        weights, alpha = gl.exp2(scores * scale - new_max), gl.exp2(row_max - new_max)
        sums, row_max = sums * alpha + weights, new_max
        values = buffers[1].index(stage).load(value_layout).to(OPERAND)
        if STAGES == 1 and first + STEP < end:
            _start_copies(buffers, stage, split, pages, first + STEP, SHAPE)
            pages = page_numbers(pages_ptr, first + 2 * STEP, end, RUNS, SHAPE, copy_layout)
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
def _as_stored(head: gl.tensor, scale: gl.tensor, STORED: gl.constexpr) -> gl.tensor:
    """Rounds a key or a value to what the KV cache holds, and returns it in float32."""
    wide = head.to(gl.float32)
    if STORED.is_fp8():
        wide = round_to_fp8(wide * gl.div_rn(1.0, scale))
    return wide


@function
def _new_key_and_value(
    key_ptr: gl.tensor,
    features: gl.tensor,
    factors: "tl.tuple",
    scales: "tl.tuple",
    STORED: gl.constexpr,
    EPS: gl.constexpr,
    VALUE_NORM: gl.constexpr,
    ROTARY: gl.constexpr,
    SHAPE: gl.constexpr,
) -> "tl.tuple":
    """Loads keys and their values from `qkv`, and returns in float32 what the KV cache is to hold of them."""
    pairs = load_pairs(key_ptr, features, SHAPE, ROTARY)
    value = gl.load(key_ptr + SHAPE.kv_heads * SHAPE.head_size + features, features < SHAPE.head_size, 0.0)
    if VALUE_NORM:
        value = (value * inverse_rms(value, SHAPE, EPS)).to(value.dtype)
    key = rotate(pairs, factors, SHAPE, EPS)
    return _as_stored(key, scales[0], STORED), _as_stored(value, scales[1], STORED)


@function
def _find_slots(split: "tl.tuple", positions: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """Returns pointers to the keys at these positions in the KV cache."""
    pages = gl.load(split[1] + positions // SHAPE.page_size).to(gl.int64)
    return split[0] + pages * SHAPE.page_stride + positions % SHAPE.page_size * SHAPE.head_size


@function
def _store(slots: gl.tensor, new: "tl.tuple", mask: gl.tensor, SHAPE: gl.constexpr) -> None:
    """Writes keys and their values to the KV cache."""
    gl.store(slots, new[0].to(slots.dtype.element_ty), mask)
    gl.store(slots + SHAPE.page_size * SHAPE.head_size, new[1].to(slots.dtype.element_ty), mask)


@function
def _merge_splits(
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    slots: gl.tensor,
    num_splits: gl.tensor,
    features: gl.tensor,
    mask: gl.tensor,
    QUERIES: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    """Returns the weighted mean of a context's partial results. `slots` are its first split's queries."""
    layout: gl.constexpr = features.type.layout
    COLUMNS: gl.constexpr = slots.shape[1]
    AT_ONCE: gl.constexpr = min(16, 64 * 32 * gl.num_warps() // (COLUMNS * SHAPE.padded_size))  # 64 registers
    merged, splits = _empty_softmax(COLUMNS, SHAPE.padded_size, layout), indices(AT_ONCE, 0, layout)
    for done in range(0, num_splits, AT_ONCE):
        firsts, exists = slots + done * QUERIES, splits < num_splits - done
        # Other SMs wrote these, so the loads bypass L1.
        lse = gl.load(lse_ptr + firsts + splits * QUERIES, exists, other=float("-inf"), cache_modifier=".cg")
        sources = partial_ptr + (firsts * SHAPE.head_size + features) + splits * (QUERIES * SHAPE.head_size)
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
    positions_ptr: gl.tensor,
    arrivals_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    cos_sin_rows_ptr: gl.tensor,
    cos_sin_ptr: gl.tensor,
    query_norm_ptr: gl.tensor,
    key_norm_ptr: gl.tensor,
    EPS: gl.constexpr,
    VALUE_NORM: gl.constexpr,
    ROTARY: gl.constexpr,
    SHAPE: gl.constexpr,
    TOKENS: gl.constexpr,
    COLUMNS: gl.constexpr,
    RUNS: gl.constexpr,
    STAGES: gl.constexpr,
    MERGE: gl.constexpr,
) -> None:
    """Attends a query group of up to `TOKENS` tokens, for one KV head, to one split of its context.

    It writes to `out`, [tokens, heads * head size]. If the context has several splits, each writes to
    `partial`, float32 [splits, TOKENS * heads, head size], and `lse`, [splits, TOKENS * heads], and with
    `MERGE` the last one to finish merges them.

    `COLUMNS` is `TOKENS` times the query heads that share a KV head, rounded up to a power of two from 8. A
    block has `RUNS` runs of keys.

    With `cos_sin`, the kernel applies RoPE and writes the KV cache itself. Its first copies then read only
    earlier steps' keys, and so start before the QKV projection has ended. A single token's own key goes from
    `qkv` straight into the last split's softmax. A longer span's keys are stored by each split that needs
    them, and read back with the others. Without `cos_sin`, `rope.py` has stored the step's keys.
    """
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = RUNS * RUN
    SIZE: gl.constexpr = SHAPE.padded_size
    HEADS: gl.constexpr = SHAPE.group * SHAPE.kv_heads
    STORED: gl.constexpr = kv_ptr.dtype.element_ty
    layout: gl.constexpr = gl.BlockedLayout([1, 1, min(SIZE // 32, 4)], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])
    tl.extra.cuda.gdc_launch_dependents()
    own_split, kv_head = gl.program_id(0) // SHAPE.kv_heads, gl.program_id(0) % SHAPE.kv_heads
    entry = splits_ptr + own_split * 6
    token, first_split, num_splits = gl.load(entry).to(gl.int64), gl.load(entry + 1), gl.load(entry + 2)
    count, row = 1 if TOKENS == 1 else gl.load(entry + 3), gl.load(entry + 4)
    position, preceding = gl.load(positions_ptr + token), 0 if TOKENS == 1 else gl.load(entry + 5)
    length = position if TOKENS == 1 and cos_sin_ptr is not None else position + count  # read from the cache
    oldest = gl.to_tensor(0) if SHAPE.window is None else gl.maximum(position + 1 - SHAPE.window, 0)
    origin, index = oldest // RUN * RUN, own_split - first_split
    steps = gl.cdiv(gl.maximum(length - origin, 1), STEP)
    if MERGE:  # the host has counted the splits for the whole context, and for blocks of 64 keys
        num_splits = gl.minimum(num_splits, 1 if SHAPE.has_narrow_window else steps)
    if index >= num_splits:
        if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
            tl.extra.cuda.gdc_wait()
        return
    start = origin + index * steps // num_splits * STEP
    end = gl.minimum(origin + (index + 1) * steps // num_splits * STEP, length)
    split = kv_ptr + kv_head * SHAPE.head_stride, table_ptr + row * table_stride, oldest, start, end
    if cos_sin_ptr is None:
        tl.extra.cuda.gdc_wait()
    stored_end = end if TOKENS == 1 or cos_sin_ptr is None else gl.minimum(end, position - preceding)
    buffers = _allocate_stages(STORED, STAGES, RUNS, SIZE)
    pages = _fill_pipeline(buffers, split, stored_end, SHAPE)

    members, features = indices(COLUMNS, 1, layout), indices(SIZE, 2, layout)
    is_query, is_feature = members < count * SHAPE.group, features < SHAPE.head_size
    members = gl.minimum(members, count * SHAPE.group - 1)
    tokens = 0 if TOKENS == 1 else members // SHAPE.group  # of each column, counted from `token`
    heads = kv_head * SHAPE.group + members - tokens * SHAPE.group
    key_scale = 1.0 if kv_scales_ptr is None else gl.load(kv_scales_ptr + kv_head)
    value_scale = 1.0 if kv_scales_ptr is None else gl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head)
    scale, softmax = SHAPE.scale * key_scale, _empty_softmax(COLUMNS, SIZE, layout)
    if sinks_ptr is not None:
        sinks = gl.where(index == 0, gl.load(sinks_ptr + heads) * LOG2_E, float("-inf"))
        softmax = _combine(softmax, sinks, 1.0, 0.0)
    queries_ptr = qkv_ptr + (token + tokens) * SHAPE.token_stride + heads * SHAPE.query_stride
    if cos_sin_ptr is None:
        queries = gl.load(queries_ptr + features, is_feature, other=0.0)
    else:
        angles_ptr = cos_sin_ptr + gl.load(cos_sin_rows_ptr + token + tokens).to(gl.int64) * ROTARY
        query_factors = load_factors(angles_ptr, query_norm_ptr, features, SHAPE, ROTARY)
        keys_ptr = qkv_ptr + token * SHAPE.token_stride + SHAPE.key_offset + kv_head * SHAPE.head_size
        scales = key_scale, value_scale
        if TOKENS == 1:
            factors = load_factors(angles_ptr, key_norm_ptr, features, SHAPE, ROTARY)
            slot = _find_slots(split, position, SHAPE) + features
            tl.extra.cuda.gdc_wait()
            query_pairs = load_pairs(queries_ptr, features, SHAPE, ROTARY)
            new = _new_key_and_value(
                keys_ptr, features, factors, scales, STORED, EPS, VALUE_NORM, ROTARY, SHAPE
            )
            queries = rotate(query_pairs, query_factors, SHAPE, EPS)
            if index == num_splits - 1:
                _store(slot, new, is_feature, SHAPE)
                score = gl.sum(queries.to(gl.float32) * new[0], 2, keep_dims=True)
                if SHAPE.softcap is not None:
                    score = cap_scores(score, scale, SHAPE.softcap)
                softmax = _combine(softmax, score * scale, 1.0, new[1])
        else:
            for first in range(-preceding, gl.where(end > stored_end, count, -preceding), WARPS):
                own = gl.minimum(first + indices(WARPS, 1, layout), count - 1)  # each warp has one token
                own_angles_ptr = cos_sin_ptr + gl.load(cos_sin_rows_ptr + token + own).to(gl.int64) * ROTARY
                factors = load_factors(own_angles_ptr, key_norm_ptr, features, SHAPE, ROTARY)
                slots, own_ptr = (
                    _find_slots(split, position + own, SHAPE),
                    keys_ptr + own * SHAPE.token_stride,
                )
                tl.extra.cuda.gdc_wait()
                new = _new_key_and_value(
                    own_ptr, features, factors, scales, STORED, EPS, VALUE_NORM, ROTARY, SHAPE
                )
                is_valid = is_finite(new[1])  # see `_move_nan_to_keys` in `rope.py`
                new = gl.where(is_valid, new[0], float("nan")), gl.where(is_valid, new[1], 0.0)
                _store(slots + features, new, is_feature, SHAPE)
            tl.extra.cuda.gdc_wait()
            query_pairs = load_pairs(queries_ptr, features, SHAPE, ROTARY)
            barrier()  # all threads can now read the new keys
            if stored_end < gl.minimum(end, start + max(STAGES - 1, 1) * STEP):  # the first copies lack some
                async_copy.wait_group(0)
                barrier()
                _fill_pipeline(buffers, split, end, SHAPE)
            queries = rotate(query_pairs, query_factors, SHAPE, EPS)

    parts = _attend_to_cache(queries, buffers, pages, split, position, scale, SHAPE, TOKENS)
    row_max, row_sum, acc = _combine(softmax, *parts)
    row_sum, places = gl.maximum(row_sum, 1e-30), tokens * HEADS + heads
    result, mask = acc * (value_scale / row_sum), is_query & is_feature
    if num_splits > 1:
        own_slots = own_split * (TOKENS * HEADS) + places
        gl.store(partial_ptr + own_slots * SHAPE.head_size + features, result, mask)
        gl.store(lse_ptr + own_slots, row_max + gl.log2(row_sum), is_query)
        if not MERGE:
            return
        barrier()  # one thread then publishes the stores of all
        counter = arrivals_ptr + first_split * SHAPE.kv_heads + kv_head
        if gl.atomic_add(counter, 1, sem="acq_rel") < num_splits - 1:
            return
        gl.store(counter, 0)  # for the next layer
        first_slots = first_split * (TOKENS * HEADS) + places
        result = _merge_splits(
            partial_ptr, lse_ptr, first_slots, num_splits, features, mask, TOKENS * HEADS, SHAPE
        )
    targets = out_ptr + (token * HEADS + places) * SHAPE.head_size + features
    gl.store(targets, result.to(out_ptr.dtype.element_ty), mask)
