"""Writes a tiny random model of any causal LM in transformers, and compares an engine's answers with its own.

`architectures.py` uses it for every family, and the tests of the transformers back end for a few.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 320
_MAX_PARAMETERS = 20_000_000
# Each size, and the names that transformers' configurations have for it.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: """intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank
        q_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    16: """head_dim kv_channels v_head_dim qk_head_dim global_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim""",
    12: "sliding_window sliding_window_size",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads
        n_head n_heads num_heads decoder_attention_heads encoder_attention_heads linear_num_heads
        linear_num_value_heads""",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group linear_num_key_heads",
    1: "topk_group first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers hidden_size_per_layer_input",
}
_OWN_FIELDS: dict[str, dict[str, Any]] = {
    "gemma3n_text": {"hidden_size_per_layer_input": 16},
    "kimi_linear": {"num_hidden_layers": 5},  # its first attention layer is the fifth
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_MAY_BE_UNSET = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
)


def _shrink(config: Any) -> dict[str, Any]:
    """Returns the fields that make a configuration tiny. Those that derive from them are left out."""
    fields: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value:
            inner = getattr(config, name)
            fields[name] = _shrink(inner) | {"model_type": inner.model_type}
        elif name in _SIZE_OF and (type(value) is int or (value is None and name in _MAY_BE_UNSET)):
            fields[name] = _SIZE_OF[name]
        elif name.endswith("_token_id") and value is not None:
            fields[name] = VOCAB_SIZE - 1 - len(name) % 8
        elif name == "is_decoder":
            fields[name] = True
    if "kv_lora_rank" in fields:  # MLA expands its latent for every head, and rotates part of each
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    return fields | _OWN_FIELDS.get(config.model_type, {})


def write_tiny(folder: Path | str, model_type: str, **overrides: Any) -> Any:
    """Saves the model, and returns it with transformers' eager attention."""
    causal_lm: Any = AutoModelForCausalLM
    config = AutoConfig.for_model(model_type, **_shrink(AutoConfig.for_model(model_type)) | overrides)
    with torch.device("meta"):
        if (size := causal_lm.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"the smallest configuration found has {size} parameters")
    torch.manual_seed(0)
    model = causal_lm.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.15)
    model.save_pretrained(folder)
    return causal_lm.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logits_of(model: Any, tokens: list[int]) -> Any:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def wrong_answers(generate: Callable[[list[list[int]], int], list[list[int]]], model: Any) -> list[list[int]]:
    """Returns the answers in which a token is not the model's best, or within 1e-4 of it.

    Three prompts run together, and then one that extends the longest, so that it hits the prefix cache.
    """
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (45, 7, 20)]
    answers = generate(prompts, 6)
    prompts.append(prompts[0] + prompts[1])
    answers += generate(prompts[-1:], 6)
    wrong = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = logits_of(model, prompt + answer[:-1])[len(prompt) - 1 :]
        if len(answer) != 6 or not (logits.amax(-1) - logits[range(6), answer] < 1e-4).all():
            wrong.append(answer)
    return wrong
