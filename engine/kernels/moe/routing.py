"""The Triton kernels of an MoE layer's router: its GEMM, and the top-k choice that lists the pairs by expert.

`layer.py` calls them. The logits are float32, because a rounded logit could pick another expert. With
all-to-all dispatch a token's own rank chooses its experts, and the experts' ranks list the pairs.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..interface import ChosenExperts, MoeSpec
from ..launch import (
    Tiling,
    kernel,
    kernel_for_any_rows,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    power_of_two,
)
from .interface import ExpertLists
from .top_k import RoutingWeights, TopKConstants, choose_top_k, load_for_each_expert, rank_experts

FEW_TOKENS = 512  # up to here both kernels are bound by their latency, so they use many small programs
_MAX_SPLITS = 16
_LISTED_PAIRS = 256  # by one program of `_list_pairs`


class RouterTiling(NamedTuple):
    """The launch parameters of the router's two kernels."""

    gemm: Tiling
    split: int  # the inputs in each of the GEMM's split-K parts
    top_k_tokens: int  # of a program of `_route`; more tokens need fewer atomics
    top_k_warps: int


def router_tiling(tokens: int, weight: Tensor, constants: TopKConstants) -> RouterTiling:
    """Returns the tiling for this many tokens and the router's `weight`, [experts, k]."""
    (experts, k), item_bytes = weight.shape, weight.itemsize
    if tokens <= FEW_TOKENS:
        # A program loads all of its weights before the previous kernel has finished. With tiles this small,
        # it fits on an SM beside a program of the output projection.
        block_k = min(max(256, power_of_two(k) // _MAX_SPLITS), 1024 // item_bytes)
        return RouterTiling(Tiling(16, 16, block_k, 4, 1), block_k, 1, 1)
    # Two parts give the GPU enough programs at 2,048 tokens, and add few partial sums at 8,192.
    gemm = Tiling(64, min(128, max(16, power_of_two(experts))), 128 // item_bytes, 4, 4)
    return RouterTiling(gemm, 128 * -(-k // 256), max(1, min(16, 4096 // constants.block)), 4)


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
    next_job_ptr: tl.tensor,
    rows: int,
    LOCAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [rows, K], by the weights, [EXPERTS, K], and writes `logits`, [splits, rows, EXPERTS].

    Each split-K part has `SPLIT` inputs. The kernel also zeroes `counts`, [LOCAL], and `next_job`.
    """
    experts = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    inputs = tl.program_id(2) * SPLIT + tl.arange(0, BLOCK_K)
    weights = weight_ptr + (experts % EXPERTS)[None, :] * K + inputs[:, None]
    xs = x_ptr + tokens * K + inputs[None, :]
    pdl_launch_dependents(PDL)
    if SPLIT == BLOCK_K:
        tile = tl.load(weights, (inputs < K)[:, None], other=0.0)
        pdl_wait(PDL)
        acc = _router_dot(tl.load(xs, (tokens < rows) & (inputs < K)[None, :], other=0.0), tile, None)
    else:
        pdl_wait(PDL)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, SPLIT, BLOCK_K):
            inside = inputs < K - start
            x = tl.load(xs + start, (tokens < rows) & inside[None, :], other=0.0)
            acc = _router_dot(x, tl.load(weights + start, inside[:, None], other=0.0), acc)
    targets = logits_ptr + (tl.program_id(2) * rows + tokens) * EXPERTS + experts[None, :]
    tl.store(targets, acc, (tokens < rows) & (experts < EXPERTS)[None, :])
    if tl.program_id(1) + tl.program_id(2) == 0:
        tl.store(counts_ptr + experts, 0, experts < LOCAL)
        tl.store(next_job_ptr, 0)


@kernel_for_any_rows
def _route(
    logits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    rows: int,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    logit_bias_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Picks the top-k experts of `BLOCK_M` tokens from the sum of `logits`, [SPLITS, rows, all experts].

    It writes their `RoutingWeights`, and appends their local pairs to the `ExpertLists`. Given `chosen`,
    [rows, top_k], it writes the experts there instead of listing the pairs.
    """
    tokens, experts = (
        tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        tl.arange(0, C.block)[None, :],
    )
    mask = (experts < C.routing.num_experts) & (tokens < rows)
    pdl_launch_dependents(PDL)
    logits = 0.0 if logit_bias_ptr is None else load_for_each_expert(logit_bias_ptr, C)
    correction = None if correction_ptr is None else load_for_each_expert(correction_ptr, C)
    pdl_wait(PDL)
    for split in tl.static_range(SPLITS):
        logits += tl.load(
            logits_ptr + (split * rows + tokens) * C.routing.num_experts + experts, mask, other=0.0
        )
    keys = rank_experts(logits, correction, C)
    pairs, _, is_local = choose_top_k(logits, keys, tokens, rows, scales_ptr, weights_ptr, identity_ptr, C)
    if chosen_ptr is None:
        # One atomic for each expert reserves the places of all of this program's tokens.
        taken, own = is_local.to(tl.int32), experts - C.first
        added = tl.sum(taken, 0, keep_dims=True)
        places = tl.atomic_add(counts_ptr + own, added, added > 0, sem="relaxed") + tl.cumsum(taken, 0) - 1
        tl.store(lists_ptr + own * rows + places, pairs, is_local)
    else:
        tl.store(chosen_ptr + pairs, tl.broadcast_to(experts, pairs.shape), is_local)


@kernel_for_any_rows
def _list_pairs(
    chosen_ptr: tl.tensor,
    all_weights_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    FIRST: tl.constexpr,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Appends the local pairs of `chosen`, [rows, TOP_K], to the `ExpertLists`, whose `counts` start at 0.

    It copies `all_weights` to `weights`, both [rows, TOP_K], with 0 for the experts of other ranks.
    """
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pairs < rows * TOP_K
    own = tl.load(chosen_ptr + pairs, inside, other=-1) - FIRST
    is_local = (own >= 0) & (own < LOCAL)
    tl.store(weights_ptr + pairs, tl.load(all_weights_ptr + pairs, is_local, other=0.0), inside)
    places = tl.atomic_add(counts_ptr + own, 1, is_local, sem="relaxed")
    tl.store(lists_ptr + own * rows + places, pairs, is_local)


def route(
    x: Tensor, spec: MoeSpec, constants: TopKConstants, tiling: RouterTiling
) -> tuple[ExpertLists, RoutingWeights]:
    """Runs the router on `x`, [tokens, hidden], and lists the pairs of this rank's experts."""
    tokens, (experts, top_k), local = len(x), spec.routing[:2], constants.local
    logits, counts, next_job = _compute_logits(x, spec, local, tiling)
    lists = ExpertLists(
        counts, counts.new_empty(local, tokens), next_job, tokens, top_k, tokens * top_k / experts
    )
    weights = RoutingWeights(
        logits.new_empty(tokens, top_k), logits.new_empty(tokens) if spec.zero_experts else None
    )
    _launch_top_k(logits, (*weights, counts, lists.pairs, None), spec, constants, tiling)
    return lists, weights


def choose_experts(x: Tensor, spec: MoeSpec, constants: TopKConstants, tiling: RouterTiling) -> ChosenExperts:
    """Runs the router on `x`, [tokens, hidden], and returns each token's experts among those of all ranks."""
    logits, counts, _ = _compute_logits(x, spec, constants.local, tiling)
    shape = len(x), spec.routing.top_k
    chosen = ChosenExperts(counts.new_empty(shape), logits.new_empty(shape))
    all_local = constants._replace(first=0, local=spec.routing.num_experts, zero_experts=0)
    _launch_top_k(logits, (chosen.weights, None, None, None, chosen.experts), spec, all_local, tiling)
    return chosen


def list_pairs(chosen: ChosenExperts, constants: TopKConstants) -> tuple[ExpertLists, RoutingWeights]:
    """Lists the pairs of this rank's experts, for tokens that were sent here because they have such pairs."""
    (tokens, top_k), experts, local = chosen.experts.shape, constants.routing.num_experts, constants.local
    # With even routing only this share of all ranks' tokens comes here, so the lists are that much longer.
    share = 1 - (1 - local / experts) ** top_k
    mean_count = min(tokens, tokens * top_k / experts / share)
    counts, next_job = chosen.experts.new_zeros(local), chosen.experts.new_zeros(1)
    lists = ExpertLists(counts, counts.new_empty(local, tokens), next_job, tokens, top_k, mean_count)
    weights = torch.empty_like(chosen.weights)
    _list_pairs[(-(-tokens * top_k // _LISTED_PAIRS),)](
        *chosen, weights, counts, lists.pairs, tokens, constants.first, local, top_k, _LISTED_PAIRS
    )
    return lists, RoutingWeights(weights, None)


def _compute_logits(
    x: Tensor, spec: MoeSpec, local: int, tiling: RouterTiling
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits, [splits, tokens, experts], and zeroed `counts` and `next_job` for `ExpertLists`."""
    (tokens, k), experts, weight = x.shape, spec.routing.num_experts, spec.router_weight
    (block_m, block_n, block_k, warps, stages), split = tiling.gemm, tiling.split
    splits, counts = -(-k // split), x.new_empty(local, dtype=torch.int32)
    next_job = counts.new_empty(1)
    logits = x.new_empty(splits, tokens, experts, dtype=torch.float32)
    _router_gemm[-(-experts // block_n), -(-tokens // block_m), splits](
        *(x, weight, logits, counts, next_job, tokens, local, experts, k, split, block_m, block_n, block_k),
        num_warps=warps,
        num_stages=stages,
        **pdl_options(x.device),
    )
    return logits, counts, next_job


def _launch_top_k(
    logits: Tensor,
    outputs: tuple[Tensor | None, ...],
    spec: MoeSpec,
    constants: TopKConstants,
    tiling: RouterTiling,
) -> None:
    (splits, tokens, _), block_m = logits.shape, tiling.top_k_tokens
    _route[(-(-tokens // block_m),)](
        *(logits, *outputs, tokens, splits, block_m),
        *(spec.logit_bias, spec.correction_bias, spec.expert_scales, constants),
        num_warps=tiling.top_k_warps,
        **pdl_options(logits.device),
    )
