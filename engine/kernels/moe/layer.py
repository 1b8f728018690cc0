"""The MoE layer on a GPU: the router's GEMM, routing, two grouped GEMMs and the combination.

`TritonKernels.moe` returns it. `grouped_gemm_for` picks each GEMM by the format of its weights.
"""

from torch import Tensor
from torch.nn import functional

from ..interface import (
    ExpertActivation,
    ExpertMatrix,
    ExpertWeights,
    Kernels,
    MoeKernel,
    MoeSpec,
    PackedMatrix,
    ScaledMatrix,
    stack_shape,
)
from ..packed.dispatch import PackedGroupedGemm
from .combine import combine
from .grouped_gemm import TritonGroupedGemm
from .interface import GroupedGemm
from .routing import route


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
    if isinstance(matrix, ScaledMatrix):
        scales = matrix.scales.mT.repeat_interleave(matrix.group, -1)[..., : matrix.values.shape[-1]]
        matrix = (matrix.values.float() * scales).to(spec.dtype)
    return TritonGroupedGemm(matrix, bias, activation, tuned)


class TritonMoe(MoeKernel):
    """Runs the steps of an MoE layer one after another."""

    def __init__(self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, tuned: bool) -> None:
        self._spec, self._local = spec, range(experts.first, experts.first + stack_shape(experts.down)[0])
        self._gate_up = grouped_gemm_for(
            kernels, experts.gate_up, experts.gate_up_bias, spec.activation, spec, tuned
        )
        self._down = grouped_gemm_for(kernels, experts.down, experts.down_bias, None, spec, tuned)
        self.is_repacked = self._gate_up.is_repacked or self._down.is_repacked

    def forward(self, x: Tensor, shared: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        spec, router_input = self._spec, x if router_input is None else router_input
        logits = functional.linear(router_input.float(), spec.router_weight.float(), spec.logit_bias)
        lists, weights = route(logits, spec, self._local)
        results = self._down.forward(self._gate_up.forward(x, lists), lists)
        return combine(results, weights, shared, x)
