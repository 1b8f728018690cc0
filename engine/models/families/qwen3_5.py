"""Qwen3.5 and 3.6, dense and MoE, and Qwen3-Next: hybrids of Gated DeltaNet and full attention.

Their attention has a gate on its output and RoPE on a part of each head, and their norms multiply by
`1 + weight`. Their M-RoPE gives a text token the same position on all three axes, so it is plain RoPE here.
This file has only the text model. The vision tower and the MTP head are built and loaded apart from it.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from ....common.errors import SetupError
from ...kernels.delta_net.interface import DeltaNetShape
from ...kernels.interface import Routing
from ...layers.decoder_layer import DecoderLayer
from ...layers.delta_net import GatedDeltaNet, InterleavedGatedDeltaNet
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import OffsetRmsNorm, RmsNorm
from ...layers.rope import RotaryEmbedding
from ..config import ArchConfig, MoeConfig, make_moe_config, read_recurrent_layers, require
from .llama import LlamaForCausalLM


class Qwen3_5ForCausalLM(LlamaForCausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    delta_net_class: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # Qwen's own code honours other values and transformers does not, so no test could check them.
        require(hf, attn_output_gate=(True,), output_gate_type=("silu", "swish"))
        return ArchConfig(
            qkv_bias=hf.attention_bias,
            output_bias=hf.attention_bias,
            qk_norm=True,
            offset_norms=True,
            partial_rope=True,
            attention_gate=True,
            moe=cls.read_moe(hf),
            **read_recurrent_layers(hf, _read_delta_net_shape(hf)),
        )

    @classmethod
    def read_moe(cls, hf: Any) -> MoeConfig | None:
        return None

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        return self.build_hybrid_layer(index, prefix, self.delta_net_class, "linear_attn")

    def build_norm(self, module: str) -> RmsNorm:
        return OffsetRmsNorm(self.ctx, module)

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        norms = (OffsetRmsNorm(self.ctx, f"{prefix}.{name}_norm", self.config.head_size) for name in "qk")
        return RotaryEmbedding(self.ctx, index, *norms)

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        if not (moe := self.config.moe_at(index)):
            return super().build_mlp(index, prefix, norm)
        return FusedMoe(
            *(self.ctx, moe, norm, f"{prefix}.gate", f"{prefix}.experts"),
            shared_experts=self.build_mlp_projections(
                f"{prefix}.shared_expert", moe.shared_intermediate_size
            ),
            shared_gate_module=f"{prefix}.shared_expert_gate",
        )


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """Every layer has routed experts, and a shared expert whose output is scaled by a sigmoid gate."""

    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")

    @classmethod
    def read_moe(cls, hf: Any) -> MoeConfig | None:
        require(hf, norm_topk_prob=(True,), mlp_only_layers=([],))  # transformers ignores other values
        return _read_experts(hf, range(hf.num_hidden_layers), renormalize=True)


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    """Qwen3.5 MoE's predecessor. It orders its input projections differently, and may have dense layers."""

    model_types = ("qwen3_next",)
    delta_net_class = InterleavedGatedDeltaNet

    @classmethod
    def read_moe(cls, hf: Any) -> MoeConfig | None:
        step = hf.decoder_sparse_step
        sparse_layers = range(step - 1, hf.num_hidden_layers if hf.num_experts else 0, step)
        layers = [index for index in sparse_layers if index not in hf.mlp_only_layers]
        return _read_experts(hf, layers, hf.norm_topk_prob)


Qwen3_5ForConditionalGeneration = Qwen3_5ForCausalLM
Qwen3_5MoeForConditionalGeneration = Qwen3_5MoeForCausalLM


def _read_delta_net_shape(hf: Any) -> DeltaNetShape:
    heads, value_heads, width = hf.linear_num_key_heads, hf.linear_num_value_heads, hf.linear_conv_kernel_dim
    if not 0 < heads <= value_heads or value_heads % heads:
        raise SetupError(
            f"linear_num_value_heads={value_heads} must be a multiple of linear_num_key_heads={heads}"
        )
    return DeltaNetShape(heads, value_heads // heads, hf.linear_key_head_dim, hf.linear_value_head_dim, width)


def _read_experts(hf: Any, layers: Sequence[int], renormalize: bool) -> MoeConfig | None:
    routing = Routing(hf.num_experts, hf.num_experts_per_tok, renormalize=renormalize)
    size, shared_size = hf.moe_intermediate_size, hf.shared_expert_intermediate_size
    return make_moe_config(layers, routing, size, shared_intermediate_size=shared_size)
