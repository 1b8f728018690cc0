"""The Triton kernels for Gated DeltaNet's spans of several tokens, which work in chunks on tensor cores.

Within a chunk, let `g` be the running sum of the log decays, and `D[i, j] = exp(g[i] - g[j])`. What the
chunk's tokens write to a state `S`, and their outputs, are then

    U = T @ (V - exp(g) * K @ S.T),  where  T = inverse(I + beta * strictly_lower(K @ K.T * D)) * beta
    O = exp(g) * Q @ S.T + P @ U,    where  P = lower(Q @ K.T * D)

`T` and `P` do not depend on the state, so `_delta_net_solve` computes them for all chunks in parallel. Only
`_delta_net_scan` walks along a span, with its rows of `S` in registers. `_delta_net_convolve` runs before
these two, and `_delta_net_norm` after them.

In KDA, `g` differs between a key's features, so it applies to `Q` and `K` before they are multiplied.
`_kda_solve` then takes the place of `_delta_net_solve`.
"""

import triton.language as tl

from ..launch import kernel, pdl_launch_and_wait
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
def _dot(left: tl.tensor, right: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Multiplies in the type of `right`. Float32 is rounded to TF32, unless `EXACT` is set."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee" if EXACT else "tf32")


@kernel
def _convolve_chunk(
    x_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    channels: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    has_state: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Returns the SiLU of the convolution, [CHUNK, channels]. `x_ptr` points to the chunk's first token."""
    TAP_STRIDE: tl.constexpr = HEADS * (2 * KEY + GROUP * VALUE)
    tokens = tl.arange(0, CHUNK)[:, None]
    x_ptr += tokens * QKV_STRIDE + channels
    total = tl.load(x_ptr, tokens < count, other=0.0) * tl.load(
        conv_ptr + (WIDTH - 1) * TAP_STRIDE + channels
    )
    for back in tl.static_range(1, WIDTH):
        earlier = tl.load(x_ptr - back * QKV_STRIDE, (tokens < count) & (offset + tokens >= back), other=0.0)
        total += earlier * tl.load(conv_ptr + (WIDTH - 1 - back) * TAP_STRIDE + channels)
    if has_state & (offset == 0):  # the span's first tokens also read inputs from the state
        for before in tl.static_range(1, WIDTH):
            ring = ring_pointers(
                state_ptr, pages_ptr, start - before, channels, GROUP, KEY, VALUE, WIDTH, PAGE_STRIDE, PIECE
            )
            kept = tl.load(ring, everywhere_if(start >= before), other=0.0)
            for token in tl.static_range(WIDTH - before):
                weight = tl.load(conv_ptr + (WIDTH - 1 - before - token) * TAP_STRIDE + channels)
                total += tl.where(tokens == token, kept * weight, 0.0)
    return silu(total)


@kernel
def _delta_net_convolve(
    qkv_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    state_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scratch_row: int,
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolves one chunk of a state head's query, key or one value into `mixed`, [tokens, HEADS * channels].

    The query and the key get unit length. The state is only read.
    """
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    chunk = chunks_ptr + tl.program_id(0) * 5
    head, part = tl.program_id(1) // (2 + GROUP), tl.program_id(1) % (2 + GROUP)
    first, row, start = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2)
    count, offset = tl.load(chunk + 3), tl.load(chunk + 4)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    tokens, has_state = tl.arange(0, CHUNK)[:, None], row != scratch_row
    x_ptr, pages_ptr = qkv_ptr + first * QKV_STRIDE + head * CHANNELS, table_ptr + row * table_stride
    conv_ptr += head * CHANNELS
    state_ptr += head * HEAD_STRIDE
    targets = mixed_ptr + ((first + tokens) * HEADS + head) * CHANNELS
    if part < 2:
        qk_channels = part * KEY + tl.arange(0, KEY)[None, :]
        qk = _convolve_chunk(
            x_ptr, conv_ptr, state_ptr, pages_ptr, qk_channels, start, offset, count, has_state,
            QKV_STRIDE, HEADS, GROUP, KEY, VALUE, WIDTH, PAGE_STRIDE, PIECE, CHUNK,
        )  # fmt: skip
        tl.store(targets + qk_channels, unit_length(qk, 1), tokens < count)
    else:
        v_channels = 2 * KEY + (part - 2) * VALUE + tl.arange(0, VALUE)[None, :]
        v = _convolve_chunk(
            x_ptr, conv_ptr, state_ptr, pages_ptr, v_channels, start, offset, count, has_state,
            QKV_STRIDE, HEADS, GROUP, KEY, VALUE, WIDTH, PAGE_STRIDE, PIECE, CHUNK,
        )  # fmt: skip
        tl.store(targets + v_channels, v, tokens < count)


@kernel
def _invert(lower: tl.tensor, CHUNK: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """Returns the inverse of I + `lower`, where `lower` is strictly lower triangular.

    Each round joins the inverses of pairs of diagonal blocks, whose size doubles. Unlike a power series, this
    has no large intermediate values when a chunk's keys are alike.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    size = 2
    while size < CHUNK:
        corners = tl.where(((rows ^ columns) >= size) & ((rows ^ columns) < 2 * size), lower, 0.0)
        inverse -= _dot(_dot(inverse, corners, EXACT), inverse, EXACT)
        size *= 2
    return inverse


@kernel
def _delta_net_solve(
    mixed_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    EXACT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `T`, `P` and `g` for one chunk of one value head.

    `factors` is [tokens, value heads, T or P, CHUNK], and `decays` is float32 [tokens, value heads].
    """
    chunk, value_head = chunks_ptr + tl.program_id(0) * 5, tl.program_id(1)
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index = tl.arange(0, CHUNK)
    tokens, exists = first + index, index < count
    a = tl.load(a_ptr + tokens * A_STRIDE + value_head, exists, other=0.0)
    beta = tl.sigmoid(tl.load(b_ptr + tokens * B_STRIDE + value_head, exists, other=0.0).to(tl.float32))
    g = tl.cumsum(log_decay(a, tl.load(rate_ptr + value_head), tl.load(dt_bias_ptr + value_head)), 0)
    tl.store(decays_ptr + tokens * (HEADS * GROUP) + value_head, g, exists)

    queries = mixed_ptr + (tokens[:, None] * HEADS + value_head // GROUP) * (2 * KEY + GROUP * VALUE)
    q = tl.load(queries + tl.arange(0, KEY)[None, :], exists[:, None], other=0.0)
    k = tl.load(queries + KEY + tl.arange(0, KEY)[None, :], exists[:, None], other=0.0)
    rows, columns = index[:, None], index[None, :]
    between = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0))
    targets = factors_ptr + (tokens[:, None] * (HEADS * GROUP) + value_head) * (2 * CHUNK) + columns
    scores = tl.where(rows >= columns, _dot(q, tl.trans(k), EXACT) * between, 0.0)
    tl.store(targets + CHUNK, scores, exists[:, None])
    lower = tl.where(rows > columns, _dot(k, tl.trans(k), EXACT) * between * beta[:, None], 0.0)
    tl.store(targets, _invert(lower, CHUNK, EXACT) * beta[None, :], exists[:, None])


@kernel
def _kda_solve(
    mixed_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    late_keys_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    EXACT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Like `_delta_net_solve`, with `decays` as [tokens, HEADS, KEY].

    It also multiplies the queries and keys in `mixed` by exp(g), and writes the keys as they have decayed by
    the chunk's end to `late_keys`, [tokens, HEADS, KEY].

    exp(g[i] - g[j]) cannot be split into exp(g[i]) * exp(-g[j]), which would overflow. So each round takes
    the pairs in opposite halves of a block, and splits their decay at its middle, into two factors below 1.
    """
    chunk, head = chunks_ptr + tl.program_id(0) * 5, tl.program_id(1)
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index, keys = tl.arange(0, CHUNK), tl.arange(0, KEY)[None, :]
    rows, columns, exists = index[:, None], index[None, :], index[:, None] < count
    a = tl.load(a_ptr + (first + rows) * A_STRIDE + head * KEY + keys, exists, other=0.0)
    g = tl.cumsum(log_decay(a, tl.load(rate_ptr + head), tl.load(dt_bias_ptr + head * KEY + keys)), 0)
    decays = decays_ptr + (first * HEADS + head) * KEY + keys
    tl.store(decays + rows * (HEADS * KEY), g, exists)
    queries = mixed_ptr + ((first + rows) * HEADS + head) * (2 * KEY + VALUE) + keys
    q, k = tl.load(queries, exists, other=0.0), tl.load(queries + KEY, exists, other=0.0)
    tl.debug_barrier()
    to_end = tl.exp(tl.minimum(tl.load(decays + (count - 1) * (HEADS * KEY)) - g, 0.0))
    tl.store(late_keys_ptr + ((first + rows) * HEADS + head) * KEY + keys, k * to_end, exists)
    tl.store(queries, q * tl.exp(g), exists)
    tl.store(queries + KEY, k * tl.exp(g), exists)

    scores = tl.where(rows == columns, _dot(q, tl.trans(k), EXACT), 0.0)
    lower, half = tl.zeros((CHUNK, CHUNK), tl.float32), 1
    while half < CHUNK:
        middles = tl.minimum(rows // (2 * half) * (2 * half) + half - 1, count - 1)
        to_middle = tl.exp(-tl.abs(g - tl.load(decays + middles * (HEADS * KEY))))
        decayed = (k * to_middle).to(k.dtype)
        is_pair = (rows > columns) & ((rows ^ columns) >= half) & ((rows ^ columns) < 2 * half)
        scores = tl.where(is_pair, _dot(q * to_middle, tl.trans(decayed), EXACT), scores)
        lower = tl.where(is_pair, _dot(decayed, tl.trans(decayed), EXACT), lower)
        half *= 2
    targets = factors_ptr + ((first + rows) * HEADS + head) * (2 * CHUNK) + columns
    tl.store(targets + CHUNK, scores, exists)
    b = tl.load(b_ptr + (first + index) * B_STRIDE + head, index < count, other=0.0)
    beta = tl.sigmoid(b.to(tl.float32))
    tl.store(targets, _invert(lower * beta[:, None], CHUNK, EXACT) * beta[None, :], exists)


@kernel
def _delta_net_scan(
    qkv_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    late_keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    state_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scratch_row: int,
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advances `ROWS` rows of one matrix along one span, and writes those features of `O` to `out`.

    It works on the transposes of `U` and `O`, so that the matrix needs no transposing. A state head's first
    program also saves the convolution's last inputs. `late_keys` is None, except for KDA.
    """
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    TILES: tl.constexpr = GROUP * VALUE // ROWS
    span = spans_ptr + tl.program_id(1) * 4
    head, first_row = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS
    first, row, start, count = (
        tl.load(span).to(tl.int64),
        tl.load(span + 1),
        tl.load(span + 2),
        tl.load(span + 3),
    )
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    has_state, pages_ptr = row != scratch_row, table_ptr + row * table_stride
    state_ptr += head * HEAD_STRIDE
    if has_state & (first_row == 0):
        for offset in range(tl.maximum(count - (WIDTH - 1), 0), count):
            for block in tl.static_range(0, CHANNELS, 256):
                channels = tl.minimum(block + tl.arange(0, 256), CHANNELS - 1)
                ring = ring_pointers(
                    state_ptr,
                    pages_ptr,
                    start + offset,
                    channels,
                    GROUP,
                    KEY,
                    VALUE,
                    WIDTH,
                    PAGE_STRIDE,
                    PIECE,
                )
                x = tl.load(qkv_ptr + (first + offset) * QKV_STRIDE + head * CHANNELS + channels)
                tl.store(ring, x, block + tl.arange(0, 256) < CHANNELS)

    sources = matrix_pointers(state_ptr, pages_ptr, first_row, ROWS, KEY, PAGE_STRIDE, PIECE)
    matrix = tl.load(sources, everywhere_if(has_state & (start > 0)), other=0.0)
    value_head = head * GROUP + first_row // VALUE
    index, keys, rows = tl.arange(0, CHUNK), tl.arange(0, KEY)[None, :], first_row + tl.arange(0, ROWS)
    for offset in range(0, count, CHUNK):
        token, exists = first + offset, offset + index < count
        mixed = mixed_ptr + (token * HEADS + head) * CHANNELS
        queries = mixed + (index[:, None] * (HEADS * CHANNELS) + keys)
        q = tl.load(queries, exists[:, None], other=0.0)
        k = tl.load(queries + KEY, exists[:, None], other=0.0)
        values = mixed + (index[None, :] * (HEADS * CHANNELS) + 2 * KEY + rows[:, None])
        v = tl.load(values, exists[None, :], other=0.0)
        factors = factors_ptr + (token * (HEADS * GROUP) + value_head) * (2 * CHUNK)
        factors += index[:, None] * (HEADS * GROUP * 2 * CHUNK) + index[None, :]
        solution = tl.load(factors, exists[:, None], other=0.0)
        scores = tl.load(factors + CHUNK, exists[:, None], other=0.0)
        last, rounded = tl.minimum(count - offset, CHUNK) - 1, matrix.to(k.dtype)
        if late_keys_ptr is None:
            decays = decays_ptr + token * (HEADS * GROUP) + value_head
            g = tl.load(decays + tl.minimum(index, last) * (HEADS * GROUP))[None, :]
            g_last = tl.load(decays + last * (HEADS * GROUP))
            from_start, to_end, late_keys = tl.exp(g), tl.exp(g_last - g), k
        else:  # the queries and keys already include their decays
            g_last = tl.load(decays_ptr + ((token + last) * HEADS + head) * KEY + keys)
            own = late_keys_ptr + (token * HEADS + head) * KEY + (index[:, None] * (HEADS * KEY) + keys)
            from_start, to_end, late_keys = 1.0, 1.0, tl.load(own, exists[:, None], other=0.0)

        writes = _dot(v - from_start * _dot(rounded, tl.trans(k), EXACT), tl.trans(solution), EXACT)
        outputs = from_start * _dot(rounded, tl.trans(q), EXACT) + _dot(writes, tl.trans(scores), EXACT)
        targets = out_ptr + (token * HEADS + head) * (GROUP * VALUE)
        targets += index[None, :] * (HEADS * GROUP * VALUE) + rows[:, None]
        tl.store(targets, outputs * KEY**-0.5, exists[None, :])
        matrix = matrix * tl.exp(g_last) + _dot(writes * to_end, late_keys, EXACT)
    # The pointers are looked up again, so that they take no registers during the loop.
    finals = matrix_pointers(state_ptr, pages_ptr, first_row, ROWS, KEY, PAGE_STRIDE, PIECE)
    tl.store(finals, matrix, everywhere_if(has_state))


@kernel
def _delta_net_norm(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    EPS: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    KDA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the gated norm in place to one chunk of one head of `out`, [tokens, value heads * VALUE]."""
    chunk = chunks_ptr + tl.program_id(0) * 5
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index, features = tl.arange(0, CHUNK)[:, None], tl.arange(0, VALUE)[None, :]
    columns = tl.program_id(1) * VALUE + features
    targets = out_ptr + (first + index) * (tl.num_programs(1) * VALUE) + columns
    x = tl.load(targets, index < count, other=0.0).to(tl.float32)
    z = tl.load(z_ptr + (first + index) * Z_STRIDE + columns, index < count, other=0.0)
    tl.store(targets, gated_norm(x, z, tl.load(norm_ptr + features), EPS, VALUE, KDA), index < count)
