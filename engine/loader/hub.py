"""Finds the folder of a model, tokenizer or LoRA adapter that is given as a path or as a Hugging Face name.

A name is downloaded into the hub's cache, but only the files that the caller needs. This module imports no
torch, so the launcher and the API server can use it too.
"""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ...common.errors import SetupError

_CONFIG_FILES = ["config.json", "generation_config.json"]
_CONFIG_FILES += ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]  # ModelOpt, GPTQ, AWQ
_CONFIG_FILES += ["modules.json", "*Pooling/config.json"]  # how sentence-transformers pools an embedding
_WEIGHT_FILES = ["model*.safetensors", "mtp*.safetensors", "model.safetensors.index.json"]
TORCH_WEIGHTS_FILE = "pytorch_model.bin"  # the only weights of many EAGLE-3 heads
_PROGRESS_INTERVAL_S = 10.0
_LFS_POINTER = b"version https://git-lfs"


def model_folder(name: str, with_weights: bool) -> Path:
    """Returns the model's folder. For a name, it downloads the configuration, and the weights if asked."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise SetupError(
            f"the model {name!r} is a file; give the folder that holds config.json and the weights"
        )
    if _is_path(name):
        raise SetupError(f"the model folder {name!r} does not exist")
    return _download("model", name, _CONFIG_FILES + (_WEIGHT_FILES if with_weights else []))


def head_folder(name: str, with_weights: bool) -> Path:
    """Does what `model_folder` does for a draft head, whose weights may also be in PyTorch's format."""
    folder = model_folder(name, with_weights)
    if with_weights and not Path(name).is_dir() and not all(map(Path.exists, weight_files(folder))):
        _download("model", name, [TORCH_WEIGHTS_FILE])
    return folder


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that hold the weights of the model in `folder`. They may not exist."""
    return sorted(folder / name for name in set(read_weight_map(folder).values()) or {"model.safetensors"})


def read_weight_map(folder: Path) -> dict[str, str]:
    """Returns the name of each tensor's file in a sharded checkpoint. A single file gives nothing."""
    index = folder / "model.safetensors.index.json"
    # As in transformers, the single file wins: saving over a sharded model leaves its index behind.
    if (folder / "model.safetensors").exists() or not index.exists():
        return {}
    if not isinstance(weight_map := read_json(index).get("weight_map"), dict) or not weight_map:
        raise SetupError(f"cannot read {index}: it has no weight_map")
    return {tensor: str(name) for tensor, name in weight_map.items()}


def download_weights(name: str, progress: Callable[[str], None]) -> None:
    """Downloads the weights of a model that is not a folder.

    Processes that share a cache download each file once, because the hub's client locks it. So progress is
    read from the cache, where a process that only waits for the lock sees it too.
    """
    if Path(name).is_dir():
        return
    progress("downloading the weights")
    blobs = model_folder(name, with_weights=False).parents[1] / "blobs"
    with ThreadPoolExecutor(1, "download") as thread:
        download = thread.submit(model_folder, name, with_weights=True)
        while wait([download], _PROGRESS_INTERVAL_S).not_done:
            with suppress(OSError):  # a file is renamed when it is complete
                size_bytes = sum(path.stat().st_size for path in blobs.iterdir())
                progress(f"downloading the weights: {size_bytes / 2**30:.1f} GiB are in the cache")
        download.result()


def tokenizer_folder(name: str, files: list[str]) -> Path:
    """Returns the tokenizer's folder, which may not exist.

    The API server reports that when it loads the tokenizer.
    """
    return Path(name) if Path(name).exists() or _is_path(name) else _download("tokenizer", name, files)


def adapter_folder(name: str, files: list[str]) -> Path:
    """Returns a LoRA adapter's folder. For a name, it downloads `files`."""
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path
    if path.exists() or _is_path(name):
        raise SetupError(f"{name!r} is not a folder; give the one that holds {' and '.join(files)}")
    return _download("adapter", name, files)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        stored = path.read_bytes()
        content = json.loads(stored)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {explain_lfs_pointer(path) or error}") from None
    if path.name == "config.json" and json.detect_encoding(stored) != "utf-8":
        raise SetupError(
            f"{path} has a byte order mark or is UTF-16, which transformers cannot read; "
            "save it as plain UTF-8"
        )
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it does not hold a JSON object")
    return content


def explain_lfs_pointer(path: Path) -> str | None:
    """Returns advice if the file is the stand-in that `git clone` leaves when Git LFS is not installed."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "the file is a Git LFS pointer; run `git lfs pull` in its folder"
    return None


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
