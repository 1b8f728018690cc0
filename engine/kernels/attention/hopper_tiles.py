"""Gluon helpers that move a tile's queries, keys, values and results, for the warp-specialised kernels.

`hopper_prefill.py` and the kernels of `invariant_attention/` use them. A producer warpgroup fills ring
buffers in shared memory, and each consumer warpgroup computes 64 rows, which are consecutive tokens times the
query heads that share a KV head. A `ring` is a tuple of the stages' buffers, their `full` barriers and their
`empty` barriers.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..gluon_names import async_load, function
from .hopper_pages import RUN, block_pointers, page_numbers

ROWS = gl.constexpr(64)  # of one consumer
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a thread moves 16 bytes at once


@function
def new_ring(
    TYPE: gl.constexpr,
    STAGES: gl.constexpr,
    LENGTH: gl.constexpr,
    SIZE: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> "tl.tuple":
    """Allocates a ring buffer. `WRITERS` arrivals mark a stage as full, and `READERS` mark it as empty."""
    buffers = gl.allocate_shared_memory(TYPE, [STAGES, LENGTH, SIZE], gl.NVMMASharedLayout(128, 16, 2))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=WRITERS)
        mbarrier.init(empty.index(stage), count=READERS)
    return buffers, full, empty


@function
def publish(ring: "tl.tuple", number: gl.tensor, block: gl.tensor, mask: gl.tensor) -> None:
    """Makes `block` the ring's item `number`. It is either pointers to copy from, or values to convert."""
    buffers, full, empty = ring
    stage = number % buffers.shape[0]
    mbarrier.wait(empty.index(stage), number // buffers.shape[0] & 1 ^ 1)
    buffer = buffers.index(stage)
    if block.dtype.is_ptr():
        async_load(buffer.reshape(block.shape), block, mask)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
    else:
        buffer.store(gl.reshape(block.to(buffer.dtype), buffer.shape))
        hopper.fence_async_shared()
        mbarrier.arrive(full.index(stage))


@function
def acquire(ring: "tl.tuple", number: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits for the ring's item `number`, and returns its buffer."""
    buffers, full, _ = ring
    stage = number % buffers.shape[0]
    mbarrier.wait(full.index(stage), number // buffers.shape[0] & 1)
    hopper.fence_async_shared()  # WGMMA reads what `cp.async` wrote
    return buffers.index(stage)


@function
def release(ring: "tl.tuple", number: gl.tensor) -> None:
    """Tells the producer that this consumer has read the ring's item `number`."""
    buffers, _, empty = ring
    mbarrier.arrive(empty.index(number % buffers.shape[0]))


@function
def publish_tile(
    rings: "tl.tuple",
    published: "tl.tuple",
    pointers: "tl.tuple",
    tile: "tl.tuple",
    SHAPE: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> "tl.tuple":
    """Publishes each consumer's queries, and then the tile's blocks of keys and values from `origin` on.

    `published` counts the items of the query ring and the blocks so far, and the new counts are returned. An
    FP8 cache is converted to float16 on the way, and so are queries whose dtype is not the cache's.
    """
    query_ring, key_ring, value_ring = rings
    num_queries, num_blocks = published
    qkv_ptr, kv_ptr, pages_ptr = pointers
    kv_head, first, start, count, origin, end, blocks = tile
    KEYS: gl.constexpr = key_ring[0].shape[1]
    FP8: gl.constexpr = kv_ptr.dtype.element_ty.is_fp8()
    # Neighbouring lanes cover 64 features, which is one row of the buffers' swizzle.
    VECTOR: gl.constexpr = 16 if FP8 else 8
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, VECTOR], [1, VECTOR // 2, 64 // VECTOR], [4, 1, 1], [2, 1, 0]
    )
    head_ptr = kv_ptr + kv_head * SHAPE.head_stride
    oldest = 0 if SHAPE.window is None else start + 1 - SHAPE.window
    pages = page_numbers(pages_ptr, origin, end, KEYS // RUN, SHAPE, layout)
    tl.extra.cuda.gdc_wait()
    for part in range(gl.where(blocks > 0, CONSUMERS, 0)):
        rows = part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
        features = gl.arange(0, SHAPE.padded_size, gl.SliceLayout(0, COALESCED))[None, :]
        offsets = rows // SHAPE.group * SHAPE.token_stride + rows % SHAPE.group * SHAPE.query_stride
        queries = qkv_ptr + first * SHAPE.token_stride + kv_head * SHAPE.group * SHAPE.query_stride
        queries += offsets + features
        exists = (rows < count * SHAPE.group) & (features < SHAPE.head_size)
        if qkv_ptr.dtype != kv_ptr.dtype:
            publish(query_ring, num_queries, gl.load(queries, exists, other=0.0), exists)
        else:
            publish(query_ring, num_queries, queries, exists)
        num_queries += 1
    for block in range(blocks):
        keys, values, mask = block_pointers(head_ptr, pages, origin + block * KEYS, oldest, end, SHAPE)
        if FP8:
            keys, values = gl.load(keys, mask, other=0.0), gl.load(values, mask, other=0.0)
        pages = page_numbers(pages_ptr, origin + (block + 1) * KEYS, end, KEYS // RUN, SHAPE, layout)
        publish(key_ring, num_blocks, keys, mask)
        publish(value_ring, num_blocks, values, mask)
        num_blocks += 1
    return num_queries, num_blocks


@function
def store_rows(
    result: gl.tensor, targets: gl.tensor, exists: gl.tensor, FIRST: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """Stores the features from `FIRST` on. It takes 64 at a time, so that it needs little shared memory."""
    WIDTH: gl.constexpr = result.shape[1]
    if WIDTH > 64:
        low, high = gl.split(gl.permute(gl.reshape(result, [ROWS, 2, WIDTH // 2]), (0, 2, 1)))
        store_rows(low, targets, exists, FIRST, SHAPE)
        store_rows(high, targets, exists, FIRST + WIDTH // 2, SHAPE)
    else:
        features = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, COALESCED))[None, :]
        gl.store(
            targets + features, gl.convert_layout(result, COALESCED), exists & (features < SHAPE.head_size)
        )
