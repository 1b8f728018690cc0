"""Split-KV attention on the latent for up to 32 queries on Hopper, in Gluon, in place of `latent.py`.

The keys are the rows of both GEMMs and the queries are their columns. WGMMA needs 64 rows but takes as few as
8 columns, so 16 heads waste nothing. One copy of a block of latents in shared memory serves as both keys and
values. A block of 64 takes 72 KB, so an SM runs one program, with two stages.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..gluon_names import async_load, barrier, function, function_for_any_rows
from .metadata import SPLIT_KEYS
from .paged_cache import find_entries, partial_rows, read_split, rope_keys, rope_queries

MAX_QUERIES = 32  # with more, the accumulator would not fit the registers
KEYS, RANK, ROPE = gl.constexpr(SPLIT_KEYS), gl.constexpr(512), gl.constexpr(64)
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a thread copies 16 bytes at once
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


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
    """Prefetches a block of entries into L2, with one thread for each run of them that shares a page."""
    run: gl.constexpr = min(PAGE_SIZE & -PAGE_SIZE, KEYS)
    offsets = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) * run
    read = gl.minimum(block + offsets, gl.minimum(block + KEYS, end) - 1)
    entries = find_entries(cache_ptr, pages_ptr, read, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
    counts = gl.minimum(gl.minimum(end - block, KEYS) - offsets, run)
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
def copy_rows(rows: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    """Starts to copy the rows that the pointers in `rows`, [rows, 1], begin into `buffer`."""
    async_load(buffer, rows + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :])


@function
def _load_block(entries: gl.tensor, buffers: "tl.tuple", stage: gl.tensor, is_needed: gl.tensor) -> None:
    """Starts to copy a block's latents and RoPE keys to a stage. It commits a group even if that is empty."""
    latents, keys = buffers
    if is_needed:
        copy_rows(entries, latents.index(stage))
        copy_rows(rope_keys(entries, RANK, keys.dtype), keys.index(stage))
    async_copy.commit_group()


@function_for_any_rows
def _mla_latent_attention_hopper(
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
    GROUP: gl.constexpr,
) -> None:
    """Attends up to `GROUP` queries to each of a program's KV splits. The grid is (1, program).

    The tensors' shapes are those of the kernel in `latent.py`.
    """
    dtype: gl.constexpr = queries_ptr.dtype.element_ty
    operand: gl.constexpr = absorbed_ptr.dtype.element_ty  # an FP8 cache is converted to this type
    stored: gl.constexpr = cache_ptr.dtype.element_ty
    of_entries: gl.constexpr = gl.BlockedLayout([1, 128 // stored.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    of_gemms: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, GROUP, 16])
    members = gl.arange(0, GROUP, gl.SliceLayout(1, COALESCED))[:, None]
    columns = gl.arange(0, GROUP, gl.SliceLayout(0, of_gemms))
    within = gl.arange(0, KEYS, gl.SliceLayout(1, of_entries))
    tl.extra.cuda.gdc_launch_dependents()
    first, last = gl.load(schedule_ptr + 1 + gl.program_id(1)), gl.load(schedule_ptr + 2 + gl.program_id(1))
    # Sparse MLA's page table, whose pages are single tokens, is the output of an earlier kernel. And one
    # program must wait even if it has no work, because the next kernel waits only for this one.
    if PAGE_SIZE == 1 or (first == last) & (gl.program_id(1) == 0):
        tl.extra.cuda.gdc_wait()
    for split in range(first, last):
        entry, begin, end, position = read_split(splits_ptr, positions_ptr, split)
        token, num_queries = gl.load(entry).to(gl.int64), gl.load(entry + 4) * HEADS
        pages_ptr = table_ptr + gl.load(entry + 1).to(gl.int64) * table_stride
        leading: tl.tuple = ()
        for start in gl.static_range(0, 2 * KEYS, KEYS):
            leading += (
                find_block(
                    cache_ptr, pages_ptr, begin + start, end, within, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE
                ),
            )
        if split == first:  # the previous kernels may still be running
            for start in gl.static_range(0, 2 * KEYS, KEYS):
                prefetch_block(cache_ptr, pages_ptr, begin + start, end, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
        tl.extra.cuda.gdc_wait()

        absorbed = gl.allocate_shared_memory(operand, [1, GROUP, RANK], SWIZZLED)
        rotated = gl.allocate_shared_memory(dtype, [1, GROUP, ROPE], SWIZZLED)
        latents = gl.allocate_shared_memory(
            stored, [2, KEYS, RANK], gl.NVMMASharedLayout(128, stored.primitive_bitwidth, 2)
        )
        keys = gl.allocate_shared_memory(dtype, [2, KEYS, ROPE], SWIZZLED)
        probs = gl.allocate_shared_memory(operand, [1, KEYS, GROUP], gl.NVMMASharedLayout(2 * GROUP, 16, 2))
        if stored != operand:
            widened = gl.allocate_shared_memory(operand, [1, KEYS, RANK], SWIZZLED)
        read = gl.minimum(members, num_queries - 1)
        copy_rows(absorbed_ptr + (token * HEADS + read) * RANK, absorbed.index(0))
        copy_rows(rope_queries(queries_ptr, token, read, HEADS, NOPE, ROPE, QUERY_STRIDE), rotated.index(0))
        for index in gl.static_range(2):
            _load_block(leading[index], (latents, keys), gl.to_tensor(index), begin + index * KEYS < end)
        zeros = gl.zeros([KEYS, GROUP], gl.float32, of_gemms)
        acc, sums = gl.zeros([RANK, GROUP], gl.float32, of_gemms), zeros
        row_max = gl.full([GROUP], -1e30, gl.float32, gl.SliceLayout(0, of_gemms))  # as in `latent.py`
        newest = gl.minimum(position + columns // HEADS, end - 1)[None, :]
        for block in range(begin, end, KEYS):
            # The compiler cannot tell that `zero` is 0. With constant buffers it would compute all of WGMMA's
            # descriptors before the loop, and spill them.
            zero, stage, refill = block >> 31, (block - begin) // KEYS % 2, block + 2 * KEYS
            entries = find_block(
                cache_ptr, pages_ptr, refill, end, within, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE
            )
            async_copy.wait_group(1)
            if stored == operand:
                own = latents.index(stage)
            else:
                barrier()
                own = widened.index(zero)
                own.store(latents.index(stage).load(of_entries).to(operand))
            hopper.fence_async_shared()
            barrier()
            queries, rope_parts = absorbed.index(zero).permute((1, 0)), rotated.index(zero).permute((1, 0))
            nope = hopper.warpgroup_mma(own, queries, zeros, use_acc=False, is_async=True)
            rope = hopper.warpgroup_mma(keys.index(stage), rope_parts, zeros, use_acc=False, is_async=True)
            nope, rope = hopper.warpgroup_mma_wait(0, (nope, rope))
            is_key = gl.arange(0, KEYS, gl.SliceLayout(1, of_gemms))[:, None] <= newest - block
            scores = gl.where(is_key, (nope * kv_scale + rope) * SCALE, float("-inf"))
            new_max = gl.maximum(row_max, gl.max(scores, 0))
            weights, alpha = gl.exp2(scores - new_max[None, :]), gl.exp2(row_max - new_max)[None, :]
            probs.index(0).store(weights.to(operand))
            acc, sums, row_max = acc * alpha, sums * alpha + weights, new_max
            hopper.fence_async_shared()
            barrier()
            next_acc = hopper.warpgroup_mma(own.permute((1, 0)), probs.index(zero), acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, (next_acc,))
            barrier()
            _load_block(entries, (latents, keys), stage, refill < end)

        total = gl.maximum(gl.sum(sums, 0), 1e-30)
        result = gl.permute((acc * (kv_scale / total)[None, :]).to(dtype), (1, 0))
        transposed = gl.allocate_shared_memory(dtype, [GROUP, RANK], SWIZZLED, result)
        targets = partial_ptr + partial_rows(entry, members, rows, HEADS) * RANK
        features = gl.arange(0, RANK, gl.SliceLayout(0, COALESCED))[None, :]
        gl.store(targets + features, transposed.load(COALESCED), members < num_queries)
        lse = row_max + gl.log2(total)
        gl.store(lse_ptr + partial_rows(entry, columns, rows, HEADS), lse, columns < num_queries)
        barrier()  # the next split's copies may reuse the memory of `transposed`


def attend(arguments: tuple[object, ...], queries: int, num_programs: int) -> None:
    _mla_latent_attention_hopper[(1, num_programs)](
        *arguments, 16 if queries <= 16 else MAX_QUERIES, launch_pdl=True
    )
