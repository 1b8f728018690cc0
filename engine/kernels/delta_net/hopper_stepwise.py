"""The recurrence of `stepwise.py` on Hopper, in Gluon, which can choose the matrix's layout.

A span's steps form a chain, so the kernel is built to keep one step short. A row of the matrix lies in only
`LANES` threads, whose dot products need few shuffles. All of a step's dot products use the matrix from before
its write, so their shuffles overlap. And the inputs come through shared memory, a block of steps ahead.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..gluon_names import async_load, barrier, function, function_for_any_rows
from .paged_state import matrix_pointers
from .step_tables import has_entry, prepared_offsets, read_span, step_places


@function
def _start_copies(
    buffers: "tl.tuple", sources: "tl.tuple", first: gl.tensor, end: gl.tensor, LAYOUT: gl.constexpr
) -> None:
    """Starts to copy the inputs of the block that begins at step `first`. The buffers hold two blocks."""
    pointers, places = sources
    STAGES: gl.constexpr = buffers[0].shape[0]
    for step in range(first, gl.minimum(first + STAGES // 2, end)):
        offset = prepared_offsets(step, places, LAYOUT.kept_width)
        for index in gl.static_range(2):
            async_load(buffers[index].index(step % STAGES), pointers[index] + offset)
    async_copy.commit_group()
    barrier()  # without this one, the compiler would put one into every step


@function
def _advance(
    matrix: gl.tensor,
    buffers: "tl.tuple",
    sources: "tl.tuple",
    steps: "tl.tuple",
    targets: gl.tensor,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Returns `matrix` after a range of steps. With `targets`, it writes their outputs from there on.

    `steps` are the first and the end step of the range, and the end step of the span.
    """
    ROWS: gl.constexpr = matrix.shape[0]
    KEY: gl.constexpr = matrix.shape[1]
    STAGES: gl.constexpr = buffers[0].shape[0]
    of_rows: gl.constexpr = gl.SliceLayout(1, matrix.type.layout)
    of_keys: gl.constexpr = gl.SliceLayout(0, matrix.type.layout)
    for step in range(steps[0], steps[1]):
        if step & (STAGES // 2 - 1) == 0:
            async_copy.wait_group(0)
            barrier()
            _start_copies(buffers, sources, step + STAGES // 2, steps[2], LAYOUT)
        vectors, scalars = buffers[0].index(step & (STAGES - 1)), buffers[1].index(step & (STAGES - 1))
        k = vectors.slice(KEY, KEY).load(of_keys)[None, :]
        v, strength = scalars.slice(0, ROWS).load(of_rows), scalars.slice(ROWS, ROWS).load(of_rows)
        if LAYOUT.is_kda:
            matrix *= vectors.slice(2 * KEY, KEY).load(of_keys)[None, :]
        else:
            matrix *= scalars.slice(2 * ROWS, ROWS).load(of_rows)[:, None]
        writes = strength * (v - gl.sum(matrix * k, 1))
        if targets is not None:
            q = vectors.slice(0, KEY).load(of_keys)[None, :]
            outputs = (gl.sum(matrix * q, 1) + writes * gl.sum(k * q, 1)) * KEY**-0.5
        matrix = gl.fma(writes[:, None], k, matrix)  # explicit, so that both copies of this loop round alike
        if targets is not None:
            gl.store(targets, outputs.to(targets.dtype.element_ty))
            targets += LAYOUT.value_heads * LAYOUT.value_size
    return matrix


@function_for_any_rows
def _hopper_delta_net_recur(
    out_ptr: gl.tensor,
    spans_ptr: gl.tensor,
    prepared_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    accepted_ptr: gl.tensor,
    state_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    scratch_row: int,
    rows: int,
    kept_stride: int,
    LAYOUT: gl.constexpr,
    ROWS: gl.constexpr,
    LANES: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Does the work of `_delta_net_recur`.

    A stage has two buffers. `vectors` holds the query, the key and KDA's decays. `scalars` holds each row's
    value, write strength and decay.
    """
    KEY: gl.constexpr = LAYOUT.key_size
    WIDTH: gl.constexpr = LAYOUT.kept_width
    STACKED: gl.constexpr = LAYOUT.group * LAYOUT.value_size
    CHANNELS: gl.constexpr = LAYOUT.heads * LAYOUT.channels
    VECTORS: gl.constexpr = (4 if LAYOUT.is_kda else 2) * KEY
    by_row: gl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    of_rows: gl.constexpr = gl.SliceLayout(1, by_row)
    of_keys: gl.constexpr = gl.SliceLayout(0, by_row)
    tl.extra.cuda.gdc_launch_dependents()
    first_output, index = gl.program_id(0) * ROWS, gl.program_id(1)
    head, value_head = first_output // STACKED, first_output // LAYOUT.value_size
    first_row, within = first_output % STACKED, gl.arange(0, ROWS, of_rows)
    elements = (first_row + within)[:, None], gl.arange(0, KEY, of_keys)[None, :]
    state_ptr += head * LAYOUT.head_stride
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    vectors = gl.allocate_shared_memory(gl.float32, [STAGES, VECTORS], unswizzled)
    scalars = gl.allocate_shared_memory(gl.float32, [STAGES, 4 * ROWS], unswizzled)
    wide = gl.arange(0, VECTORS, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    narrow = gl.arange(0, 4 * ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    own, decays = head * LAYOUT.channels, CHANNELS + LAYOUT.value_heads
    gates = gl.where(narrow < 2 * ROWS, CHANNELS, decays) + value_head
    offsets = (
        gl.where(wide < 2 * KEY, own + wide, decays + value_head * KEY + wide % KEY),
        gl.where(narrow < ROWS, own + 2 * KEY + first_row + narrow, gates),
    )
    while has_entry(spans_ptr, index, rows):
        entry = spans_ptr + index * 5
        first, row = gl.load(entry), gl.load(entry + 1)
        replayed, start, final = read_span(entry, positions_ptr, accepted_ptr, scratch_row)
        places, end = step_places(entry, replayed, kept_stride, WIDTH), replayed + gl.load(entry + 2)
        state = matrix_pointers(state_ptr, table_ptr + row * table_stride, *elements, LAYOUT)
        matrix = gl.load(state, start > 0, other=0.0)
        buffers, sources = (
            (vectors, scalars),
            ((prepared_ptr + offsets[0], prepared_ptr + offsets[1]), places),
        )
        tl.extra.cuda.gdc_wait()
        _start_copies(buffers, sources, gl.to_tensor(0), end, LAYOUT)
        matrix = _advance(matrix, buffers, sources, (gl.to_tensor(0), replayed, end), None, LAYOUT)
        if (final == replayed) & (final > 0):
            gl.store(state, matrix)
        targets = out_ptr + first.to(gl.int64) * (LAYOUT.heads * STACKED) + first_output + within
        matrix = _advance(matrix, buffers, sources, (replayed, end, end), targets, LAYOUT)
        if final == end:
            gl.store(state, matrix)
        barrier()
        index += gl.num_programs(1)
    if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
        tl.extra.cuda.gdc_wait()
