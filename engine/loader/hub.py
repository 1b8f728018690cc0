"""Finds the folder of a model that is given as a path or as a Hugging Face name."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download

from ...common.errors import SetupError

_DESCRIPTION = ["config.json", "generation_config.json", "hf_quant_config.json"]
_DESCRIPTION += ["modules.json", "*Pooling/config.json"]  # how sentence-transformers makes an embedding
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def model_folder(name: str, with_weights: bool) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise SetupError(
            f"the model {name!r} is a file; give the folder that holds config.json and the weights"
        )
    if _is_path(name):
        raise SetupError(f"the model folder {name!r} does not exist")
    return _download("model", name, _DESCRIPTION + (_WEIGHTS if with_weights else []))


def tokenizer_folder(name: str, files: list[str]) -> Path:
    """It may not exist, which the process that loads the tokenizer reports."""
    return Path(name) if Path(name).exists() or _is_path(name) else _download("tokenizer", name, files)


def adapter_folder(name: str, files: list[str]) -> Path:
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path
    if path.exists() or _is_path(name):
        raise SetupError(f"{name!r} is not a folder; give the one that holds {' and '.join(files)}")
    return _download("adapter", name, files)


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _download(kind: str, name: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"the {kind} {name!r} is not a folder, and the hub did not give it: {reason}"
        ) from None
