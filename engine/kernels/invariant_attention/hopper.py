"""Deterministic MHA and GQA on Hopper: a persistent, warp-specialised Gluon kernel that uses WGMMA.

`backend.py` launches it with two consumer warpgroups for prefill, and with one for decode. A decode token
fills few of WGMMA's 64 rows, but one consumer still computes a block in less time than the memory needs to
deliver it. So both phases run the same instructions, which is what makes their bits equal. The producer is
that of `attention/hopper_prefill.py`, and `hopper_mla.py` shares the consumer's helpers.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..attention.hopper_tiles import COALESCED, ROWS, acquire, new_ring, publish_tile, release, store_rows
from ..attention.prefill import cap_scores
from ..gluon_names import function, function_for_any_rows
from .jobs import read_job
from .rows import describe_rows, mask_scores, store_statistics, store_values
from .softmax import block_softmax, first_softmax, fold, fold_factors, normaliser


@function
def count_waves(work: "tl.tuple", JOB: gl.constexpr) -> gl.tensor:
    """Returns how many jobs a program runs. `work` is the table of jobs, the positions and its length."""
    return gl.cdiv(work[2] * JOB.groups, gl.num_programs(0))


@function
def next_job(work: "tl.tuple", wave: gl.tensor, last_visible_ptr: gl.tensor, JOB: gl.constexpr) -> "tl.tuple":
    """Returns the group of heads of the program's job in this wave, and then what `read_job` returns.

    The jobs are sorted by length. Every second wave deals them out in reverse, which evens out the load.
    """
    place = gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    index = wave * gl.num_programs(0) + place
    job = index // JOB.groups
    tile, blocks, is_first, slot = read_job(work, gl.minimum(job, work[2] - 1), last_visible_ptr, JOB)
    begin, stop, run = blocks
    return index % JOB.groups, tile, (begin, gl.where(job < work[2], stop, begin), run), is_first, slot


@function
def zero_sums(SIZE: gl.constexpr) -> "tl.tuple":
    """Returns zeros for the weighted sum of `SIZE` features, in the pieces that one GEMM each computes.

    A block's product needs registers beside the running sum, so 256 features leave room for only 64 more.
    """
    WIDTH: gl.constexpr = SIZE if SIZE <= 128 else 64
    pieces: tl.tuple = ()
    for _ in gl.static_range(SIZE // WIDTH):
        pieces += (
            gl.zeros([ROWS, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])),
        )
    return pieces


@function
def _like(by_row: gl.tensor, piece: gl.tensor) -> gl.tensor:
    """Gives a tensor of shape [rows] the layout of the rows of `piece`. No data moves."""
    return gl.convert_layout(by_row, gl.SliceLayout(1, piece.type.layout), True)


@function
def fold_values(
    accs: "tl.tuple",
    weights: gl.tensor,
    values: gl.shared_memory_descriptor,
    old: gl.tensor,
    new: gl.tensor,
) -> "tl.tuple":
    """Multiplies a block's weights by its values, [keys, features], and folds the product into `accs`."""
    WIDTH: gl.constexpr = accs[0].shape[1]
    probs = gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, accs[0].type.layout, 2), True)
    folded: tl.tuple = ()
    for index in gl.static_range(len(accs)):
        acc, own = accs[index], values.slice(index * WIDTH, WIDTH, 1)
        product = hopper.warpgroup_mma(probs, own, gl.zeros_like(acc), use_acc=False, is_async=True)
        product, probs = hopper.warpgroup_mma_wait(0, (product, probs))
        folded += (fold(acc, _like(old, acc)[:, None], product, _like(new, acc)[:, None]),)
    return folded


@function
def store_pieces(
    target_ptr: gl.tensor,
    first: gl.tensor,
    rows: "tl.tuple",
    accs: "tl.tuple",
    factors: gl.tensor,
    JOB: gl.constexpr,
) -> None:
    """Does what `store_values` does for each piece of `accs`, times `factors` unless those are None."""
    WIDTH: gl.constexpr = accs[0].shape[1]
    features = gl.arange(0, WIDTH, gl.SliceLayout(0, accs[0].type.layout))[None, :]
    own = _like(rows[0], accs[0]), _like(rows[1], accs[0]), _like(rows[2], accs[0]), 0
    for index in gl.static_range(len(accs)):
        piece = accs[index] if factors is None else accs[index] * _like(factors, accs[0])[:, None]
        store_values(target_ptr, first, own, features + index * WIDTH, piece, JOB)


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
    JOB: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    """The producer's loop. It runs ahead into the next job while the consumers finish the current one."""
    published = 0, 0
    for wave in range(count_waves(work, JOB)):
        kv_head, tile, blocks, _, _ = next_job(work, wave, last_visible_ptr, JOB)
        first, row, start, count, end = tile
        begin, stop, _ = blocks
        if begin < stop:
            pointers = qkv_ptr, kv_ptr, table_ptr + row * table_stride
            own = (
                kv_head,
                first,
                start,
                count,
                begin * JOB.keys,
                gl.minimum(end, stop * JOB.keys),
                stop - begin,
            )
            published = publish_tile(rings, published, pointers, own, SHAPE, CONSUMERS)
    tl.extra.cuda.gdc_wait()  # a program without jobs must wait too; see `pdl_wait_if_first`
    async_copy.commit_group()
    async_copy.wait_group(0)


@function
def _consume(
    rings: "tl.tuple",
    work: "tl.tuple",
    targets: "tl.tuple",
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    last_visible_ptr: gl.tensor,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
    CONSUMERS: gl.constexpr,
    part: gl.tensor,
) -> None:
    """A consumer's loop. It computes the rows from `part * 64` on of each of the program's jobs."""
    query_ring, key_ring, value_ring = rings
    out_ptr, partials = targets
    KEYS: gl.constexpr = JOB.keys
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    members = part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, layout))[None, :]
    zeros, zero_rows = gl.zeros([ROWS, KEYS], gl.float32, layout), gl.zeros_like(members, dtype=gl.float32)
    num_blocks, own_queries = 0, part
    for wave in range(count_waves(work, JOB)):
        kv_head, tile, blocks, is_first, slot = next_job(work, wave, last_visible_ptr, JOB)
        first, _, _, count, _ = tile
        begin, stop, run = blocks
        if begin < stop:
            rows = describe_rows(members, kv_head, tile, last_visible_ptr, JOB)
            scale = SHAPE.scale if kv_scales_ptr is None else SHAPE.scale * gl.load(kv_scales_ptr + kv_head)
            unit = (
                1.0
                if kv_scales_ptr is None
                else gl.div_rn(1.0, gl.load(kv_scales_ptr + JOB.groups + kv_head))
            )
            queries = acquire(query_ring, own_queries)
            for leading in range(begin, stop, run):
                row_max, row_sum = first_softmax(zero_rows, sinks_ptr, rows[1], is_first, unit)
                accs = zero_sums(SHAPE.padded_size)
                for block in range(leading, leading + run):
                    transposed = acquire(key_ring, num_blocks).permute((1, 0))
                    product = hopper.warpgroup_mma(queries, transposed, zeros, use_acc=False, is_async=True)
                    scores = hopper.warpgroup_mma_wait(0, (product,))
                    release(key_ring, num_blocks)
                    if SHAPE.softcap is not None:
                        scores = cap_scores(scores, scale, SHAPE.softcap)
                    scores = mask_scores(scores, keys, block, tile, rows, JOB)
                    weights, block_max, block_sum = block_softmax(scores, scale, unit)
                    row_max, old, new = fold_factors(row_max, block_max)
                    row_sum = fold(row_sum, old, block_sum, new)
                    values = acquire(value_ring, num_blocks)
                    accs = fold_values(accs, weights, values, old, new)
                    release(value_ring, num_blocks)
                    num_blocks += 1
                if CONSUMERS > 1:
                    _store_tile(out_ptr, first, count, kv_head, part, accs, normaliser(row_sum), JOB)
                elif slot < 0:
                    store_pieces(out_ptr, first, rows, accs, normaliser(row_sum), JOB)
                else:
                    own_slot = slot + (leading - begin) * count
                    store_pieces(partials[0], own_slot, rows, accs, None, JOB)
                    store_statistics(partials, own_slot, rows, row_max, row_sum, JOB)
            release(query_ring, own_queries)
            own_queries += CONSUMERS


@function
def _store_tile(
    out_ptr: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    kv_head: gl.tensor,
    part: gl.tensor,
    accs: "tl.tuple",
    factors: gl.tensor,
    JOB: gl.constexpr,
) -> None:
    """Stores a prefill tile's output. Its many rows are worth a pass through shared memory to coalesce."""
    rows = part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
    targets = out_ptr + (first * JOB.heads + kv_head * JOB.group) * JOB.head_size
    targets += (rows // JOB.group * JOB.heads + rows % JOB.group) * JOB.head_size
    for index in gl.static_range(len(accs)):
        result = (accs[index] * _like(factors, accs[0])[:, None]).to(out_ptr.dtype.element_ty)
        store_rows(result, targets, rows < count * JOB.group, index * result.shape[1], JOB)


@function_for_any_rows
def _invariant_attention_hopper(
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    positions_ptr: gl.tensor,
    last_visible_ptr: gl.tensor,
    partials: "tl.tuple",
    jobs_ptr: gl.tensor,
    rows: int,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Runs the `rows` jobs for every KV head. The tensors' shapes are those of `MhaBackend`.

    With two consumers, every job must be a whole tile.
    """
    FP8: gl.constexpr = kv_ptr.dtype.element_ty.is_fp8()
    TYPE: gl.constexpr = gl.float16 if FP8 else kv_ptr.dtype.element_ty
    WRITERS: gl.constexpr = 1 if FP8 else 128  # with asynchronous copies, each thread arrives for its own
    tl.extra.cuda.gdc_launch_dependents()
    rings = (
        new_ring(TYPE, QUERY_STAGES * CONSUMERS, ROWS, SHAPE.padded_size, WRITERS, 1),
        new_ring(TYPE, STAGES, JOB.keys, SHAPE.padded_size, WRITERS, CONSUMERS),
        new_ring(TYPE, STAGES, JOB.keys, SHAPE.padded_size, WRITERS, CONSUMERS),
    )
    work, targets = (jobs_ptr, positions_ptr, rows), (out_ptr, partials)
    first, second = gl.to_tensor(0), gl.to_tensor(1)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (
                    _produce,
                    (
                        rings,
                        work,
                        qkv_ptr,
                        kv_ptr,
                        table_ptr,
                        table_stride,
                        last_visible_ptr,
                        SHAPE,
                        JOB,
                        CONSUMERS,
                    ),
                ),
                (
                    _consume,
                    (
                        rings,
                        work,
                        targets,
                        kv_scales_ptr,
                        sinks_ptr,
                        last_visible_ptr,
                        SHAPE,
                        JOB,
                        CONSUMERS,
                        first,
                    ),
                ),
            ],
            [4],
            [REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _produce,
                    (
                        rings,
                        work,
                        qkv_ptr,
                        kv_ptr,
                        table_ptr,
                        table_stride,
                        last_visible_ptr,
                        SHAPE,
                        JOB,
                        CONSUMERS,
                    ),
                ),
                (
                    _consume,
                    (
                        rings,
                        work,
                        targets,
                        kv_scales_ptr,
                        sinks_ptr,
                        last_visible_ptr,
                        SHAPE,
                        JOB,
                        CONSUMERS,
                        first,
                    ),
                ),
                (
                    _consume,
                    (
                        rings,
                        work,
                        targets,
                        kv_scales_ptr,
                        sinks_ptr,
                        last_visible_ptr,
                        SHAPE,
                        JOB,
                        CONSUMERS,
                        second,
                    ),
                ),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
