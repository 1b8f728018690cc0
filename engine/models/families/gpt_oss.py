"""gpt-oss: MoE layers with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from typing import Any

from ...kernels.interface import ExpertActivation, Routing
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ..config import ArchConfig, make_moe_config, read_window
from .llama import LlamaForCausalLM


class GptOssForCausalLM(LlamaForCausalLM):
    model_types = ("gpt_oss",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # A softmax over the top-k logits equals a softmax over all of them that is then renormalised.
        routing = Routing(hf.num_local_experts, hf.num_experts_per_tok, renormalize=True)
        return ArchConfig(
            qkv_bias=hf.attention_bias,
            output_bias=hf.attention_bias,
            mlp_bias=True,
            attention_sinks=True,
            clamped_swiglu=(float(hf.swiglu_alpha), float(hf.swiglu_limit)),
            moe=make_moe_config(range(hf.num_hidden_layers), routing, hf.intermediate_size),
            **read_window(hf, hf.layer_types),
        )

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> FusedMoe:
        arch, modules = self.config.arch, (f"{prefix}.router", f"{prefix}.experts")
        assert arch.moe and arch.clamped_swiglu
        activation = ExpertActivation("clamped_swiglu", *arch.clamped_swiglu)
        return FusedMoe(
            self.ctx,
            arch.moe,
            norm,
            *modules,
            activation=activation,
            has_logit_bias=True,
            is_interleaved=True,
        )
