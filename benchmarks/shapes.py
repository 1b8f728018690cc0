"""The model shapes that the benchmarks use, with the bytes and FLOPs that each needs.

"8B" and "0.6B" are the shapes of Qwen3-8B and Qwen3-0.6B. A shape is written as a model folder without
weights, for `--load-format dummy`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from twostroke.common.config.engine import EngineSettings
from twostroke.deploy.bench.workload import WORDS

VOCAB_SIZE = 151_936
_HEAD_SIZE = 128
_KV_HEADS = 8


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a dense Qwen3 model with 8 KV heads of size 128."""

    name: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    tied: bool
    vocab: int = VOCAB_SIZE

    @property
    def config(self) -> dict[str, Any]:
        """The fields of config.json that give the model this shape."""
        return {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": _KV_HEADS,
            "head_dim": _HEAD_SIZE,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
        }

    def engine_settings(self, parent: Path) -> EngineSettings:
        """Writes the model under `parent`, and returns the settings of an engine that runs it."""
        return EngineSettings(model_path=str(self.write(parent)), load_format="dummy")

    @property
    def layer_parameters(self) -> int:
        """The number of weights in the GEMMs of all layers."""
        return self.layers * self.hidden * (2 * (self.heads + _KV_HEADS) * _HEAD_SIZE + 3 * self.mlp)

    @property
    def step_bytes(self) -> int:
        """The bytes of weights that every step reads, in bf16."""
        return 2 * (self.layer_parameters + self.vocab * self.hidden)

    @property
    def token_kv_bytes(self) -> int:
        """The bytes of one token's KV, in bf16."""
        return self.layers * _KV_HEADS * 2 * _HEAD_SIZE * 2

    def prompt_flops(self, tokens: int) -> int:
        return 2 * self.layer_parameters * tokens + 2 * self.layers * self.heads * _HEAD_SIZE * tokens**2

    def write(self, parent: Path) -> Path:
        """Writes the model to a new folder under `parent`, and returns that folder."""
        config = self.config | {
            "max_position_embeddings": 40_960,
            "rope_theta": 1_000_000,
            "dtype": "bfloat16",
        }
        return write_dummy_model(parent / self.name, config)


def write_dummy_model(folder: Path, config: dict[str, Any]) -> Path:
    """Writes a config and a word-level tokenizer, which is all that `--load-format dummy` needs."""
    folder.mkdir(parents=True, exist_ok=True)
    # Without a version, loading the tokenizer warns about an old fault.
    config = {"transformers_version": "5.17.0"} | config
    vocab_size = config.get("text_config", config)["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    # Without the words of `bench`, its text prompts would all be the same unknown token, and cached.
    words = [*(f"w{token}" for token in range(vocab_size - len(WORDS))), *WORDS]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = "{% for message in messages %}{{ message.content }} {% endfor %}"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": chat})
    )
    return folder


SHAPES = {
    "8B": ModelShape("8B", layers=36, hidden=4096, mlp=12_288, heads=32, tied=False),
    "0.6B": ModelShape("0.6B", layers=28, hidden=1024, mlp=3072, heads=16, tied=True),
}
# "tiny" is for trying a benchmark on the CPU.
ANY_SHAPE = SHAPES | {
    "tiny": ModelShape("tiny", layers=1, hidden=64, mlp=128, heads=8, tied=True, vocab=1024)
}
