"""Finds the folder of a model, tokenizer or LoRA adapter that is given as a path or as a Hugging Face name.

A name is downloaded into the hub's cache, but only the files that the caller needs. This module imports no
torch, so the launcher and the API server can use it too.
"""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ...common.errors import SetupError

_CONFIG_FILES = ["config.json", "generation_config.json", "hf_quant_config.json"]
_CONFIG_FILES += ["modules.json", "*Pooling/config.json"]  # how sentence-transformers pools an embedding
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def model_folder(name: str, with_weights: bool) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise SetupError(
            f"the model {name!r} is a file; give the folder that holds config.json and the weights"
        )
    if _is_path(name):
        raise SetupError(f"the model folder {name!r} does not exist")
    return _download("model", name, _CONFIG_FILES + (_WEIGHT_FILES if with_weights else []))


def tokenizer_folder(name: str, files: list[str]) -> Path:
    """Returns the tokenizer's folder, which may not exist.

    The API server reports that when it loads the tokenizer.
    """
    return Path(name) if Path(name).exists() or _is_path(name) else _download("tokenizer", name, files)


def adapter_folder(name: str, files: list[str]) -> Path:
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path
    if path.exists() or _is_path(name):
        raise SetupError(f"{name!r} is not a folder; give the one that holds {' and '.join(files)}")
    return _download("adapter", name, files)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it does not hold a JSON object")
    return content


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _download(kind: str, name: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"the {kind} {name!r} is not a folder, and downloading it from the hub failed: {reason}"
        ) from None
