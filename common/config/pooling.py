"""Checks whether a model's sentence-transformers files ask for the pooling that the engine implements.

The engine's embedding is the last token's hidden state, normalised. A model without these files gets that
embedding too. `read_api_options` runs the check, and `/v1/embeddings` refuses a model that fails it.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct


class _Module(Struct):
    """One entry of modules.json."""

    type: str
    path: str = ""


def find_unsupported_pooling(model_folder: Path) -> str | None:
    """Returns the reason why last-token pooling would not give the model's own embeddings, or None."""
    name = "modules.json"
    if not (model_folder / name).exists():
        return None
    try:
        for module in msgspec.json.decode((model_folder / name).read_bytes(), type=list[_Module]):
            kind = module.type.rpartition(".")[2]
            if kind not in ("Transformer", "Pooling", "Normalize"):
                return f"its modules.json has a {kind} module"
            if kind == "Pooling":
                name = f"{module.path}/config.json"
                config = msgspec.json.decode((model_folder / name).read_bytes(), type=dict[str, Any])
                if (modes := _pooling_modes(config)) != ["lasttoken"]:
                    return f"its {name} asks for {' and '.join(modes)} pooling"
    except (OSError, msgspec.DecodeError):
        return f"its {name} cannot be read"
    return None


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Reads `pooling_mode`, or else the older boolean for each mode. Mean pooling is on by default."""
    if stated := config.get("pooling_mode"):
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    flags = {"pooling_mode_mean_tokens": True} | config
    prefix = "pooling_mode_"
    return [name.removeprefix(prefix) for name, is_on in flags.items() if name.startswith(prefix) and is_on]
