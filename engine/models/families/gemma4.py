"""Gemma 4's text model, dense or with experts beside each MLP.

Like Gemma 3, it has a norm before and after each block, a GELU, a scaled embedding and mostly sliding-window
layers. Its full-attention layers have fewer and larger KV heads, and may take their values from `k_proj`. It
also normalises the values, scales each layer's output, and caps the logits.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....common.errors import SetupError
from ...kernels.interface import ExpertActivation, Routing
from ...layers.decoder_layer import DecoderLayer
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm, ScaledRmsNorm
from ...layers.parameter import Parameter, Parameters, ShardRange
from ...layers.rope import RotaryEmbedding
from ..config import FULL, ArchConfig, config_of_layers, make_moe_config, read_window, require
from .llama import LlamaForCausalLM


@dataclass(eq=False, kw_only=True)
class Gemma4DecoderLayer(DecoderLayer):
    """A decoder layer whose whole output, with the residual stream, is multiplied by a learned scalar.

    With experts, the MLP and the MoE block read the same input. Each one's output has a norm of its own, and
    so needs its own all-reduce, before `post_mlp_norm` normalises their sum.
    """

    scalar_name: str
    moe: FusedMoe | None = None
    branch_norms: tuple[RmsNorm, ...] = ()  # of the MLP's output and of the MoE block's

    def create(self) -> Parameters:
        self.scalar = self.ctx.empty(1)
        return {self.scalar_name: Parameter(self.scalar, (ShardRange.whole(1),))}

    def forward_mlp(self, update: Tensor | None, residual: Tensor) -> None:
        output = self.mlp.forward(update, residual, add_residual=False)
        self._add_outputs(output, self.moe.forward_unfused(None, residual) if self.moe else None, residual)

    @property
    def moe_block(self) -> FusedMoe | None:
        return self.moe

    def finish_moe(self, output: Tensor, residual: Tensor) -> None:
        self._add_outputs(self.mlp.forward(None, residual, add_residual=False), output, residual)

    def _add_outputs(self, output: Tensor | None, routed: Tensor | None, residual: Tensor) -> None:
        """Ends the layer, given this rank's parts of the MLP's `output` and of the MoE block's."""
        assert output is not None and self.post_mlp_norm
        if routed is not None:
            mlp_norm, moe_norm = self.branch_norms
            dense = self._reduce(output, mlp_norm)
            output = self.post_mlp_norm.forward(self._reduce(routed, moe_norm), dense)
        else:
            output = self._reduce(output, self.post_mlp_norm)
        residual.add_(output).mul_(self.scalar)


class Gemma4ForCausalLM(LlamaForCausalLM):
    model_types = ("gemma4_text",)
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    per_layer_fields = frozenset({"head_dim", "num_key_value_heads"})

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # With "vision", only the tokens of an image attend both ways, which `engine/vision/` arranges.
        require(hf, use_bidirectional_attention=("vision",), hidden_size_per_layer_input=(0,))
        if (cap := hf.final_logit_softcapping) is not None and cap <= 0:
            raise SetupError(f"final_logit_softcapping must be positive, not {cap}")
        moe, full = None, config_of_layers(hf, FULL)
        if hf.enable_moe_block:
            if not (hf.num_experts and hf.top_k_experts and hf.moe_intermediate_size):
                raise SetupError(
                    "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
                )
            routing = Routing(hf.num_experts, hf.top_k_experts, renormalize=True)
            moe = make_moe_config(range(hf.num_hidden_layers), routing, hf.moe_intermediate_size)
        return ArchConfig(
            qkv_bias=hf.attention_bias,
            output_bias=hf.attention_bias,
            qk_norm=True,
            value_norm=True,
            gelu=True,
            output_norms=True,
            embedding_scale=hf.hidden_size**0.5,
            full_kv_shape=(full.num_key_value_heads, full.head_dim),
            full_values_from_keys=hf.attention_k_eq_v,
            logit_cap=cap,
            moe=moe,
            **read_window(hf, hf.layer_types),
        )

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        ctx, config = self.ctx, self.config

        def norm(name: str) -> RmsNorm:
            return self.build_norm(f"{prefix}.{name}")

        projections = self.build_mlp_projections(f"{prefix}.mlp", config.mlp_size)
        layer = Gemma4DecoderLayer(
            ctx,
            self.build_attention(index, f"{prefix}.self_attn", norm("input_layernorm")),
            Mlp(ctx, norm("pre_feedforward_layernorm"), *projections, activation="gelu"),
            norm("post_attention_layernorm"),
            norm("post_feedforward_layernorm"),
            scalar_name=f"{prefix}.layer_scalar",
        )
        if moe := config.arch.moe:
            layer.moe = FusedMoe(
                ctx,
                moe,
                norm("pre_feedforward_layernorm_2"),
                f"{prefix}.router.proj",
                f"{prefix}.experts",
                activation=ExpertActivation("gelu"),
                router_norm=ScaledRmsNorm(ctx, f"{prefix}.router", None, config.hidden_size**-0.5, "scale"),
                expert_scales_name=f"{prefix}.router.per_expert_scale",
            )
            layer.branch_norms = norm("post_feedforward_layernorm_1"), norm("post_feedforward_layernorm_2")
        return layer

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        """Gemma 4 has unscaled attention scores, so `q_norm` cancels the kernels' 1 / sqrt(head size)."""
        _, size = self.config.kv_shape_at(index)
        q_norm = ScaledRmsNorm(self.ctx, f"{prefix}.q_norm", size, math.sqrt(size))
        return RotaryEmbedding(self.ctx, index, q_norm, ScaledRmsNorm(self.ctx, f"{prefix}.k_norm", size))


class Gemma4ForConditionalGeneration(Gemma4ForCausalLM):
    """A multimodal checkpoint. This is its text model, and `engine/vision/` runs its vision tower."""

    model_types = ("gemma4",)
