"""Split-KV attention on the latent for Hopper, in Gluon. It has the arguments of the kernel in `latent.py`.

The keys are the rows of both GEMMs and the heads are their columns. WGMMA needs 64 rows but takes as few as 8
columns, so 16 heads waste nothing. One copy of a block of latents in shared memory serves as both keys and
values. Such a block takes 72 KB, which leaves no room for a deep pipeline, so the next block is prefetched
into L2 instead.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..gluon_names import async_load, barrier, function
from .paged_cache import find_entries, rope_keys


@function
def prefetch_block(
    cache_ptr: gl.tensor,
    pages_ptr: gl.tensor,
    block: gl.tensor,
    end: gl.tensor,
    PAGE_SIZE: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    ENTRY_SIZE: gl.constexpr,
) -> None:
    """Prefetches 64 entries into L2, with one thread for each run of them that shares a page."""
    run: gl.constexpr = min(PAGE_SIZE & -PAGE_SIZE, 64)
    offsets = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) * run
    read = gl.minimum(block + offsets, gl.minimum(block + 64, end) - 1)
    entries = find_entries(cache_ptr, pages_ptr, read, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
    counts = gl.minimum(gl.minimum(end - block, 64) - offsets, run)
    sizes = counts * (ENTRY_SIZE * cache_ptr.dtype.element_ty.primitive_bitwidth // 8)
    code: gl.constexpr = (
        "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}"
    )
    gl.inline_asm_elementwise(code, "=r,l,r", [entries, sizes], gl.int32, False, 1)


@function
def find_block(
    cache_ptr: gl.tensor,
    pages_ptr: gl.tensor,
    block: gl.tensor,
    end: gl.tensor,
    within: gl.tensor,
    PAGE_SIZE: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    ENTRY_SIZE: gl.constexpr,
) -> gl.tensor:
    """Returns pointers to a block's entries, [keys, 1]. The last repeats, as unwritten memory may be NaN."""
    read = gl.minimum(block + within, end - 1)
    return find_entries(cache_ptr, pages_ptr, read, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)[:, None]


@function
def load_latents(rows: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    """Starts to copy the `rows` that these pointers begin into `buffer`. FP8 is converted on the way."""
    sources = rows + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :]
    if rows.dtype.element_ty.primitive_bitwidth == 8:
        buffer.store(gl.load(sources).to(gl.float16))
    else:
        async_load(buffer, sources)


@function
def _load_block(
    entries: gl.tensor, latents: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor
) -> None:
    """Starts to copy a block's RoPE keys and latents to shared memory."""
    RANK: gl.constexpr = latents.shape[1]
    rotary = gl.arange(0, keys.shape[1], gl.SliceLayout(0, entries.type.layout))[None, :]
    async_load(keys, rope_keys(entries, RANK, keys.dtype) + rotary)
    load_latents(entries, latents)


@function
def _mla_latent_attention_hopper(
    absorbed_ptr: gl.tensor,
    queries_ptr: gl.tensor,
    cache_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    splits_ptr: gl.tensor,
    schedule_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    kv_scale: float,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    NOPE: gl.constexpr,
    RANK: gl.constexpr,
    ROPE: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    ENTRY_SIZE: gl.constexpr,
    GROUP: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    AHEAD: gl.constexpr = 0,
) -> None:
    """Attends a group of heads to each of a program's KV splits. The grid is (group, program).

    With one of `STAGES`, two programs share an SM, and one loads while the other computes.
    """
    warps: gl.constexpr = gl.num_warps()
    dtype: gl.constexpr = queries_ptr.dtype.element_ty
    wide: gl.constexpr = absorbed_ptr.dtype.element_ty
    copied: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])
    of_scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, GROUP * 4 // warps, 16])
    of_result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, GROUP, 16])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    heads = (gl.program_id(0) * GROUP + gl.arange(0, GROUP, gl.SliceLayout(1, copied)))[:, None]
    features = gl.arange(0, RANK, gl.SliceLayout(0, copied))[None, :]
    within = gl.arange(0, KEYS, gl.SliceLayout(1, copied))
    tl.extra.cuda.gdc_launch_dependents()
    first, last = gl.load(schedule_ptr + 1 + gl.program_id(1)), gl.load(schedule_ptr + 2 + gl.program_id(1))
    if (first == last) & (gl.program_id(1) == 0):
        tl.extra.cuda.gdc_wait()  # the next kernel waits only for this one
    for split in range(first, last):
        entry = splits_ptr + split * 4
        token, begin, end = gl.load(entry).to(gl.int64), gl.load(entry + 2), gl.load(entry + 3)
        pages_ptr = table_ptr + gl.load(entry + 1).to(gl.int64) * table_stride
        leading: tl.tuple = ()
        for stage in gl.static_range(STAGES):
            leading += (
                find_block(cache_ptr, pages_ptr, begin + stage * KEYS, end, within, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE),
            )
        if split == first:
            for stage in gl.static_range(STAGES):
                prefetch_block(cache_ptr, pages_ptr, begin + stage * KEYS, end, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
        tl.extra.cuda.gdc_wait()

        absorbed = gl.allocate_shared_memory(wide, [1, GROUP, RANK], swizzled)
        rotated = gl.allocate_shared_memory(dtype, [1, GROUP, ROPE], swizzled)
        latents = gl.allocate_shared_memory(wide, [STAGES, KEYS, RANK], swizzled)
        keys = gl.allocate_shared_memory(dtype, [STAGES, KEYS, ROPE], swizzled)
        probs = gl.allocate_shared_memory(wide, [1, KEYS, GROUP], gl.NVMMASharedLayout(2 * GROUP, 16, 2))
        read = gl.minimum(heads, HEADS - 1)
        async_load(absorbed.index(0), absorbed_ptr + (token * HEADS + read) * RANK + features)
        rotary = NOPE + gl.arange(0, ROPE, gl.SliceLayout(0, copied))[None, :]
        async_load(rotated.index(0), queries_ptr + token * QUERY_STRIDE + read * (NOPE + ROPE) + rotary)
        for stage in gl.static_range(STAGES):
            if begin + stage * KEYS < end:
                _load_block(leading[stage], latents.index(stage), keys.index(stage))
            async_copy.commit_group()
        zeros = gl.zeros([KEYS, GROUP], gl.float32, of_scores)
        acc, sums = gl.zeros([RANK, GROUP], gl.float32, of_result), zeros
        top = gl.full([GROUP], float("-inf"), gl.float32, gl.SliceLayout(0, of_scores))
        for block in range(begin, end, KEYS):
            # The compiler cannot tell that this is 0. With constant buffers it would compute all of WGMMA's
            # descriptors before the loop, and spill them.
            zero = block >> 31
            current, following = zero + (block - begin) // KEYS % STAGES, block + STAGES * KEYS
            entries = find_block(cache_ptr, pages_ptr, following, end, within, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
            if AHEAD:
                prefetch_block(cache_ptr, pages_ptr, following, end, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
            async_copy.wait_group(STAGES - 1)
            hopper.fence_async_shared()
            barrier()
            own = latents.index(current)
            plain = hopper.warpgroup_mma(
                own, absorbed.index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            rope = hopper.warpgroup_mma(
                keys.index(current), rotated.index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            plain, rope = hopper.warpgroup_mma_wait(0, (plain, rope))
            is_key = gl.arange(0, KEYS, gl.SliceLayout(1, of_scores))[:, None] < end - block
            scores = gl.where(is_key, (plain * kv_scale + rope) * SCALE, float("-inf"))
            new_top = gl.maximum(top, gl.max(scores, 0))
            weights, alpha = gl.exp2(scores - new_top[None, :]), gl.exp2(top - new_top)
            probs.index(0).store(weights.to(wide))
            sums, top = sums * alpha[None, :] + weights, new_top
            acc *= gl.convert_layout(alpha, gl.SliceLayout(0, of_result))[None, :]
            hopper.fence_async_shared()
            barrier()
            acc = hopper.warpgroup_mma_wait(
                0, (hopper.warpgroup_mma(own.permute((1, 0)), probs.index(zero), acc, is_async=True),)
            )
            if following < end:
                barrier()
                _load_block(entries, latents.index(current), keys.index(current))
            async_copy.commit_group()

        total = gl.sum(sums, 0)
        acc *= gl.convert_layout(kv_scale / total, gl.SliceLayout(0, of_result))[None, :]
        barrier()  # `transposed` may reuse the memory that a slower warp's last GEMM still reads
        transposed = gl.allocate_shared_memory(
            dtype, [GROUP, RANK], swizzled, gl.permute(acc.to(dtype), (1, 0))
        )
        result = transposed.load(copied)
        gl.store(partial_ptr + (split * HEADS + heads).to(gl.int64) * RANK + features, result, heads < HEADS)
        columns = gl.program_id(0) * GROUP + gl.arange(0, GROUP, gl.SliceLayout(0, of_scores))
        gl.store(lse_ptr + split * HEADS + columns, top + gl.log2(total), columns < HEADS)
        barrier()  # the next split's copies may reuse the memory of `transposed`
