"""The MoE layer on a GPU: the router's GEMM, routing, two grouped GEMMs and the combination.

`TritonKernels.moe` returns it. `grouped_gemm_for` picks each GEMM by the format of its weights.
"""

from torch import Tensor

from ..interface import (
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
from .combine import combine
from .gemv import GemvMoe
from .grouped_gemm import TritonGroupedGemm
from .interface import GroupedGemm
from .routing import Router


def grouped_gemm_for(
    kernels: Kernels,
    matrix: ExpertMatrix,
    bias: Tensor | None,
    activation: ExpertActivation | None,
    spec: MoeSpec,
    tuned: bool,
) -> GroupedGemm:
    """Binds a stack of gate-up matrices, or if `activation` is None a stack of down matrices."""
    if isinstance(matrix, PackedMatrix):
        return PackedGroupedGemm(matrix, bias, activation, spec.dtype, tuned)
    return TritonGroupedGemm(matrix, bias, activation, tuned)


class TritonMoe(MoeKernel):
    """Runs the steps of an MoE layer one after another."""

    def __init__(self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, tuned: bool) -> None:
        super().__init__(kernels)
        self._router = Router(spec, range(experts.first, experts.first + stack_shape(experts.down)[0]))
        self._gate_up = grouped_gemm_for(
            kernels, experts.gate_up, experts.gate_up_bias, spec.activation, spec, tuned
        )
        self._down = grouped_gemm_for(kernels, experts.down, experts.down_bias, None, spec, tuned)
        self.is_repacked = self._gate_up.is_repacked or self._down.is_repacked
        has_gemv = tuned and not self.is_repacked and GemvMoe.supports(spec, experts)
        self._gemv = GemvMoe(spec, experts, self._router) if has_gemv else None

    def forward(self, x: Tensor, shared: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        router_input = x if router_input is None else router_input
        if self._gemv and x.shape[0] == 1:
            return self._gemv.forward(x, self._gemv.logits(router_input)[0], shared, None)
        return self._forward_grouped(x, shared, router_input, None)

    def norm_forward(
        self, x: Tensor | None, residual: Tensor, norm: Norm, shared: SharedExperts | None, add_residual: bool
    ) -> Tensor | None:
        add_to = residual if add_residual else None
        if self._gemv and residual.shape[0] == 1:
            out = self._forward_one_token(self._gemv, x, residual, norm, shared, add_to)
        else:
            normed = self._kernels.add_norm(x, residual, norm)
            extra = shared.forward(self._kernels, normed) if shared else None
            out = self._forward_grouped(normed, extra, normed, add_to)
        return None if add_residual else out

    def _forward_grouped(
        self, x: Tensor, shared: Tensor | None, router_input: Tensor, add_to: Tensor | None
    ) -> Tensor:
        lists, weights = self._router.route(router_input)
        results = self._down.forward(self._gate_up.forward(x, lists), lists)
        return combine(results, weights, x, shared, add_to)

    def _forward_one_token(
        self,
        gemv: GemvMoe,
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        shared: SharedExperts | None,
        add_to: Tensor | None,
    ) -> Tensor:
        fused = shared if shared and gemv.can_fuse(shared) else None
        gate_weight = fused.gate_weight if fused else None
        if x is None:
            logits, normed, gate = gemv.logits(residual, norm, gate_weight)
        else:  # the router's programs all read the residual, so none of them may add `x` to it
            logits, normed, gate = gemv.logits(self._kernels.add_norm(x, residual, norm), None, gate_weight)
        if fused:
            return gemv.forward(normed, logits, None, add_to, fused.matrices, gate)
        return gemv.forward(normed, logits, shared.forward(self._kernels, normed) if shared else None, add_to)
