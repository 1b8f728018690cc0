"""Qwen3-MoE: Qwen3 with routed experts in place of the MLP, in all layers or in some."""

from typing import Any, ClassVar

from ...kernels.interface import Routing
from ...layers.mlp import Mlp
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ..config import ArchConfig, MoeConfig, make_moe_config, read_window
from .qwen3 import Qwen3ForCausalLM


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        routing = Routing(hf.num_experts, hf.num_experts_per_tok, renormalize=hf.norm_topk_prob)
        moe, bias = read_experts(hf, routing), hf.attention_bias
        return ArchConfig(qkv_bias=bias, output_bias=bias, qk_norm=True, moe=moe, **read_window(hf))

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> Mlp | FusedMoe:
        if moe := self.config.moe_at(index):
            return FusedMoe(self.ctx, moe, norm, f"{prefix}.gate", f"{prefix}.experts")
        return super().build_mlp(index, prefix, norm)


def read_experts(hf: Any, routing: Routing) -> MoeConfig | None:
    step = hf.decoder_sparse_step
    sparse_layers = range(step - 1, hf.num_hidden_layers if hf.num_experts else 0, step)
    layers = [index for index in sparse_layers if index not in hf.mlp_only_layers]
    return make_moe_config(layers, routing, hf.moe_intermediate_size)
