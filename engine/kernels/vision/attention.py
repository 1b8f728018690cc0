"""Attention within an image, a tile or a window: one program for each block of queries and each head.

Vision towers have heads of 64, 72, 80 or 104 features. A block of features must be a power of two, so a head
is cut into two blocks, such as 64 and 16 for 72. Padding it to 128 would take 1.6 times the arithmetic.
"""

import triton.language as tl
from torch import Tensor

from ..attention.metadata import LOG2_E
from ..launch import Tiling, kernel, power_of_two
from ..reference import vision as reference

_MIN_FEATURES = 16  # of one tensor-core instruction


@kernel
def _attend_to_block(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]",  # quoted, or Triton would evaluate it
    main_queries: tl.tensor,
    rest_queries: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    is_key: tl.tensor,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to an online softmax. The pointers are [keys, 1], each to a head's first feature.

    The state is the weighted sum of values in two blocks, and each row's maximum score and sum of weights.
    """
    main_acc, rest_acc, row_max, row_sum = state
    main = tl.arange(0, MAIN)[None, :]
    main_keys = tl.load(keys_ptr + main, main < SIZE, other=0.0)
    scores = tl.dot(main_queries, tl.trans(main_keys), input_precision="ieee")
    if REST > 0:
        rest = MAIN + tl.arange(0, REST)[None, :]
        rest_keys = tl.load(keys_ptr + rest, rest < SIZE, other=0.0)
        scores = tl.dot(rest_queries, tl.trans(rest_keys), scores, input_precision="ieee")
    if MASKED:
        scores = tl.where(is_key[None, :], scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights, alpha = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * alpha + tl.sum(weights, 1)
    weights = weights.to(main_keys.dtype)
    main_values = tl.load(values_ptr + main, main < SIZE, other=0.0)
    main_acc = tl.dot(weights, main_values, main_acc * alpha[:, None], input_precision="ieee")
    if REST > 0:
        rest_values = tl.load(values_ptr + rest, rest < SIZE, other=0.0)
        rest_acc = tl.dot(weights, rest_values, rest_acc * alpha[:, None], input_precision="ieee")
    return main_acc, rest_acc, new_max, row_sum


@kernel
def _encoder_attention(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    SCALE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attends `ROWS` queries of one sequence and one head to all of that sequence's keys."""
    first, end = tl.load(bounds_ptr + tl.program_id(2)), tl.load(bounds_ptr + tl.program_id(2) + 1)
    if first + tl.program_id(0) * ROWS >= end:
        return
    head = tl.program_id(1) * SIZE
    tokens = (first + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    queries_ptr = query_ptr + head + tl.minimum(tokens, end - 1) * QUERY_STRIDE
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST if REST > 0 else 16)[None, :]
    queries = tl.load(queries_ptr + main, main < SIZE, other=0.0)
    rest_queries = tl.load(queries_ptr + rest, rest < SIZE, other=0.0)
    row_sum = tl.zeros((ROWS,), tl.float32)
    state = (
        tl.zeros(queries.shape, tl.float32),
        tl.zeros(rest_queries.shape, tl.float32),
        row_sum - 1e30,
        row_sum,
    )
    within, whole_end = tl.arange(0, KEYS), first + (end - first) // KEYS * KEYS
    key_ptr, value_ptr = key_ptr + head, value_ptr + head
    for start in range(first, whole_end, KEYS):
        keys_ptr = key_ptr + tl.cast(start, tl.int64) * KEY_STRIDE + within[:, None] * KEY_STRIDE
        values_ptr = value_ptr + tl.cast(start, tl.int64) * VALUE_STRIDE + within[:, None] * VALUE_STRIDE
        state = _attend_to_block(
            state, queries, rest_queries, keys_ptr, values_ptr, within, SCALE, SIZE, MAIN, REST, False
        )
    if whole_end < end:  # Past the end the last key is read again, and its scores are masked.
        read = tl.minimum(whole_end + within, end - 1).to(tl.int64)[:, None]
        last_ptrs = key_ptr + read * KEY_STRIDE, value_ptr + read * VALUE_STRIDE
        is_key = whole_end + within < end
        state = _attend_to_block(
            state, queries, rest_queries, *last_ptrs, is_key, SCALE, SIZE, MAIN, REST, True
        )
    main_acc, rest_acc, _, row_sum = state
    outs_ptr = out_ptr + head + tokens * OUT_STRIDE
    tl.store(outs_ptr + main, main_acc / row_sum[:, None], (tokens < end) & (main < SIZE))
    if REST > 0:
        tl.store(outs_ptr + rest, rest_acc / row_sum[:, None], (tokens < end) & (rest < SIZE))


def _tiling(size: int, itemsize: int) -> Tiling:
    """Returns the queries (M) and keys (N) of a block. Its stages must fit any GPU's shared memory."""
    return Tiling(128, 64, size, 4, 3) if size <= 128 and itemsize == 2 else Tiling(32, 32, size, 4, 1)


def encoder_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, bounds: Tensor, max_length: int, scale: float
) -> None:
    """Implements `Kernels.encoder_attention`. PyTorch's attention takes tiles, windows and some lengths.

    Triton 3.6's ptxas (12.8) miscompiles the last, partial block of keys on Hopper for heads of 72 or 80
    features. The wgmma descriptors for the second block of features come from a uniform register that the
    code for those keys never sets. After the loop it is 0, so the wrong shared memory is read without an
    error. If the loop is skipped it is part of a pointer, and the access is illegal. So with such heads the
    kernel runs only on whole blocks of keys.
    """
    _, heads, size = query.shape
    main = max(_MIN_FEATURES, 1 << size.bit_length() - 1)
    rest = max(_MIN_FEATURES, power_of_two(size - main)) if size > main else 0
    tiling = _tiling(size, query.itemsize)
    is_miscompiled = query.itemsize == 2 and 0 < rest < main and max_length % tiling.block_n > 0
    if is_miscompiled or len(bounds) > 2 or max_length < tiling.block_n:
        reference.encoder_attention(query, key, value, out, bounds, max_length, scale)
        return
    _encoder_attention[(-(-max_length // tiling.block_m), heads, len(bounds) - 1)](
        *(query, key, value, out, bounds, scale * LOG2_E.value),
        *(query.stride(0), key.stride(0), value.stride(0), out.stride(0)),
        *(size, main, rest, tiling.block_m, tiling.block_n),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
