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
from .step_tables import CHUNK, prepared_rows, read_span

if triton_is_tested():
    from .hopper_stepwise import _hopper_delta_net_recur

_AT_ONCE = tl.constexpr(4)  # the steps whose inputs the convolution loads together
_GATE_HEADS = 16  # the value heads of one program of `_delta_net_gate`
ROWS, WARPS, STAGES, LANES, REGS = 32, 2, 8, 8, None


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
    first, first_replayed, begin, end, replayed, start, final, keeps = span
    channels = first_channel + tl.arange(0, SIZE)[None, :]
    columns = head * LAYOUT.channels + channels
    weights: tl.tuple = ()
    stored: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv_ptr + tap * LAYOUT.heads * LAYOUT.channels + columns),)
    for back in tl.static_range(TAPS - 1, 0, -1):
        ring = ring_pointers(state_ptr, pages_ptr, start - back, channels, LAYOUT)
        stored += (tl.load(ring, everywhere_if((begin == 0) & (start >= back)), other=0.0),)
    pdl_wait(PDL)
    earlier: tl.tuple = ()
    lasts: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        at, last = begin - (TAPS - 1) + tap, final - (TAPS - 1) + tap
        x = tl.load(x_ptr + at.to(tl.int64) * STRIDE + columns, everywhere_if(begin > 0), other=0.0)
        earlier += (tl.where(begin > 0, x.to(tl.float32), stored[tap]),)
        sources = _inputs_of(last, replayed, x_ptr, kept_ptr, STRIDE, WIDTH) + columns
        lasts += (tl.load(sources, everywhere_if((begin == 0) & (last >= 0)), other=0.0),)
    for block in range(begin, end, _AT_ONCE):
        inputs: tl.tuple = ()
        for index in tl.static_range(_AT_ONCE):
            sources = (
                _inputs_of(begin * 0 + block + index, replayed, x_ptr, kept_ptr, STRIDE, WIDTH) + columns
            )
            inputs += (tl.load(sources, everywhere_if(block + index < end), other=0.0),)
        tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
        for index in tl.static_range(_AT_ONCE):
            step, new = block + index, inputs[index].to(tl.float32)
            total = new * weights[TAPS - 1]
            for tap in tl.static_range(TAPS - 1):
                total = tl.fma(earlier[tap], weights[tap], total)
            earlier = earlier[1:] + (new,)  # noqa: RUF005
            result = unit_length(silu(total), 1) if IS_UNIT else silu(total)
            targets = prepared_ptr + prepared_rows(step, replayed, first, first_replayed) * WIDTH + columns
            tl.store(targets, result, everywhere_if(step < end))
            is_kept = everywhere_if(
                keeps & (step >= replayed) & (step < end)
            )  # what it replaces has been read
            tl.store(kept_ptr + (step - replayed) * WIDTH + columns, inputs[index], is_kept)
    for tap in tl.static_range(TAPS - 1):
        last = final - (TAPS - 1) + tap
        ring = ring_pointers(state_ptr, pages_ptr, start + last, channels, LAYOUT)
        tl.store(ring, lasts[tap], everywhere_if((begin == 0) & (last >= 0)))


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
    first, first_replayed, begin, end, replayed, _, _, keeps = span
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
        rows = prepared_rows(steps, replayed, first, first_replayed)
        tl.store(prepared_ptr + rows * WIDTH + FIRST_COLUMN + columns, result, mask)
        tl.debug_barrier()  # all threads have read the inputs that are overwritten next
        is_kept = mask & everywhere_if(keeps) & (steps >= replayed)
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
    """Fills one chunk's rows of `prepared` for a part of a state head, and keeps a speculative span's inputs.

    The parts are the query, the key, each value, the write strengths and the decays. `rows` is the number of
    the step's tokens, and `kept` is [rows of the page table, longest span, LAYOUT.kept_width].
    """
    KEY: tl.constexpr = LAYOUT.key_size
    GROUP: tl.constexpr = LAYOUT.group
    CHANNELS: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    pdl_launch_dependents(PDL)
    entry = chunks_ptr + tl.program_id(1) * 5
    head, part = tl.program_id(0) // (4 + GROUP), tl.program_id(0) % (4 + GROUP)
    first, row, count, offset = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 4)
    if count == 0:
        pdl_wait_if_first(PDL)
        return
    replayed, start, final = read_span(entry, positions_ptr, accepted_ptr, scratch_row)
    end, keeps = (
        replayed + tl.minimum(count, offset + CHUNK),
        (tl.load(entry + 3) != 0) & (row != scratch_row),
    )
    span = (
        first,
        rows + tl.program_id(1) * (kept_stride // LAYOUT.kept_width),
        offset,
        end,
        replayed,
        start,
        final,
        keeps,
    )
    token, pages_ptr = first.to(tl.int64), table_ptr + row * table_stride
    state_ptr += head * LAYOUT.head_stride
    kept_ptr += row.to(tl.int64) * kept_stride
    if part < 2:
        _convolve_steps(
            span, qkv_ptr + token * QKV_STRIDE, kept_ptr, conv_ptr, prepared_ptr, state_ptr, pages_ptr, head,
            part * KEY, KEY, True, QKV_STRIDE, LAYOUT, PDL,
        )  # fmt: skip
    elif part < 2 + GROUP:
        _convolve_steps(
            span, qkv_ptr + token * QKV_STRIDE, kept_ptr, conv_ptr, prepared_ptr, state_ptr, pages_ptr, head,
            2 * KEY + (part - 2) * LAYOUT.value_size, LAYOUT.value_size, False, QKV_STRIDE, LAYOUT, PDL,
        )  # fmt: skip
    elif part == 2 + GROUP:
        pdl_wait(PDL)
        _gate_steps(
            span, b_ptr + token * B_STRIDE, kept_ptr, prepared_ptr, None, None, head, GROUP, PADDED_GROUP,
            CHANNELS, B_STRIDE, LAYOUT,
        )  # fmt: skip
    else:
        pdl_wait(PDL)
        _gate_steps(
            span, a_ptr + token * A_STRIDE, kept_ptr, prepared_ptr, rate_ptr, dt_bias_ptr, head,
            KEY if LAYOUT.is_kda else GROUP, KEY if LAYOUT.is_kda else PADDED_GROUP,
            CHANNELS + LAYOUT.value_heads, A_STRIDE, LAYOUT,
        )  # fmt: skip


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
    """Advances `ROWS` rows of one matrix through a span's steps, and writes `out` before its norm.

    Only earlier steps have written the state, so it loads before the PDL wait.
    """
    KEY: tl.constexpr = LAYOUT.key_size
    STACKED: tl.constexpr = LAYOUT.group * LAYOUT.value_size  # the rows of all a state head's matrices
    CHANNELS: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    pdl_launch_dependents(PDL)
    entry, first_output = spans_ptr + tl.program_id(1) * 5, tl.program_id(0) * ROWS
    first, row, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        pdl_wait_if_first(PDL)
        return
    replayed, start, final = read_span(entry, positions_ptr, accepted_ptr, scratch_row)
    head, value_head = first_output // STACKED, first_output // LAYOUT.value_size
    within, keys = tl.arange(0, ROWS), tl.arange(0, KEY)[None, :]
    own, pages_ptr = first_output % STACKED + within, table_ptr + row * table_stride
    state = matrix_pointers(state_ptr + head * LAYOUT.head_stride, pages_ptr, own[:, None], keys, LAYOUT)
    matrix = tl.load(state, everywhere_if(start > 0), other=0.0)
    decays = CHANNELS + LAYOUT.value_heads + (value_head * KEY + keys if LAYOUT.is_kda else value_head)
    first_replayed = rows + tl.program_id(1) * (kept_stride // LAYOUT.kept_width)
    pdl_wait(PDL)
    for step in range(replayed + count):
        source = prepared_rows(step, replayed, first, first_replayed)
        step_ptr = prepared_ptr + source * LAYOUT.kept_width
        head_ptr = step_ptr + head * LAYOUT.channels
        q, k, v = tl.load(head_ptr + keys), tl.load(head_ptr + KEY + keys), tl.load(head_ptr + 2 * KEY + own)
        strength = tl.load(step_ptr + CHANNELS + value_head)
        matrix *= tl.load(step_ptr + decays)
        matrix += (strength * (v - tl.sum(matrix * k, 1)))[:, None] * k
        if step == final - 1:
            tl.store(state, matrix)
        if step >= replayed:
            targets = out_ptr + source * (LAYOUT.heads * STACKED) + first_output + within
            tl.store(targets, tl.sum(matrix * q, 1) * KEY**-0.5)


@kernel
def _delta_net_gate(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    EPS: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the gated norm to `out`. The grid is (`HEADS` value heads, chunk, share of its tokens)."""
    pdl_launch_dependents(PDL)
    entry = chunks_ptr + tl.program_id(1) * 5
    first, count, offset = tl.load(entry).to(tl.int64), tl.load(entry + 2), tl.load(entry + 4)
    heads, features = (
        tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None],
        tl.arange(0, LAYOUT.value_size)[None, :],
    )
    columns, mask, norm = (
        heads * LAYOUT.value_size + features,
        heads < LAYOUT.value_heads,
        tl.load(norm_ptr + features),
    )
    pdl_wait(PDL)
    for index in range(offset + tl.program_id(2), tl.minimum(count, offset + CHUNK), tl.num_programs(2)):
        targets = out_ptr + (first + index) * (LAYOUT.value_heads * LAYOUT.value_size) + columns
        x, z = (
            tl.load(targets, mask, other=0.0),
            tl.load(z_ptr + (first + index) * Z_STRIDE + columns, mask, other=0.0),
        )
        tl.store(targets, gated_norm(x.to(tl.float32), z, norm, EPS, LAYOUT), mask)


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
    prepared = weights.rate.new_empty(len(out) + len(spans) * num_kept, layout.kept_width)
    shared = prepared, batch.positions, accepted, *paging, len(out), num_kept * layout.kept_width, layout
    _delta_net_prepare[(layout.heads * (4 + layout.group), len(chunks))](
        *(qkv, b, a, weights.conv, weights.rate, weights.dt_bias, kept, chunks, *shared),
        *(qkv.stride(0), b.stride(0), a.stride(0), power_of_two(layout.group)),
        num_warps=1,
        **pdl,
    )
    if has_gluon:
        _hopper_delta_net_recur[(out.shape[1] // ROWS, len(spans))](
            out, spans, *shared, ROWS, LANES, STAGES, num_warps=WARPS, maxnreg=REGS, launch_pdl=True
        )
    else:
        _delta_net_recur[(out.shape[1] // 16, len(spans))](out, spans, *shared, 16, num_warps=2, **pdl)
    shares = min(-(-len(out) // len(chunks)), 16)
    _delta_net_gate[(-(-layout.value_heads // _GATE_HEADS), len(chunks), shares)](
        out, z, weights.norm, chunks, weights.eps, z.stride(0), layout, _GATE_HEADS, **pdl
    )
