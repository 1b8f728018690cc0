"""Fingerprints decide which workers pair and which pages they read, so they must equal release 0.1.0's."""

import json
import tempfile
from pathlib import Path

import msgspec
import pytest

from support.harness.real_engine import LocalEngine
from support.models.fixed_models import CONFIGS, write_fixed_adapter, write_fixed_model

RECORDED = Path(__file__).parent / "recorded" / "fingerprints.json"


def load_identity(model, **settings):
    """Loads a model as a worker does, and returns its fingerprint and the digests of its LoRA adapters."""
    loaded = LocalEngine(model, max_total_tokens=512, **settings).loaded
    return {
        "digest": loaded.fingerprint.digest(),
        "json": msgspec.json.encode(loaded.fingerprint).decode(),  # stored pages hash these very bytes
        "adapters": loaded.adapters,
    }


FP8_WEIGHTS, FP8_KV = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}
CASES = {name: (name, {}) for name in CONFIGS} | {
    "llama in bfloat16": ("llama", {"dtype": "bfloat16"}),
    "llama in float16": ("llama", {"dtype": "float16"}),
    "llama with pages of 64 tokens": ("llama", {"page_size": 64}),
    "llama with a shorter context": ("llama", {"context_length": 64}),
    "llama with FP8 weights": ("llama", FP8_WEIGHTS),
    "llama with FP8 KV": ("llama", FP8_KV),
    "llama with LoRA adapters": ("llama", {"lora_paths": ("lora", "rslora")}),
    "qwen3-moe with FP8 KV": ("qwen3-moe", FP8_KV),
    "gemma3 with FP8 weights and KV": ("gemma3", FP8_WEIGHTS | FP8_KV),
}


def identity_of(case, folder):
    model, settings = CASES[case]
    if names := settings.get("lora_paths"):
        paths = (f"{name}={write_fixed_adapter(folder / name, name == 'rslora')}" for name in names)
        settings = {"lora_paths": tuple(paths)}
    return load_identity(write_fixed_model(folder / "model", model), **settings)


@pytest.mark.parametrize("case", CASES)
def test_the_fingerprint_equals_that_of_the_release(case, tmp_path):
    assert identity_of(case, tmp_path) == json.loads(RECORDED.read_text())[case]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        identities = {case: identity_of(case, Path(scratch, str(index))) for index, case in enumerate(CASES)}
    RECORDED.write_text(json.dumps(identities, indent=1) + "\n")
