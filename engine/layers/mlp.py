"""A layer's second block. It adds `update` to `residual`, and returns this rank's part of the next update."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.interface import Experts
from ..loader.checkpoint import Cut
from ..models.registry import Mixture
from ..models.sharding import Matrix
from .builder import Parts


class Mlp:
    def __init__(self, parts: Parts, index: int) -> None:
        config, matrices = parts.sharding.config, parts.sharding.mlp(index)
        assert matrices is not None
        name = "pre_feedforward_layernorm" if config.traits.output_norms else "post_attention_layernorm"
        self._norm = parts.norm(index, name)
        self._gelu_mul = parts.kernels.gelu_mul if config.traits.gelu else None
        self._gate_up, self._down = (parts.projection(each, config.traits.mlp_bias) for each in matrices)

    def feed(self, update: Tensor | None, residual: Tensor, is_whole: bool) -> Tensor | None:
        if self._gelu_mul:
            return self._down.of(self._gelu_mul(self._gate_up.of_norm(update, residual, self._norm)))
        return self._gate_up.through(self._down, update, residual, self._norm, is_whole)


class ExpertMlp:
    """Every rank routes every token and computes its own experts, so the block's usual sum joins them."""

    def __init__(self, parts: Parts, index: int, mixture: Mixture) -> None:
        reader, sharding, routing = parts.reader, parts.sharding, mixture.routing
        self._kernels = parts.kernels
        self._norm = parts.norm(index, "post_attention_layernorm")
        self._shared = [parts.projection(each) for each in sharding.mlp(index) or ()]

        def stack(matrices: tuple[Matrix, ...]) -> Tensor:
            whole = torch.empty(len(matrices), *matrices[0].shape, dtype=reader.dtype, device=reader.device)
            for part, matrix in zip(whole, matrices, strict=True):
                part.copy_(reader.unquantised(matrix))
            return whole

        # Scores are float32, since a rounded one could choose another expert.
        router, wide = f"model.layers.{index}.{mixture.module}.gate", replace(reader, dtype=torch.float32)
        rows, own = {router: Cut.whole(routing.experts)}, sharding.experts(index, mixture)
        self._router = wide.unquantised(Matrix(rows, sharding.hidden))
        bias = wide.stacked(rows, "e_score_correction_bias") if routing.sigmoid else None
        gate_up, down = map(stack, zip(*own.values(), strict=True))
        self._experts = Experts(routing, bias, min(own), gate_up, down)

    def feed(self, update: Tensor | None, residual: Tensor, is_whole: bool) -> Tensor:
        x = self._kernels.add_norm(update, residual, self._norm)
        shared = self._shared[1].of_gated(self._shared[0].of(x)) if self._shared else None
        return self._kernels.mix_experts(x, functional.linear(x.float(), self._router), self._experts, shared)
