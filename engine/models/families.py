"""What each model family does differently from the common decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # an RMS norm on each query and key head, before the rotation
    window: int | None = None  # how far back the most limited layer sees


def _qwen_window(config: Any) -> int | None:
    return config.sliding_window if "sliding_attention" in config.layer_types else None


# Each takes a transformers configuration.
FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "LlamaForCausalLM": lambda c: Traits(c.attention_bias, c.attention_bias, c.mlp_bias),
    "MistralForCausalLM": lambda c: Traits(window=c.sliding_window),
    "Qwen2ForCausalLM": lambda c: Traits(qkv_bias=True, window=_qwen_window(c)),
    "Qwen3ForCausalLM": lambda c: Traits(
        c.attention_bias, c.attention_bias, head_norm=True, window=_qwen_window(c)
    ),
}
