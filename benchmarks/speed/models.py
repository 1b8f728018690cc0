"""The published model shapes and weight formats that the speed table measures with random weights."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..shapes import SHAPES, ModelShape, write_dummy_model

# The fields that are left out have transformers' defaults, which are those of the published models.
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": SHAPES["0.6B"].config,
    "Qwen3-8B": SHAPES["8B"].config,
    "Qwen3-32B": ModelShape("32B", layers=64, hidden=5120, mlp=25_600, heads=64, tied=False).config,
    "Qwen3-30B-A3B": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "vocab_size": 151_936,
    },
    "DeepSeek-V2-Lite": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "vocab_size": 151_936,  # as in the Qwen3 shapes; the published model has 102,400
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "vocab_size": 201_088,
    },
    "Gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262_144,
    },
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "vocab_size": 248_320,
    },
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", "vocab_size": 248_320},
}
CONFIGS["gpt-oss-120b"] = CONFIGS["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}

# The config.json of a shape's EAGLE-3 head, with the sizes of the heads that SpecForge trains.
_EAGLE3_HEADS: dict[str, dict[str, Any]] = {
    shape: CONFIGS[shape]
    | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    | {"draft_vocab_size": 32_000}
    for shape in ("Qwen3-0.6B", "Qwen3-8B", "Qwen3-32B")
}

# The `quantization_config` of each format that a checkpoint states.
_CHECKPOINT_FORMATS: dict[str, dict[str, Any]] = {
    "block-fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "mxfp4": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
_CONTEXT_LENGTH = 16_384


class Model(NamedTuple):
    """A shape in one weight format. The format "fp8" quantises while loading, and covers the KV cache too."""

    shape: str  # a key of `CONFIGS`, or the path of a config.json
    weight_format: str = "bf16"

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--shape", default="Qwen3-8B", help=f"a config.json, or one of {', '.join(CONFIGS)}"
        )
        parser.add_argument("--format", choices=["bf16", "fp8", *_CHECKPOINT_FORMATS], default="bf16")

    @classmethod
    def from_arguments(cls, options: argparse.Namespace) -> Self:
        return cls(options.shape, options.format)

    @property
    def engine_settings(self) -> dict[str, Any]:
        """The fields of `EngineSettings` that this format needs. Each is also a flag of `serve`."""
        fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"} if self.weight_format == "fp8" else {}
        return {"load_format": "dummy", **fp8}

    def serve_flags(self, folder: Path) -> list[str]:
        """Returns the flags with which a worker runs this model from the `folder` that `write` made."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.engine_settings.items()]
        return ["--model", str(folder), *flags]

    def write(self, folder: Path) -> Path:
        """Writes the model's folder, which has no weights, and returns it."""
        config = CONFIGS.get(self.shape) or json.loads(Path(self.shape).read_bytes())
        config = {"max_position_embeddings": _CONTEXT_LENGTH, "dtype": "bfloat16"} | config
        if self.weight_format in _CHECKPOINT_FORMATS:
            config["quantization_config"] = _CHECKPOINT_FORMATS[self.weight_format]
        return write_dummy_model(folder, config)

    def write_draft_head(self, folder: Path) -> dict[str, Any]:
        """Returns the fields of `EngineSettings` that speculate with this shape's head.

        A dense Qwen3 shape gets an EAGLE-3 head, whose folder this writes. Any other uses its own MTP head.
        """
        if self.shape not in _EAGLE3_HEADS:
            return {"speculative_algorithm": "NEXTN"}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(_EAGLE3_HEADS[self.shape]))
        return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(folder)}
