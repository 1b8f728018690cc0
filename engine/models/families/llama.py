"""Llama, and the base class of its close relatives.

A relative subclasses `LlamaForCausalLM`, reads its own configuration in `read_arch`, and overrides the
`build_*` methods of the parts in which it differs. `qwen3.py` is a short example.
"""

from typing import Any, ClassVar

from ...layers.attention import Attention, GatedAttention
from ...layers.decoder_layer import DecoderLayer
from ...layers.delta_net import DeltaNet
from ...layers.linear import ColumnParallelLinear, Linear, QkvParallelLinear, RowParallelLinear
from ...layers.mla import MlaAttention
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ...layers.rope import RotaryEmbedding
from ..config import FULL, GATED_MLP_MODULES, LINEAR, ArchConfig
from ..decoder import Decoder


class LlamaForCausalLM(Decoder):
    """Pre-norm layers with GQA, RoPE and a SwiGLU MLP."""

    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    activation = ("hidden_act", "silu")
    embedding_module, layers_module = "model.embed_tokens", "model.layers"
    final_norm_module, lm_head_module = "model.norm", "lm_head"

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        return ArchConfig(qkv_bias=hf.attention_bias, output_bias=hf.attention_bias, mlp_bias=hf.mlp_bias)

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        input_norm = self.build_norm(f"{prefix}.input_layernorm")
        attention = self.build_attention(index, f"{prefix}.self_attn", input_norm)
        mlp = self.build_mlp(index, f"{prefix}.mlp", self.build_norm(f"{prefix}.post_attention_layernorm"))
        return DecoderLayer(self.ctx, attention, mlp)

    def build_hybrid_layer(self, index: int, prefix: str, block: type[DeltaNet], module: str) -> DecoderLayer:
        """Builds a layer of a hybrid model, whose linear-attention layers have a `block` named `module`."""
        if (shape := self.config.arch.delta_net) is None or self.config.layer_type_at(index) != LINEAR:
            return LlamaForCausalLM.build_layer(self, index, prefix)
        delta_net = block(self.ctx, f"{prefix}.{module}", self.build_norm(f"{prefix}.input_layernorm"), shape)
        mlp = self.build_mlp(index, f"{prefix}.mlp", self.build_norm(f"{prefix}.post_attention_layernorm"))
        return DecoderLayer(self.ctx, delta_net, mlp)

    def build_attention(self, index: int, prefix: str, norm: RmsNorm) -> Attention | MlaAttention:
        ctx, config, arch = self.ctx, self.config, self.config.arch
        query, key, value, output = (f"{prefix}.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj"))
        if arch.full_values_from_keys and config.layer_type_at(index) == FULL:
            value = key
        _, head_size = config.kv_shape_at(index)
        qkv_proj = QkvParallelLinear(ctx, index, query, key, value, arch.qkv_bias)
        rope = self.build_rope(index, prefix)
        o_proj = RowParallelLinear(ctx, output, config.heads * head_size, arch.output_bias)
        attention = GatedAttention if arch.attention_gate else Attention
        return attention(ctx, prefix, norm, qkv_proj, rope, o_proj, index)

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        return RotaryEmbedding(self.ctx, index)

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        return Mlp(self.ctx, norm, *self.build_mlp_projections(prefix, self.config.mlp_size))

    def build_mlp_projections(self, prefix: str, size: int) -> tuple[Linear, Linear]:
        """Builds the fused gate-up projection and the down projection of an MLP."""
        gate, up, down = (f"{prefix}.{name}" for name in GATED_MLP_MODULES)
        ctx, bias, part = self.ctx, self.config.arch.mlp_bias, self.ctx.sharding.split_intermediate(size)
        return ColumnParallelLinear(ctx, (gate, up), part, bias), RowParallelLinear(ctx, down, part, bias)
