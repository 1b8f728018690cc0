"""The Triton kernels of an MoE layer: top-k routing, two grouped GEMMs, and the weighted sum.

Every launch's size depends only on the number of tokens, so a CUDA graph can hold them. A "pair" is a token
with one of its top-k experts, and has the number `token * top_k + choice`. Routing appends each pair to its
expert's list in any order, which changes no result. The weights of an expert without tokens are never read.
"""

import torch
import triton.language as tl
from torch import Tensor

from .activation import gelu_logit
from .interface import ExpertWeights
from .launch import Tiling, kernel, kernel_for_any_rows, pdl_launch_and_wait, pdl_options, power_of_two

_SUM_BLOCK = 1024


def tiling_for(pairs_per_expert: float, tuned: bool) -> Tiling:
    """Returns the grouped GEMM's tiling. In the first GEMM, `block_n` counts gate and up rows together."""
    if not tuned:
        return Tiling(16, 64, 64, 4, 2)
    return Tiling(16, 64, 128, 4, 4) if pairs_per_expert <= 16 else Tiling(64, 128, 64, 4, 4)


@kernel
def _keep_top_groups(
    top_k_scores: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """Masks the experts outside the `TOP_GROUPS` best groups. Both tensors have an entry per expert.

    A group's score is that of its best expert, or with `BY_TWO` the sum of its two best.
    """
    experts, scores = (
        tl.arange(0, top_k_scores.shape[0]),
        tl.full(top_k_scores.shape, float("-inf"), tl.float32),
    )
    for group in range(GROUPS):
        own = tl.where(groups == group, top_k_scores, float("-inf"))
        score, best = tl.max(own, 0, return_indices=True)
        if BY_TWO:
            score += tl.max(tl.where(experts == best, float("-inf"), own))
        scores = tl.where(groups == group, score, scores)
    kept = experts < 0
    for _ in range(TOP_GROUPS):
        best = tl.argmax(tl.where(kept, float("-inf"), scores), 0)
        kept |= groups == tl.sum(tl.where(experts == best, groups, 0))
    return tl.where(kept, top_k_scores, float("-inf"))


@kernel_for_any_rows
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    FIRST: tl.constexpr,
    LOCAL: tl.constexpr,
    ZERO_EXPERTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Picks one token's top-k experts from `logits`, [rows, EXPERTS], and lists its pairs by expert.

    It writes the routing `weights`, [rows, TOP_K], in which an expert on another rank gets 0. It appends each
    local pair to `lists`, [LOCAL, rows], whose lengths are in `counts`, [LOCAL]. `identity`, [rows], gets the
    total weight of the token's zero experts, which are the last `ZERO_EXPERTS`.
    """
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    mask = experts < EXPERTS
    pdl_launch_and_wait(PDL)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, mask, other=float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    # A padding token may be NaN, and must still be routed.
    top_k_scores = tl.where(scores == scores, scores, 0.0)
    if bias_ptr is not None:
        top_k_scores += tl.load(bias_ptr + experts, mask, other=0.0)
    top_k_scores = tl.where(mask, top_k_scores, float("-inf"))
    if TOP_GROUPS < GROUPS:
        top_k_scores = _keep_top_groups(
            top_k_scores, experts // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS, SIGMOID
        )
    choices = tl.full((BLOCK,), -1, tl.int32)
    for choice in range(TOP_K):
        is_best = experts == tl.argmax(top_k_scores, 0)
        choices, top_k_scores = (
            tl.where(is_best, choice, choices),
            tl.where(is_best, float("-inf"), top_k_scores),
        )
    chosen, pairs, own = choices >= 0, token * TOP_K + choices, experts - FIRST
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if scales_ptr is not None:
        scores *= tl.load(scales_ptr + experts, mask, other=0.0)
    if identity_ptr is not None:
        is_zero = chosen & (experts >= EXPERTS - ZERO_EXPERTS)
        tl.store(identity_ptr + token, tl.sum(tl.where(is_zero, scores * SCALE, 0.0)))
    is_local = chosen & (own >= 0) & (own < LOCAL)
    tl.store(weights_ptr + pairs, tl.where(is_local, scores * SCALE, 0.0), chosen)
    slots = tl.atomic_add(counts_ptr + own, 1, is_local, sem="relaxed")
    tl.store(lists_ptr + own * rows + slots, pairs, is_local)


@kernel
def _activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Applies an `ExpertActivation`. The clamps use `tl.where`, which lets a NaN through."""
    if KIND == "clamped_swiglu":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        logit = ALPHA * gate
    elif KIND == "gelu":
        logit = gelu_logit(gate)
    else:
        logit = gate
    return gate * (tl.sigmoid(logit) * up)


@kernel_for_any_rows
def _grouped_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    LOCAL: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `BLOCK_N` columns of `out`, [pairs, N], for one tile of one expert's pairs.

    If `GATED`, `x` is [tokens, K], the weights are [LOCAL, 2 * N, K], and the epilogue is the activation.
    Otherwise `x` is [pairs, K] and the weights are [LOCAL, N, K]. `bias` has one entry for each weight row.
    """
    blocks = (N + BLOCK_N - 1) // BLOCK_N
    tile, experts = tl.program_id(0) // blocks, tl.arange(0, LOCAL_BLOCK)
    pdl_launch_and_wait(PDL)
    tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < LOCAL, other=0), BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= LOCAL:
        return
    slots = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = slots < tl.load(counts_ptr + expert)
    pairs = tl.load(lists_ptr + expert * rows + slots, mask, other=0).to(tl.int64)
    outputs, inputs = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    xs = x_ptr + (pairs // TOP_K if GATED else pairs)[:, None] * K + inputs[None, :]
    first_row = expert.to(tl.int64) * (2 * N if GATED else N)
    weights = weight_ptr + (first_row + outputs % N)[None, :] * K + inputs[:, None]
    acc, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = inputs < K - start
        x = tl.load(xs + start, mask[:, None] & inside[None, :], other=0.0)
        acc = tl.dot(x, tl.load(weights + start, inside[:, None], other=0.0), acc, input_precision="ieee")
        if GATED:
            ups = tl.load(weights + N * K + start, inside[:, None], other=0.0)
            up = tl.dot(x, ups, up, input_precision="ieee")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + first_row + outputs % N)[None, :]
        if GATED:
            up += tl.load(bias_ptr + first_row + N + outputs % N)[None, :]
    if GATED:
        acc = _activate(acc, up, ACTIVATION, ALPHA, LIMIT)
    tl.store(out_ptr + pairs[:, None] * N + outputs[None, :], acc, mask[:, None] & (outputs < N)[None, :])


@kernel
def _moe_sum(
    pairs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the weighted sum of a token's rows of [pairs, WIDTH], plus `shared`, to [tokens, WIDTH].

    With zero experts it also adds the token's input `x`, weighted by its entry of `identity`.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, acc = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    pdl_launch_and_wait(PDL)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(weights_ptr + pair)
        is_written = columns < tl.where(weight != 0, WIDTH, 0)
        acc += weight * tl.load(pairs_ptr + pair * WIDTH + columns, is_written, other=0.0)
    if shared_ptr is not None:
        acc += tl.load(shared_ptr + token * WIDTH + columns, inside, other=0.0)
    if identity_ptr is not None:
        acc += tl.load(identity_ptr + token) * tl.load(x_ptr + token * WIDTH + columns, inside, other=0.0)
    tl.store(out_ptr + token * WIDTH + columns, acc, inside)


def forward(x: Tensor, logits: Tensor, experts: ExpertWeights, shared: Tensor | None, tuned: bool) -> Tensor:
    """Implements `Kernels.fused_moe`.

    `x` and `shared` are contiguous [tokens, hidden], and `logits` is float32 [tokens, all experts].
    """
    (tokens, hidden), (local, _, width), routing = x.shape, experts.down.shape, experts.routing
    top_k, pairs, pdl = routing.top_k, tokens * routing.top_k, pdl_options(x.device)
    weights, counts = logits.new_empty(pairs), logits.new_zeros(local, dtype=torch.int32)
    lists = counts, counts.new_empty(local, tokens), tokens
    identity, inputs = (logits.new_empty(tokens), x) if experts.zero_experts else (None, None)
    shape = experts.first, local, experts.zero_experts, *routing, max(32, power_of_two(routing.num_experts))
    _route[(tokens,)](
        logits, experts.bias, experts.scales, weights, identity, *lists, *shape, num_warps=1, **pdl
    )

    block_m, weight_rows, block_k, warps, stages = tiling_for(pairs / routing.num_experts, tuned)
    max_tiles = min(local, pairs) + pairs // block_m

    def gemm(source: Tensor, matrices: Tensor, bias: Tensor | None, n: int, gated: bool) -> Tensor:
        out, block_n = x.new_empty(pairs, n), weight_rows // (1 + gated)
        sizes = local, power_of_two(local), n, source.shape[1], top_k, gated, block_m, block_n, block_k
        _grouped_gemm[(max_tiles * -(-n // block_n),)](
            *(source, matrices, bias, out, *lists, *sizes, *experts.activation),
            num_warps=warps,
            num_stages=stages,
            **pdl,
        )
        return out

    activated = gemm(x, experts.gate_up, experts.gate_up_bias, width, True)
    results = gemm(activated, experts.down, experts.down_bias, hidden, False)
    out, grid = torch.empty_like(x), (tokens, -(-hidden // _SUM_BLOCK))
    _moe_sum[grid](results, weights, shared, identity, inputs, out, hidden, top_k, _SUM_BLOCK, **pdl)
    return out
