"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, which have the layers of Qwen2 and Qwen3.

Their M-RoPE is plain RoPE for text. `engine/vision/` supplies the positions and the features of images.
"""

from typing import Any

from ...kernels.interface import Routing
from ..config import ArchConfig
from .qwen2 import Qwen2ForCausalLM
from .qwen3 import Qwen3ForCausalLM
from .qwen3_moe import Qwen3MoeForCausalLM, read_experts


class Qwen2VLForConditionalGeneration(Qwen2ForCausalLM):
    model_types = ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")


Qwen2_5_VLForConditionalGeneration = Qwen2VLForConditionalGeneration


class Qwen3VLForConditionalGeneration(Qwen3ForCausalLM):
    model_types = ("qwen3_vl", "qwen3_vl_text")

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        return ArchConfig(qkv_bias=hf.attention_bias, output_bias=hf.attention_bias, qk_norm=True)


class Qwen3VLMoeForConditionalGeneration(Qwen3MoeForCausalLM):
    model_types = ("qwen3_vl_moe", "qwen3_vl_moe_text")

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        moe = read_experts(hf, Routing(hf.num_experts, hf.num_experts_per_tok, renormalize=True))
        return ArchConfig(qkv_bias=hf.attention_bias, output_bias=hf.attention_bias, qk_norm=True, moe=moe)
