"""Split-KV attention on the latent for over 32 queries on Hopper, in Gluon. It replaces `latent.py`'s kernel.

With so many queries the tensor cores are the limit, not the memory, so the queries are the rows of both GEMMs
and the work is a pipeline of four warpgroups. One loads blocks of keys into two buffers, one computes a
block's scores and softmax, and two multiply the previous block's probabilities by half of its latents each.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..gluon_names import barrier, function, function_for_any_rows
from .latent_hopper import COALESCED, KEYS, ROPE, SWIZZLED, copy_rows, find_block, prefetch_block
from .paged_cache import partial_rows, read_split, rope_keys, rope_queries

GROUP = 64  # the queries of one program
_GROUP, _HALF = gl.constexpr(GROUP), gl.constexpr(256)
# WGMMA's layout for a half, after neighbouring threads swap pairs so that they store whole 32-byte sectors.
_STORED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 256],
    )
)


@function
def _load_blocks(
    work: "tl.tuple",
    ring: "tl.tuple",
    pages: "tl.tuple",
    PAGE_SIZE: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    ENTRY_SIZE: gl.constexpr,
) -> None:
    """Copies each block to a buffer once it is `empty`, and marks it `full`. The next block goes to L2."""
    splits_ptr, positions_ptr, first, last, _ = work
    latents, keys, full, empty = ring
    cache_ptr, table_ptr, table_stride = pages
    within = gl.arange(0, KEYS, gl.SliceLayout(1, COALESCED))
    features, count = gl.arange(0, _HALF, gl.SliceLayout(0, COALESCED))[None, :], 0
    for split in range(first, last):
        entry, begin, end, _position = read_split(splits_ptr, positions_ptr, split)
        pages_ptr = table_ptr + gl.load(entry + 1).to(gl.int64) * table_stride
        for block in range(begin, end, KEYS):
            entries = find_block(cache_ptr, pages_ptr, block, end, within, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
            prefetch_block(cache_ptr, pages_ptr, block + KEYS, end, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
            stage = count % 2
            mbarrier.wait(empty.index(stage), count // 2 & 1 ^ 1)
            copy_rows(rope_keys(entries, 2 * _HALF, keys.dtype), keys.index(stage))
            for half in gl.static_range(2):
                own = latents.index(2 * stage + half)
                if cache_ptr.dtype.element_ty == latents.dtype:
                    copy_rows(entries + half * _HALF, own)
                else:  # shared memory has no room for FP8 blocks too, so they are converted on the way
                    own.store(gl.load(entries + half * _HALF + features).to(latents.dtype))
            async_copy.commit_group()
            async_copy.wait_group(0)
            hopper.fence_async_shared()
            barrier()
            mbarrier.arrive(full.index(stage))
            count += 1


@function
def _score_blocks(
    work: "tl.tuple",
    ring: "tl.tuple",
    softmax: "tl.tuple",
    pointers: "tl.tuple",
    kv_scale: gl.tensor,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    NOPE: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
) -> None:
    """Computes each block's probabilities, and marks them `ready`. It also writes each split's `lse`.

    The two rows of `factors` rescale the earlier blocks' sum, and normalise the sum after this block.
    """
    splits_ptr, positions_ptr, first, last, rows = work
    latents, keys, full, empty = ring
    probs, factors, ready = softmax
    absorbed_ptr, queries_ptr, lse_ptr = pointers
    of_scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    absorbed = gl.allocate_shared_memory(latents.dtype, [2, _GROUP, _HALF], SWIZZLED)
    rotated = gl.allocate_shared_memory(keys.dtype, [1, _GROUP, ROPE], SWIZZLED)
    first_query, count = gl.program_id(0) * _GROUP, 0
    queries = first_query + gl.arange(0, _GROUP, gl.SliceLayout(1, of_scores))
    for split in range(first, last):
        entry, begin, end, position = read_split(splits_ptr, positions_ptr, split)
        token, num_queries = gl.load(entry).to(gl.int64), gl.load(entry + 4) * HEADS
        members = first_query + gl.arange(0, _GROUP, gl.SliceLayout(1, COALESCED))[:, None]
        read, newest = gl.minimum(members, num_queries - 1), gl.minimum(position + queries // HEADS, end - 1)
        for half in gl.static_range(2):
            copy_rows(absorbed_ptr + ((token * HEADS + read) * 2 + half) * _HALF, absorbed.index(half))
        copy_rows(rope_queries(queries_ptr, token, read, HEADS, NOPE, ROPE, QUERY_STRIDE), rotated.index(0))
        async_copy.commit_group()
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        row_max = gl.full([_GROUP], -1e30, gl.float32, gl.SliceLayout(1, of_scores))  # as in `latent.py`
        row_sum = gl.full([_GROUP], 1e-30, gl.float32, gl.SliceLayout(1, of_scores))
        for block in range(begin, end, KEYS):
            stage, zero = count % 2, block >> 31  # `latent_hopper.py` explains the zero
            mbarrier.wait(full.index(stage), count // 2 & 1)
            scores = gl.zeros([_GROUP, KEYS], gl.float32, of_scores)
            for half in gl.static_range(2):
                own = latents.index(2 * stage + half).permute((1, 0))
                scores = hopper.warpgroup_mma(
                    absorbed.index(zero + half), own, scores, use_acc=half > 0, is_async=True
                )
            if latents.dtype == gl.float16:  # an FP8 cache is converted to that type
                scores = hopper.warpgroup_mma_wait(0, (scores,)) * kv_scale
            scores = hopper.warpgroup_mma(
                rotated.index(zero), keys.index(stage).permute((1, 0)), scores, is_async=True
            )
            scores = hopper.warpgroup_mma_wait(0, (scores,))
            is_key = gl.arange(0, KEYS, gl.SliceLayout(0, of_scores))[None, :] <= newest[:, None] - block
            scores = gl.where(is_key, scores * SCALE, float("-inf"))
            new_max = gl.maximum(row_max, gl.max(scores, 1))
            weights, alpha = gl.exp2(scores - new_max[:, None]), gl.exp2(row_max - new_max)
            row_sum, row_max = row_sum * alpha + gl.sum(weights, 1), new_max
            mbarrier.wait(empty.index(1 - stage), (count - 1) >> 1 & 1)  # the previous block has read `probs`
            probs.store(weights.to(probs.dtype))
            factors.index(0).store(alpha)
            factors.index(1).store(kv_scale / row_sum)
            hopper.fence_async_shared()
            barrier()
            mbarrier.arrive(ready)
            count += 1
        lse = row_max + gl.log2(row_sum)
        gl.store(lse_ptr + partial_rows(entry, queries, rows, HEADS), lse, queries < num_queries)


@function
def _sum_values(
    work: "tl.tuple",
    ring: "tl.tuple",
    softmax: "tl.tuple",
    partial_ptr: gl.tensor,
    HEADS: gl.constexpr,
    half: gl.tensor,
) -> None:
    """Sums one half of the latents by their probabilities, and writes that half of each split's result."""
    splits_ptr, positions_ptr, first, last, rows = work
    latents, _, _, empty = ring
    probs, factors, ready = softmax
    of_result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])  # ptxas refuses 256
    of_rows: gl.constexpr = gl.SliceLayout(1, of_result)
    count = 0
    for split in range(first, last):
        acc, factor = (
            gl.zeros([_GROUP, _HALF], gl.float32, of_result),
            gl.zeros([_GROUP], gl.float32, of_rows),
        )
        entry, begin, end, _position = read_split(splits_ptr, positions_ptr, split)
        for _block in range(begin, end, KEYS):
            mbarrier.wait(ready, count & 1)
            acc, factor = acc * factors.index(0).load(of_rows)[:, None], factors.index(1).load(of_rows)
            own = latents.index(count % 2 * 2 + half)
            acc = hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma(probs, own, acc, is_async=True),))
            barrier()
            mbarrier.arrive(empty.index(count % 2))
            count += 1
        queries = (gl.program_id(0) * _GROUP + gl.arange(0, _GROUP, gl.SliceLayout(1, _STORED)))[:, None]
        targets = partial_ptr + (partial_rows(entry, queries, rows, HEADS) * 2 + half) * _HALF
        features = gl.arange(0, _HALF, gl.SliceLayout(0, _STORED))[None, :]
        result = gl.convert_layout((acc * factor[:, None]).to(partial_ptr.dtype.element_ty), _STORED)
        gl.store(targets + features, result, queries < gl.load(entry + 4) * HEADS)


@function_for_any_rows
def _mla_latent_attention_wide(
    absorbed_ptr: gl.tensor,
    queries_ptr: gl.tensor,
    cache_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    splits_ptr: gl.tensor,
    schedule_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    rows: int,
    kv_scale: float,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    NOPE: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    ENTRY_SIZE: gl.constexpr,
) -> None:
    """Attends 64 queries to each of a program's KV splits. The grid is (group of queries, program)."""
    operand: gl.constexpr = absorbed_ptr.dtype.element_ty
    tl.extra.cuda.gdc_launch_dependents()
    own = schedule_ptr + 1 + gl.program_id(1)
    work = splits_ptr, positions_ptr, gl.load(own), gl.load(own + 1), rows
    latents = gl.allocate_shared_memory(operand, [4, KEYS, _HALF], SWIZZLED)
    keys = gl.allocate_shared_memory(queries_ptr.dtype.element_ty, [2, KEYS, ROPE], SWIZZLED)
    probs = gl.allocate_shared_memory(operand, [_GROUP, KEYS], SWIZZLED)
    factors = gl.allocate_shared_memory(gl.float32, [2, _GROUP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, count=1)
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    ring, softmax = (latents, keys, full, empty), (probs, factors, ready)
    pointers, pages = (absorbed_ptr, queries_ptr, lse_ptr), (cache_ptr, table_ptr, table_stride)
    tl.extra.cuda.gdc_wait()
    gl.warp_specialize(
        [
            (_score_blocks, (work, ring, softmax, pointers, kv_scale, SCALE, HEADS, NOPE, QUERY_STRIDE)),
            (_sum_values, (work, ring, softmax, partial_ptr, HEADS, gl.to_tensor(0))),
            (_sum_values, (work, ring, softmax, partial_ptr, HEADS, gl.to_tensor(1))),
            (_load_blocks, (work, ring, pages, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)),
        ],
        [4, 4, 4],
        [168, 168, 88],
    )  # fmt: skip
    mbarrier.invalidate(ready)
    for stage in gl.static_range(2):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(empty.index(stage))


def attend(arguments: tuple[object, ...], queries: int, num_programs: int) -> None:
    """Launches the kernel. Its four warpgroups divide the registers of 512 threads with 128 each."""
    grid = -(-queries // GROUP), num_programs
    _mla_latent_attention_wide[grid](*arguments, launch_pdl=True, maxnreg=128)
