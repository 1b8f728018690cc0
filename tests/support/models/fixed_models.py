"""Tiny checkpoints whose configuration and weights are the same with every release of torch and transformers.

The compatibility tests compare digests of these checkpoints with those that release 0.1.0 computed. Each
config.json therefore states every field that matters, and the weights come from SHAKE-128 of their names.
Changing an existing model here invalidates what was recorded for it.
"""

import hashlib
import json
import math

import torch
from safetensors.torch import save_file

from .tiny_models import write_tokenizer

FULL, SLIDING = "full_attention", "sliding_attention"
COMMON = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 5,  # a KV page has four layer slices, so these are uneven
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 256,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 256,
    "eos_token_id": 257,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def config_of(architecture, model_type, **fields):
    return COMMON | {"architectures": [architecture], "model_type": model_type} | fields


NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 5}
LLAMA = config_of("LlamaForCausalLM", "llama", attention_bias=False, mlp_bias=False)
MISTRAL = config_of("MistralForCausalLM", "mistral", sliding_window=None)
QWEN2 = config_of("Qwen2ForCausalLM", "qwen2", **NO_WINDOW)
QWEN3 = config_of("Qwen3ForCausalLM", "qwen3", attention_bias=False, **NO_WINDOW)
QWEN3_MOE = config_of("Qwen3MoeForCausalLM", "qwen3_moe", attention_bias=False, **NO_WINDOW) | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [1],
}
MIXTRAL = config_of(
    "MixtralForCausalLM", "mixtral", num_local_experts=4, num_experts_per_tok=2, sliding_window=None
)
DEEPSEEK = {
    "attention_bias": False,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707, "beta_fast": 32, "beta_slow": 1},
}
DEEPSEEK_V2 = config_of("DeepseekV2ForCausalLM", "deepseek_v2", **DEEPSEEK) | {
    "q_lora_rank": None,
    "mlp_bias": False,
    "norm_topk_prob": False,
    "scoring_func": "softmax",
    "topk_method": "group_limited_greedy",
}
DEEPSEEK_V3 = config_of("DeepseekV3ForCausalLM", "deepseek_v3", **DEEPSEEK) | {
    "q_lora_rank": 24,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_interleave": True,
}
GEMMA3 = config_of("Gemma3ForCausalLM", "gemma3_text", attention_bias=False) | {
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 12,
    "sliding_window": 24,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING],
    "rope_local_base_freq": 1000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
del GEMMA3["hidden_act"]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}

CONFIGS = {
    "llama": LLAMA,
    "llama-biases-tied": LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-rope-llama3": LLAMA | {"rope_scaling": LLAMA3_ROPE},
    "llama-rope-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama-fp8-dynamic": LLAMA | {"quantization_config": FP8},
    "llama-fp8-static": LLAMA | {"quantization_config": FP8 | {"activation_scheme": "static"}},
    "llama-fp8-blocks": LLAMA | {"quantization_config": FP8 | {"weight_block_size": [16, 32]}},
    "mistral": MISTRAL,
    "mistral-window": MISTRAL | {"sliding_window": 24},
    "qwen2": QWEN2,
    "qwen2-rope-yarn": QWEN2 | {"rope_scaling": YARN | {"original_max_position_embeddings": 256}},
    "qwen2-window": QWEN2 | {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2},
    "qwen3": QWEN3,
    "qwen3-moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
    "deepseek-v2": DEEPSEEK_V2,
    "deepseek-v2-greedy": DEEPSEEK_V2 | {"topk_method": "greedy", "rope_scaling": None},
    "deepseek-v3": DEEPSEEK_V3,
    "gemma3": GEMMA3,
    "gemma3-multimodal": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "tie_word_embeddings": True,
        "torch_dtype": "float32",
        "text_config": GEMMA3 | {"tie_word_embeddings": True},
    },
}


def fixed_tensor(name, *shape):
    """Returns multiples of 1/256 between -0.5 and 0.5 that depend only on the name."""
    data = bytearray(hashlib.shake_128(name.encode()).digest(math.prod(shape)))
    return torch.frombuffer(data, dtype=torch.int8).view(shape).float() / 256


def attention_shapes(config):
    """Returns the weight shape of each module under `self_attn`."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if rank := config.get("kv_lora_rank"):
        nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        shapes = {
            "kv_a_proj_with_mqa": (rank + rope, hidden),
            "kv_a_layernorm": (rank,),
            "kv_b_proj": (heads * (nope + value), rank),
            "o_proj": (hidden, heads * value),
        }
        if not (q_rank := config["q_lora_rank"]):
            return shapes | {"q_proj": (heads * (nope + rope), hidden)}
        queries = {"q_a_proj": (q_rank, hidden), "q_b_proj": (heads * (nope + rope), q_rank)}
        return shapes | queries | {"q_a_layernorm": (q_rank,)}
    size = config["head_dim"]
    shapes = {"q_proj": (heads * size, hidden), "o_proj": (hidden, heads * size)}
    shapes |= dict.fromkeys(("k_proj", "v_proj"), (config["num_key_value_heads"] * size, hidden))
    if config["model_type"].startswith(("qwen3", "gemma3")):
        shapes |= dict.fromkeys(("q_norm", "k_norm"), (size,))
    return shapes


def mlp_shapes(config, layer):
    """Returns the weight shape of each module of a layer's MLP or MoE block."""
    hidden, width = config["hidden_size"], config["intermediate_size"]

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return {f"{prefix}.{name}": shape for name, shape in zip(names, shapes, strict=True)}

    if experts := config.get("num_local_experts"):
        shapes = {"block_sparse_moe.gate": (experts, hidden)}
        for expert in range(experts):
            shapes |= mlp(f"block_sparse_moe.experts.{expert}", width, ("w1", "w3", "w2"))
        return shapes
    experts = config.get("num_experts") or config.get("n_routed_experts")
    if not experts or layer in config.get("mlp_only_layers", range(config.get("first_k_dense_replace", 0))):
        return mlp("mlp", width)
    shapes, width = {"mlp.gate": (experts, hidden)}, config["moe_intermediate_size"]
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", width)
    return shapes | (mlp("mlp.shared_experts", width) if config.get("n_shared_experts") else {})


def module_shapes(config):
    """Returns the weight shape of every module, by the name that a published checkpoint gives it."""
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    norms = ["input", "post_attention"]
    if config["model_type"] == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    for layer in range(config["num_hidden_layers"]):
        modules = {f"self_attn.{name}": shape for name, shape in attention_shapes(config).items()}
        modules |= mlp_shapes(config, layer) | {f"{name}_layernorm": (hidden,) for name in norms}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in modules.items()}
    return shapes


def has_bias(config, module):
    if config["model_type"] == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return module.endswith("_proj") and config.get("attention_bias" if "self_attn" in module else "mlp_bias")


def fp8_tensors(module, weight, quantization):
    """Returns a weight as small integers, which FP8 holds exactly, and the scales that go with it."""
    tensors = {f"{module}.weight": (weight * 16).floor().to(torch.float8_e4m3fn)}
    if block := quantization.get("weight_block_size"):
        grid = [length // size for length, size in zip(weight.shape, block, strict=True)]
        return tensors | {f"{module}.weight_scale_inv": torch.full(grid, 1 / 16)}
    if quantization["activation_scheme"] == "static":
        tensors[f"{module}.input_scale"] = torch.tensor(1 / 32)
    return tensors | {f"{module}.weight_scale": torch.tensor(1 / 16)}


def tensors_of(config):
    if "text_config" in config:
        return {f"language_model.{name}": each for name, each in tensors_of(config["text_config"]).items()}
    tensors = {}
    for module, shape in module_shapes(config).items():
        weight = tensors[f"{module}.weight"] = fixed_tensor(module, *shape)
        if module.endswith("norm") and config["model_type"] != "gemma3_text":  # Gemma adds the 1 itself
            weight += 1
        if has_bias(config, module):
            tensors[f"{module}.bias"] = fixed_tensor(f"{module}.bias", shape[0])
        if module.endswith(".gate") and config["model_type"] == "deepseek_v3":
            tensors[f"{module}.e_score_correction_bias"] = fixed_tensor(f"{module}.bias", shape[0])
        if module.endswith("_proj") and "quantization_config" in config:
            tensors |= fp8_tensors(module, weight, config["quantization_config"])
    return tensors


def write_fixed_model(folder, name):
    """Writes the checkpoint that `CONFIGS` has under this name, and returns its folder."""
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    save_file(tensors_of(CONFIGS[name]), folder / "model.safetensors")
    return folder


def write_fixed_adapter(folder, use_rslora=False):
    """Writes a rank-4 LoRA adapter for the model `llama`, and returns its folder."""
    folder.mkdir(parents=True)
    targets, rank, tensors = ("q_proj", "v_proj", "down_proj"), 4, {}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": targets, "bias": "none"}
    config |= {"r": rank, "lora_alpha": 6, "use_rslora": use_rslora}
    for module, shape in module_shapes(LLAMA).items():
        if module.endswith(targets):
            for factor, factor_shape in (("lora_A", (rank, shape[1])), ("lora_B", (shape[0], rank))):
                name = f"base_model.model.{module}.{factor}.weight"
                tensors[name] = fixed_tensor(name, *factor_shape)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
