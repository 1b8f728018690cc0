"""The Triton kernel for Gated DeltaNet's spans of one token: the whole layer between its two projections.

Its time goes into reading and writing the state, so it does each once. A program has one span's state head.
It streams the head's matrices in tiles of rows, and loads the next tile while it works on the current one.
"""

import triton.language as tl

from ..launch import kernel, pdl_launch_dependents, pdl_wait, pdl_wait_if_first
from .paged_state import (
    everywhere_if,
    gated_norm,
    log_decay,
    matrix_pointers,
    ring_pointers,
    silu,
    unit_length,
)


@kernel
def _convolve_token(
    x_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    channels: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the SiLU of these channels' convolution, the token's own input, and its place in the state."""
    WIDTH: tl.constexpr = LAYOUT.conv_width
    TAP_STRIDE: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    x = tl.load(x_ptr + channels).to(tl.float32)
    total = x * tl.load(conv_ptr + (WIDTH - 1) * TAP_STRIDE + channels)
    for back in tl.static_range(1, WIDTH):
        ring = ring_pointers(state_ptr, pages_ptr, position - back, channels, LAYOUT)
        earlier = tl.load(ring, everywhere_if(position >= back), other=0.0)
        total += earlier * tl.load(conv_ptr + (WIDTH - 1 - back) * TAP_STRIDE + channels)
    return silu(total), x, ring  # the new input replaces the oldest


@kernel
def _delta_net_decode(
    qkv_ptr: tl.tensor,
    z_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    staging_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    state_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scratch_row: int,
    EPS: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advances one state head of one span by a token, and writes its part of `out`.

    `out` is [tokens, value heads * value size]. A tile has `ROWS` rows of one matrix. `PADDED_GROUP` is
    `LAYOUT.group` rounded up to a power of two, and the value heads beyond `LAYOUT.group` repeat the last one
    and store nothing.

    `staging` is float32 [programs, 2, group * value size]. It holds the values until their tile reads them,
    and the outputs until the norm does, because picking a tile's part out of registers would need many
    shuffles.
    """
    KEY: tl.constexpr = LAYOUT.key_size
    STACKED: tl.constexpr = LAYOUT.group * LAYOUT.value_size  # the rows of all the head's matrices
    span, head = spans_ptr + tl.program_id(0) // LAYOUT.heads * 4, tl.program_id(0) % LAYOUT.heads
    pdl_launch_dependents(PDL)
    token, row = tl.load(span).to(tl.int64), tl.load(span + 1)
    if tl.load(span + 3) == 0:
        pdl_wait_if_first(PDL)
        return
    has_state = everywhere_if(row != scratch_row)
    position = tl.where(row != scratch_row, tl.load(span + 2), 0)
    state_ptr += head * LAYOUT.head_stride
    staging_ptr += tl.program_id(0) * (2 * STACKED)
    pages_ptr = table_ptr + row * table_stride
    slots, features = tl.arange(0, PADDED_GROUP)[:, None], tl.arange(0, LAYOUT.value_size)[None, :]
    values = tl.minimum(slots, LAYOUT.group - 1) * LAYOUT.value_size + features
    rows, keys = tl.arange(0, ROWS)[:, None], tl.arange(0, KEY)[None, :]
    first_tile = matrix_pointers(state_ptr, pages_ptr, rows, keys, LAYOUT)
    pdl_wait(PDL)

    tile = tl.load(first_tile, everywhere_if(position > 0), other=0.0)
    x_ptr = qkv_ptr + token * QKV_STRIDE + head * LAYOUT.channels
    conv_ptr += head * LAYOUT.channels
    q, q_input, q_ring = _convolve_token(x_ptr, conv_ptr, state_ptr, pages_ptr, keys, position, LAYOUT)
    k, k_input, k_ring = _convolve_token(x_ptr, conv_ptr, state_ptr, pages_ptr, KEY + keys, position, LAYOUT)
    v, v_input, v_ring = _convolve_token(
        x_ptr, conv_ptr, state_ptr, pages_ptr, 2 * KEY + values, position, LAYOUT
    )
    tl.store(staging_ptr + values, v, slots < LAYOUT.group)
    tl.debug_barrier()  # All threads have now read the inputs that are overwritten next, and can see `v`.
    tl.store(q_ring, q_input, has_state)
    tl.store(k_ring, k_input, has_state)
    tl.store(v_ring, v_input, has_state & (slots < LAYOUT.group))
    q, k = unit_length(q, 1) * KEY**-0.5, unit_length(k, 1)

    for first_row in range(0, STACKED, ROWS):
        matrix, value_head = tile, head * LAYOUT.group + first_row // LAYOUT.value_size
        next_row = tl.minimum(first_row + ROWS, STACKED - ROWS)
        next_tile = matrix_pointers(state_ptr, pages_ptr, next_row + rows, keys, LAYOUT)
        tile = tl.load(next_tile, everywhere_if((position > 0) & (next_row > first_row)), other=0.0)
        decays = value_head * KEY + keys if LAYOUT.is_kda else value_head
        a, b = tl.load(a_ptr + token * A_STRIDE + decays), tl.load(b_ptr + token * B_STRIDE + value_head)
        rate, dt_bias = tl.load(rate_ptr + value_head), tl.load(dt_bias_ptr + decays)
        staged = staging_ptr + first_row + tl.arange(0, ROWS)
        tile_v = tl.load(staged)
        matrix *= tl.exp(log_decay(a, rate, dt_bias))
        matrix += (tl.sigmoid(b.to(tl.float32)) * (tile_v - tl.sum(matrix * k, 1)))[:, None] * k
        targets = matrix_pointers(state_ptr, pages_ptr, first_row + rows, keys, LAYOUT)
        tl.store(targets, matrix, has_state)
        tl.store(staged + STACKED, tl.sum(matrix * q, 1))

    z = tl.load(z_ptr + token * Z_STRIDE + head * STACKED + values)
    norm = tl.load(norm_ptr + features)
    tl.debug_barrier()
    result = gated_norm(tl.load(staging_ptr + STACKED + values), z, norm, EPS, LAYOUT)
    tl.store(out_ptr + (token * LAYOUT.heads + head) * STACKED + values, result, slots < LAYOUT.group)
