"""The kernel of `decode.py` for small batches on Hopper. It is in Gluon, whose fixed layouts avoid spills.

A program has one span's value head, and holds its whole matrix in registers. Only earlier steps have written
the state, so the program loads it while the input projection still runs.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from ..gluon_names import barrier, function
from .paged_state import gated_norm, log_decay, matrix_pointers, ring_pointers, silu, unit_length


@function
def _convolve_history(
    conv_ptr: gl.tensor,
    state_ptr: gl.tensor,
    pages_ptr: gl.tensor,
    position: gl.tensor,
    channels: gl.tensor,
    LAYOUT: gl.constexpr,
) -> "tl.tuple":
    """Returns the convolution of the earlier inputs, and the new input's weight and place in the state."""
    WIDTH: gl.constexpr = LAYOUT.conv_width
    TAP_STRIDE: gl.constexpr = LAYOUT.heads * LAYOUT.channels
    total = 0.0
    for back in gl.static_range(1, WIDTH):
        ring = ring_pointers(state_ptr, pages_ptr, position - back, channels, LAYOUT)
        earlier = gl.load(ring, position >= back, other=0.0)
        total += earlier * gl.load(conv_ptr + (WIDTH - 1 - back) * TAP_STRIDE + channels)
    return total, gl.load(conv_ptr + (WIDTH - 1) * TAP_STRIDE + channels), ring  # it replaces the oldest


@function
def _convolve(history: "tl.tuple", x: gl.tensor, is_kept: gl.tensor) -> gl.tensor:
    """Finishes a convolution with its new input `x`, and stores that in the state if `is_kept`."""
    total, weight, ring = history
    gl.store(ring, x.to(gl.float32), is_kept)
    return silu(total + x * weight)


@function
def _hopper_delta_net_decode(
    qkv_ptr: gl.tensor,
    z_ptr: gl.tensor,
    b_ptr: gl.tensor,
    a_ptr: gl.tensor,
    conv_ptr: gl.tensor,
    rate_ptr: gl.tensor,
    dt_bias_ptr: gl.tensor,
    norm_ptr: gl.tensor,
    out_ptr: gl.tensor,
    arrivals_ptr: gl.tensor,
    spans_ptr: gl.tensor,
    state_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: int,
    scratch_row: int,
    EPS: gl.constexpr,
    QKV_STRIDE: gl.constexpr,
    Z_STRIDE: gl.constexpr,
    B_STRIDE: gl.constexpr,
    A_STRIDE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Advances one value head of one span by a token, and writes its part of `out`.

    `out` is [tokens, value heads * value size]. The value heads of a state head share their query and key,
    and so those channels' earlier inputs. They count themselves in `arrivals`, [spans, state heads], once
    they have read those, and the last one replaces the oldest input. A program lets the next kernel start
    only after that, so the counts of two layers cannot mix.
    """
    KEY: gl.constexpr = LAYOUT.key_size
    VALUE: gl.constexpr = LAYOUT.value_size
    by_row: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])  # of the matrix
    spread: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps() // 4, 4], [1, 0])  # of a vector
    span, value_head = gl.program_id(0) // LAYOUT.value_heads, gl.program_id(0) % LAYOUT.value_heads
    entry, head = spans_ptr + span * 4, value_head // LAYOUT.group
    token, row, start = gl.load(entry).to(gl.int64), gl.load(entry + 1), gl.load(entry + 2)
    if gl.load(entry + 3) == 0:
        tl.extra.cuda.gdc_launch_dependents()
        if gl.program_id(0) == 0:  # see `pdl_wait_if_first`
            tl.extra.cuda.gdc_wait()
        return
    has_state, first_row = row != scratch_row, value_head % LAYOUT.group * VALUE
    position, pages_ptr = gl.where(has_state, start, 0), table_ptr + row * table_stride
    state_ptr += head * LAYOUT.head_stride
    rows = first_row + gl.arange(0, VALUE, gl.SliceLayout(1, by_row))[:, None]
    state = matrix_pointers(
        state_ptr, pages_ptr, rows, gl.arange(0, KEY, gl.SliceLayout(0, by_row))[None, :], LAYOUT
    )
    matrix = gl.load(state, position > 0, other=0.0)
    keys = gl.arange(0, KEY, gl.SliceLayout(0, spread))[None, :]
    features = gl.arange(0, VALUE, gl.SliceLayout(0, spread))[None, :]
    values, sources = (
        2 * KEY + first_row + features,
        (conv_ptr + head * LAYOUT.channels, state_ptr, pages_ptr),
    )
    q_history = _convolve_history(*sources, position, keys, LAYOUT)
    k_history = _convolve_history(*sources, position, KEY + keys, LAYOUT)
    v_history = _convolve_history(*sources, position, values, LAYOUT)
    decays = value_head * KEY + keys if LAYOUT.is_kda else value_head
    rate, dt_bias = gl.load(rate_ptr + value_head), gl.load(dt_bias_ptr + decays)
    norm = gl.load(norm_ptr + features)
    barrier()  # all threads have read the inputs that are overwritten below
    is_last = has_state
    if LAYOUT.group > 1:
        earlier = gl.atomic_add(arrivals_ptr + span * LAYOUT.heads + head, 1, sem="acq_rel")
        is_last &= earlier % LAYOUT.group == LAYOUT.group - 1
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()

    x_ptr = qkv_ptr + token * QKV_STRIDE + head * LAYOUT.channels
    q, k, v = gl.load(x_ptr + keys), gl.load(x_ptr + KEY + keys), gl.load(x_ptr + values)
    a, b = gl.load(a_ptr + token * A_STRIDE + decays), gl.load(b_ptr + token * B_STRIDE + value_head)
    z = gl.load(z_ptr + token * Z_STRIDE + value_head * VALUE + features)
    q, k = _convolve(q_history, q, is_last), _convolve(k_history, k, is_last)
    v = gl.convert_layout(_convolve(v_history, v, has_state).permute((1, 0)), by_row)
    k = unit_length(gl.convert_layout(k, by_row), 1)
    decay = gl.exp(log_decay(a, rate, dt_bias))
    matrix *= gl.convert_layout(decay, by_row) if LAYOUT.is_kda else decay
    matrix += tl.sigmoid(b.to(gl.float32)) * (v - gl.sum(matrix * k, 1, keep_dims=True)) * k
    gl.store(state, matrix, has_state)
    q = unit_length(gl.convert_layout(q, by_row), 1) * KEY**-0.5
    outputs = gl.convert_layout(gl.sum(matrix * q, 1, keep_dims=True).permute((1, 0)), spread)
    targets = out_ptr + (token * LAYOUT.value_heads + value_head) * VALUE + features
    gl.store(targets, gated_norm(outputs, z, norm, EPS, LAYOUT).to(out_ptr.dtype.element_ty))
