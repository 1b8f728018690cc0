"""Kimi Linear: a hybrid of Kimi Delta Attention (KDA) and MLA without RoPE, with DeepSeek V3's MoE."""

from typing import Any

from ...kernels.delta_net.interface import DeltaNetShape
from ...kernels.interface import Routing
from ...layers.decoder_layer import DecoderLayer
from ...layers.delta_net import KimiDeltaAttention
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ..config import ArchConfig, MlaConfig, make_moe_config, read_recurrent_layers, require
from .deepseek import DeepseekV2ForCausalLM


class KimiLinearForCausalLM(DeepseekV2ForCausalLM):
    model_types = ("kimi_linear",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # Moonshot's own code honours other values and transformers does not, so no test could check them.
        require(hf, mla_use_nope=(True,), moe_router_activation_func=("sigmoid",), moe_layer_freq=(1,))
        require(hf, attention_bias=(False,), num_key_value_heads=(hf.num_attention_heads,))
        routing = Routing(
            hf.num_local_experts,
            hf.num_experts_per_tok,
            sigmoid=True,
            renormalize=bool(hf.norm_topk_prob),
            scale=hf.routed_scaling_factor,
            num_groups=hf.n_group,
            top_k_groups=hf.topk_group,
        )
        layers = [index for index, kind in enumerate(hf.mlp_layer_types) if kind == "sparse"]
        size, shared_size = hf.moe_intermediate_size, hf.moe_intermediate_size * hf.n_shared_experts
        moe = make_moe_config(
            layers, routing, size, shared_intermediate_size=shared_size, names=("w1", "w3", "w2")
        )
        sizes = hf.kv_lora_rank, hf.q_lora_rank, hf.qk_nope_head_dim, hf.qk_rope_head_dim, hf.v_head_dim
        mla = MlaConfig(*sizes, scale=hf.qk_head_dim**-0.5, interleaved=False)
        head_size = hf.linear_head_dim
        shape = DeltaNetShape(
            hf.linear_num_heads, 1, head_size, head_size, hf.linear_conv_kernel_dim, is_kda=True
        )
        return ArchConfig(moe=moe, mla=mla, has_rope=False, **read_recurrent_layers(hf, shape))

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        return self.build_hybrid_layer(index, prefix, KimiDeltaAttention, "self_attn")

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        """Builds the MLP or the MoE block under the name that the checkpoint gives it.

        Moonshot's checkpoints name MoE blocks `block_sparse_moe` and dense MLPs `mlp`. A checkpoint that
        transformers has saved names both `block_sparse_moe`.
        """
        renamed = f"{prefix.removesuffix('.mlp')}.block_sparse_moe"
        is_renamed = self.config.moe_at(index) or self.ctx.checkpoint.has_matrix(f"{renamed}.up_proj")
        return super().build_mlp(index, renamed if is_renamed else prefix, norm)
