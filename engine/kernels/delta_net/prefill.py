"""The Triton kernels for Gated DeltaNet's spans of several tokens, which work in chunks on tensor cores.

Within a chunk, let `g` be the running sum of the log decays, and `D[i, j] = exp(g[i] - g[j])`. What the
chunk's tokens write to a state `S`, and their outputs, are then

    U = T @ (V - exp(g) * K @ S.T),  where  T = inverse(I + beta * strictly_lower(K @ K.T * D)) * beta
    O = exp(g) * Q @ S.T + P @ U,    where  P = lower(Q @ K.T * D)

`T` and `P` do not depend on the state, so `_delta_net_solve` computes them for all chunks in parallel. Only
`_delta_net_scan` walks along a span, with its rows of `S` in registers. `_delta_net_convolve` runs before
these two, and `_delta_net_norm` after them. On Hopper, `hopper_scan.py` replaces the scan.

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
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiplies in the type of `right`."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@kernel
def _convolve_chunk(
    qkv_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    state_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    channels: tl.tensor,
    chunk: tl.tensor,
    has_state: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Returns the SiLU of the convolution, [CHUNK, channels]. The pointers are those of one state head.

    Only a span's first chunk reads earlier inputs from the state. So it is also the chunk that replaces them
    with the span's last inputs.
    """
    WIDTH: tl.constexpr = LAYOUT.conv_width
    TAP_STRIDE: tl.constexpr = LAYOUT.heads * LAYOUT.channels
    first, start, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 2), tl.load(chunk + 3)
    offset, tokens = tl.load(chunk + 4), tl.arange(0, CHUNK)[:, None]
    first_ptr, taps_ptr = qkv_ptr + first * QKV_STRIDE + channels, conv_ptr + channels
    total = 0.0
    for back in tl.static_range(WIDTH):
        exists = (tokens < count) & (offset + tokens >= back)
        inputs = tl.load(first_ptr + tokens * QKV_STRIDE - back * QKV_STRIDE, exists, other=0.0)
        total += inputs * tl.load(taps_ptr + (WIDTH - 1 - back) * TAP_STRIDE)
    if has_state & (offset == 0):
        for before in range(1, WIDTH):
            ring = ring_pointers(state_ptr, pages_ptr, start - before, channels, LAYOUT)
            kept = tl.load(ring, everywhere_if(start >= before), other=0.0)
            for token in range(WIDTH - before):
                weight = tl.load(taps_ptr + (WIDTH - 1 - before - token) * TAP_STRIDE)
                total += tl.where(tokens == token, kept * weight, 0.0)
        tl.debug_barrier()
        length = tl.load(chunk + 5)
        for token in range(tl.maximum(length - (WIDTH - 1), 0), length):
            ring = ring_pointers(state_ptr, pages_ptr, start + token, channels, LAYOUT)
            tl.store(ring, tl.load(first_ptr + tl.cast(token, tl.int64) * QKV_STRIDE))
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
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolves one chunk of a state head's query, key or one value into `mixed`, [tokens, heads * channels].

    The query and the key get unit length.
    """
    chunk = chunks_ptr + tl.program_id(1) * 6
    head, part = tl.program_id(0) // (2 + LAYOUT.group), tl.program_id(0) % (2 + LAYOUT.group)
    first, row, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    tokens, has_state = tl.arange(0, CHUNK)[:, None], row != scratch_row
    own, pages_ptr = head * LAYOUT.channels, table_ptr + row * table_stride
    pointers = qkv_ptr + own, conv_ptr + own, state_ptr + head * LAYOUT.head_stride, pages_ptr
    targets = mixed_ptr + (first + tokens) * (LAYOUT.heads * LAYOUT.channels) + own
    if part < 2:
        qk_channels = part * LAYOUT.key_size + tl.arange(0, LAYOUT.key_size)[None, :]
        qk = _convolve_chunk(*pointers, qk_channels, chunk, has_state, QKV_STRIDE, LAYOUT, CHUNK)
        tl.store(targets + qk_channels, unit_length(qk, 1), tokens < count)
    else:
        v_channels = (
            2 * LAYOUT.key_size + (part - 2) * LAYOUT.value_size + tl.arange(0, LAYOUT.value_size)[None, :]
        )
        v = _convolve_chunk(*pointers, v_channels, chunk, has_state, QKV_STRIDE, LAYOUT, CHUNK)
        tl.store(targets + v_channels, v, tokens < count)


@kernel
def _invert(lower: tl.tensor, MODEL_TYPE: tl.constexpr) -> tl.tensor:
    """Returns the inverse of I + `lower`, where `lower` is strictly lower triangular.

    Each round joins the inverses of pairs of diagonal blocks, whose size doubles. Unlike a power series, this
    has no large intermediate values when a chunk's keys are alike. So a 16-bit model multiplies in float16,
    which has the precision of TF32 at twice its speed.
    """
    TYPE: tl.constexpr = tl.float32 if MODEL_TYPE.is_fp32() else tl.float16
    CHUNK: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    negated = (-lower).to(TYPE)
    for level in tl.static_range(1, 6):  # a chunk has at most 64 tokens
        if CHUNK >> level > 1:
            blocks = inverse.to(TYPE)
            product = _dot(_dot(blocks, negated), blocks)
            inverse = tl.where((rows ^ columns) >> level == 1, product, inverse)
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
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `T`, `P` and `g` for one chunk of one value head.

    `factors` is [tokens, value heads, T or P, CHUNK], and `decays` is float32 [tokens, value heads].
    """
    chunk, value_head = chunks_ptr + tl.program_id(1) * 6, tl.program_id(0)
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index = tl.arange(0, CHUNK)
    tokens, exists = first + index, index < count
    a = tl.load(a_ptr + tokens * A_STRIDE + value_head, exists, other=0.0)
    beta = tl.sigmoid(tl.load(b_ptr + tokens * B_STRIDE + value_head, exists, other=0.0).to(tl.float32))
    g = tl.cumsum(log_decay(a, tl.load(rate_ptr + value_head), tl.load(dt_bias_ptr + value_head)), 0)
    tl.store(decays_ptr + tokens * LAYOUT.value_heads + value_head, g, exists)

    queries = mixed_ptr + (tokens[:, None] * LAYOUT.heads + value_head // LAYOUT.group) * LAYOUT.channels
    q = tl.load(queries + tl.arange(0, LAYOUT.key_size)[None, :], exists[:, None], other=0.0)
    k = tl.load(
        queries + LAYOUT.key_size + tl.arange(0, LAYOUT.key_size)[None, :], exists[:, None], other=0.0
    )
    rows, columns = index[:, None], index[None, :]
    between = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0))
    targets = factors_ptr + (tokens[:, None] * LAYOUT.value_heads + value_head) * (2 * CHUNK) + columns
    scores = tl.where(rows >= columns, _dot(q, tl.trans(k)) * between, 0.0)
    tl.store(targets + CHUNK, scores, exists[:, None])
    lower = tl.where(rows > columns, _dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    tl.store(targets, _invert(lower, k.dtype) * beta[None, :], exists[:, None])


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
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Like `_delta_net_solve`, with `decays` as [tokens, heads, key size].

    It also multiplies the queries and keys in `mixed` by exp(g), and writes the keys as they have decayed by
    the chunk's end to `late_keys`, [tokens, heads, key size].

    exp(g[i] - g[j]) cannot be split into exp(g[i]) * exp(-g[j]), which would overflow. So each round takes
    the pairs in opposite halves of a block, and splits their decay at its middle, into two factors below 1.
    """
    chunk, head = chunks_ptr + tl.program_id(1) * 6, tl.program_id(0)
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index, keys = tl.arange(0, CHUNK), tl.arange(0, LAYOUT.key_size)[None, :]
    rows, columns, exists = index[:, None], index[None, :], index[:, None] < count
    a = tl.load(a_ptr + (first + rows) * A_STRIDE + head * LAYOUT.key_size + keys, exists, other=0.0)
    g = tl.cumsum(
        log_decay(a, tl.load(rate_ptr + head), tl.load(dt_bias_ptr + head * LAYOUT.key_size + keys)), 0
    )
    decays = decays_ptr + (first * LAYOUT.heads + head) * LAYOUT.key_size + keys
    tl.store(decays + rows * (LAYOUT.heads * LAYOUT.key_size), g, exists)
    queries = mixed_ptr + ((first + rows) * LAYOUT.heads + head) * LAYOUT.channels + keys
    q, k = tl.load(queries, exists, other=0.0), tl.load(queries + LAYOUT.key_size, exists, other=0.0)
    tl.debug_barrier()
    to_end = tl.exp(tl.minimum(tl.load(decays + (count - 1) * (LAYOUT.heads * LAYOUT.key_size)) - g, 0.0))
    tl.store(
        late_keys_ptr + ((first + rows) * LAYOUT.heads + head) * LAYOUT.key_size + keys, k * to_end, exists
    )
    tl.store(queries, q * tl.exp(g), exists)
    tl.store(queries + LAYOUT.key_size, k * tl.exp(g), exists)

    scores = tl.where(rows == columns, _dot(q, tl.trans(k)), 0.0)
    lower, half = tl.zeros((CHUNK, CHUNK), tl.float32), 1
    while half < CHUNK:
        middles = tl.minimum(rows // (2 * half) * (2 * half) + half - 1, count - 1)
        to_middle = tl.exp(-tl.abs(g - tl.load(decays + middles * (LAYOUT.heads * LAYOUT.key_size))))
        decayed = (k * to_middle).to(k.dtype)
        is_pair = (rows > columns) & ((rows ^ columns) >= half) & ((rows ^ columns) < 2 * half)
        scores = tl.where(is_pair, _dot(q * to_middle, tl.trans(decayed)), scores)
        lower = tl.where(is_pair, _dot(decayed, tl.trans(decayed)), lower)
        half *= 2
    targets = factors_ptr + ((first + rows) * LAYOUT.heads + head) * (2 * CHUNK) + columns
    tl.store(targets + CHUNK, scores, exists)
    b = tl.load(b_ptr + (first + index) * B_STRIDE + head, index < count, other=0.0)
    beta = tl.sigmoid(b.to(tl.float32))
    tl.store(targets, _invert(lower * beta[:, None], k.dtype) * beta[None, :], exists)


@kernel
def _delta_net_scan(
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
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advances `ROWS` rows of one matrix along one span, and writes those features of `O` to `out`.

    It works on the transposes of `U` and `O`, so that the matrix needs no transposing. `late_keys` is
    None, except for KDA.
    """
    TILES: tl.constexpr = LAYOUT.group * LAYOUT.value_size // ROWS
    span = spans_ptr + tl.program_id(1) * 4
    head, first_row = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS
    first, row = tl.load(span).to(tl.int64), tl.load(span + 1)
    start, count = tl.load(span + 2), tl.load(span + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    has_state, pages_ptr = row != scratch_row, table_ptr + row * table_stride
    state_ptr += head * LAYOUT.head_stride
    index, keys = tl.arange(0, CHUNK), tl.arange(0, LAYOUT.key_size)[None, :]
    rows = first_row + tl.arange(0, ROWS)
    sources = matrix_pointers(state_ptr, pages_ptr, rows[:, None], keys, LAYOUT)
    matrix = tl.load(sources, everywhere_if(has_state & (start > 0)), other=0.0)
    value_head = head * LAYOUT.group + first_row // LAYOUT.value_size
    for offset in range(0, count, CHUNK):
        token, exists = first + offset, offset + index < count
        mixed = mixed_ptr + (token * LAYOUT.heads + head) * LAYOUT.channels
        queries = mixed + (index[:, None] * (LAYOUT.heads * LAYOUT.channels) + keys)
        q = tl.load(queries, exists[:, None], other=0.0)
        k = tl.load(queries + LAYOUT.key_size, exists[:, None], other=0.0)
        values = mixed + (
            index[None, :] * (LAYOUT.heads * LAYOUT.channels) + 2 * LAYOUT.key_size + rows[:, None]
        )
        v = tl.load(values, exists[None, :], other=0.0)
        factors = factors_ptr + (token * LAYOUT.value_heads + value_head) * (2 * CHUNK)
        factors += index[:, None] * (LAYOUT.value_heads * 2 * CHUNK) + index[None, :]
        solution = tl.load(factors, exists[:, None], other=0.0)
        scores = tl.load(factors + CHUNK, exists[:, None], other=0.0)
        last, rounded = tl.minimum(count - offset, CHUNK) - 1, matrix.to(k.dtype)
        if late_keys_ptr is None:
            decays = decays_ptr + token * LAYOUT.value_heads + value_head
            g = tl.load(decays + tl.minimum(index, last) * LAYOUT.value_heads)[None, :]
            g_last = tl.load(decays + last * LAYOUT.value_heads)
            from_start, to_end, late_keys = tl.exp(g), tl.exp(g_last - g), k
        else:  # the queries and keys already include their decays
            g_last = tl.load(decays_ptr + ((token + last) * LAYOUT.heads + head) * LAYOUT.key_size + keys)
            own = (
                late_keys_ptr
                + (token * LAYOUT.heads + head) * LAYOUT.key_size
                + (index[:, None] * (LAYOUT.heads * LAYOUT.key_size) + keys)
            )
            from_start, to_end, late_keys = 1.0, 1.0, tl.load(own, exists[:, None], other=0.0)

        writes = _dot(v - from_start * _dot(rounded, tl.trans(k)), tl.trans(solution))
        outputs = from_start * _dot(rounded, tl.trans(q)) + _dot(writes, tl.trans(scores))
        targets = out_ptr + (token * LAYOUT.heads + head) * (LAYOUT.group * LAYOUT.value_size)
        targets += index[None, :] * (LAYOUT.value_heads * LAYOUT.value_size) + rows[:, None]
        tl.store(targets, outputs * LAYOUT.key_size**-0.5, exists[None, :])
        matrix = matrix * tl.exp(g_last) + _dot(writes * to_end, late_keys)
    # The pointers are looked up again, so that they take no registers during the loop.
    finals = matrix_pointers(state_ptr, pages_ptr, rows[:, None], keys, LAYOUT)
    tl.store(finals, matrix, everywhere_if(has_state))


@kernel
def _delta_net_norm(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    EPS: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the gated norm in place to one chunk of one value head of `out`."""
    chunk = chunks_ptr + tl.program_id(1) * 6
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 3)
    pdl_launch_and_wait(PDL)
    if count == 0:
        return
    index, features = tl.arange(0, CHUNK)[:, None], tl.arange(0, LAYOUT.value_size)[None, :]
    columns = tl.program_id(0) * LAYOUT.value_size + features
    targets = out_ptr + (first + index) * (LAYOUT.value_heads * LAYOUT.value_size) + columns
    x = tl.load(targets, index < count, other=0.0).to(tl.float32)
    z = tl.load(z_ptr + (first + index) * Z_STRIDE + columns, index < count, other=0.0)
    tl.store(targets, gated_norm(x, z, tl.load(norm_ptr + features), EPS, LAYOUT), index < count)
