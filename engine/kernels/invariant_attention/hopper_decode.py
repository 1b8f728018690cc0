"""Deterministic MHA and GQA decode on Hopper, in Gluon. `backend.py` launches it.

A program runs one job of `jobs.py` for one KV head. The keys are the rows of each GEMM and the few queries
are its columns. The four warps divide a block's keys for the scores, and its features for the product with
the values, so that each sum runs through one warp's accumulator.

The bits equal those of `hopper_prefill.py` because Hopper's tensor cores add 16 products to the accumulator
in one step, whose result depends neither on their order, nor on which operand is on the left, nor on whether
the instruction is `mma.sync` or WGMMA. Both kernels take the same 16 products in each step.
"""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..attention.hopper_pages import RUN, block_pointers, page_numbers
from ..attention.hopper_tiles import COALESCED
from ..attention.prefill import cap_scores
from ..gluon_names import async_load, constexpr_function, function
from .hopper_prefill import like_rows
from .jobs import read_job
from .rows import describe_rows, mask_scores, store_partial, store_result
from .softmax import block_softmax, first_softmax, fold, fold_factors, load_scales

_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _MMA.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _MMA.value, 2))


@constexpr_function
def _fp8_value_layout(keys: int, size: int) -> Any:
    """Returns a layout of [keys, features] in which a thread has the MMA's keys, and adjacent features."""
    features, own = [[0, 1 << bit] for bit in range(size.bit_length() - 1)], size.bit_length() - 6
    return gl.DistributedLinearLayout(
        reg_bases=[*features[:own], [1, 0], *([1 << bit, 0] for bit in range(3, keys.bit_length() - 1))],
        lane_bases=[[2, 0], [4, 0], *features[own : own + 3]],
        warp_bases=features[own + 3 :],
        block_bases=[],
        shape=[keys, size],
    )


@function
def _reorder(x: gl.tensor, DIGITS: gl.constexpr, ORDER: gl.constexpr) -> gl.tensor:
    """Views the last axis of a matrix as four `DIGITS`, and puts them in another order. No data moves."""
    digits = gl.reshape(x, [x.shape[0], DIGITS[0], DIGITS[1], DIGITS[2], DIGITS[3]])
    return gl.reshape(
        gl.permute(digits, (0, ORDER[0] + 1, ORDER[1] + 1, ORDER[2] + 1, ORDER[3] + 1)), x.shape
    )


@function
def _multiply(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return mma_v2(left, right, gl.zeros([left.shape[0], right.shape[1]], gl.float32, _MMA))


@function
def _scores(keys: gl.shared_memory_descriptor, queries: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns a block's dot products, [queries, keys]."""
    if keys.dtype.is_fp8():  # a thread takes 4 adjacent features of each 16, in the keys and in the queries
        DIGITS: gl.constexpr = (keys.shape[1] // 16, 4, 2, 2)
        left = _reorder(keys.load(gl.DotOperandLayout(0, _MMA, 4)).to(gl.float16), DIGITS, (0, 2, 1, 3))
        right = queries.permute((1, 0)).load(gl.DotOperandLayout(1, _MMA, 4)).permute((1, 0))
        right = _reorder(right, DIGITS, (0, 2, 1, 3)).permute((1, 0))
        left, right = gl.convert_layout(left, _LEFT, True), gl.convert_layout(right, _RIGHT, True)
    else:
        left, right = keys.load(_LEFT), queries.permute((1, 0)).load(_RIGHT)
    return _multiply(left, right).permute((1, 0))


@function
def _as_result(product: gl.tensor, FP8: gl.constexpr) -> gl.tensor:
    """Views the MMA's product with the values as [queries, features], and undoes their order in FP8."""
    result = product.permute((1, 0))
    if FP8:
        result = _reorder(result, (product.shape[0] // 64, 4, 2, 8), (1, 3, 0, 2))
    return result


@function
def _weigh_values(values: gl.shared_memory_descriptor, weights: gl.tensor) -> gl.tensor:
    """Multiplies `weights`, [queries, keys], by a block's values."""
    SIZE: gl.constexpr = values.shape[1]
    if values.dtype.is_fp8():  # shared memory cannot transpose bytes, so a thread takes adjacent features
        wide = values.load(_fp8_value_layout(values.shape[0], SIZE)).to(gl.float16)
        left = gl.convert_layout(
            _reorder(wide, (4, 8, SIZE // 64, 2), (2, 0, 3, 1)).permute((1, 0)), _LEFT, True
        )
    else:
        left = values.permute((1, 0)).load(_LEFT)
    right = gl.convert_layout(weights.to(left.dtype).permute((1, 0)), _RIGHT)
    return _as_result(_multiply(left, right), values.dtype.is_fp8())


@function
def _start_copy(
    buffer: gl.shared_memory_descriptor,
    context: "tl.tuple",
    pages: gl.tensor,
    block: gl.tensor,
    PLANE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """Starts to copy a block's keys (`PLANE` 0) or values (1). Past the end it commits an empty group."""
    head_ptr, oldest, end = context
    if block * buffer.shape[0] < end:
        sources = block_pointers(head_ptr, pages, block * buffer.shape[0], oldest, end, SHAPE)
        async_load(buffer.reshape(sources[PLANE].shape), sources[PLANE], sources[2])
    async_copy.commit_group()


@function
def _invariant_decode_hopper(
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    positions_ptr: gl.tensor,
    partials: "tl.tuple",
    jobs_ptr: gl.tensor,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:
    """Runs one job for one KV head. The tensors' shapes are those of `MhaBackend`.

    `QUERIES` is the most tokens of a tile times the query heads of a KV head, as a power of two from 8.
    """
    KEYS: gl.constexpr = JOB.keys
    SIZE: gl.constexpr = SHAPE.padded_size
    STORED: gl.constexpr = kv_ptr.dtype.element_ty
    OPERAND: gl.constexpr = gl.float16 if STORED.is_fp8() else STORED
    VECTOR: gl.constexpr = 128 // STORED.primitive_bitwidth
    LANES: gl.constexpr = min(8, SIZE // VECTOR)  # these cover one row of the buffers' swizzle
    of_copies: gl.constexpr = gl.BlockedLayout([1, 1, VECTOR], [1, 32 // LANES, LANES], [4, 1, 1], [2, 1, 0])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(16 * LANES, STORED.primitive_bitwidth, 2)
    tl.extra.cuda.gdc_launch_dependents()
    job, kv_head = gl.program_id(0) // JOB.groups, gl.program_id(0) % JOB.groups
    tile, blocks, is_first, slots = read_job((jobs_ptr, positions_ptr), job, None, JOB)
    first, row, start, _, end = tile
    begin, stop, _ = blocks
    if begin == stop:
        if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
            tl.extra.cuda.gdc_wait()
        return
    pages_ptr, end = table_ptr + row * table_stride, gl.minimum(end, stop * KEYS)
    context = (
        kv_ptr + kv_head * SHAPE.head_stride,
        start * 0 if JOB.window is None else start + 1 - JOB.window,
        end,
    )
    # Keys and values have one buffer each. One is refilled while the other is in use, and an SM runs several
    # programs, so a second stage gains nothing.
    key_buffer = gl.allocate_shared_memory(STORED, [KEYS, SIZE], swizzled)
    value_buffer = gl.allocate_shared_memory(STORED, [KEYS, SIZE], swizzled)
    pages = page_numbers(pages_ptr, begin * KEYS, end, KEYS // RUN, SHAPE, of_copies)
    if (begin + 1) * KEYS > start:  # otherwise earlier steps have written all of the first block
        tl.extra.cuda.gdc_wait()
    _start_copy(key_buffer, context, pages, begin, 0, SHAPE)
    _start_copy(value_buffer, context, pages, begin, 1, SHAPE)
    scale, unit = load_scales(kv_scales_ptr, kv_head, SHAPE)
    tl.extra.cuda.gdc_wait()

    own = describe_rows(gl.arange(0, QUERIES, gl.SliceLayout(1, COALESCED)), kv_head, tile, None, JOB)
    sources = qkv_ptr + ((first + own[0]) * SHAPE.token_stride + own[1] * SHAPE.query_stride)[:, None]
    offsets = gl.arange(0, SIZE, gl.SliceLayout(0, COALESCED))[None, :]
    loaded = gl.load(sources + offsets, offsets < SHAPE.head_size, other=0.0).to(OPERAND)
    queries = gl.allocate_shared_memory(OPERAND, [QUERIES, SIZE], gl.NVMMASharedLayout(128, 16, 2), loaded)

    of_scores: gl.constexpr = gl.zeros([KEYS, QUERIES], gl.float32, _MMA).permute((1, 0)).type.layout
    score_rows = describe_rows(gl.arange(0, QUERIES, gl.SliceLayout(1, of_scores)), kv_head, tile, None, JOB)
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, of_scores))[None, :]
    acc = _as_result(gl.zeros([SIZE, QUERIES], gl.float32, _MMA), STORED.is_fp8())
    members = gl.arange(0, QUERIES, gl.SliceLayout(1, acc.type.layout))
    features = gl.arange(0, SIZE, gl.SliceLayout(0, acc.type.layout))[None, :]
    rows, targets = describe_rows(members, kv_head, tile, None, JOB), (out_ptr, partials)
    row_max, row_sum = first_softmax(
        gl.zeros_like(members, dtype=gl.float32), sinks_ptr, rows[1], is_first, unit
    )
    for block in range(begin, stop):
        pages = page_numbers(pages_ptr, (block + 1) * KEYS, end, KEYS // RUN, SHAPE, of_copies)
        async_copy.wait_group(1)
        scores = _scores(key_buffer, queries)
        _start_copy(key_buffer, context, pages, block + 1, 0, SHAPE)
        if SHAPE.softcap is not None:
            scores = cap_scores(scores, scale, SHAPE.softcap)
        scores = mask_scores(scores, keys, block, tile, score_rows, JOB)
        weights, block_max, block_sum = block_softmax(scores, scale, unit)
        async_copy.wait_group(1)
        product = _weigh_values(value_buffer, weights)
        _start_copy(value_buffer, context, pages, block + 1, 1, SHAPE)
        block_max, block_sum = like_rows(block_max, acc), like_rows(block_sum, acc)
        if is_first:
            row_max, old, new = fold_factors(row_max, block_max)
            row_sum, acc = fold(row_sum, old, block_sum, new), fold(acc, old[:, None], product, new[:, None])
        else:
            own_slots = slots[0] + block - begin, slots[1]
            store_partial((block_max, block_sum, product), features, partials, own_slots, rows, JOB)
    if is_first:
        store_result((row_max, row_sum, acc), features, targets, first, slots, rows, JOB)
