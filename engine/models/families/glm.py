"""GLM-4.5 and later: DeepSeek V3's MoE layers, with GQA in most models and with MLA in GLM-4.7-Flash.

A checkpoint also has a multi-token prediction (MTP) layer after its last decoder layer. See `heads/mtp.py`.
"""

from collections.abc import Sequence
from typing import Any

from ....common.errors import SetupError
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ...layers.rope import RotaryEmbedding
from ..config import ArchConfig
from .deepseek import DeepseekV3ForCausalLM, build_moe, read_moe, read_v3_routing
from .qwen3 import Qwen3ForCausalLM


class Glm4MoeForCausalLM(Qwen3ForCausalLM):
    """GLM-4.5 to 4.7, which have GQA with partial RoPE, and optionally a QK norm and QKV biases."""

    model_types = ("glm4_moe",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        moe = read_moe(hf, read_v3_routing(hf), range(hf.first_k_dense_replace, hf.num_hidden_layers))
        return ArchConfig(qkv_bias=hf.attention_bias, qk_norm=hf.use_qk_norm, partial_rope=True, moe=moe)

    def build_rope(self, index: int, prefix: str) -> RotaryEmbedding:
        if self.config.arch.qk_norm:
            return super().build_rope(index, prefix)
        return RotaryEmbedding(self.ctx, index)

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        return build_moe(self, index, prefix, norm) or super().build_mlp(index, prefix, norm)


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    """GLM-4.7-Flash, which has DeepSeek V3's layers. Its configuration lists the ones that have experts."""

    model_types = ("glm4_moe_lite",)

    @classmethod
    def read_moe_layers(cls, hf: Any) -> Sequence[int]:
        types, count = hf.mlp_layer_types, hf.num_hidden_layers
        if len(types) < count:
            raise SetupError(f"mlp_layer_types has {len(types)} entries, and the model has {count} layers")
        return [index for index in range(count) if types[index] == "sparse"]
