"""Finds the folder of a model that is given as a path or as a Hugging Face name.

The tokenizer's own EOS token and vocabulary, read from its files, which is far quicker than loading it.
"""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from huggingface_hub import snapshot_download
from msgspec import Struct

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
            f"the {kind} {name!r} is not a folder, and the hub did not give it: {reason}"
        ) from None


_FILES = _CONFIG, _SPECIAL, _TOKENIZER = "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"

T = TypeVar("T")


class _Token(Struct):
    content: str
    id: int = -1


class _Config(Struct):
    eos_token: str | _Token | None = None
    added_tokens_decoder: dict[int, _Token] = {}


class _Added(Struct):
    added_tokens: list[_Token] = []


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, Any]] = {}


class _Vocabulary(Struct):
    model: _Model = msgspec.field(default_factory=_Model)


def tokenizer_eos(name: str, vocab_size: int) -> set[int]:
    """Empty if the tokenizer names none, or one that the model cannot produce."""
    folder = tokenizer_folder(name, list(_FILES))
    config = _read(folder / _CONFIG, _Config)
    # As in transformers, the older file counts only beside a config of its own age.
    older = None if config.added_tokens_decoder else _read(folder / _SPECIAL, _Config).eos_token
    if not (eos := older or config.eos_token):
        return set()
    token = _id_of(eos if isinstance(eos, str) else eos.content, folder, config)
    return {token} if 0 <= token < vocab_size else set()


def plain_vocabulary(name: str) -> dict[str, int]:
    """The id of each token but the added ones. Empty without a `tokenizer.json`."""
    folder = tokenizer_folder(name, [_TOKENIZER])
    added = {each.content for each in _read(folder / _TOKENIZER, _Added).added_tokens}
    return {text: token for text, token in _plain_ids(folder).items() if text not in added}


def _id_of(text: str, folder: Path, config: _Config) -> int:
    added = {each.content: token for token, each in config.added_tokens_decoder.items()}
    added |= {each.content: each.id for each in _read(folder / _TOKENIZER, _Added).added_tokens}
    if text in added:
        return added[text]
    return _plain_ids(folder).get(text, -1)


def _plain_ids(folder: Path) -> dict[str, int]:
    vocab = _read(folder / _TOKENIZER, _Vocabulary).model.vocab
    return vocab if isinstance(vocab, dict) else {piece: token for token, (piece, _) in enumerate(vocab)}


def _read(path: Path, kind: type[T]) -> T:
    """A damaged file counts as empty here. The API's process loads it, and refuses to start."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, msgspec.DecodeError):
        return kind()
