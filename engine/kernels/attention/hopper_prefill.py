"""Paged causal attention for prefill on Hopper: a persistent, warp-specialised Gluon kernel that uses WGMMA.

`hopper_backend.py` launches it. A job is one of the `prefill_tiles` of `metadata.py` and one KV head. Its 128
rows are consecutive tokens times the query heads that share the KV head. Scores are in base 2.

One warpgroup, the producer, copies queries, keys and values into three ring buffers in shared memory, and
converts an FP8 cache to float16 on the way. Two consumer warpgroups compute 64 rows each. As in
FlashAttention 3, a consumer computes one block's softmax while the tensor cores multiply the previous block's
values. `hopper_tiles.py` has the ring buffers.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..gluon_names import function
from .hopper_pages import RUN
from .hopper_tiles import COALESCED, ROWS, acquire, new_ring, publish_tile, release, store_rows
from .metadata import LOG2_E
from .prefill import cap_scores

_CONSUMERS = gl.constexpr(2)
_kernel: Callable[..., Any] = gluon.jit(do_not_specialize=["jobs"])


@function
def _job(
    work: "tl.tuple", last_visible_ptr: gl.tensor, wave: gl.tensor, KEYS: gl.constexpr, SHAPE: gl.constexpr
) -> "tl.tuple":
    """Returns the KV head and the tile of the program's next job, its range of keys, and their blocks.

    The jobs are sorted by length. Every second wave deals them out in reverse, which evens out the load.
    Padding has no blocks.
    """
    tiles_ptr, jobs = work
    place = gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    job = wave * gl.num_programs(0) + place
    entry = tiles_ptr + gl.minimum(job, jobs - 1) // SHAPE.kv_heads * 4
    first, row, start, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), gl.load(entry + 3)
    origin = 0 if SHAPE.window is None else gl.maximum(start + 1 - SHAPE.window, 0) // RUN * RUN
    end = start + count
    if last_visible_ptr is not None:
        end = gl.load(last_visible_ptr + first + count - 1, count > 0, other=-1) + 1
    blocks = gl.where(job < jobs, gl.cdiv(end - origin, KEYS), 0)
    return job % SHAPE.kv_heads, first.to(gl.int64), row, start, count, origin, end, blocks


@function
def _produce(
    rings: "tl.tuple",
    work: "tl.tuple",
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: gl.tensor,
    last_visible_ptr: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """The producer's loop. It runs ahead into the next job while the consumers finish the current one."""
    KEYS: gl.constexpr = rings[1][0].shape[1]
    published = 0, 0
    for wave in range(gl.cdiv(work[1], gl.num_programs(0))):
        kv_head, first, row, start, count, origin, end, blocks = _job(
            work, last_visible_ptr, wave, KEYS, SHAPE
        )
        pointers = qkv_ptr, kv_ptr, table_ptr + row * table_stride
        tile = kv_head, first, start, count, origin, end, blocks
        published = publish_tile(rings, published, pointers, tile, SHAPE, _CONSUMERS)
    async_copy.commit_group()
    async_copy.wait_group(0)


@function
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    first_key: gl.tensor,
    tile: "tl.tuple",
    SHAPE: gl.constexpr,
) -> "tl.tuple":
    """Returns a block's weights, the factor for the earlier blocks, and the rows' new maxima and sums."""
    KEYS: gl.constexpr = scores.shape[1]
    start, count, positions, last_visible, scale = tile
    if SHAPE.softcap is not None:
        scores = cap_scores(scores, scale, SHAPE.softcap)
    needs_mask = first_key + KEYS > start + 1
    if SHAPE.window is not None:
        needs_mask |= first_key < start + count - SHAPE.window
    if needs_mask:
        keys = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        is_seen = keys <= (last_visible - first_key)[:, None]
        if SHAPE.window is not None:
            is_seen &= keys > (positions - first_key)[:, None] - SHAPE.window
        scores = gl.where(is_seen, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    weights, alpha = gl.exp2(scores * scale - new_max[:, None]), gl.exp2(row_max - new_max)
    return weights, alpha, new_max, row_sum * alpha + gl.sum(weights, 1)


@function
def _scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), True)[:, None]


@function
def _consume(
    rings: "tl.tuple",
    work: "tl.tuple",
    turns: gl.shared_memory_descriptor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    last_visible_ptr: gl.tensor,
    SHAPE: gl.constexpr,
    PINGPONG: gl.constexpr,
    part: gl.tensor,
) -> None:
    """A consumer's loop. It computes the rows from `part * 64` on of each of the program's jobs.

    With `PINGPONG`, the consumers take `turns` to start their GEMMs, so one's softmax hides the other's.
    """
    query_ring, key_ring, value_ring = rings
    KEYS: gl.constexpr = key_ring[0].shape[1]
    SIZE: gl.constexpr = SHAPE.padded_size
    HEADS: gl.constexpr = SHAPE.group * SHAPE.kv_heads
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    zeros = gl.zeros([ROWS, KEYS], gl.float32, score_layout)
    num_blocks, own_queries, passes = 0, part, 0
    if PINGPONG:
        mbarrier.arrive(turns.index(0), pred=part == 0)
    for wave in range(gl.cdiv(work[1], gl.num_programs(0))):
        kv_head, first, _, start, count, origin, _, blocks = _job(work, last_visible_ptr, wave, KEYS, SHAPE)
        if blocks > 0:
            members = part * ROWS + gl.arange(0, ROWS, by_row)
            scale = SHAPE.scale if kv_scales_ptr is None else SHAPE.scale * gl.load(kv_scales_ptr + kv_head)
            value_scale = 1.0 if kv_scales_ptr is None else gl.load(kv_scales_ptr + SHAPE.kv_heads + kv_head)
            if sinks_ptr is not None:
                sinks = gl.load(sinks_ptr + kv_head * SHAPE.group + members % SHAPE.group) * LOG2_E
            positions = start + members // SHAPE.group
            last_visible = positions
            if last_visible_ptr is not None:
                last_visible = gl.load(last_visible_ptr + first + gl.minimum(positions - start, count - 1))
            tile = start, count, positions, last_visible, scale
            row_sum = gl.zeros([ROWS], gl.float32, by_row)
            row_max = row_sum - 1e30  # finite, since a window may hide a whole block from a row
            queries, keys = acquire(query_ring, own_queries), acquire(key_ring, num_blocks)
            product = hopper.warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, (product,))
            release(key_ring, num_blocks)
            weights, alpha, row_max, row_sum = _softmax(scores, row_max, row_sum, origin, tile, SHAPE)
            probs = gl.convert_layout(weights.to(queries.dtype), operand, True)
            acc = gl.zeros([ROWS, SIZE], gl.float32, out_layout)
            for block in range(1, blocks):
                transposed = acquire(key_ring, num_blocks + 1).permute((1, 0))
                if PINGPONG:
                    mbarrier.wait(turns.index(part), passes & 1)
                    passes += 1
                next_scores = hopper.warpgroup_mma(queries, transposed, zeros, use_acc=False, is_async=True)
                acc = _scale_rows(acc, alpha)
                next_acc = hopper.warpgroup_mma(probs, acquire(value_ring, num_blocks), acc, is_async=True)
                if PINGPONG:
                    mbarrier.arrive(turns.index(1 - part))
                scores = hopper.warpgroup_mma_wait(1, (next_scores,))
                release(key_ring, num_blocks + 1)
                first_key = origin + block * KEYS
                weights, alpha, row_max, row_sum = _softmax(scores, row_max, row_sum, first_key, tile, SHAPE)
                # The compilers would move the wait for `next_acc` before the softmax. The opaque copy and the
                # loop inside `acquire`, which returns at once, keep the two in this order.
                row_sum = gl.inline_asm_elementwise(
                    "mov.f32 $0, $1;", "=f,f", [row_sum], gl.float32, False, 1
                )
                acquire(value_ring, num_blocks)
                acc, probs = hopper.warpgroup_mma_wait(0, (next_acc, probs))
                release(value_ring, num_blocks)
                probs = gl.convert_layout(weights.to(queries.dtype), operand, True)
                num_blocks += 1
            acc = _scale_rows(acc, alpha)
            last_acc = hopper.warpgroup_mma(probs, acquire(value_ring, num_blocks), acc, is_async=True)
            release(query_ring, own_queries)
            if sinks_ptr is not None:  # if this overflows, the result is 0, as it should be
                row_sum += gl.exp2(sinks - row_max)
            acc, probs = hopper.warpgroup_mma_wait(0, (last_acc, probs))
            release(value_ring, num_blocks)
            num_blocks, own_queries = num_blocks + 1, own_queries + _CONSUMERS
            rows = part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
            targets = out_ptr + (first * HEADS + kv_head * SHAPE.group) * SHAPE.head_size
            targets += (rows // SHAPE.group * HEADS + rows % SHAPE.group) * SHAPE.head_size
            result = _scale_rows(acc, value_scale / row_sum).to(out_ptr.dtype.element_ty)
            store_rows(result, targets, rows < count * SHAPE.group, 0, SHAPE)


@_kernel
def _hopper_prefill_attention(
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    tiles_ptr: gl.tensor,
    jobs: int,
    last_visible_ptr: gl.tensor,
    SHAPE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_STAGES: gl.constexpr,
    PINGPONG: gl.constexpr,
) -> None:
    """Attends every tile to all the keys that it sees, and writes to `out`, [tokens, heads * head size].

    `last_visible` is that of `ForwardBatch`, or None in a causal layer.
    """
    FP8: gl.constexpr = kv_ptr.dtype.element_ty.is_fp8()
    TYPE: gl.constexpr = gl.float16 if FP8 else kv_ptr.dtype.element_ty
    WRITERS: gl.constexpr = 1 if FP8 else 128  # with asynchronous copies, each thread arrives for its own
    QUERY_WRITERS: gl.constexpr = 128 if qkv_ptr.dtype == kv_ptr.dtype else 1
    # The three warpgroups share 504 registers a thread. A producer that converts FP8 needs more of them.
    REGISTERS: gl.constexpr = 208 if FP8 else 224  # of each consumer
    tl.extra.cuda.gdc_launch_dependents()
    rings = (
        new_ring(TYPE, QUERY_STAGES * _CONSUMERS, ROWS, SHAPE.padded_size, QUERY_WRITERS, 1),
        new_ring(TYPE, STAGES, KEYS, SHAPE.padded_size, WRITERS, _CONSUMERS),
        new_ring(TYPE, STAGES, KEYS, SHAPE.padded_size, WRITERS, _CONSUMERS),
    )
    turns = gl.allocate_shared_memory(gl.int64, [_CONSUMERS, 1], mbarrier.MBarrierLayout())
    for part in gl.static_range(_CONSUMERS):
        mbarrier.init(turns.index(part), count=1)
    work, first, second = (tiles_ptr, jobs), gl.to_tensor(0), gl.to_tensor(1)
    gl.warp_specialize(
        [
            (_produce, (rings, work, qkv_ptr, kv_ptr, table_ptr, table_stride, last_visible_ptr, SHAPE)),
            (
                _consume,
                (
                    rings,
                    work,
                    turns,
                    kv_scales_ptr,
                    sinks_ptr,
                    out_ptr,
                    last_visible_ptr,
                    SHAPE,
                    PINGPONG,
                    first,
                ),
            ),
            (
                _consume,
                (
                    rings,
                    work,
                    turns,
                    kv_scales_ptr,
                    sinks_ptr,
                    out_ptr,
                    last_visible_ptr,
                    SHAPE,
                    PINGPONG,
                    second,
                ),
            ),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
