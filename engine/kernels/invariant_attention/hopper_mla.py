"""Deterministic MLA on Hopper: a persistent, warp-specialised Gluon kernel that attends on the latent.

`mla_backend.py` launches it for prefill and for decode. Its 64 rows are tokens times a group of heads.
A warpgroup's registers cannot hold 512 features of 64 rows, so two consumers each compute all the scores and
one half of the features. The queries and two blocks of 64 keys fill the shared memory.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..attention.hopper_tiles import COALESCED, ROWS, acquire, new_ring, publish, release
from ..gluon_names import function, function_for_any_rows
from ..mla.paged_cache import find_entries, rope_keys
from .hopper_prefill import count_waves, fold_values, index_scores, next_job, zero_sums
from .rows import describe_rows, mask_scores, store_result
from .softmax import block_softmax, first_softmax, fold, fold_factors

_HALF, _ROPE = gl.constexpr(256), gl.constexpr(64)


@function
def _produce(
    rings: "tl.tuple", work: "tl.tuple", pointers: "tl.tuple", SHAPE: gl.constexpr, JOB: gl.constexpr
) -> None:
    """The producer's loop. It converts the latents of an FP8 cache to float16 on the way."""
    absorbed_ring, rotated_ring, latent_ring, key_ring = rings
    absorbed_ptr, queries_ptr, cache_ptr, table_ptr, table_stride = pointers
    members = gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
    features = gl.arange(0, _HALF, gl.SliceLayout(0, COALESCED))[None, :]
    rotary = gl.arange(0, _ROPE, gl.SliceLayout(0, COALESCED))[None, :]
    num_jobs, num_blocks = 0, 0
    tl.extra.cuda.gdc_wait()
    for wave in range(count_waves(work, JOB)):
        group, tile, blocks, _, _ = next_job(work, wave, None, JOB)
        first, row, _, _, end = tile
        begin, stop, _ = blocks
        pages_ptr = table_ptr + row * table_stride
        for block in range(begin, stop):
            read = gl.minimum(block * JOB.keys + members, end - 1)  # unwritten memory could hold NaN
            entries = find_entries(
                cache_ptr, pages_ptr, read, SHAPE.page_size, SHAPE.page_stride, SHAPE.entry_size
            )
            for half in gl.static_range(2):
                latents = entries + half * _HALF + features
                if cache_ptr.dtype.element_ty.is_fp8():
                    latents = gl.load(latents)
                publish(latent_ring, 2 * num_blocks + half, latents, None)
            publish(key_ring, num_blocks, rope_keys(entries, 2 * _HALF, key_ring[0].dtype) + rotary, None)
            num_blocks += 1
            if block == begin:  # the queries have one stage, so the first block need not wait for them
                offsets, heads, exists, _last = describe_rows(members, group, tile, None, JOB)
                absorbed = absorbed_ptr + ((first + offsets) * JOB.heads + heads) * (2 * _HALF) + features
                for half in gl.static_range(2):
                    publish(absorbed_ring, 2 * num_jobs + half, absorbed + half * _HALF, exists)
                own = (first + offsets) * SHAPE.token_stride + heads * (SHAPE.nope_size + _ROPE)
                publish(rotated_ring, num_jobs, queries_ptr + own + SHAPE.nope_size + rotary, exists)
                num_jobs += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@function
def _scores(
    rings: "tl.tuple", job: gl.tensor, block: gl.tensor, zeros: gl.tensor, kv_scale: gl.tensor
) -> gl.tensor:
    """Returns the scores of the program's block number `block`, and releases its RoPE keys."""
    absorbed_ring, rotated_ring, latent_ring, key_ring = rings
    zero = block >> 31  # `mla/latent_hopper.py` explains the zero
    low, high = acquire(latent_ring, 2 * block), acquire(latent_ring, 2 * block + 1)
    keys, rotated = acquire(key_ring, block).permute((1, 0)), acquire(rotated_ring, job + zero)
    scores = hopper.warpgroup_mma(
        absorbed_ring[0].index(zero), low.permute((1, 0)), zeros, use_acc=False, is_async=True
    )
    scores = hopper.warpgroup_mma(
        absorbed_ring[0].index(zero + 1), high.permute((1, 0)), scores, is_async=True
    )
    if low.dtype == gl.float16:  # an FP8 cache is converted to that type
        scores = hopper.warpgroup_mma_wait(0, (scores,)) * kv_scale
    scores = hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma(rotated, keys, scores, is_async=True),))
    release(key_ring, block)
    return scores


@function
def _store_half(
    softmax: "tl.tuple",
    half: gl.tensor,
    targets: "tl.tuple",
    first: gl.tensor,
    slots: "tl.tuple",
    rows: "tl.tuple",
    JOB: gl.constexpr,
) -> None:
    """Stores each piece of a consumer's result. Both consumers store the same maxima and sums."""
    row_max, row_sum, accs = softmax
    WIDTH: gl.constexpr = accs[0].shape[1]
    features = gl.arange(0, WIDTH, gl.SliceLayout(0, accs[0].type.layout))[None, :]
    own = targets[0] + half * _HALF, (targets[1][0] + half * _HALF, targets[1][1], targets[1][2])
    for index in gl.static_range(len(accs)):
        store_result((row_max, row_sum, accs[index]), features + index * WIDTH, own, first, slots, rows, JOB)


@function
def _consume(
    rings: "tl.tuple",
    work: "tl.tuple",
    targets: "tl.tuple",
    kv_scale: gl.tensor,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
    half: gl.tensor,
) -> None:
    """A consumer's loop. It computes one half of the features of each of the program's jobs."""
    absorbed_ring, rotated_ring, latent_ring, _ = rings
    members, keys, zeros = index_scores(JOB.keys)
    num_jobs, num_blocks, unit = 0, 0, gl.div_rn(1.0, kv_scale)
    for wave in range(count_waves(work, JOB)):
        group, tile, blocks, is_first, slots = next_job(work, wave, None, JOB)
        begin, stop, run = blocks
        if begin < stop:
            rows = describe_rows(members, group, tile, None, JOB)
            for index in gl.static_range(2):
                acquire(absorbed_ring, 2 * num_jobs + index)
            for leading in range(begin, stop, run):
                row_max, row_sum = first_softmax(
                    gl.zeros_like(members, dtype=gl.float32), None, rows[1], is_first, unit
                )
                accs = zero_sums(_HALF)
                for block in range(leading, leading + run):
                    scores = _scores(rings, num_jobs, num_blocks, zeros, kv_scale)
                    release(latent_ring, 2 * num_blocks + 1 - half)
                    if block == stop - 1:
                        release(absorbed_ring, 0)
                        release(absorbed_ring, 1)
                        release(rotated_ring, 0)
                    scores = mask_scores(scores, keys, block, tile, rows, JOB)
                    weights, block_max, block_sum = block_softmax(scores, SHAPE.scale, unit)
                    row_max, old, new = fold_factors(row_max, block_max)
                    row_sum = fold(row_sum, old, block_sum, new)
                    accs = fold_values(
                        accs, weights, latent_ring[0].index(num_blocks % 2 * 2 + half), old, new
                    )
                    release(latent_ring, 2 * num_blocks + half)
                    num_blocks += 1
                own_slots = slots[0] + leading - begin, slots[1]
                _store_half((row_max, row_sum, accs), half, targets, tile[0], own_slots, rows, JOB)
            num_jobs += 1


@function_for_any_rows
def _invariant_mla_hopper(
    absorbed_ptr: gl.tensor,
    queries_ptr: gl.tensor,
    cache_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    positions_ptr: gl.tensor,
    partials: "tl.tuple",
    kv_scale: float,
    jobs_ptr: gl.tensor,
    rows: int,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
) -> None:
    """Runs the `rows` jobs for every group of heads. The tensors' shapes are those in `general.py`."""
    TYPE: gl.constexpr = queries_ptr.dtype.element_ty
    OPERAND: gl.constexpr = absorbed_ptr.dtype.element_ty
    WRITERS: gl.constexpr = 1 if cache_ptr.dtype.element_ty.is_fp8() else 128
    tl.extra.cuda.gdc_launch_dependents()
    rings = (  # each half of the latent is an item of its ring
        new_ring(OPERAND, 2, ROWS, _HALF, 128, 2),
        new_ring(TYPE, 1, ROWS, _ROPE, 128, 2),
        new_ring(OPERAND, 4, JOB.keys, _HALF, WRITERS, 2),
        new_ring(TYPE, 2, JOB.keys, _ROPE, 128, 2),
    )
    work, targets = (jobs_ptr, positions_ptr, rows), (out_ptr, partials)
    pointers = absorbed_ptr, queries_ptr, cache_ptr, table_ptr, table_stride
    gl.warp_specialize(
        [
            (_produce, (rings, work, pointers, SHAPE, JOB)),
            (_consume, (rings, work, targets, kv_scale, SHAPE, JOB, gl.to_tensor(0))),
            (_consume, (rings, work, targets, kv_scale, SHAPE, JOB, gl.to_tensor(1))),
        ],
        [4, 4],
        [224, 224],
    )
