"""The gated MLP of a dense decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Activation
from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm


@dataclass(eq=False)
class Mlp(Layer):
    """A pre-norm gated MLP."""

    ctx: LayerContext
    norm: RmsNorm
    gate_up_proj: Linear
    down_proj: Linear
    activation: Activation = "silu"

    def forward(self, update: Tensor | None, residual: Tensor, add_residual: bool) -> Tensor | None:
        """Adds `update` to `residual`, and returns this rank's part of the MLP's output.

        With `add_residual`, the down GEMM may add its output to `residual` itself, and the result is None.
        """
        return self.gate_up_proj.fused_mlp(
            self.down_proj, update, residual, self.norm, add_residual, self.activation
        )
