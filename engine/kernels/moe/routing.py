"""The Triton kernel that picks each token's top-k experts and lists the pairs by expert, for `layer.py`."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..interface import MoeSpec
from ..launch import kernel, kernel_for_any_rows, pdl_launch_and_wait, pdl_options, power_of_two
from .interface import ExpertLists


class RoutingWeights(NamedTuple):
    """The factors with which the combination sums a token's results."""

    pairs: Tensor  # float32 [tokens, top_k]; it is 0 for an expert on another rank
    identity: Tensor | None  # float32 [tokens]: the total weight of the token's zero experts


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


def route(logits: Tensor, spec: MoeSpec, local: range) -> tuple[ExpertLists, RoutingWeights]:
    """Routes by `logits`, float32 [tokens, all experts]. `local` has the indices of this rank's experts."""
    tokens, routing = len(logits), spec.routing
    identity = logits.new_empty(tokens) if spec.zero_experts else None
    weights = RoutingWeights(logits.new_empty(tokens, routing.top_k), identity)
    counts = logits.new_zeros(len(local), dtype=torch.int32)
    mean_count = tokens * routing.top_k / routing.num_experts
    lists = ExpertLists(counts, counts.new_empty(len(local), tokens), tokens, routing.top_k, mean_count)
    shape = local.start, len(local), spec.zero_experts, *routing, max(32, power_of_two(routing.num_experts))
    tensors = logits, spec.correction_bias, spec.expert_scales, *weights, counts, lists.pairs
    _route[(tokens,)](*tensors, tokens, *shape, num_warps=1, **pdl_options(logits.device))
    return lists, weights
