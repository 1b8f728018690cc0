"""Reads what a model's files say about its embeddings: their pooling, and their Matryoshka sizes.

The engine's embedding is the last token's hidden state, normalised. A model without sentence-transformers
files gets that embedding too. `read_api_options` reads the files, and `/v1/embeddings` applies the results.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ..errors import SetupError


class _Module(Struct):
    """One entry of modules.json."""

    type: str
    path: str = ""


class _MatryoshkaFields(Struct):
    """The fields of config.json that say to which sizes an embedding may be cut."""

    is_matryoshka: bool | None = None
    matryoshka_dimensions: list[Annotated[int, Meta(ge=1)]] | None = None
    hidden_size: Any = None  # the engine checks these two
    text_config: Any = None


def read_embedding_sizes(model_folder: Path) -> tuple[int, ...] | UnsetType:
    """Returns the values of `dimensions` that config.json allows, or `UNSET` if it does not restrict them.

    The full size is always among them, because it cuts nothing off.
    """
    path = model_folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):  # the engine reports a config.json that cannot be read
        return UNSET
    try:
        stated = msgspec.convert(config, _MatryoshkaFields)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use {path}: {error}") from None
    if not stated.matryoshka_dimensions and stated.is_matryoshka is not False:
        return UNSET
    text_config = stated.text_config if isinstance(stated.text_config, dict) else {}
    full_size = text_config.get("hidden_size", stated.hidden_size)
    sizes = (*(stated.matryoshka_dimensions or ()), full_size)
    return tuple(sorted({size for size in sizes if isinstance(size, int)}))


def find_unsupported_pooling(model_folder: Path) -> str | None:
    """Returns the reason why last-token pooling would not give the model's own embeddings, or None."""
    name = "modules.json"
    if not (model_folder / name).exists():
        return None
    try:
        for module in msgspec.convert(json.loads((model_folder / name).read_bytes()), list[_Module]):
            kind = module.type.rpartition(".")[2]
            if kind not in ("Transformer", "Pooling", "Normalize"):
                return f"its modules.json has a {kind} module"
            if kind == "Pooling":
                name = f"{module.path}/config.json"
                config = msgspec.convert(json.loads((model_folder / name).read_bytes()), dict[str, Any])
                if (modes := _pooling_modes(config)) != ["lasttoken"]:
                    return f"its {name} asks for {' and '.join(modes)} pooling"
    except (OSError, ValueError, msgspec.ValidationError):
        return f"its {name} cannot be read"
    return None


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Reads `pooling_mode`, or else the older boolean for each mode. Mean pooling is on by default."""
    if stated := config.get("pooling_mode"):
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    flags = {"pooling_mode_mean_tokens": True} | config
    prefix = "pooling_mode_"
    return [name.removeprefix(prefix) for name, is_on in flags.items() if name.startswith(prefix) and is_on]
