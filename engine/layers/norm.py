"""RMSNorm layers. Most never run by themselves, because the GEMM or RoPE kernel beside them fuses them."""

import torch
from torch import Tensor

from ..kernels.interface import Norm
from .base import Layer, LayerContext
from .parameter import Parameter, Parameters, ShardRange


class RmsNorm(Layer):
    """An RMSNorm, replicated on every rank. `size` and `eps` default to the model's hidden size and eps."""

    def __init__(
        self, ctx: LayerContext, module: str, size: int | None = None, eps: float | None = None
    ) -> None:
        self.ctx, self._name = ctx, f"{module}.weight"
        self._shard = ShardRange.whole(size) if size else ctx.sharding.hidden
        self._eps = eps or ctx.sharding.config.eps

    def create(self) -> Parameters:
        parameter = self._create_weight()
        self.kernel_args = Norm(parameter.data, self._eps)
        return {self._name: parameter}

    def forward(self, x: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and returns the normalised sum."""
        return self.ctx.kernels.add_norm(x, residual, self.kernel_args)

    def _create_weight(self) -> Parameter:
        return Parameter(self.ctx.empty(self._shard.length), (self._shard,))


class ScaledRmsNorm(RmsNorm):
    """An RMSNorm that multiplies by `weight * scale`. The checkpoint has the weight as `module.tensor`.

    That factor is computed once while loading, and is kept in float32 because 16 bits would round it.
    """

    _offset = 0

    def __init__(
        self,
        ctx: LayerContext,
        module: str,
        size: int | None = None,
        scale: float = 1.0,
        tensor: str = "weight",
        eps: float | None = None,
    ) -> None:
        super().__init__(ctx, module, size, eps)
        self._name, self._scale = f"{module}.{tensor}", scale

    def _create_weight(self) -> Parameter:
        weight = self.ctx.empty(self._shard.length, dtype=torch.float32)
        return Parameter(
            weight, (self._shard,), transform=lambda data: data.add_(self._offset).mul_(self._scale)
        )


class OffsetRmsNorm(ScaledRmsNorm):
    """An RMSNorm that multiplies by `(1 + weight) * scale`, as Gemma 3's does."""

    _offset = 1
