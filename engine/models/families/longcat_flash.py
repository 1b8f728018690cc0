"""LongCat-Flash: MLA, a shortcut-connected MoE, and zero experts, which return their input unchanged.

Each layer of the checkpoint has two MLA blocks, two dense MLPs and one MoE block. Here it is two decoder
layers, so that each has one KV cache, and transformers' `num_hidden_layers` counts them in the same way.
"""

from typing import Any

from msgspec.structs import replace

from ....common.errors import SetupError
from ...kernels.interface import Routing
from ...layers.base import LayerContext
from ...layers.decoder_layer import DecoderLayer, ShortcutMoeLayer
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm, ScaledRmsNorm
from ..config import ArchConfig, make_moe_config, require
from .deepseek import DeepseekV2ForCausalLM, read_mla


class LongcatFlashForCausalLM(DeepseekV2ForCausalLM):
    model_types = ("longcat_flash",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # Meituan's own code honours other values and transformers does not, so no test could check them.
        require(hf, mla_scale_q_lora=(True,), mla_scale_kv_lora=(True,), attention_method=("MLA",))
        require(hf, zero_expert_type=("identity",), router_bias=(False,), norm_topk_prob=(False,))
        require(hf, ngram_vocab_size_ratio=(0,), oe_vocab_size_ratio=(0,))
        require(hf, head_dim=(hf.qk_rope_head_dim,), qk_head_dim=(hf.qk_nope_head_dim + hf.qk_rope_head_dim,))
        zero_experts, mla = hf.zero_expert_num or 0, read_mla(hf, interleaved=True)
        routing = Routing(hf.n_routed_experts + zero_experts, hf.moe_topk, scale=hf.routed_scaling_factor)
        return ArchConfig(
            moe=make_moe_config(range(1, 2 * hf.num_layers, 2), routing, hf.expert_ffn_hidden_size),
            # The model scales its queries, which has the same effect as scaling the attention scores.
            mla=replace(mla, scale=mla.scale * (hf.hidden_size / hf.q_lora_rank) ** 0.5),
            kv_latent_scale=(hf.hidden_size / hf.kv_lora_rank) ** 0.5,
            shortcut_moe=True,
            zero_experts=zero_experts,
        )

    def __init__(self, ctx: LayerContext) -> None:
        if ctx.sharding.layers.start % 2 or ctx.sharding.layers.stop % 2:
            raise SetupError(
                f"--pp-size must divide this model's {ctx.sharding.config.layers // 2} layers (num_layers), "
                "because a layer's shortcut connection cannot cross pipeline stages"
            )
        super().__init__(ctx)

    def build_kv_norm(self, module: str, size: int, eps: float) -> RmsNorm:
        return ScaledRmsNorm(self.ctx, module, size, self.config.arch.kv_latent_scale, eps=eps)

    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        ctx, prefix, half = self.ctx, f"{self.layers_module}.{index // 2}", index % 2
        input_norm = self.build_norm(f"{prefix}.input_layernorm.{half}")
        attention = self.build_attention(index, f"{prefix}.self_attn.{half}", input_norm)
        norm = self.build_norm(f"{prefix}.post_attention_layernorm.{half}")
        dense = self.build_mlp_projections(f"{prefix}.mlps.{half}", self.config.mlp_size)
        if not (moe := self.config.moe_at(index)):
            return ShortcutMoeLayer(ctx, attention, Mlp(ctx, norm, *dense))
        router, experts = f"{prefix}.mlp.router", f"{prefix}.mlp.experts"
        block = FusedMoe(
            ctx, moe, norm, f"{router}.classifier", experts, f"{router}.e_score_correction_bias", dense
        )
        return ShortcutMoeLayer(ctx, attention, block)
