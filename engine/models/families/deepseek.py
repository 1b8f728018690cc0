"""DeepSeek V2 and V3: MLA, and after the first few layers MoE with grouped routing and shared experts.

Kimi K2 is DeepSeek V3 with other sizes. The GLM and LongCat-Flash families share the functions at the end.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from ...kernels.interface import Routing
from ...layers.linear import Linear, RowParallelLinear
from ...layers.mla import MlaAttention
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ...layers.parameter import MatrixShard, ShardRange
from ...layers.rope import MlaRotaryEmbedding
from ..config import ArchConfig, MlaConfig, MoeConfig, make_moe_config, require
from .llama import LlamaForCausalLM

_LATENT_NORM_EPS = 1e-6  # DeepSeek's own code ignores `rms_norm_eps` for the two norms inside MLA


class DeepseekV2ForCausalLM(LlamaForCausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # DeepSeek's own code honours other values and transformers does not, so no test could check them.
        require(hf, norm_topk_prob=(False,), scoring_func=("softmax",))
        require(hf, topk_method=("greedy", "group_limited_greedy"))
        routing = Routing(hf.n_routed_experts, hf.num_experts_per_tok, scale=hf.routed_scaling_factor)
        if hf.topk_method != "greedy":
            routing = routing._replace(num_groups=hf.n_group, top_k_groups=hf.topk_group)
        return _read_arch(hf, routing, cls.read_moe_layers(hf), interleaved=True)

    @classmethod
    def read_moe_layers(cls, hf: Any) -> Sequence[int]:
        return range(hf.first_k_dense_replace, hf.num_hidden_layers)

    def build_attention(self, index: int, prefix: str, norm: RmsNorm) -> MlaAttention:
        ctx, mla, heads, whole = self.ctx, self.config.arch.mla, self.config.heads, ShardRange.whole
        assert mla is not None
        q_rows = ctx.sharding.split(heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim))
        rows, q_up = {f"{prefix}.q_proj": q_rows}, None
        if mla.q_lora_rank:
            rows = {f"{prefix}.q_a_proj": whole(mla.q_lora_rank)}
            q_norm = RmsNorm(ctx, f"{prefix}.q_a_layernorm", mla.q_lora_rank, _LATENT_NORM_EPS)
            q_up = q_norm, Linear(ctx, MatrixShard({f"{prefix}.q_b_proj": q_rows}, whole(mla.q_lora_rank)))
        # Every rank computes and caches the whole KV latent.
        rows[f"{prefix}.kv_a_proj_with_mqa"] = whole(mla.kv_lora_rank + mla.qk_rope_head_dim)
        qkv_a_proj = Linear(ctx, MatrixShard(rows, ctx.sharding.hidden))
        kv_norm = self.build_kv_norm(f"{prefix}.kv_a_layernorm", mla.kv_lora_rank, _LATENT_NORM_EPS)
        rope = MlaRotaryEmbedding(ctx, kv_norm, mla.interleaved)
        kv_rows = ctx.sharding.split(heads * (mla.qk_nope_head_dim + mla.v_head_dim))
        kv_b_proj = MatrixShard({f"{prefix}.kv_b_proj": kv_rows}, whole(mla.kv_lora_rank))
        o_proj = RowParallelLinear(ctx, f"{prefix}.o_proj", heads * mla.v_head_dim)
        return MlaAttention(ctx, prefix, mla, norm, qkv_a_proj, q_up, rope, kv_b_proj, o_proj)

    def build_kv_norm(self, module: str, size: int, eps: float) -> RmsNorm:
        """Builds the norm of MLA's KV latent."""
        return RmsNorm(self.ctx, module, size, eps)

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        return build_moe(self, index, prefix, norm) or super().build_mlp(index, prefix, norm)


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    """V3 has V2's layers. Its router scores with a sigmoid, and has a correction bias."""

    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        return _read_arch(
            hf, read_v3_routing(hf), cls.read_moe_layers(hf), bool(getattr(hf, "rope_interleave", True))
        )


class KimiK25ForConditionalGeneration(DeepseekV3ForCausalLM):
    """Kimi K2.5, whose text model is DeepSeek V3. Its vision tower is not loaded."""

    model_types = ("kimi_k25",)


# transformers saves the architecture under this name.
Kimi_K25ForConditionalGeneration = KimiK25ForConditionalGeneration


def build_moe(model: LlamaForCausalLM, index: int, prefix: str, norm: RmsNorm) -> FusedMoe | None:
    """Builds a layer's MoE block with DeepSeek's tensor names. Returns None for a dense layer."""
    if not (moe := model.config.moe_at(index)):
        return None
    size = moe.shared_intermediate_size
    shared = model.build_mlp_projections(f"{prefix}.shared_experts", size) if size else None
    bias = f"{prefix}.gate.e_score_correction_bias" if moe.routing.sigmoid else None
    return FusedMoe(model.ctx, moe, norm, f"{prefix}.gate", f"{prefix}.experts", bias, shared)


def read_v3_routing(hf: Any) -> Routing:
    """Reads the fields of DeepSeek V3's router."""
    require(hf, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    return Routing(
        hf.n_routed_experts,
        hf.num_experts_per_tok,
        sigmoid=True,
        renormalize=bool(hf.norm_topk_prob),
        scale=hf.routed_scaling_factor,
        num_groups=hf.n_group,
        top_k_groups=hf.topk_group,
    )


def read_moe(hf: Any, routing: Routing, layers: Sequence[int]) -> MoeConfig | None:
    """Reads the sizes of the routed and the shared experts."""
    require(hf, moe_layer_freq=(1,))
    size = hf.moe_intermediate_size
    return make_moe_config(layers, routing, size, shared_intermediate_size=size * (hf.n_shared_experts or 0))


def read_mla(hf: Any, interleaved: bool) -> MlaConfig:
    """Reads the sizes of MLA, and computes the scale of its attention scores."""
    require(hf, attention_bias=(False,))
    scale, rope = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5, hf.rope_parameters
    if rope["rope_type"] != "default" and rope["factor"] > 1:  # YaRN's correction of the attention scale
        scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
    sizes = hf.kv_lora_rank, hf.q_lora_rank, hf.qk_nope_head_dim, hf.qk_rope_head_dim, hf.v_head_dim
    return MlaConfig(*sizes, scale, interleaved)


def _read_arch(hf: Any, routing: Routing, layers: Sequence[int], interleaved: bool) -> ArchConfig:
    """Reads the fields that V2 and V3 share."""
    require(hf, mlp_bias=(False,))
    return ArchConfig(moe=read_moe(hf, routing, layers), mla=read_mla(hf, interleaved))
