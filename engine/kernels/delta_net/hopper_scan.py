"""The scan of Gated DeltaNet's prefill for Hopper, in Gluon. `prefill.py` has the formulas and the shapes.

A span's chunks depend on each other, so the scan's time is the latency of one chunk's chain of three GEMMs,
times the number of chunks. A warpgroup keeps 64 rows of `S` in registers, where WGMMA takes its left operand
and leaves its result. The GEMMs are asynchronous, so the rest of the work fills the waits of that chain.
"""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..attention.metadata import LOG2_E
from ..gluon_names import async_load, function
from .paged_state import matrix_pointers

CHUNK, ROWS = gl.constexpr(64), gl.constexpr(64)
_STAGES = gl.constexpr(3)
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


@function
def _copy_rows(
    buffer: gl.shared_memory_descriptor, first_ptr: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr
) -> None:
    """Starts to copy one row for each of a chunk's `count` tokens, and zeros for the rest."""
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, _COALESCED))[:, None]
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _COALESCED))[None, :]
    async_load(buffer, first_ptr + (tokens * STRIDE + columns), tokens < count)


@function
def _copy_chunk(
    buffers: "tl.tuple",
    sources: "tl.tuple",
    stage: gl.tensor,
    offset: gl.tensor,
    count: gl.tensor,
    LAYOUT: gl.constexpr,
) -> None:
    """Starts to copy the inputs of the chunk at `offset` of a span of `count` tokens."""
    MIXED: gl.constexpr = LAYOUT.heads * LAYOUT.channels
    FACTORS: gl.constexpr = LAYOUT.value_heads * 2 * CHUNK
    queries, keys, values, solutions, scores, decays = buffers
    queries_ptr, values_ptr, factors_ptr, decays_ptr = sources
    left, token = count - offset, gl.to_tensor(offset).to(gl.int64)
    _copy_rows(queries.index(stage), queries_ptr + token * MIXED, left, MIXED)
    _copy_rows(keys.index(stage), queries_ptr + token * MIXED + LAYOUT.key_size, left, MIXED)
    _copy_rows(values.index(stage), values_ptr + token * MIXED, left, MIXED)
    _copy_rows(solutions.index(stage), factors_ptr + token * FACTORS, left, FACTORS)
    _copy_rows(scores.index(stage), factors_ptr + token * FACTORS + CHUNK, left, FACTORS)
    # The second half repeats the last token's sum of log decays, and so do the places past the span's end.
    places = gl.arange(0, 2 * CHUNK, gl.BlockedLayout([1], [32], [4], [0]))
    tokens = gl.minimum(offset + gl.minimum(places, CHUNK - 1), count - 1)
    async_load(decays.index(stage), decays_ptr + tokens * LAYOUT.value_heads)
    async_copy.commit_group()


@function
def _multiply(left: gl.tensor, right: gl.shared_memory_descriptor, acc: gl.tensor, ADD: gl.constexpr) -> Any:
    """Starts an asynchronous GEMM of float32 `left`, which it rounds to the type of `right`."""
    operand = gl.convert_layout(left.to(right.dtype), gl.DotOperandLayout(0, acc.type.layout, 2), True)
    return hopper.warpgroup_mma(operand, right, acc, use_acc=ADD, is_async=True)


@function
def _store_outputs(
    outputs: gl.shared_memory_descriptor,
    out_ptr: gl.tensor,
    offset: gl.tensor,
    count: gl.tensor,
    LAYOUT: gl.constexpr,
) -> None:
    """Stores `outputs`, [CHUNK, ROWS], of the chunk at `offset`. A negative offset stores nothing."""
    STRIDE: gl.constexpr = LAYOUT.value_heads * LAYOUT.value_size
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, _COALESCED))[:, None]
    targets = tokens * STRIDE + gl.arange(0, ROWS, gl.SliceLayout(0, _COALESCED))[None, :]
    by_token = outputs.load(_COALESCED)
    gl.store(
        out_ptr + offset.to(gl.int64) * STRIDE + targets, by_token, (offset >= 0) & (tokens < count - offset)
    )


@function
def _hopper_delta_net_scan(
    mixed_ptr: gl.tensor,
    factors_ptr: gl.tensor,
    decays_ptr: gl.tensor,
    out_ptr: gl.tensor,
    spans_ptr: gl.tensor,
    state_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    scratch_row: int,
    LAYOUT: gl.constexpr,
) -> None:
    """Does the work of `_delta_net_scan` for 64 rows of one matrix. It does not handle KDA."""
    TYPE: gl.constexpr = mixed_ptr.dtype.element_ty
    TILES: gl.constexpr = LAYOUT.group * LAYOUT.value_size // ROWS
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, LAYOUT.key_size, 16])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    span = spans_ptr + gl.program_id(1) * 4
    head, first_row = gl.program_id(0) // TILES, gl.program_id(0) % TILES * ROWS
    first, row, start, count = (
        gl.load(span).to(gl.int64),
        gl.load(span + 1),
        gl.load(span + 2),
        gl.load(span + 3),
    )
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    if count == 0:
        return
    queries = gl.allocate_shared_memory(TYPE, [_STAGES, CHUNK, LAYOUT.key_size], swizzled)
    keys = gl.allocate_shared_memory(TYPE, [_STAGES, CHUNK, LAYOUT.key_size], swizzled)
    values = gl.allocate_shared_memory(TYPE, [_STAGES, CHUNK, ROWS], swizzled)
    solutions = gl.allocate_shared_memory(TYPE, [_STAGES, CHUNK, CHUNK], swizzled)
    scores = gl.allocate_shared_memory(TYPE, [_STAGES, CHUNK, CHUNK], swizzled)
    decays = gl.allocate_shared_memory(
        gl.float32, [_STAGES, 2 * CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    buffers = queries, keys, values, solutions, scores, decays
    slot = first * LAYOUT.value_heads + head * LAYOUT.group + first_row // LAYOUT.value_size
    mixed_ptr += (first * LAYOUT.heads + head) * LAYOUT.channels
    sources = (
        mixed_ptr,
        mixed_ptr + 2 * LAYOUT.key_size + first_row,
        factors_ptr + slot * (2 * CHUNK),
        decays_ptr + slot,
    )
    out_ptr += (first * LAYOUT.heads + head) * (TILES * ROWS) + first_row
    for early in gl.static_range(_STAGES - 1):
        _copy_chunk(buffers, sources, early, early * CHUNK, count, LAYOUT)

    has_state, pages_ptr = row != scratch_row, table_ptr + row * table_stride
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, by_key))[:, None]
    columns = gl.arange(0, LAYOUT.key_size, gl.SliceLayout(0, by_key))[None, :]
    state_ptr += head * LAYOUT.head_stride
    state = matrix_pointers(state_ptr, pages_ptr, rows, columns, LAYOUT)
    matrix = gl.load(state, has_state & (start > 0), other=0.0)
    zeros = gl.zeros([ROWS, CHUNK], gl.float32, _BY_TOKEN)
    outputs = gl.allocate_shared_memory(TYPE, [CHUNK, ROWS], swizzled)
    for offset in range(0, count, CHUNK):
        stage = offset // CHUNK % _STAGES
        async_copy.wait_group(_STAGES - 2)
        hopper.fence_async_shared()  # WGMMA reads what `cp.async` wrote
        recalled = _multiply(matrix, keys.index(stage).permute((1, 0)), zeros, False)
        attended = _multiply(matrix, queries.index(stage).permute((1, 0)), zeros, False)
        _store_outputs(outputs, out_ptr, offset - CHUNK, count, LAYOUT)
        g = decays.index(stage).slice(0, CHUNK).load(gl.SliceLayout(0, _BY_TOKEN))[None, :] * LOG2_E
        g_last = decays.index(stage).slice(CHUNK, 1).load(gl.SliceLayout(0, _BY_TOKEN))[None, :] * LOG2_E
        from_start, v = gl.exp2(g), values.index(stage).permute((1, 0)).load(_BY_TOKEN)
        errors = v - from_start * hopper.warpgroup_mma_wait(1, (recalled,))
        pending = _multiply(errors, solutions.index(stage).permute((1, 0)), zeros, False)
        _copy_chunk(
            buffers, sources, (stage + _STAGES - 1) % _STAGES, offset + (_STAGES - 1) * CHUNK, count, LAYOUT
        )
        so_far, writes = hopper.warpgroup_mma_wait(0, (attended, pending))
        matrix *= gl.convert_layout(gl.exp2(g_last), by_key)
        updated = _multiply(writes * gl.exp2(g_last - g), keys.index(stage), matrix, True)
        added = _multiply(writes, scores.index(stage).permute((1, 0)), so_far * from_start, True)
        matrix, finished = hopper.warpgroup_mma_wait(0, (updated, added))
        outputs.permute((1, 0)).store((finished * LAYOUT.key_size**-0.5).to(TYPE))
    async_copy.wait_group(0)
    for index in gl.static_range(len(buffers)):
        buffers[index]._keep_alive()
    _store_outputs(outputs, out_ptr, (count - 1) // CHUNK * CHUNK, count, LAYOUT)
    gl.store(matrix_pointers(state_ptr, pages_ptr, rows, columns, LAYOUT), matrix, has_state)
