"""The MoE layer of deterministic mode on a GPU. `gpu.py` binds it.

The grouped GEMMs never split K, so the argument of `gpu_linear.py` holds for them as they are: it does not
matter which tokens share an expert's tile. The combination adds a token's experts in the order of its
choices. What remains is to fix the router's sums, and to leave out the kernels that sum in another way.
"""

from torch import Tensor

from ..interface import ExpertActivation, ExpertMatrix, ExpertWeights, Kernels, MoeSpec, ScaledMatrix
from ..moe import routing
from ..moe.grouped_gemm import TritonGroupedGemm
from ..moe.interface import GroupedGemm
from ..moe.layer import TritonMoe


class InvariantMoe(TritonMoe):
    """An MoE layer that runs a single token like any other, without the GEMVs."""

    def __init__(self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, tuned: bool) -> None:
        super().__init__(kernels, spec, experts, tuned)
        self._gemv = None

    def _bind_experts(
        self, matrix: ExpertMatrix, bias: Tensor | None, activation: ExpertActivation | None, tuned: bool
    ) -> GroupedGemm:
        """Keeps FP8 experts with per-channel scales in the general kernel.

        That kernel moves its accumulator to float32 after every 128 inputs, and the Gluon kernel does not.
        """
        if isinstance(matrix, ScaledMatrix) and matrix.scales.shape[1] == 1:
            return TritonGroupedGemm(matrix, bias, activation, tuned)
        return super()._bind_experts(matrix, bias, activation, tuned)

    def _router_tiling(self, tokens: int) -> routing.RouterTiling:
        """Splits K as for many tokens, and sums a token's scores in one warp as for few.

        With few tokens the GEMM's programs are narrow and have more stages, which changes no sum.
        """
        tiling = super()._router_tiling(routing.FEW_TOKENS + 1)._replace(top_k_tokens=1, top_k_warps=1)
        if tokens > routing.FEW_TOKENS:
            return tiling
        return tiling._replace(gemm=tiling.gemm._replace(block_n=16, stages=8))
