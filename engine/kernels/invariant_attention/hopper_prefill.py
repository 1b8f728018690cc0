"""Deterministic MHA and GQA prefill on Hopper: a persistent, warp-specialised Gluon kernel that uses WGMMA.

`backend.py` launches it. It has the producer and the two consumers of `attention/hopper_prefill.py`. A
block's product takes the registers in which that kernel keeps the next block's scores, so here only the other
consumer's GEMMs overlap a softmax. `hopper_mla.py` shares the consumer's helpers.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..attention.hopper_tiles import COALESCED, ROWS, acquire, new_ring, publish_tile, release, store_rows
from ..attention.prefill import cap_scores
from ..gluon_names import function, function_for_any_rows
from .jobs import read_job
from .rows import describe_rows, mask_scores
from .softmax import block_softmax, first_softmax, fold, fold_factors, load_scales, normaliser

_CONSUMERS = gl.constexpr(2)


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
    tile, blocks, is_first, slots = read_job(work, gl.minimum(job, work[2] - 1), last_visible_ptr, JOB)
    begin, stop, run = blocks
    return index % JOB.groups, tile, (begin, gl.where(job < work[2], stop, begin), run), is_first, slots


@function
def index_scores(KEYS: gl.constexpr) -> "tl.tuple":
    """Returns the numbers of a block's rows, [rows], and of its keys, [1, keys], and zeros for its scores."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    members, keys = (
        gl.arange(0, ROWS, gl.SliceLayout(1, layout)),
        gl.arange(0, KEYS, gl.SliceLayout(0, layout)),
    )
    return members, keys[None, :], gl.zeros([ROWS, KEYS], gl.float32, layout)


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
def like_rows(by_row: gl.tensor, piece: gl.tensor) -> gl.tensor:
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
        folded += (fold(acc, like_rows(old, acc)[:, None], product, like_rows(new, acc)[:, None]),)
    return folded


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
            published = publish_tile(rings, published, pointers, own, SHAPE, _CONSUMERS)
    tl.extra.cuda.gdc_wait()  # a program without jobs must wait too; see `pdl_wait_if_first`
    async_copy.commit_group()
    async_copy.wait_group(0)


@function
def _consume(
    rings: "tl.tuple",
    work: "tl.tuple",
    out_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    last_visible_ptr: gl.tensor,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
    part: gl.tensor,
) -> None:
    """A consumer's loop. It computes the rows from `part * 64` on of each of the program's jobs."""
    query_ring, key_ring, value_ring = rings
    members, keys, zeros = index_scores(JOB.keys)
    num_blocks, own_queries = 0, part
    for wave in range(count_waves(work, JOB)):
        kv_head, tile, blocks, _, _ = next_job(work, wave, last_visible_ptr, JOB)
        if blocks[0] < blocks[1]:
            rows = describe_rows(part * ROWS + members, kv_head, tile, last_visible_ptr, JOB)
            scale, unit = load_scales(kv_scales_ptr, kv_head, SHAPE)
            row_max, row_sum = first_softmax(
                gl.zeros_like(members, dtype=gl.float32), sinks_ptr, rows[1], True, unit
            )
            queries, accs = acquire(query_ring, own_queries), zero_sums(SHAPE.padded_size)
            for block in range(blocks[0], blocks[1]):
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
                accs = fold_values(accs, weights, acquire(value_ring, num_blocks), old, new)
                release(value_ring, num_blocks)
                num_blocks += 1
            release(query_ring, own_queries)
            own_queries += _CONSUMERS
            _store_tile(out_ptr, tile[0], tile[3], kv_head, part, accs, normaliser(row_sum), JOB)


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
        result = (accs[index] * like_rows(factors, accs[0])[:, None]).to(out_ptr.dtype.element_ty)
        store_rows(result, targets, rows < count * JOB.group, index * result.shape[1], JOB)


@function_for_any_rows
def _invariant_prefill_hopper(
    qkv_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    kv_scales_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    positions_ptr: gl.tensor,
    last_visible_ptr: gl.tensor,
    jobs_ptr: gl.tensor,
    rows: int,
    SHAPE: gl.constexpr,
    JOB: gl.constexpr,
) -> None:
    """Runs the `rows` jobs, each a whole tile, for every KV head. The shapes are those of `MhaBackend`."""
    FP8: gl.constexpr = kv_ptr.dtype.element_ty.is_fp8()
    TYPE: gl.constexpr = gl.float16 if FP8 else kv_ptr.dtype.element_ty
    SIZE: gl.constexpr = SHAPE.padded_size
    WRITERS: gl.constexpr = 1 if FP8 else 128  # with asynchronous copies, each thread arrives for its own
    REGISTERS: gl.constexpr = 208 if FP8 else 224  # of a consumer; a producer that converts FP8 needs more
    # The keys and values get 128 KiB of shared memory, and the queries at most 64 KiB.
    STAGES: gl.constexpr = 2**15 // (JOB.keys * SIZE)
    tl.extra.cuda.gdc_launch_dependents()
    rings = (
        new_ring(TYPE, _CONSUMERS * (2 if SIZE <= 128 else 1), ROWS, SIZE, WRITERS, 1),
        new_ring(TYPE, STAGES, JOB.keys, SIZE, WRITERS, _CONSUMERS),
        new_ring(TYPE, STAGES, JOB.keys, SIZE, WRITERS, _CONSUMERS),
    )
    work, first, second = (jobs_ptr, positions_ptr, rows), gl.to_tensor(0), gl.to_tensor(1)
    gl.warp_specialize(
        [
            (_produce, (rings, work, qkv_ptr, kv_ptr, table_ptr, table_stride, last_visible_ptr, SHAPE, JOB)),
            (_consume, (rings, work, out_ptr, kv_scales_ptr, sinks_ptr, last_visible_ptr, SHAPE, JOB, first)),
            (
                _consume,
                (rings, work, out_ptr, kv_scales_ptr, sinks_ptr, last_visible_ptr, SHAPE, JOB, second),
            ),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
