"""Qwen3: Llama with an RMSNorm on each query and key head."""

from typing import Any, ClassVar

from ...layers.norm import RmsNorm
from ...layers.rope import RotaryEmbedding
from ..config import ArchConfig, read_window
from .llama import LlamaForCausalLM


class Qwen3ForCausalLM(LlamaForCausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        bias = hf.attention_bias
        return ArchConfig(qkv_bias=bias, output_bias=bias, qk_norm=True, **read_window(hf, hf.layer_types))

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        q_norm = RmsNorm(self.ctx, f"{prefix}.q_norm", self.config.head_size)
        k_norm = RmsNorm(self.ctx, f"{prefix}.k_norm", self.config.head_size)
        return RotaryEmbedding(self.ctx, index, q_norm, k_norm)
