"""Flash attention on MLA's expanded heads for Hopper, in Gluon. It replaces the kernel in `expanded.py`.

The kernel follows the method of FlashAttention-3. One warp loads keys and values with TMA, and two warpgroups
attend 64 queries each. A warpgroup computes one block's softmax while the tensor cores multiply the previous
block's probabilities by its values. Queries and keys are multiplied in pieces of 64 features, of which the
last is the RoPE part. A `ring` is a ring buffer in shared memory: a tuple of the stages' buffers, their
`full` barriers and their `empty` barriers.
"""

import math

import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..gluon_names import barrier, function, tma_load
from .interface import MlaHeadShape

_ROWS, _PIECE, _STAGES = gl.constexpr(64), gl.constexpr(64), gl.constexpr(2)
_HEADS_PER_GROUP = 8  # all tiles of these heads run before the next heads, so that their keys stay in L2
_SWIZZLED = gl.NVMMASharedLayout(128, 16, 2)


@function
def _load_blocks(
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    key_ring: "tl.tuple",
    value_ring: "tl.tuple",
    columns: "tl.tuple",
    first_row: gl.tensor,
    num_blocks: gl.tensor,
) -> None:
    """Loads each block of keys and of values as soon as both warpgroups have released its buffer."""
    key_buffers, keys_full, keys_empty = key_ring
    value_buffers, values_full, values_empty = value_ring
    key_column, rope_column, value_column = columns
    PIECES: gl.constexpr = key_buffers.shape[0] // _STAGES
    for block in range(num_blocks):
        stage, phase, row = (
            block % _STAGES,
            block // _STAGES & 1 ^ 1,
            first_row + block * key_buffers.shape[1],
        )
        mbarrier.wait(keys_empty.index(stage), phase)
        mbarrier.expect(keys_full.index(stage), PIECES * keys.block_type.nbytes)
        for piece in gl.static_range(PIECES):
            column = rope_column if piece == PIECES - 1 else key_column + piece * _PIECE
            tma_load(keys, (row, column), keys_full.index(stage), key_buffers.index(stage * PIECES + piece))
        mbarrier.wait(values_empty.index(stage), phase)
        mbarrier.expect(values_full.index(stage), values.block_type.nbytes)
        tma_load(values, (row, value_column), values_full.index(stage), value_buffers.index(stage))


@function
def _start_scores(queries: gl.shared_memory_descriptor, ring: "tl.tuple", block: gl.tensor) -> gl.tensor:
    """Waits for a block of keys, and starts the GEMM of the queries with it."""
    buffers, full, _ = ring
    PIECES: gl.constexpr = queries.shape[0]
    KEYS: gl.constexpr = buffers.shape[1]
    mbarrier.wait(full.index(block % _STAGES), block // _STAGES & 1)
    scores = gl.zeros([_ROWS, KEYS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16]))
    for piece in gl.static_range(PIECES):
        keys = buffers.index(block % _STAGES * PIECES + piece).permute((1, 0))
        scores = hopper.warpgroup_mma(queries.index(piece), keys, scores, use_acc=piece > 0, is_async=True)
    return scores


@function
def _start_values(
    probs: gl.tensor, acc: gl.tensor, alpha: gl.tensor, ring: "tl.tuple", block: gl.tensor
) -> gl.tensor:
    """Waits for a block of values, and starts to add their weighted sum to `alpha` times `acc`."""
    buffers, full, _ = ring
    acc *= gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout))[:, None]
    mbarrier.wait(full.index(block % _STAGES), block // _STAGES & 1)
    return hopper.warpgroup_mma(probs, buffers.index(block % _STAGES), acc, is_async=True)


@function
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    position: gl.tensor,
    SCALE: gl.constexpr,
) -> "tl.tuple":
    """Returns a block's weights, the factor for the earlier blocks, and each row's new maximum and sum.

    `position` is that of the first query, counted from the block's first key.
    """
    if position < scores.shape[1] - 1:
        lasts = position + gl.arange(0, _ROWS, gl.SliceLayout(1, scores.type.layout))
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] <= lasts[:, None], scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE)
    weights, alpha = gl.exp2(scores * SCALE - new_max[:, None]), gl.exp2(row_max - new_max)
    return weights, alpha, new_max, row_sum * alpha + gl.sum(weights, 1)


@function
def _attend_rows(
    queries_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    key_ring: "tl.tuple",
    value_ring: "tl.tuple",
    tile: "tl.tuple",
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
    queries: gl.shared_memory_descriptor,
    FIRST_QUERY: gl.constexpr,
) -> None:
    """The work of one warpgroup, which attends the tile's 64 queries from `FIRST_QUERY` on."""
    head, first, count, position, num_blocks, resumes = tile
    first, count, position = (first + FIRST_QUERY).to(gl.int64), count - FIRST_QUERY, position + FIRST_QUERY
    PIECES: gl.constexpr = queries.shape[0]
    KEYS: gl.constexpr = value_ring[0].shape[1]
    VALUE: gl.constexpr = value_ring[0].shape[2]
    coalesced: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    of_result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, VALUE, 16])
    of_rows: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16]))
    of_probs: gl.constexpr = gl.DotOperandLayout(0, of_result, 2)
    offsets = gl.arange(0, _ROWS, gl.SliceLayout(1, coalesced))[:, None]
    own = queries_ptr + (first + offsets) * QUERY_STRIDE + head * PIECES * _PIECE
    own += gl.arange(0, _PIECE, gl.SliceLayout(0, coalesced))[None, :]
    pieces: tl.tuple = ()
    for piece in gl.static_range(PIECES):
        pieces += (gl.load(own + piece * _PIECE, offsets < count, 0.0),)
    for piece in gl.static_range(PIECES):
        queries.index(piece).store(pieces[piece])
    hopper.fence_async_shared()
    barrier()

    rows, features = gl.arange(0, _ROWS, of_rows), gl.arange(0, VALUE, gl.SliceLayout(0, coalesced))[None, :]
    lses = lse_ptr + (first + rows) * HEADS + head
    targets = out_ptr + ((first + offsets) * HEADS + head) * VALUE + features
    acc = gl.zeros([_ROWS, VALUE], gl.float32, of_result)
    row_max, row_sum = gl.full([_ROWS], -1e30, gl.float32, of_rows), gl.zeros([_ROWS], gl.float32, of_rows)
    if resumes != 0:
        acc = gl.convert_layout(gl.load(targets, offsets < count, 0.0), of_result).to(gl.float32)
        row_max, row_sum = gl.load(lses, rows < count, 0.0), row_sum + 1.0
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(queries, key_ring, 0),))
    mbarrier.arrive(key_ring[2].index(0))
    weights, alpha, row_max, row_sum = _softmax(scores, row_max, row_sum, position, SCALE)
    for block in range(1, num_blocks):
        probs = gl.convert_layout(weights.to(queries.dtype), of_probs)
        next_scores = _start_scores(queries, key_ring, block)
        next_acc = _start_values(probs, acc, alpha, value_ring, block - 1)
        scores = hopper.warpgroup_mma_wait(1, (next_scores,))
        mbarrier.arrive(key_ring[2].index(block % _STAGES))
        weights, alpha, row_max, row_sum = _softmax(scores, row_max, row_sum, position - block * KEYS, SCALE)
        # This wait ends at once. Its loop keeps ptxas from moving the next line above the softmax.
        mbarrier.wait(value_ring[1].index((block - 1) % _STAGES), (block - 1) // _STAGES & 1)
        acc, probs = hopper.warpgroup_mma_wait(0, (next_acc, probs))
        mbarrier.arrive(value_ring[2].index((block - 1) % _STAGES))
    probs = gl.convert_layout(weights.to(queries.dtype), of_probs)
    last_acc = _start_values(probs, acc, alpha, value_ring, num_blocks - 1)
    acc, probs = hopper.warpgroup_mma_wait(0, (last_acc, probs))
    acc *= gl.convert_layout(1.0 / row_sum, gl.SliceLayout(1, of_result))[:, None]
    gl.store(targets, gl.convert_layout(acc.to(queries.dtype), coalesced), offsets < count)
    gl.store(lses, row_max + gl.log2(row_sum), rows < count)


@function
def _new_ring(source: tma.tensor_descriptor, PIECES: gl.constexpr) -> "tl.tuple":
    """Allocates the buffers for blocks of `source`, and the barriers that mark a stage as full or empty."""
    shape: gl.constexpr = source.block_type.shape
    buffers = gl.allocate_shared_memory(source.dtype, [_STAGES * PIECES, shape[0], shape[1]], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    return buffers, full, empty


@function
def _mla_expanded_attention_hopper(
    queries_ptr: gl.tensor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    NOPE: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
) -> None:
    """Attends one tile in one head. `keys` and `values` are both descriptors of the workspace."""
    KEYS: gl.constexpr = values.block_type.shape[0]
    VALUE: gl.constexpr = values.block_type.shape[1]
    PIECES: gl.constexpr = NOPE // _PIECE + 1
    entry, head = tiles_ptr + gl.program_id(1) * 8, gl.program_id(2) * gl.num_programs(0) + gl.program_id(0)
    tl.extra.cuda.gdc_launch_dependents()
    first, count, position = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
    first_row, num_blocks, resumes = gl.load(entry + 3), gl.cdiv(gl.load(entry + 4), KEYS), gl.load(entry + 5)
    tl.extra.cuda.gdc_wait()
    if (count > 0) & (head < HEADS):
        upper = gl.allocate_shared_memory(keys.dtype, [PIECES, _ROWS, _PIECE], keys.layout)
        lower = gl.allocate_shared_memory(keys.dtype, [PIECES, _ROWS, _PIECE], keys.layout)
        key_ring, value_ring = _new_ring(keys, PIECES), _new_ring(values, 1)
        hopper.fence_async_shared()
        tile = head, first, count, position, num_blocks, resumes
        columns = head * NOPE, gl.to_tensor(HEADS * (NOPE + VALUE)), HEADS * NOPE + head * VALUE
        # The tuples must be written inline: in a variable, Gluon would lose their constant members.
        gl.warp_specialize(
            [
                (
                    _attend_rows,
                    (
                        queries_ptr,
                        out_ptr,
                        lse_ptr,
                        key_ring,
                        value_ring,
                        tile,
                        SCALE,
                        HEADS,
                        QUERY_STRIDE,
                        upper,
                        _ROWS * 0,
                    ),
                ),
                (
                    _attend_rows,
                    (
                        queries_ptr,
                        out_ptr,
                        lse_ptr,
                        key_ring,
                        value_ring,
                        tile,
                        SCALE,
                        HEADS,
                        QUERY_STRIDE,
                        lower,
                        _ROWS,
                    ),
                ),
                (_load_blocks, (keys, values, key_ring, value_ring, columns, first_row, num_blocks)),
            ],
            [4, 1],
            [240, 24],
        )
        for stage in gl.static_range(_STAGES):
            for index in gl.static_range(1, 3):
                mbarrier.invalidate(key_ring[index].index(stage))
                mbarrier.invalidate(value_ring[index].index(stage))


def supports(shape: MlaHeadShape) -> bool:
    """Whether the heads divide into the kernel's pieces, and fit its registers and shared memory."""
    return shape.nope_size in (64, 128, 192) and shape.rope_size == 64 and shape.value_size in (64, 128, 256)


def attend(
    shape: MlaHeadShape, queries: Tensor, workspace: Tensor, out: Tensor, lse: Tensor, tiles: Tensor
) -> None:
    """Attends one pass's `tiles` to the keys in `workspace`.

    Heads wider than DeepSeek's get blocks of 64 keys, so that two stages still fit in shared memory.
    """
    heads, block_keys = shape.num_heads, 128 if max(shape.nope_size, shape.value_size) <= 128 else 64
    keys = TensorDescriptor.from_tensor(workspace, [block_keys, _PIECE.value], _SWIZZLED)
    values = TensorDescriptor.from_tensor(workspace, [block_keys, shape.value_size], _SWIZZLED)
    groups = -(-heads // _HEADS_PER_GROUP)
    _mla_expanded_attention_hopper[(-(-heads // groups), len(tiles), groups)](
        *(queries, keys, values, out, lse, tiles, shape.scale * math.log2(math.e)),
        *(heads, shape.nope_size, queries.stride(0)),
        launch_pdl=True,
        maxnreg=168,
    )
