"""Builds a one-layer Llama that reasons, calls a tool without being forced to, and reports the tool's result.

Its weights are computed instead of trained, so it is quick to build and works at any prompt length. The LM
head holds `NEXT_TOKENS`, the tokens that may follow each token. Where several may, the model's one attention
head decides: it attends to the most recent keyword in the context, and the LM head favours the tokens that
`FAVOURED_TOKENS` lists for that keyword. So the model can name the right city only with the prompt's KV.
"""

import math

CITIES = ("Paris", "Oslo", "San Francisco")
WEATHER = ("sunny", "rainy")
REASONING = "Let me think.\n"
GREETING = "Hello!"
CONTEXT_LENGTH = 8192

_END = "<|im_end|>"
_GET_WEATHER, _SAVE_NOTE = 'get_weather", "arguments": {', 'save_note", "arguments": {'

# The first token of each list is the one that the model writes if no keyword favours another.
NEXT_TOKENS = {
    "assistant\n": ["<think>"],
    "<think>": ["\nLet me "],
    "\nLet me ": ["think.\n"],
    "think.\n": ["</think>"],
    "</think>": ["\n\n"],
    "\n\n": [GREETING, "<tool_call>", "It is "],
    GREETING: [_END],
    "<tool_call>": ['\n{"name": "'],
    '\n{"name": "': [_GET_WEATHER, _SAVE_NOTE],
    _GET_WEATHER: ['"location": "'],
    '"location": "': list(CITIES),
    **{city: ['"}}\n'] for city in CITIES},
    _SAVE_NOTE: ['"text": "'],
    '"text": "': ["la "],
    "la ": [
        "la ",
        '"}}\n',
    ],  # only a frequency penalty ends this loop, so a test can choose the call's length
    '"}}\n': ["</tool_call>"],
    "</tool_call>": [_END],
    "It is ": list(WEATHER),
    **{weather: [" there."] for weather in WEATHER},
    " there.": [_END],
}
FAVOURED_TOKENS = {
    **{city: ["<tool_call>", _GET_WEATHER, city] for city in CITIES},
    **{weather: ["It is ", weather] for weather in WEATHER},
    "diary": ["<tool_call>", _SAVE_NOTE],
}

_HIDDEN_SIZE, _HEAD_DIM = 64, 16
_SLOWEST_ROPE_FREQUENCY = 1e-4  # in radians per position
_ALLOWED_LOGIT, _FIRST_CHOICE_LOGIT, _FAVOURED_LOGIT = 200.0, 30.0, 100.0  # sampling cannot bridge these


def write_agent_model(folder, chat_template):
    """Saves the model with a template in Qwen3's format, and returns its folder."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    words = list(dict.fromkeys([*NEXT_TOKENS, *FAVOURED_TOKENS]))
    vocabulary = _write_tokenizer(folder, words, chat_template)
    rope_theta = _SLOWEST_ROPE_FREQUENCY ** (-_HEAD_DIM / (_HEAD_DIM - 2))
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=_HEAD_DIM,
        attention_bias=True,
        max_position_embeddings=CONTEXT_LENGTH,
        rope_parameters={"rope_type": "default", "rope_theta": rope_theta},
        eos_token_id=vocabulary[_END],
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)

    # Each word has a hidden dimension of its own, and all other tokens share dimension 0. An embedding has
    # the length that RMSNorm gives it anyway.
    scale = math.sqrt(_HIDDEN_SIZE)
    dimension_of = {word: dimension for dimension, word in enumerate(words, 1)}
    dimensions = torch.tensor([dimension_of.get(token, 0) for token in vocabulary])
    model.model.embed_tokens.weight[range(len(vocabulary)), dimensions] = scale
    head = model.lm_head.weight
    head[vocabulary[_END], 0] = _ALLOWED_LOGIT / scale
    for word, choices in NEXT_TOKENS.items():
        head[[vocabulary[choice] for choice in choices], dimension_of[word]] = _ALLOWED_LOGIT / scale
        head[vocabulary[choices[0]], dimension_of[word]] += _FIRST_CHOICE_LOGIT / scale

    # Queries and keys use only the slowest pair of RoPE dimensions. A keyword at distance d then scores
    # 100,000 * cos(0.5 + d / 10,000), which is positive and falls with d. Every other token scores 0.
    attention, real, imaginary = model.model.layers[0].self_attn, _HEAD_DIM // 2 - 1, _HEAD_DIM - 1
    query = 1e5 * math.sqrt(_HEAD_DIM)
    attention.q_proj.bias[real], attention.q_proj.bias[imaginary] = (
        query * math.cos(0.5),
        query * math.sin(0.5),
    )
    for index, (keyword, favoured) in enumerate(FAVOURED_TOKENS.items()):
        output_dimension = _HIDDEN_SIZE - 1 - index
        attention.k_proj.weight[real, dimension_of[keyword]] = 1 / scale
        attention.v_proj.weight[index, dimension_of[keyword]] = 1
        attention.o_proj.weight[output_dimension, index] = 1
        head[[vocabulary[token] for token in favoured], output_dimension] = _FAVOURED_LOGIT / scale
    model.save_pretrained(folder)
    return str(folder)


def _write_tokenizer(folder, words, chat_template):
    """Saves a tokenizer with a token for each byte and each word, and returns its vocabulary in order."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", _END])
    tokenizer.add_tokens(words)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, chat_template=chat_template)
    wrapped.save_pretrained(folder)
    return dict(sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]))
