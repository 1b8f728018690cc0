"""The mixture-of-experts (MoE) layer, which takes the place of the MLP in a decoder layer."""

import torch
from torch import Tensor
from torch.nn import functional

from ..models.config import MoeConfig
from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm
from .parameter import ExpertShard, MatrixShard, Parameter, Parameters, ShardRange


class FusedMoe(Layer):
    """A pre-norm MoE layer: a router, routed experts, and optionally shared experts.

    Every rank routes every token and runs its own experts, or its slice of them. The decoder layer's usual
    all-reduce then combines the ranks' outputs, so expert parallelism needs no all-to-all.
    """

    router_weight: Tensor  # float32, because a rounded logit could pick another expert

    def __init__(
        self,
        ctx: LayerContext,
        moe: MoeConfig,
        norm: RmsNorm,
        router: str,
        experts: str,
        router_bias: str | None = None,
        shared_experts: tuple[Linear, Linear] | None = None,
    ) -> None:
        """`router` and `experts` name modules, and `router_bias` names a tensor.

        `shared_experts` are the gate-up and down projections of an MLP that every token passes through.
        """
        super().__init__(norm, *shared_experts or ())
        self._ctx, self._routing, self.norm, self.shared_experts = ctx, moe.routing, norm, shared_experts
        local, intermediate = ctx.sharding.split_experts(moe.routing.num_experts, moe.intermediate_size)
        shard = ExpertShard(experts, moe.names, local, intermediate, ctx.sharding.hidden)
        self.method = ctx.quant.moe_method(ctx, shard)
        self.router_bias: Tensor | None = None
        self._all_experts, self._bias_name = ShardRange.whole(moe.routing.num_experts), router_bias
        self._router = MatrixShard({router: self._all_experts}, ctx.sharding.hidden)

    def create(self) -> Parameters:
        self.router_weight = self._ctx.empty(*self._router.shape, dtype=torch.float32)
        parameters = self._router.weight_parameters(self.router_weight, self._ctx.quant.load_dequantized)
        if self._bias_name:
            self.router_bias = self._ctx.empty(self._all_experts.length, dtype=torch.float32)
            parameters[self._bias_name] = Parameter(self.router_bias, (self._all_experts,))
        return parameters | self.method.create()

    def finish(self) -> None:
        self.method.finish(self._routing, self.router_bias)

    def size_bytes(self) -> int:
        return self._router.numel * torch.float32.itemsize + self.method.size_bytes()

    def forward(self, update: Tensor | None, residual: Tensor, add_residual: bool) -> Tensor:
        """Like `Mlp.forward`. No MoE kernel adds to the residual, so `add_residual` has no effect."""
        x, shared = self.norm.forward(update, residual), None
        if self.shared_experts:
            gate_up_proj, down_proj = self.shared_experts
            shared = down_proj.act_forward(gate_up_proj.forward(x))
        return self.method.apply(x, functional.linear(x.float(), self.router_weight), shared)
