"""The per-head GEMM of the latent path, which applies the key or the value half of `kv_b_proj`.

`store.py` uses it to absorb the key half into the queries, and `merge.py` to apply the value half to the
result. It reads only the tokens in `latent_tokens`, which `metadata.py` describes.
"""

import triton.language as tl

from ..launch import Tiling, kernel, pdl_wait

_PROGRAMS_PER_SM = 4


def count_programs(num_tokens: int, heads: int, outputs: int, tiling: Tiling, num_sms: int) -> int:
    """Returns the programs for `project_by_head`: one for each tile of weights, repeated to fill the GPU."""
    tiles = heads * -(-outputs // tiling.block_n)
    return tiles * min(-(-num_tokens // tiling.block_m), max(1, _PROGRAMS_PER_SM * num_sms // tiles))


@kernel
def project_by_head(
    program: tl.tensor,
    num_programs: tl.tensor,
    x_ptr: tl.tensor,
    head_stride: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    IS_VALUE: tl.constexpr,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies rows of `x`, [rows, HEADS, INPUTS] with any strides, into `out`, [tokens, HEADS, OUTPUTS].

    For keys, `weights` is [HEADS, INPUTS, OUTPUTS], and `x` has a row for each token. For values, `weights`
    is [HEADS, OUTPUTS, INPUTS], and a token's row of `x` is that of its first split.

    A program loads one tile of weights before it waits for `x`, and keeps it for all its tokens.
    """
    per_head: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    head, first = program // per_head % HEADS, program // (per_head * HEADS) * BLOCK_M
    # The first block of tokens always runs, so that its weights need not wait for this load.
    if first >= tl.load(schedule_ptr, first > 0, 1):
        return
    inputs, outputs = tl.arange(0, BLOCK_K), program % per_head * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    at = outputs * INPUTS + inputs[:, None] if IS_VALUE else inputs[:, None] * OUTPUTS + outputs
    is_weight = (inputs < INPUTS)[:, None] & (outputs < OUTPUTS)
    weights = tl.load(weights_ptr + head * (INPUTS * OUTPUTS) + at, is_weight, 0.0)
    num_tokens, step = tl.load(schedule_ptr), num_programs // (per_head * HEADS) * BLOCK_M
    slots = first + tl.arange(0, BLOCK_M)[:, None]
    rows = tl.load(tokens_ptr + slots * 3 + (1 if IS_VALUE else 0), slots < num_tokens, 0)
    tokens = tl.load(tokens_ptr + slots * 3, slots < num_tokens, 0)
    pdl_wait(PDL)
    for _ in range(first, num_tokens, step):
        is_token = slots < num_tokens
        sources = x_ptr + rows.to(tl.int64) * ROW_STRIDE + head.to(tl.int64) * head_stride + inputs[None, :]
        x = tl.load(sources, is_token & (inputs < INPUTS)[None, :], 0.0, cache_modifier=".cg")
        targets = out_ptr + (tokens.to(tl.int64) * HEADS + head) * OUTPUTS + outputs
        slots += step
        rows = tl.load(tokens_ptr + slots * 3 + (1 if IS_VALUE else 0), slots < num_tokens, 0)
        tokens = tl.load(tokens_ptr + slots * 3, slots < num_tokens, 0)
        tl.store(targets, tl.dot(x, weights, input_precision="ieee"), is_token & (outputs < OUTPUTS))
