"""Mixtral: Mistral with routed experts in place of every MLP."""

from typing import Any

from ...kernels.interface import Routing
from ...layers.moe import FusedMoe
from ...layers.norm import RmsNorm
from ..config import ArchConfig, make_moe_config, read_window
from .llama import LlamaForCausalLM


class MixtralForCausalLM(LlamaForCausalLM):
    model_types = ("mixtral",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        routing = Routing(hf.num_local_experts, hf.num_experts_per_tok, renormalize=True)
        names = {"module": "block_sparse_moe", "names": ("w1", "w3", "w2")}
        moe = make_moe_config(range(hf.num_hidden_layers), routing, hf.intermediate_size, **names)
        return ArchConfig(moe=moe, **read_window(hf))

    def build_mlp(self, index: int, prefix: str, norm: RmsNorm) -> FusedMoe:
        moe = self.config.arch.moe
        assert moe is not None
        # Published checkpoints have a module name of their own. One that a trainer saved may use "mlp".
        if not self.ctx.checkpoint.has_matrix(f"{prefix}.gate"):
            prefix = prefix.removesuffix("mlp") + moe.module
        return FusedMoe(self.ctx, moe, norm, f"{prefix}.gate", f"{prefix}.experts")
