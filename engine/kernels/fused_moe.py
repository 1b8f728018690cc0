"""A mixture of experts, in launches whose sizes depend only on the number of tokens, as graphs need.

A pair is a token with one of its chosen experts, numbered `token * chosen + choice`. Routing appends
each pair to its expert's list, in any order, which changes no result. An idle expert is never read.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .interface import ExpertWeights
from .launch import await_inputs, kernel, kernel_for_any_rows, overlap, power_of_two

_SUM_BLOCK = 1024


class Tiling(NamedTuple):
    pairs: int
    outputs: int  # rows of weights, of gate and up together
    inputs: int
    warps: int
    stages: int


def tiling_for(pairs_an_expert: float, on_hopper: bool) -> Tiling:
    if not on_hopper:
        return Tiling(16, 64, 64, 4, 2)
    return Tiling(16, 64, 128, 4, 4) if pairs_an_expert <= 16 else Tiling(64, 128, 64, 4, 4)


@kernel
def _keep_best_groups(
    ranks: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr, BY_TWO: tl.constexpr
) -> tl.tensor:
    """A group counts as its best expert, or as its two best together."""
    experts, merits = tl.arange(0, ranks.shape[0]), tl.full(ranks.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, ranks, float("-inf"))
        merit, best = tl.max(own, 0, return_indices=True)
        if BY_TWO:
            merit += tl.max(tl.where(experts == best, float("-inf"), own))
        merits = tl.where(groups == group, merit, merits)
    kept = experts < 0
    for _ in range(KEPT):
        best = tl.argmax(tl.where(kept, float("-inf"), merits), 0)
        kept |= groups == tl.sum(tl.where(experts == best, groups, 0))
    return tl.where(kept, ranks, float("-inf"))


@kernel_for_any_rows
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    FIRST: tl.constexpr,
    OWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token. A pair whose expert is on another rank gets a share of 0."""
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    real = experts < EXPERTS
    await_inputs(OVERLAP)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, real, other=float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranks = tl.where(scores == scores, scores, 0.0)  # padding may hold NaN, and must still choose properly
    if bias_ptr is not None:
        ranks += tl.load(bias_ptr + experts, real, other=0.0)
    ranks = tl.where(real, ranks, float("-inf"))
    if KEPT < GROUPS:
        ranks = _keep_best_groups(ranks, experts // (EXPERTS // GROUPS), GROUPS, KEPT, SIGMOID)
    choices = tl.full((BLOCK,), -1, tl.int32)
    for choice in range(CHOSEN):
        is_best = experts == tl.argmax(ranks, 0)
        choices, ranks = tl.where(is_best, choice, choices), tl.where(is_best, float("-inf"), ranks)
    chosen, pairs, own = choices >= 0, token * CHOSEN + choices, experts - FIRST
    if NORMALISED:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    is_own = chosen & (own >= 0) & (own < OWN)
    tl.store(shares_ptr + pairs, tl.where(is_own, scores * SCALE, 0.0), chosen)
    places = tl.atomic_add(counts_ptr + own, 1, is_own, sem="relaxed")
    tl.store(lists_ptr + own * rows + places, pairs, is_own)


@kernel_for_any_rows
def _expert_product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    OWN: tl.constexpr,
    OWN_BLOCK: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHOSEN: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some outputs for one tile of an expert's pairs. Gated, it reads tokens and applies the activation."""
    blocks = (N + OUTPUTS - 1) // OUTPUTS
    tile, experts = tl.program_id(0) // blocks, tl.arange(0, OWN_BLOCK)
    await_inputs(OVERLAP)
    tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < OWN, other=0), PAIRS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= OWN:
        return
    places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    real = places < tl.load(counts_ptr + expert)
    pairs = tl.load(lists_ptr + expert * rows + places, real, other=0).to(tl.int64)
    outputs, inputs = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    xs = x_ptr + (pairs // CHOSEN if GATED else pairs)[:, None] * K + inputs[None, :]
    first_row = expert.to(tl.int64) * (2 * N if GATED else N)
    weights = weight_ptr + (first_row + outputs % N)[None, :] * K + inputs[:, None]
    total, up = tl.zeros((PAIRS, OUTPUTS), tl.float32), tl.zeros((PAIRS, OUTPUTS), tl.float32)
    for start in range(0, K, INPUTS):
        inside = inputs < K - start
        x = tl.load(xs + start, real[:, None] & inside[None, :], other=0.0)
        total = tl.dot(x, tl.load(weights + start, inside[:, None], other=0.0), total, input_precision="ieee")
        if GATED:
            ups = tl.load(weights + N * K + start, inside[:, None], other=0.0)
            up = tl.dot(x, ups, up, input_precision="ieee")
    if GATED:
        total *= tl.sigmoid(total) * up
    tl.store(out_ptr + pairs[:, None] * N + outputs[None, :], total, real[:, None] & (outputs < N)[None, :])


@kernel
def _sum_pairs(
    pairs_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    await_inputs(OVERLAP)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        share = tl.load(shares_ptr + pair)
        is_written = columns < tl.where(share != 0, WIDTH, 0)
        total += share * tl.load(pairs_ptr + pair * WIDTH + columns, is_written, other=0.0)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * WIDTH + columns, inside, other=0.0)
    tl.store(out_ptr + token * WIDTH + columns, total, inside)


def mix(x: Tensor, logits: Tensor, experts: ExpertWeights, shared: Tensor | None, on_hopper: bool) -> Tensor:
    """`x` and `shared` are contiguous [tokens, hidden], and `logits` float32 [tokens, all experts]."""
    (tokens, hidden), (own, _, width), routing = x.shape, experts.down.shape, experts.routing
    pairs, launch = tokens * routing.top_k, overlap(x.device)
    shares, counts = logits.new_empty(pairs), logits.new_zeros(own, dtype=torch.int32)
    lists = counts, counts.new_empty(own, tokens), tokens
    shape = experts.first, own, *routing, max(32, power_of_two(routing.num_experts))
    _route[(tokens,)](logits, experts.bias, shares, *lists, *shape, num_warps=1, **launch)

    tiling = tiling_for(pairs / routing.num_experts, on_hopper)
    most_tiles = min(own, pairs) + pairs // tiling.pairs

    def product(source: Tensor, weights: Tensor, n: int, gated: bool) -> Tensor:
        out, outputs = x.new_empty(pairs, n), tiling.outputs // (1 + gated)
        _expert_product[(most_tiles * -(-n // outputs),)](
            *(
                source,
                weights,
                out,
                *lists,
                own,
                power_of_two(own),
                n,
                source.shape[1],
                routing.top_k,
                gated,
            ),
            *(tiling.pairs, outputs, tiling.inputs),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **launch,
        )
        return out

    results, out = (
        product(product(x, experts.gate_up, width, True), experts.down, hidden, False),
        torch.empty_like(x),
    )
    _sum_pairs[(tokens, -(-hidden // _SUM_BLOCK))](
        results, shares, shared, out, hidden, routing.top_k, _SUM_BLOCK, **launch
    )
    return out
