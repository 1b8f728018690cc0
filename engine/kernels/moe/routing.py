"""The Triton kernels of an MoE layer's router: its GEMM, and the top-k choice that lists the pairs by expert.

`layer.py` calls them. The logits are float32, because a rounded logit could pick another expert.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..interface import MoeSpec
from ..launch import (
    kernel,
    kernel_for_any_rows,
    pdl_launch_and_wait,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    power_of_two,
)
from .interface import ExpertLists

FEW_TOKENS = 512  # up to here both kernels are bound by their latency, so they use many small programs
_MAX_SPLITS = 8
_SCORES_PER_WARP = 1024
MANY = (64, 64, 128, 4, 4)
_TAKEN = tl.constexpr(-(2**31))  # the sort key of an expert that cannot be chosen


class RoutingWeights(NamedTuple):
    """The factors with which the combination sums a token's results."""

    pairs: Tensor  # float32 [tokens, top_k]; it is 0 for an expert on another rank
    identity: Tensor | None  # float32 [tokens]: the total weight of the token's zero experts


@kernel
def _router_dot(x: tl.tensor, weights: tl.tensor, acc: tl.tensor | None) -> tl.tensor:
    """Multiplies at float32's precision. Float32 weights in a 16-bit model take three TF32 passes."""
    precision: tl.constexpr = "ieee" if x.dtype == weights.dtype else "tf32x3"
    return tl.dot(x.to(weights.dtype), weights, acc, input_precision=precision)


@kernel_for_any_rows
def _router_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows: int,
    LOCAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [rows, K], by the weights, [EXPERTS, K], and writes `logits`, [splits, rows, EXPERTS].

    With `SPLIT_K`, each split is `BLOCK_K` inputs. The kernel also zeroes `counts`, [LOCAL], for `_route`.
    """
    experts = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    inputs = tl.program_id(2) * BLOCK_K + tl.arange(0, BLOCK_K)
    weights = weight_ptr + (experts % EXPERTS)[None, :] * K + inputs[:, None]
    xs = x_ptr + tokens * K + inputs[None, :]
    pdl_launch_dependents(PDL)
    if SPLIT_K:
        tile = tl.load(weights, (inputs < K)[:, None], other=0.0)
        pdl_wait(PDL)
        acc = _router_dot(tl.load(xs, (tokens < rows) & (inputs < K)[None, :], other=0.0), tile, None)
    else:
        pdl_wait(PDL)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            inside = inputs < K - start
            x = tl.load(xs + start, (tokens < rows) & inside[None, :], other=0.0)
            acc = _router_dot(x, tl.load(weights + start, inside[:, None], other=0.0), acc)
    targets = logits_ptr + (tl.program_id(2) * rows + tokens) * EXPERTS + experts[None, :]
    tl.store(targets, acc, (tokens < rows) & (experts < EXPERTS)[None, :])
    if tl.program_id(1) + tl.program_id(2) == 0:
        tl.store(counts_ptr + experts, 0, experts < LOCAL)


@kernel
def _sort_keys(scores: tl.tensor) -> tl.tensor:
    """Maps float32 to int32 of the same order, because a warp finds an integer maximum in one instruction."""
    bits = scores.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def _first_best(keys: tl.tensor, labels: tl.tensor) -> tl.tensor:
    """Returns the lowest label among each row's largest keys, [rows, 1]."""
    is_best = keys == tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(is_best, labels, keys.shape[1]), 1, keep_dims=True)


@kernel
def _in_top_groups(
    ranks: tl.tensor,
    experts: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """Returns which experts are in a token's `TOP_GROUPS` best groups. `ranks` is [tokens, experts].

    A group's score is that of its best expert, or with `BY_TWO` the sum of its two best.
    """
    keys = tl.full(ranks.shape, _TAKEN, tl.int32)
    for group in tl.static_range(GROUPS):
        own = tl.where(groups == group, ranks, float("-inf"))
        score = tl.max(own, 1, keep_dims=True)
        if BY_TWO:
            others = tl.where(experts == _first_best(_sort_keys(own), experts), float("-inf"), own)
            score += tl.max(others, 1, keep_dims=True)
        keys = tl.where(groups == group, _sort_keys(score), keys)
    for _ in range(TOP_GROUPS):
        keys = tl.where(groups == _first_best(keys, groups), _TAKEN, keys)
    return keys == _TAKEN


@kernel_for_any_rows
def _route(
    logits_ptr: tl.tensor,
    logit_bias_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    """Picks the top-k experts of `BLOCK_M` tokens from the sum of `logits`, [SPLITS, rows, EXPERTS].

    It writes the routing `weights`, [rows, TOP_K], and `identity`, [rows], which `RoutingWeights` describes.
    It then either writes each pair's local expert, or -1, to `chosen`, [rows, TOP_K], or appends the local
    pairs to `lists`, [LOCAL, rows], whose lengths are in `counts`, [LOCAL].
    """
    tokens, experts = (
        tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    is_expert = experts < EXPERTS
    mask = is_expert & (tokens < rows)
    logits = tl.where(is_expert, 0.0, float("-inf"))
    if logit_bias_ptr is not None:
        logits += tl.load(logit_bias_ptr + experts, is_expert, other=0.0)
    correction = 0.0 if correction_ptr is None else tl.load(correction_ptr + experts, is_expert, other=0.0)
    scales = SCALE if scales_ptr is None else SCALE * tl.load(scales_ptr + experts, is_expert, other=0.0)
    pdl_launch_and_wait(PDL)
    for split in tl.static_range(SPLITS):
        logits += tl.load(logits_ptr + (split * rows + tokens) * EXPERTS + experts, mask, other=0.0)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    # A padding token may be NaN, and must still be routed.
    ranks = tl.where(scores == scores, scores, 0.0) + correction
    is_open = is_expert
    if TOP_GROUPS < GROUPS:
        is_open &= _in_top_groups(ranks, experts, experts // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS, SIGMOID)
    keys, choices = tl.where(is_open, _sort_keys(ranks), _TAKEN), tl.full((BLOCK_M, BLOCK), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        is_best = experts == _first_best(keys, experts)
        choices, keys = tl.where(is_best, choice, choices), tl.where(is_best, _TAKEN, keys)
    is_chosen, pairs, own = (choices >= 0) & mask, tokens * TOP_K + choices, experts - FIRST
    is_local = is_chosen & (own >= 0) & (own < LOCAL)
    if chosen_ptr is not None:
        tl.store(chosen_ptr + pairs, tl.where(is_local, own, -1), is_chosen)
    else:  # one atomic for each expert reserves the places of all of this program's tokens
        taken = is_local.to(tl.int32)
        added = tl.sum(taken, 0, keep_dims=True)
        places = tl.atomic_add(counts_ptr + own, added, added > 0, sem="relaxed") + tl.cumsum(taken, 0) - 1
        tl.store(lists_ptr + own * rows + places, pairs, is_local)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(weights_ptr + pairs, tl.where(is_local, scores * scales, 0.0), is_chosen)
    if identity_ptr is not None:
        is_zero = is_chosen & (experts >= EXPERTS - ZERO_EXPERTS)
        identity = tl.sum(tl.where(is_zero, scores * scales, 0.0), 1, keep_dims=True)
        tl.store(identity_ptr + tokens, identity, tokens < rows)


class Router:
    """Routes tokens to the experts of one rank, whose global indices are `local`."""

    def __init__(self, spec: MoeSpec, local: range) -> None:
        self._spec, self._local = spec, local
        self._block = max(32, power_of_two(spec.routing.num_experts))
        self._vectors = spec.logit_bias, spec.correction_bias, spec.expert_scales
        self._constants = self._block, local.start, len(local), spec.zero_experts, *spec.routing
        self._pdl = pdl_options(spec.router_weight.device)

    def route(self, x: Tensor) -> tuple[ExpertLists, RoutingWeights]:
        """Runs the router's GEMM on `x`, [tokens, hidden], and lists the pairs by expert."""
        tokens, top_k, local = x.shape[0], self._spec.routing.top_k, len(self._local)
        counts = x.new_empty(local, dtype=torch.int32)
        mean_count = tokens * top_k / self._spec.routing.num_experts
        lists = ExpertLists(counts, counts.new_empty(local, tokens), tokens, top_k, mean_count)
        return lists, self._top_k(self._logits(x, counts), None, counts, lists.pairs)

    def choose(self, logits: Tensor) -> tuple[Tensor, RoutingWeights]:
        """Returns one token's local experts, int32 [top_k], from its `logits`, [1, 1, all experts].

        An expert on another rank appears as -1.
        """
        chosen = logits.new_empty(self._spec.routing.top_k, dtype=torch.int32)
        return chosen, self._top_k(logits, chosen, None, None)

    def _logits(self, x: Tensor, counts: Tensor) -> Tensor:
        """Returns the logits as split-K partial sums, [splits, tokens, all experts], and zeroes `counts`."""
        weight, tokens = self._spec.router_weight, x.shape[0]
        (experts, k), split_k = weight.shape, tokens <= FEW_TOKENS
        if split_k:  # a program holds all of its weights before the previous kernel has finished
            block_m, block_n, block_k, warps, stages = 16, 16, max(256, power_of_two(k) // _MAX_SPLITS), 4, 1
            block_k = min(block_k, 2048 // weight.itemsize)
        else:
            block_m, block_n, block_k, warps, stages = MANY
            block_k = block_k * 2 // weight.itemsize
        splits = -(-k // block_k) if split_k else 1
        logits = x.new_empty(splits, tokens, experts, dtype=torch.float32)
        _router_gemm[-(-experts // block_n), -(-tokens // block_m), splits](
            *(x, weight, logits, counts, tokens, len(self._local), experts, k, split_k),
            *(block_m, block_n, block_k),
            num_warps=warps,
            num_stages=stages,
            **self._pdl,
        )
        return logits

    def _top_k(
        self, logits: Tensor, chosen: Tensor | None, counts: Tensor | None, lists: Tensor | None
    ) -> RoutingWeights:
        (splits, tokens, _), spec = logits.shape, self._spec
        identity = logits.new_empty(tokens) if spec.zero_experts else None
        weights = RoutingWeights(logits.new_empty(tokens, spec.routing.top_k), identity)
        block_m = 1 if tokens <= FEW_TOKENS else min(8, max(1, _SCORES_PER_WARP // self._block))
        _route[(-(-tokens // block_m),)](
            *(logits, *self._vectors, *weights, chosen, counts, lists, tokens, splits, block_m),
            *self._constants,
            num_warps=1,
            **self._pdl,
        )
        return weights
