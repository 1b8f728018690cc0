"""Mistral: Llama without biases, and with an optional sliding window."""

from typing import Any

from ..config import ArchConfig, read_window
from .llama import LlamaForCausalLM


class MistralForCausalLM(LlamaForCausalLM):
    model_types = ("mistral", "ministral")  # transformers loads a Mistral with `layer_types` as Ministral

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        return ArchConfig(**read_window(hf, getattr(hf, "layer_types", None)))
