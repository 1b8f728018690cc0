"""The mixture-of-experts (MoE) layer, which takes the place of the MLP in a decoder layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import SILU, ExpertActivation, MoeSpec, SharedExperts
from ..models.config import MoeConfig
from ..quantization.methods import MoeMethod
from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm
from .parameter import UNQUANTIZED_DTYPES, ExpertShard, MatrixShard, Parameter, Parameters, ShardRange


@dataclass(eq=False)
class FusedMoe(Layer):
    """A pre-norm MoE layer: a router, routed experts, and optionally shared experts.

    Every rank routes every token and runs its own experts, or its slice of them. The decoder layer's usual
    all-reduce then combines the ranks' outputs, so expert parallelism needs no all-to-all. With DP attention
    the ranks have different tokens, and `ctx.dispatcher` moves them to the experts and back.
    """

    ctx: LayerContext
    moe: MoeConfig
    norm: RmsNorm
    router_module: str
    experts_module: str
    router_bias_name: str | None = None  # the name of the correction bias tensor, if the router has one
    shared_experts: tuple[Linear, Linear] | None = None  # the gate-up and down of an MLP for every token
    activation: ExpertActivation = SILU
    has_logit_bias: bool = False  # whether the router's GEMM has a bias; it affects the routing weights too
    is_interleaved: bool = False  # whether the experts are stored with biases, in gpt-oss's layout
    router_norm: RmsNorm | None = None  # normalises the router's input in place of `norm`, as in Gemma 4
    expert_scales_name: str | None = None  # the name of a tensor that scales each expert's routing weight
    # The name of a projection to one number, whose sigmoid scales the output of the shared experts.
    shared_gate_module: str | None = None

    def __post_init__(self) -> None:
        sharding, num_experts = self.ctx.sharding, self.moe.routing.num_experts
        with_weights = num_experts - sharding.config.arch.zero_experts
        local, intermediate = sharding.split_experts(with_weights, self.moe.intermediate_size)
        shard = ExpertShard(
            self.experts_module, self.moe.names, local, intermediate, sharding.hidden, self.is_interleaved
        )
        self.method = MoeMethod(self.ctx, shard)
        self._router = MatrixShard({self.router_module: ShardRange.whole(num_experts)}, sharding.hidden)

    def create(self) -> Parameters:
        """Allocates the router and the experts.

        The router's weights must not be rounded, because that could pick other experts. So they are float32,
        unless the checkpoint has them in the model's dtype.
        """
        stored = self.ctx.checkpoint.dtype_of(f"{self.router_module}.weight")
        has_model_dtype = stored is None or UNQUANTIZED_DTYPES.get(stored) == self.ctx.dtype
        self.router_weight = self.ctx.empty(
            *self._router.shape, dtype=None if has_model_dtype else torch.float32
        )
        parameters = self._router.weight_parameters(self.router_weight, self.ctx.quant.load_dequantized)

        def for_each_expert(name: str | None) -> Tensor | None:
            if name is None:
                return None
            values = self.ctx.empty(len(self.router_weight), dtype=torch.float32)
            parameters[name] = Parameter(values, (ShardRange.whole(len(values)),))
            return values

        self.router_bias = for_each_expert(self.router_bias_name)
        self.logit_bias = for_each_expert(f"{self.router_module}.bias" if self.has_logit_bias else None)
        self.expert_scales = for_each_expert(self.expert_scales_name)
        self.shared_gate_weight: Tensor | None = None
        if self.shared_gate_module:
            gate = MatrixShard({self.shared_gate_module: ShardRange.whole(1)}, self.ctx.sharding.hidden)
            self.shared_gate_weight = self.ctx.empty(*gate.shape)
            parameters |= gate.weight_parameters(self.shared_gate_weight, self.ctx.quant.load_dequantized)
        return parameters | self.method.create()

    def finish(self) -> None:
        sharding = self.ctx.sharding
        zero_experts = sharding.config.arch.zero_experts if sharding.moe_rank == 0 else 0
        for_each_expert = self.logit_bias, self.router_bias, self.expert_scales
        self.method.finish(
            MoeSpec(
                self.moe.routing,
                self.router_weight,
                self.ctx.dtype,
                self.activation,
                *for_each_expert,
                zero_experts,
            ),
            (self.ctx.dispatcher or self.ctx).collectives.all_reduce_max,
        )
        if self.method.kernel.is_repacked:  # `parameters` has views that keep the original experts alive
            self.parameters = None

    def size_bytes(self) -> int:
        return self._router.numel * torch.float32.itemsize + self.method.size_bytes()

    def forward(self, update: Tensor | None, residual: Tensor, add_residual: bool) -> Tensor | None:
        """Adds `update` to `residual`, and returns this rank's part of the output, as `Mlp.forward` does."""
        if self.router_norm or self.ctx.dispatcher:
            return self.forward_unfused(update, residual)
        norm, shared = self.norm.kernel_args, self._bind_shared_experts()
        return self.method.kernel.norm_forward(update, residual, norm, shared, add_residual)

    def forward_unfused(
        self, update: Tensor | None, residual: Tensor, shortcut: Tensor | None = None
    ) -> Tensor:
        """Runs a layer whose router, routed experts and shared experts do not all read the same input."""
        inputs = self.expert_inputs(update, residual, shortcut)
        if self.ctx.dispatcher:
            return self.ctx.dispatcher.run_experts(self.method.kernel, *inputs)
        return self.method.kernel.forward(*inputs)

    def expert_inputs(
        self, update: Tensor | None, residual: Tensor, shortcut: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Runs the norms and the shared experts, and returns the arguments of `MoeKernel.forward`.

        If `shortcut` is given, the router and the routed experts read it in place of the normalised residual.
        """
        x, shared_experts = self.norm.forward(update, residual), self._bind_shared_experts()
        shared = shared_experts.forward(self.ctx.kernels, x) if shared_experts else None
        router_input = self.router_norm.forward(None, residual) if self.router_norm else None
        return x if shortcut is None else shortcut, shared, router_input

    def _bind_shared_experts(self) -> SharedExperts | None:
        """Returns the shared experts' kernels. It runs in each step, because LoRA binds after `finish`."""
        if not self.shared_experts:
            return None
        gate_up, down = self.shared_experts
        first, second = _plain_matrix(gate_up), _plain_matrix(down)
        matrices = None if first is None or second is None else (first, second)
        return SharedExperts(gate_up.kernel, down.kernel, self.shared_gate_weight, matrices)


def _plain_matrix(linear: Linear) -> Tensor | None:
    """Returns a layer's weights, if multiplying by them is all that the layer does."""
    return None if linear.lora or linear.bias is not None else linear.method.unquantized_weight
