"""The Triton kernels that run Gated DeltaNet one token after another, for spans of any length.

`backend.py` gives them the speculative spans, and in deterministic mode all spans. Every token passes through
the same instructions, wherever it lies in its span. So a token's bits do not depend on how its request was
cut into spans, nor on whether the token is new or replayed.

`_delta_net_prepare` computes the convolution and the gates, which do not depend on the matrices.
`_delta_net_recur` walks along each span with a few rows of a matrix in registers, and `_delta_net_gate`
applies the gated norm. On Hopper, `hopper_stepwise.py` replaces `_delta_net_recur`. `step_tables.py`
describes the tables, and the buffer `prepared` between the first two kernels.
"""

import triton.language as tl
from torch import Tensor

from ..attention.interface import ForwardBatch
from ..launch import (
    kernel,
    kernel_for_any_rows,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    pdl_wait_if_first,
    power_of_two,
)
from ..selection import triton_is_tested
from .interface import DeltaNetInputs, DeltaNetWeights
from .paged_state import (
    StateLayout,
    everywhere_if,
    gated_norm,
    log_decay,
    matrix_pointers,
    ring_pointers,
    silu,
    unit_length,
)
from .step_tables import CHUNK, has_entry, prepared_offsets, read_span, step_places

if triton_is_tested():
    from .hopper_stepwise import _hopper_delta_net_recur

_AT_ONCE = tl.constexpr(4)  # the steps whose inputs the convolution loads together
_SHORT_SPAN = tl.constexpr(16)  # the most tokens of a speculative span
_MAX_PROGRAMS = 6144  # several waves; with more, launching programs for padding takes noticeable time
_ROWS = 16  # of a matrix, in one program of `_delta_net_recur`
_GATE_HEADS = 16  # the value heads of one program of `_delta_net_gate`
# A program of the Gluon recurrence: its rows of a matrix, the threads of a row, its stages and its warps.
_HOPPER_TILING = 16, 8, 16, 2


@kernel
def _inputs_of(
    steps: tl.tensor,
    replayed: tl.tensor,
    new_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to these steps' inputs, which are among the kept ones or the span's own."""
    own = new_ptr + (steps - replayed).to(tl.int64) * STRIDE
    return tl.where(steps < replayed, kept_ptr + steps * WIDTH, own)


@kernel
def _wait(count: tl.tensor, PDL: tl.constexpr) -> None:
    """Waits for the input projection, and only then lets the recurrence start, if the span is short.

    The recurrence is bound by arithmetic. If it started while other programs filled most SMs, its own would
    crowd onto the few free ones, and take three times as long.
    """
    pdl_wait(PDL)
    if count <= _SHORT_SPAN:
        pdl_launch_dependents(PDL)


@kernel
def _store_ring(
    inputs: "tl.tuple",
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    end: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Stores the last `count` of the convolution's `inputs` in the state. They precede position `end`."""
    tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
    TAPS: tl.constexpr = LAYOUT.conv_width
    for back in tl.static_range(1, TAPS):
        ring = ring_pointers(state_ptr, pages_ptr, end - back, channels, LAYOUT)
        tl.store(ring, inputs[TAPS - 1 - back], everywhere_if(back <= count))


@kernel
def _convolve_steps(
    span: "tl.tuple",
    x_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    prepared_ptr: tl.tensor,
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    head: tl.tensor,
    first_channel: tl.tensor,
    SIZE: tl.constexpr,
    IS_UNIT: tl.constexpr,
    STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolves `SIZE` channels of a state head for one chunk's steps, with the earlier inputs in registers.

    Only a span's first chunk reads earlier inputs from the state. So it is also the chunk that replaces them.
    """
    TAPS: tl.constexpr = LAYOUT.conv_width
    WIDTH: tl.constexpr = LAYOUT.kept_width
    places, count, begin, end, replayed, start, final, is_speculative = span
    channels = first_channel + tl.arange(0, SIZE)[None, :]
    columns = head * LAYOUT.channels + channels
    weights: tl.tuple = ()
    earlier: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv_ptr + tap * LAYOUT.heads * LAYOUT.channels + columns),)
    if begin > 0:
        _wait(count, PDL)
    for back in tl.static_range(TAPS - 1, 0, -1):
        ring = ring_pointers(state_ptr, pages_ptr, start - back, channels, LAYOUT)
        stored = tl.load(ring, everywhere_if((begin == 0) & (start >= back)), other=0.0)
        sources = x_ptr + (begin - back).to(tl.int64) * STRIDE + columns
        x = tl.load(sources, everywhere_if(begin > 0), other=0.0)
        earlier += (tl.where(begin > 0, x.to(tl.float32), stored),)
    # The replayed steps have blocks of their own, which run before the PDL wait.
    padded = tl.cdiv(replayed, _AT_ONCE) * _AT_ONCE
    for block in range(begin, end - replayed + padded, _AT_ONCE):
        is_new = block >= padded
        first_step, stop = block + tl.where(is_new, replayed - padded, 0), tl.where(is_new, end, replayed)
        if block == padded:
            if is_speculative:
                _store_ring(earlier, state_ptr, pages_ptr, start + final, final, channels, LAYOUT)
            _wait(count, PDL)
        inputs: tl.tuple = ()
        for index in tl.static_range(_AT_ONCE):
            sources = _inputs_of(first_step + index, replayed, x_ptr, kept_ptr, STRIDE, WIDTH) + columns
            inputs += (tl.load(sources, everywhere_if(first_step + index < stop), other=0.0),)
        for index in tl.static_range(_AT_ONCE):
            step, window = first_step + index, earlier + (inputs[index].to(tl.float32),)  # noqa: RUF005
            total, exists = window[TAPS - 1] * weights[TAPS - 1], everywhere_if(step < stop)
            earlier = ()
            for tap in tl.static_range(TAPS - 1):
                total = tl.fma(window[tap], weights[tap], total)
                earlier += (tl.where(exists, window[tap + 1], window[tap]),)
            result = unit_length(silu(total), 1) if IS_UNIT else silu(total)
            targets = prepared_ptr + prepared_offsets(step, places, WIDTH) + columns
            tl.store(targets, result, exists)
            is_kept = exists & everywhere_if(is_speculative & is_new)
            tl.store(kept_ptr + (step - replayed) * WIDTH + columns, inputs[index], is_kept)
    if (begin == 0) & ~is_speculative:
        lasts: tl.tuple = ()
        for back in tl.static_range(TAPS - 1, 0, -1):
            sources = x_ptr + (final - back).to(tl.int64) * STRIDE + columns
            lasts += (tl.load(sources, everywhere_if(final >= back), other=0.0),)
        _store_ring(lasts, state_ptr, pages_ptr, start + final, final, channels, LAYOUT)


@kernel
def _gate_steps(
    span: "tl.tuple",
    x_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    prepared_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    head: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Computes a state head's `COUNT` decays for a chunk's steps, or without `rate` its write strengths."""
    WIDTH: tl.constexpr = LAYOUT.kept_width
    AT_ONCE: tl.constexpr = 8
    places, _, begin, end, replayed, _, _, is_speculative = span
    members = tl.arange(0, PADDED)[None, :]
    columns = head * COUNT + tl.minimum(members, COUNT - 1)
    kept_ptr += FIRST_COLUMN
    for block in range(begin, end, AT_ONCE):
        steps = block + tl.arange(0, AT_ONCE)[:, None]
        mask = (steps < end) & (members < COUNT)
        x = tl.load(_inputs_of(steps, replayed, x_ptr, kept_ptr, STRIDE, WIDTH) + columns, mask, other=0.0)
        if rate_ptr is None:
            result = tl.sigmoid(x.to(tl.float32))
        else:
            rate = tl.load(rate_ptr + (head if LAYOUT.is_kda else columns))
            result = tl.exp(log_decay(x, rate, tl.load(dt_bias_ptr + columns)))
        tl.store(prepared_ptr + prepared_offsets(steps, places, WIDTH) + FIRST_COLUMN + columns, result, mask)
        tl.debug_barrier()  # all threads have read the inputs that are overwritten next
        is_kept = mask & everywhere_if(is_speculative) & (steps >= replayed)
        tl.store(kept_ptr + (steps - replayed) * WIDTH + columns, x, is_kept)


@kernel_for_any_rows
def _delta_net_prepare(
    qkv_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    prepared_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    state_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scratch_row: int,
    rows: int,
    kept_stride: int,
    LAYOUT: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills a part of a state head in `prepared`, and keeps speculative spans' inputs of that part.

    The parts are the query, the key, each value, the write strengths and the decays. `rows` is the length of
    `chunks`, and `kept` is [rows of the page table, longest span, LAYOUT.kept_width].
    """
    KEY: tl.constexpr = LAYOUT.key_size
    VALUE: tl.constexpr = LAYOUT.value_size
    GROUP: tl.constexpr = LAYOUT.group
    CHANNELS: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    head, part, index = tl.program_id(0) // (4 + GROUP), tl.program_id(0) % (4 + GROUP), tl.program_id(1)
    state_ptr += head * LAYOUT.head_stride
    while has_entry(chunks_ptr, index, rows):
        entry = chunks_ptr + index * 5
        token, row = tl.load(entry).to(tl.int64), tl.load(entry + 1)
        count, offset = tl.load(entry + 2), tl.load(entry + 4)
        replayed, start, final = read_span(entry, positions_ptr, accepted_ptr, scratch_row)
        places = step_places(entry, replayed, kept_stride, LAYOUT.kept_width)
        end = replayed + tl.minimum(count, offset + CHUNK)
        is_speculative = (tl.load(entry + 3) != 0) & (row != scratch_row)
        span = places, count, offset, end, replayed, start, final, is_speculative
        own_kept, pages_ptr = kept_ptr + row.to(tl.int64) * kept_stride, table_ptr + row * table_stride
        pointers = qkv_ptr + token * QKV_STRIDE, own_kept, conv_ptr, prepared_ptr, state_ptr, pages_ptr
        if part < 2:
            _convolve_steps(span, *pointers, head, part * KEY, KEY, True, QKV_STRIDE, LAYOUT, PDL)
        elif part < 2 + GROUP:
            first_channel = 2 * KEY + (part - 2) * VALUE
            _convolve_steps(span, *pointers, head, first_channel, VALUE, False, QKV_STRIDE, LAYOUT, PDL)
        elif part == 2 + GROUP:
            _wait(count, PDL)
            _gate_steps(
                span, b_ptr + token * B_STRIDE, own_kept, prepared_ptr, None, None, head, GROUP, PADDED_GROUP,
                CHANNELS, B_STRIDE, LAYOUT,
            )  # fmt: skip
        else:
            _wait(count, PDL)
            _gate_steps(
                span, a_ptr + token * A_STRIDE, own_kept, prepared_ptr, rate_ptr, dt_bias_ptr, head,
                KEY if LAYOUT.is_kda else GROUP, KEY if LAYOUT.is_kda else PADDED_GROUP,
                CHANNELS + LAYOUT.value_heads, A_STRIDE, LAYOUT,
            )  # fmt: skip
        index += tl.num_programs(1)
    pdl_wait_if_first(PDL)


@kernel_for_any_rows
def _delta_net_recur(
    out_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    prepared_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    state_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scratch_row: int,
    rows: int,
    kept_stride: int,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advances `ROWS` rows of one matrix through its spans' steps, and writes `out` before its norm.

    Only earlier steps have written the state, so it loads before the PDL wait.
    """
    KEY: tl.constexpr = LAYOUT.key_size
    STACKED: tl.constexpr = LAYOUT.group * LAYOUT.value_size  # the rows of all a state head's matrices
    CHANNELS: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    pdl_launch_dependents(PDL)
    first_output, index = tl.program_id(0) * ROWS, tl.program_id(1)
    head, value_head = first_output // STACKED, first_output // LAYOUT.value_size
    within, keys = tl.arange(0, ROWS), tl.arange(0, KEY)[None, :]
    own = first_output % STACKED + within
    decays = CHANNELS + LAYOUT.value_heads + (value_head * KEY + keys if LAYOUT.is_kda else value_head)
    state_ptr += head * LAYOUT.head_stride
    while has_entry(spans_ptr, index, rows):
        entry = spans_ptr + index * 5
        first, row, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
        replayed, start, final = read_span(entry, positions_ptr, accepted_ptr, scratch_row)
        places = step_places(entry, replayed, kept_stride, LAYOUT.kept_width)
        state = matrix_pointers(state_ptr, table_ptr + row * table_stride, own[:, None], keys, LAYOUT)
        matrix = tl.load(state, everywhere_if(start > 0), other=0.0)
        pdl_wait(PDL)
        for step in range(replayed + count):
            step_ptr = prepared_ptr + prepared_offsets(step, places, LAYOUT.kept_width)
            head_ptr = step_ptr + head * LAYOUT.channels
            q, k = tl.load(head_ptr + keys), tl.load(head_ptr + KEY + keys)
            v, strength = tl.load(head_ptr + 2 * KEY + own), tl.load(step_ptr + CHANNELS + value_head)
            matrix *= tl.load(step_ptr + decays)
            matrix += (strength * (v - tl.sum(matrix * k, 1)))[:, None] * k
            if step == final - 1:
                tl.store(state, matrix)
            if step >= replayed:
                targets = out_ptr + (first + step - replayed) * (LAYOUT.heads * STACKED) + first_output
                tl.store(targets + within, tl.sum(matrix * q, 1) * KEY**-0.5)
        index += tl.num_programs(1)
    pdl_wait_if_first(PDL)


@kernel_for_any_rows
def _delta_net_gate(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    rows: int,
    EPS: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the gated norm to `out`. The grid is (`HEADS` value heads, chunks, share of their tokens)."""
    pdl_launch_dependents(PDL)
    heads, index = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.program_id(1)
    features, mask = tl.arange(0, LAYOUT.value_size)[None, :], heads < LAYOUT.value_heads
    columns, norm = heads * LAYOUT.value_size + features, tl.load(norm_ptr + features)
    while has_entry(chunks_ptr, index, rows):
        entry = chunks_ptr + index * 5
        first, count, offset = tl.load(entry).to(tl.int64), tl.load(entry + 2), tl.load(entry + 4)
        pdl_wait(PDL)
        for own in range(offset + tl.program_id(2), tl.minimum(count, offset + CHUNK), tl.num_programs(2)):
            targets = out_ptr + (first + own) * (LAYOUT.value_heads * LAYOUT.value_size) + columns
            x = tl.load(targets, mask, other=0.0).to(tl.float32)
            z = tl.load(z_ptr + (first + own) * Z_STRIDE + columns, mask, other=0.0)
            tl.store(targets, gated_norm(x, z, norm, EPS, LAYOUT), mask)
        index += tl.num_programs(1)
    pdl_wait_if_first(PDL)


def _grid(width: int, table: Tensor) -> tuple[int, int]:
    """Returns a grid with `width` programs for each row of `table`, or for as many rows as fill the GPU."""
    return width, min(len(table), max(1, _MAX_PROGRAMS // width))


def attend(
    inputs: DeltaNetInputs,
    weights: DeltaNetWeights,
    kept: Tensor | None,
    out: Tensor,
    batch: ForwardBatch,
    tables: list[Tensor],
    paging: tuple[Tensor, Tensor, int, int],
    layout: StateLayout,
    has_gluon: bool,
) -> None:
    """Advances the spans of `tables`, and writes their rows of `out`."""
    (qkv, z, b, a), (spans, chunks), pdl = inputs, tables, pdl_options(out.device)
    # Without speculative spans these two are never read. Stand-ins keep the compiled kernels the same.
    accepted = batch.positions if batch.num_accepted is None else batch.num_accepted
    kept, num_kept = (qkv, 0) if kept is None else (kept, kept.shape[1])
    num_replayed = len(spans) * num_kept
    prepared = weights.rate.new_empty(num_replayed + len(out), layout.kept_width)[num_replayed:]
    tensors, sizes = (prepared, batch.positions, accepted, *paging), (num_kept * layout.kept_width, layout)
    _delta_net_prepare[_grid(layout.heads * (4 + layout.group), chunks)](
        *(qkv, b, a, weights.conv, weights.rate, weights.dt_bias, kept, chunks, *tensors, len(chunks)),
        *(*sizes, qkv.stride(0), b.stride(0), a.stride(0), power_of_two(layout.group)),
        num_warps=1,
        maxnreg=80,  # so that an SM holds 25 of these programs of one warp
        **pdl,
    )
    arguments = out, spans, *tensors, len(spans), *sizes
    if has_gluon:
        *tiling, warps = _HOPPER_TILING
        _hopper_delta_net_recur[_grid(out.shape[1] // tiling[0], spans)](
            *arguments, *tiling, num_warps=warps, launch_pdl=True
        )
    else:
        _delta_net_recur[_grid(out.shape[1] // _ROWS, spans)](*arguments, _ROWS, num_warps=2, **pdl)
    shares = min(max(batch.sequences.max_decode_len, -(-len(out) // len(chunks))), _SHORT_SPAN.value)
    width = -(-layout.value_heads // _GATE_HEADS)
    _delta_net_gate[(width, _grid(width * shares, chunks)[1], shares)](
        out, z, weights.norm, chunks, len(chunks), weights.eps, z.stride(0), layout, _GATE_HEADS, **pdl
    )
