"""A layer's second block. It adds `update` to `residual`, and returns this rank's part of the next update."""

from torch import Tensor

from .builder import LayerBuilder


class Mlp:
    def __init__(self, parts: LayerBuilder, index: int) -> None:
        config, matrices = parts.sharding.config, parts.sharding.mlp(index)
        assert matrices is not None
        name = "pre_feedforward_layernorm" if config.traits.output_norms else "post_attention_layernorm"
        self._norm = parts.norm(index, name)
        self._gelu_mul = parts.kernels.gelu_mul if config.traits.gelu else None
        self._gate_up, self._down = (parts.projection(each, config.traits.mlp_bias) for each in matrices)

    def feed(self, update: Tensor | None, residual: Tensor, is_whole: bool) -> Tensor | None:
        if self._gelu_mul:
            return self._down.forward(
                self._gelu_mul(self._gate_up.norm_forward(update, residual, self._norm))
            )
        return self._gate_up.fused_mlp(self._down, update, residual, self._norm, is_whole)
