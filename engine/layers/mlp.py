"""The gated MLP of a dense decoder layer."""

from torch import Tensor

from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm


class Mlp(Layer):
    """A pre-norm gated MLP. Its activation is SiLU, or GELU with the tanh approximation if `gelu` is set."""

    def __init__(
        self, ctx: LayerContext, norm: RmsNorm, gate_up_proj: Linear, down_proj: Linear, gelu: bool = False
    ) -> None:
        super().__init__(norm, gate_up_proj, down_proj)
        self._kernels, self._gelu = ctx.kernels, gelu
        self.norm, self.gate_up_proj, self.down_proj = norm, gate_up_proj, down_proj

    def forward(self, update: Tensor | None, residual: Tensor, add_residual: bool) -> Tensor | None:
        """Adds `update` to `residual`, and returns this rank's part of the MLP's output.

        With `add_residual`, the down GEMM may add its output to `residual` itself, and the result is None.
        """
        if self._gelu:  # no GEMM has a fused GELU
            gate_up = self.gate_up_proj.norm_forward(update, residual, self.norm)
            return self.down_proj.forward(self._kernels.gelu_mul(gate_up))
        return self.gate_up_proj.fused_mlp(self.down_proj, update, residual, self.norm, add_residual)
