"""The mixture-of-experts layer."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.interface import ExpertWeights
from ..loader.checkpoint import ShardRange
from ..models.registry import MoeConfig
from ..models.sharding import Matrix
from .builder import LayerBuilder


class FusedMoe:
    """Every rank routes every token and computes its own experts, so the block's usual sum joins them."""

    def __init__(self, parts: LayerBuilder, index: int, mixture: MoeConfig) -> None:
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
        rows, own = {router: ShardRange.whole(routing.num_experts)}, sharding.experts(index, mixture)
        self._router = wide.unquantised(Matrix(rows, sharding.hidden))
        bias = wide.stacked(rows, "e_score_correction_bias") if routing.sigmoid else None
        gate_up, down = map(stack, zip(*own.values(), strict=True))
        self._experts = ExpertWeights(routing, bias, min(own), gate_up, down)

    def feed(self, update: Tensor | None, residual: Tensor, is_whole: bool) -> Tensor:
        x = self._kernels.add_norm(update, residual, self._norm)
        shared = self._shared[1].act_forward(self._shared[0].forward(x)) if self._shared else None
        return self._kernels.fused_moe(x, functional.linear(x.float(), self._router), self._experts, shared)
