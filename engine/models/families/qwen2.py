"""Qwen2 and Qwen2.5: Llama with a bias on the query, key and value projections."""

from typing import Any, ClassVar

from ..config import ArchConfig, read_window
from .llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        return ArchConfig(qkv_bias=True, **read_window(hf, hf.layer_types))
