"""Writes random LoRA adapters with PEFT, and computes PEFT's logits as the reference."""

import functools

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from .tiny_models import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
KINDS = {
    "plain": {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"},
    "uneven": {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"v_proj": 20, r"layers\.1\.mlp\..*": 5},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 2, "down_proj": 3},
    },
    "late": {"r": 4, "target_modules": ["k_proj", "o_proj", "gate_proj"], "layers_to_transform": [1]},
}


def write_adapter(model, folder, seed=0, spread=0.1, **config):
    base = AutoModelForCausalLM.from_pretrained(model)
    adapted, generator = get_peft_model(base, LoraConfig(**config)), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0.0, spread, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def write_kinds(model, folder):
    return {name: write_adapter(model, folder / name, n, **KINDS[name]) for n, name in enumerate(KINDS)}


def lora_paths(adapters):
    return tuple(f"{name}={path}" for name, path in adapters.items())


@functools.cache
def adapted_model(model, adapter):
    if adapter is None:
        return reference_model(model)
    torch.set_num_threads(1)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter).eval()


def peft_logits(model, adapter, tokens):
    with torch.no_grad():
        return adapted_model(model, adapter)(torch.tensor([tokens])).logits[0]


def is_pefts_answer(model, adapter, prompt, answer):
    """Whether each token is peft's best in float32, or within 1e-4 of it."""
    logits = peft_logits(model, adapter, prompt + answer[:-1])[len(prompt) - 1 :]
    return bool((logits.amax(-1) - logits[range(len(answer)), answer] < 1e-4).all())
