"""The recurrence of `stepwise.py` on Hopper, in Gluon, which can choose the matrix's layout.

A step costs four operations for each element of the matrix, and two dot products for each row. A row lies in
only `LANES` threads here, so that the dot products need few shuffles. The steps' inputs pass through a ring
of buffers in shared memory, which hides the memory's latency from the chain of steps.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..gluon_names import async_load, barrier, function, function_for_any_rows
from .paged_state import matrix_pointers
from .step_tables import has_entry, prepared_offsets, read_span, step_places


@function
def _start_copies(
    buffers: "tl.tuple", offsets: "tl.tuple", stage: gl.tensor, step_ptr: gl.tensor, exists: gl.tensor
) -> None:
    for index in gl.static_range(2):
        async_load(buffers[index].index(stage), step_ptr + offsets[index], exists)
    async_copy.commit_group()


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
        tl.extra.cuda.gdc_wait()
        for ahead in gl.static_range(STAGES - 1):
            early_ptr = prepared_ptr + prepared_offsets(gl.to_tensor(ahead), places, WIDTH)
            _start_copies((vectors, scalars), offsets, gl.to_tensor(ahead), early_ptr, ahead < end)
        for step in range(end):
            async_copy.wait_group(STAGES - 2)
            barrier()
            later = step + (STAGES - 1)
            later_ptr = prepared_ptr + prepared_offsets(later, places, WIDTH)
            _start_copies((vectors, scalars), offsets, later % STAGES, later_ptr, later < end)
            own_vectors, own_scalars = vectors.index(step % STAGES), scalars.index(step % STAGES)
            k = own_vectors.slice(KEY, KEY).load(of_keys)[None, :]
            v, strength = (
                own_scalars.slice(0, ROWS).load(of_rows),
                own_scalars.slice(ROWS, ROWS).load(of_rows),
            )
            if LAYOUT.is_kda:
                matrix *= own_vectors.slice(2 * KEY, KEY).load(of_keys)[None, :]
            else:
                matrix *= own_scalars.slice(2 * ROWS, ROWS).load(of_rows)[:, None]
            matrix += (strength * (v - gl.sum(matrix * k, 1)))[:, None] * k
            if step == final - 1:
                gl.store(state, matrix)
            if step >= replayed:
                outputs = gl.sum(matrix * own_vectors.slice(0, KEY).load(of_keys)[None, :], 1) * KEY**-0.5
                token = (first + step - replayed).to(gl.int64)
                targets = out_ptr + token * (LAYOUT.heads * STACKED) + first_output + within
                gl.store(targets, outputs.to(out_ptr.dtype.element_ty))
        async_copy.wait_group(0)
        barrier()
        index += gl.num_programs(1)
    if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
        tl.extra.cuda.gdc_wait()
