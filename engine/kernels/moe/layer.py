"""The MoE layer on a GPU: the router's GEMM, routing, two grouped GEMMs and the combination.

`TritonKernels.moe` returns it. `_bind_experts` picks each GEMM by the format of its weights.
"""

from torch import Tensor

from ..interface import (
    ChosenExperts,
    ExpertActivation,
    ExpertMatrix,
    ExpertWeights,
    Kernels,
    MoeKernel,
    MoeSpec,
    Norm,
    PackedMatrix,
    SharedExperts,
    stack_shape,
)
from ..packed.dispatch import PackedGroupedGemm
from ..selection import triton_is_tested
from .combine import combine
from .gemv import GemvMoe
from .grouped_gemm import TritonGroupedGemm
from .interface import GroupedGemm
from .routing import RouterTiling, choose_experts, list_pairs, route, router_tiling
from .top_k import TopKConstants


class TritonMoe(MoeKernel):
    """Runs the steps of an MoE layer one after another. On Hopper, a single token takes `gemv.py` instead."""

    def __init__(self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, tuned: bool) -> None:
        super().__init__(kernels)
        self._spec = spec
        self._constants = TopKConstants.of(spec, experts.first, stack_shape(experts.down)[0])
        self._gate_up = self._bind_experts(experts.gate_up, experts.gate_up_bias, spec.activation, tuned)
        self._down = self._bind_experts(experts.down, experts.down_bias, None, tuned)
        self.is_repacked = self._gate_up.is_repacked or self._down.is_repacked
        has_gemv = tuned and not self.is_repacked and GemvMoe.supports(spec, experts)
        self._gemv = GemvMoe(kernels, spec, experts, self._constants) if has_gemv else None

    def forward(self, x: Tensor, shared: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        router_input = x if router_input is None else router_input
        if self._gemv and x.shape[0] == 1:
            return self._gemv.forward(x, shared, router_input)
        return self._forward_grouped(x, shared, router_input, None)

    def choose_experts(self, router_input: Tensor) -> ChosenExperts:
        tiling = self._router_tiling(len(router_input))
        return choose_experts(router_input, self._spec, self._constants, tiling)

    def forward_chosen(self, x: Tensor, chosen: ChosenExperts) -> Tensor:
        lists, weights = list_pairs(chosen, self._constants)
        return combine(self._down.forward(self._gate_up.forward(x, lists), lists), weights, x, None, None)

    def norm_forward(
        self, x: Tensor | None, residual: Tensor, norm: Norm, shared: SharedExperts | None, add_residual: bool
    ) -> Tensor | None:
        add_to = residual if add_residual else None
        if self._gemv and residual.shape[0] == 1:
            out = self._gemv.norm_forward(x, residual, norm, shared, add_to)
        else:
            normed = self._kernels.add_norm(x, residual, norm)
            extra = shared.forward(self._kernels, normed) if shared else None
            out = self._forward_grouped(normed, extra, normed, add_to)
        return None if add_residual else out

    def _bind_experts(
        self, matrix: ExpertMatrix, bias: Tensor | None, activation: ExpertActivation | None, tuned: bool
    ) -> GroupedGemm:
        """Binds a stack of gate-up matrices, or if `activation` is None a stack of down matrices."""
        kernels, spec = self._kernels, self._spec
        if isinstance(matrix, PackedMatrix):
            return PackedGroupedGemm(kernels, matrix, bias, activation, spec.dtype, tuned)
        general = TritonGroupedGemm(matrix, bias, activation, tuned)
        if tuned and spec.dtype.itemsize == 2 and triton_is_tested():
            from .hopper import HopperGroupedGemm  # an untested release of Triton may lack what it imports

            if HopperGroupedGemm.supports(matrix):
                return HopperGroupedGemm(kernels, general, matrix, bias, activation, spec.routing.top_k)
        return general

    def _router_tiling(self, tokens: int) -> RouterTiling:
        return router_tiling(tokens, self._spec.router_weight, self._constants)

    def _forward_grouped(
        self, x: Tensor, shared: Tensor | None, router_input: Tensor, add_to: Tensor | None
    ) -> Tensor:
        lists, weights = route(router_input, self._spec, self._constants, self._router_tiling(len(x)))
        results = self._down.forward(self._gate_up.forward(x, lists), lists)
        return combine(results, weights, x, shared, add_to)
