"""Writes a tiny random model of each family, and computes transformers' answers as the reference."""

import functools
import random
import shutil

VOCAB_SIZE = 320
EOS = 257
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3, "tie_word_embeddings": False}
DEEPSEEK = EXPERTS | {
    "rope_parameters": YARN_ROPE | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
GLM = EXPERTS | {"n_routed_experts": 8, "routed_scaling_factor": 1.8}
MLA = {name: value for name, value in DEEPSEEK.items() if name.endswith(("_dim", "_rank", "_heads"))}
LONGCAT = {
    "num_hidden_layers": 4,  # two of its layers, each with two attention blocks
    "q_lora_rank": 24,
    "head_dim": 16,
    "n_routed_experts": 8,
    "zero_expert_num": 4,
}
# With few indexer heads, many scores would be exactly 0, and transformers breaks ties in no fixed order.
SPARSE_MLA = DEEPSEEK | {"q_lora_rank": 24, "index_n_heads": 32, "index_head_dim": 32}
GEMMA = {
    "num_hidden_layers": 5,
    "sliding_window_pattern": 2,
    "sliding_window": 24,
    "head_dim": 32,
    "query_pre_attn_scalar": 200,
    "tie_word_embeddings": False,  # or its scaled embeddings would have it repeat the last token
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "tie_word_embeddings": False,
}
GPT_OSS = {
    "num_hidden_layers": 4,
    "sliding_window": 24,
    "head_dim": 16,
    "intermediate_size": 24,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 2.0,  # low enough for the clamps to act
    "rope_parameters": YARN_ROPE | {"truncate": False},
}
DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
QWEN3_5 = DELTA_NET | {
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
}
HYBRID_MOE = DELTA_NET | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40}
KIMI_LINEAR = EXPERTS | {
    "num_hidden_layers": 4,
    "layer_types": DELTA_NET["layer_types"],
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
    "num_local_experts": 8,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": False, "attention_bias": True},
    "mistral": {"sliding_window": None, "tie_word_embeddings": False},
    "qwen2": {"rope_parameters": YARN_ROPE, "tie_word_embeddings": False},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    "kimi_linear": KIMI_LINEAR,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 24},
    "glm4_moe": GLM | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": GLM | MLA | {"q_lora_rank": 24},
    "longcat_flash": EXPERTS | MLA | LONGCAT,
    "deepseek_v32": SPARSE_MLA | {"index_topk": 24},
    "glm_moe_dsa": SPARSE_MLA | {"index_topk": 5, "num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA4,
    "gpt_oss": GPT_OSS,
}


def write_tokenizer(folder):
    """Saves a BPE tokenizer with a token for each byte, two special tokens and some two-letter tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|start|>", "<|end|>"]
    pairs = [(a, b) for a in "qxz" for b in "abcdefghijklmnopqrstuvwxyz"][: VOCAB_SIZE - len(pieces)]
    vocab = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in pairs])}
    tokenizer = Tokenizer(models.BPE(vocab, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)
    return str(folder)


def write_model(folder, family, seed=0, spread=0.2, **overrides):
    """Saves a sharded checkpoint. Its weights are large, so that the output depends on the whole context."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 256,
        "eos_token_id": EOS,
    }
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **shape | FAMILIES[family] | overrides)
    )
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
            if name.endswith("A_log"):  # Some heads remember hundreds of tokens, and others only a few.
                parameter.copy_(torch.linspace(-6, 0, parameter.numel()).view_as(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.2, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.0, generator=generator)
    model.save_pretrained(folder, max_shard_size="150KB")
    return write_tokenizer(folder)


def write_draft_of(model, folder, noise=0.01):
    """Saves a copy of `model` with noisy weights, which mostly predicts the same tokens."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    for path in sorted(folder.glob("*.safetensors")):
        tensors = load_file(path).items()
        save_file({name: t + noise * torch.randn(t.shape, generator=generator) for name, t in tensors}, path)
    return str(folder)


@functools.cache
def reference_model(path):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # several would spin for each other, beside the servers that share the cores
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()


def reference_tokens(path, prompt, count):
    """Returns transformers' greedy continuation in float32, ignoring EOS."""
    import torch

    model, ids = reference_model(path), torch.tensor([prompt])
    model.generation_config.eos_token_id = None
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt) :].tolist()


def reference_logits(path, prompt, answer):
    """Returns transformers' logits before each token of the answer, from a single forward pass."""
    import torch

    with torch.no_grad():
        return reference_model(path)(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]


def is_greedy_answer(path, prompt, answer):
    """Whether each token is transformers' best, or within 1e-4 of it."""
    logits = reference_logits(path, prompt, answer)
    return bool((logits.amax(-1) - logits[range(len(answer)), answer] < 1e-4).all())


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(256) for _ in range(length)] for length in lengths]
