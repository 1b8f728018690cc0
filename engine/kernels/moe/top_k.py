"""The Triton functions that pick a token's top-k experts from its logits, for `routing.py` and `gemv.py`.

Their tensors are [tokens, experts], with the experts padded to a power of two. They are fastest if one warp
holds a whole row. The argument `C` is the layer's `TopKConstants`.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from ..interface import MoeSpec, Routing
from ..launch import kernel, power_of_two

_TAKEN = tl.constexpr(-(2**31))  # the sort key of an expert that cannot be chosen


class TopKConstants(NamedTuple):
    """The compile-time description of one rank's routing."""

    routing: Routing
    first: int  # the global index of this rank's first expert
    local: int  # the number of this rank's experts
    zero_experts: int
    block: int  # the padded number of all experts

    @staticmethod
    def of(spec: MoeSpec, first: int, local: int) -> "TopKConstants":
        block = max(32, power_of_two(spec.routing.num_experts))
        return TopKConstants(spec.routing, first, local, spec.zero_experts, block)


class RoutingWeights(NamedTuple):
    """The factors with which a token's expert outputs are summed."""

    pairs: Tensor  # float32 [tokens, top_k]; it is 0 for an expert on another rank
    identity: Tensor | None  # float32 [tokens]: the total weight of its `MoeSpec.zero_experts`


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
def _in_top_groups(ranks: tl.tensor, experts: tl.tensor, groups: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Returns which experts are in one of a token's best groups.

    A group's score is that of its best expert, or with sigmoid scores the sum of its two best.
    """
    keys = tl.full(ranks.shape, _TAKEN, tl.int32)
    for group in tl.static_range(tl.constexpr(C.routing.num_groups)):
        own = tl.where(groups == group, ranks, float("-inf"))
        score = tl.max(own, 1, keep_dims=True)
        if C.routing.sigmoid:
            others = tl.where(experts == _first_best(_sort_keys(own), experts), float("-inf"), own)
            score += tl.max(others, 1, keep_dims=True)
        keys = tl.where(groups == group, _sort_keys(score), keys)
    for _ in range(C.routing.top_k_groups):
        keys = tl.where(groups == _first_best(keys, groups), _TAKEN, keys)
    return keys == _TAKEN


@kernel
def _scores(logits: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.routing.sigmoid:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(tl.arange(0, C.block)[None, :] < C.routing.num_experts, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    return scores


@kernel
def load_for_each_expert(values_ptr: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Loads [all experts] as one row."""
    experts = tl.arange(0, C.block)[None, :]
    return tl.load(values_ptr + experts, experts < C.routing.num_experts, other=0.0)


@kernel
def rank_experts(logits: tl.tensor, correction: tl.tensor | None, C: tl.constexpr) -> tl.tensor:
    """Returns the keys by which experts are chosen. A padding token may be NaN, and is still routed."""
    experts = tl.arange(0, C.block)[None, :]
    has_groups: tl.constexpr = C.routing.top_k_groups < C.routing.num_groups
    # The scores are in the same order as the logits, so they are needed only for sums.
    ranks = _scores(logits, C) if has_groups or correction is not None else logits
    ranks = tl.where(ranks == ranks, ranks, 0.0)
    if correction is not None:
        ranks += correction
    is_open = experts < C.routing.num_experts
    if has_groups:
        groups = experts // (C.routing.num_experts // C.routing.num_groups)
        is_open &= _in_top_groups(ranks, experts, groups, C)
    return tl.where(is_open, _sort_keys(ranks), _TAKEN)


@kernel
def nth_best(keys: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Returns the global index of the expert that `choose_top_k` gives a single token as this `choice`."""
    experts = tl.arange(0, keys.shape[1])[None, :]
    for _ in range(choice):
        keys = tl.where(experts == _first_best(keys, experts), _TAKEN, keys)
    return tl.sum(_first_best(keys, experts))


@kernel
def choose_top_k(
    logits: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    rows: int,
    scales_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Chooses the experts of the `tokens`, [tokens, 1], that are below `rows`, and writes `RoutingWeights`.

    For each token and expert it returns the pair's number, whether the expert was chosen, and whether it was
    chosen and is on this rank.
    """
    experts, choices = tl.arange(0, C.block)[None, :], tl.full(keys.shape, -1, tl.int32)
    for choice in range(C.routing.top_k):
        is_best = experts == _first_best(keys, experts)
        choices, keys = tl.where(is_best, choice, choices), tl.where(is_best, _TAKEN, keys)
    is_chosen, pairs = (choices >= 0) & (tokens < rows), tokens * C.routing.top_k + choices
    is_local = is_chosen & (experts >= C.first) & (experts < C.first + C.local)
    weights = tl.where(is_chosen, _scores(logits, C), 0.0)
    if C.routing.renormalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    weights *= C.routing.scale
    if scales_ptr is not None:
        weights *= load_for_each_expert(scales_ptr, C)
    tl.store(weights_ptr + pairs, tl.where(is_local, weights, 0.0), is_chosen)
    if identity_ptr is not None:
        zero_weights = tl.where(experts >= C.routing.num_experts - C.zero_experts, weights, 0.0)
        tl.store(identity_ptr + tokens, tl.sum(zero_weights, 1, keep_dims=True), tokens < rows)
    return pairs, is_chosen, is_local
