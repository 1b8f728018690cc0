"""The reference for an MoE layer. `TorchKernels.moe` returns it.

A quantised expert's GEMM is that of a linear layer with the same matrix. So with W8A8, the input of each GEMM
is rounded to the model's dtype, and then each of its rows goes through `quantise_rows`. A static scale is one
number for a whole stack. A dynamic FP8 scale is a power of two, which changes no mantissa. A kernel may
therefore give each block of a row its own power of two, and only subnormal values will round differently.
If TP splits the experts, the down GEMM's dynamic INT8 scales take one all-reduce for the whole layer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..interface import (
    ChosenExperts,
    ExpertActivation,
    ExpertMatrix,
    ExpertWeights,
    Kernels,
    LinearKernel,
    MoeKernel,
    MoeSpec,
    PackedMatrix,
    ScaledMatrix,
    TorchLinear,
    stack_shape,
)
from .arithmetic import TORCH_ARITHMETIC, Arithmetic
from .scaled import quantise_rows


def route(logits: Tensor, spec: MoeSpec, math: Arithmetic = TORCH_ARITHMETIC) -> tuple[Tensor, Tensor]:
    """Returns each token's top-k experts and their routing weights, both [tokens, top_k]."""
    routing = spec.routing
    scores = math.sigmoid(logits) if routing.sigmoid else math.softmax(logits)
    ranks = scores if spec.correction_bias is None else scores + spec.correction_bias
    if routing.top_k_groups < routing.num_groups:
        grouped = ranks.view(len(ranks), routing.num_groups, -1)
        group_scores = grouped.topk(2 if routing.sigmoid else 1).values.sum(-1)
        top_groups = group_scores.topk(routing.top_k_groups).indices
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, top_groups, False)
        ranks = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    chosen = ranks.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights /= math.sum(weights) + 1e-20
    if spec.expert_scales is not None:
        weights *= spec.expert_scales[chosen]
    return chosen, weights * routing.scale


def _activate(gate_up: Tensor, activation: ExpertActivation, math: Arithmetic) -> Tensor:
    """Maps an expert's [tokens, 2 * intermediate] to [tokens, intermediate]."""
    (gate, up), (kind, alpha, limit) = gate_up.chunk(2, dim=-1), activation
    if kind == "clamped_swiglu":
        assert alpha is not None and limit is not None
        gate = gate.clamp(max=limit)
        return gate * math.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    return (math.gelu(gate) if kind == "gelu" else math.silu(gate)) * up


def _bind_each(
    kernels: Kernels, stack: ExpertMatrix, biases: Tensor | None, dtype: torch.dtype
) -> list[LinearKernel]:
    """Returns a linear kernel for each expert of a stack."""

    def bind(expert: int) -> LinearKernel:
        bias = None if biases is None else biases[expert]
        if isinstance(stack, Tensor):
            if kernels.is_batch_invariant:
                return kernels.linear(stack[expert], bias)
            return TorchLinear(kernels, stack[expert], bias)
        fields: list[Any] = [field[expert] if isinstance(field, Tensor) else field for field in stack]
        if isinstance(stack, ScaledMatrix):
            return kernels.scaled_linear(ScaledMatrix(*fields), bias, dtype)
        return kernels.packed_linear(PackedMatrix(*fields), bias, dtype)

    return [bind(expert) for expert in range(stack_shape(stack)[0])]


class ReferenceMoe(MoeKernel):
    """Runs two GEMMs for each expert that has tokens."""

    def __init__(self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, math: Arithmetic) -> None:
        super().__init__(kernels)
        self._spec, self._first, self._math = spec, experts.first, math
        self._gate_up = _bind_each(kernels, experts.gate_up, experts.gate_up_bias, spec.dtype)
        down, self._intermediate_size = experts.down, stack_shape(experts.down)[2]
        self._all_reduce_max = down.all_reduce_max if isinstance(down, ScaledMatrix) else None
        if isinstance(down, ScaledMatrix) and self._all_reduce_max:  # `_round_across_ranks` does the rounding
            down = down._replace(quantizes_inputs=False, all_reduce_max=None)
        self._down = _bind_each(kernels, down, experts.down_bias, spec.dtype)
        self.is_repacked = any(gemm.is_repacked for gemm in self._gate_up + self._down)

    def forward(self, x: Tensor, shared: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        spec, routing, math = self._spec, self._spec.routing, self._math
        chosen, weights = self.choose_experts(x if router_input is None else router_input)
        total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.float().clone()
        if spec.zero_experts:
            is_zero = chosen >= routing.num_experts - spec.zero_experts
            total += x * math.sum(weights * is_zero)
        return self._add_experts(total, x, chosen, weights)

    def choose_experts(self, router_input: Tensor) -> ChosenExperts:
        spec, math = self._spec, self._math
        logits = math.linear(router_input.float(), spec.router_weight.float())
        chosen, weights = route(logits if spec.logit_bias is None else logits + spec.logit_bias, spec, math)
        return ChosenExperts(chosen.int(), weights)

    def forward_chosen(self, x: Tensor, chosen: ChosenExperts) -> Tensor:
        return self._add_experts(torch.zeros_like(x, dtype=torch.float32), x, *chosen)

    def _add_experts(self, total: Tensor, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Adds the weighted outputs of this rank's experts to the float32 `total`, and rounds the sum."""
        spec, routing, math = self._spec, self._spec.routing, self._math
        counts = chosen.flatten().bincount(minlength=routing.num_experts).tolist()
        lists = torch.split(chosen.flatten().argsort(), counts)[self._first :]
        pairs_of = {expert: pairs for expert, pairs in enumerate(lists[: len(self._down)]) if len(pairs)}
        activations: Iterable[Tensor] = (
            _activate(self._gate_up[expert].forward(x[pairs // routing.top_k]), spec.activation, math)
            for expert, pairs in pairs_of.items()
        )
        if self._all_reduce_max:
            activations = self._round_across_ranks(activations, list(pairs_of.values()), chosen.numel())
        for (expert, pairs), rows in zip(pairs_of.items(), activations, strict=True):
            results = self._down[expert].forward(rows)
            total.index_add_(0, pairs // routing.top_k, results * weights.flatten()[pairs, None])
        return total.to(x.dtype)

    def _round_across_ranks(
        self, activations: Iterable[Tensor], lists: list[Tensor], num_pairs: int
    ) -> list[Tensor]:
        """Rounds each expert's activations to INT8, with the scales that the unsplit rows would get.

        `lists` numbers each row as `token * top_k + choice`. The rows of other ranks' experts stay zero.
        """
        by_pair = self._spec.router_weight.new_zeros(
            num_pairs, self._intermediate_size, dtype=self._spec.dtype
        )
        for pairs, rows in zip(lists, activations, strict=True):
            by_pair[pairs] = rows
        values, scales = quantise_rows(by_pair, None, dtype=torch.int8, all_reduce_max=self._all_reduce_max)
        return [(values[pairs] * scales[pairs]).to(by_pair.dtype) for pairs in lists]
