"""Gemma 3's text model.

It differs from Llama in its norms (they multiply by `1 + weight`, and also follow each block and each query
and key head), in its GELU, and in scaling the embedding. Most layers have a sliding window, with a RoPE
of their own.
"""

import math
from typing import Any

from ...layers.decoder_layer import DecoderLayer
from ...layers.mlp import Mlp
from ...layers.norm import OffsetRmsNorm, RmsNorm
from ...layers.rope import RotaryEmbedding
from ..config import ArchConfig, read_window, require
from .llama import LlamaForCausalLM


class Gemma3ForCausalLM(LlamaForCausalLM):
    model_types = ("gemma3_text",)
    activation = ("hidden_activation", "gelu_pytorch_tanh")

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        require(hf, use_bidirectional_attention=(False,))
        require(hf, attn_logit_softcapping=(None,), final_logit_softcapping=(None,))
        return ArchConfig(
            qkv_bias=hf.attention_bias,
            output_bias=hf.attention_bias,
            qk_norm=True,
            gelu=True,
            offset_norms=True,
            output_norms=True,
            embedding_scale=hf.hidden_size**0.5,
            query_scale=math.sqrt(hf.head_dim / hf.query_pre_attn_scalar),
            **read_window(hf, hf.layer_types),
        )

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        input_norm, post_attention_norm, pre_mlp_norm, post_mlp_norm = (
            self.build_norm(f"{prefix}.{name}_layernorm")
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        attention = self.build_attention(index, f"{prefix}.self_attn", input_norm)
        projections = self.build_mlp_projections(f"{prefix}.mlp", self.config.mlp_size)
        mlp = Mlp(self.ctx, pre_mlp_norm, *projections, activation="gelu")
        return DecoderLayer(self.ctx, attention, mlp, post_attention_norm, post_mlp_norm)

    def build_norm(self, module: str) -> RmsNorm:
        return OffsetRmsNorm(self.ctx, module)

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        """Folds the query scale into `q_norm`, so that the attention kernels keep their usual scale."""
        size = self.config.head_size
        q_norm = OffsetRmsNorm(self.ctx, f"{prefix}.q_norm", size, self.config.arch.query_scale)
        return RotaryEmbedding(self.ctx, index, q_norm, OffsetRmsNorm(self.ctx, f"{prefix}.k_norm", size))


class Gemma3ForConditionalGeneration(Gemma3ForCausalLM):
    """A multimodal checkpoint. This is its text model, and `engine/vision/` runs its vision tower."""

    model_types = ("gemma3",)
