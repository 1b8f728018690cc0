"""Reads a worker's adapters, checks them against the model, and names each by what it does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ..loader.hub import adapter_folder
from ..models.sharding import Sharding
from .peft_config import PeftConfig, read_config

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_TEXT_MODEL = re.compile(r"(?:base_model\.model\.)?((?:model\.)?language_model\.(?:model\.)?)layers\.")
_FOR_IMAGES = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")
_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each module that an adapter may change


class Factors(NamedTuple):
    """A module's matrix gains `scale * up @ down`. Both are whole, as they were stored."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    factors: dict[str, Factors]  # by module
    digest: str


def read_adapters(settings: EngineSettings, sharding: Sharding, dtype: torch.dtype) -> dict[str, Adapter]:
    """By the names that requests use."""
    adapters, shapes = {}, _shapes(sharding)
    for name, path in settings.adapter_paths.items():
        try:
            factors = _read(adapter_folder(path, [_CONFIG, _WEIGHTS]), shapes)
            _check_values(factors, settings.max_lora_rank, dtype)
        except SetupError as error:
            raise SetupError(f"cannot use the adapter {name!r}: {error}") from None
        adapters[name] = Adapter(factors, _digest(factors))
    return adapters


def digests_of(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    return {name: adapter.digest for name, adapter in adapters.items()}


def _shapes(sharding: Sharding) -> Shapes:
    """Of all stages. The matrices that can stay in FP8 are those that are applied as a `Projection`."""
    return {
        module: (rows.length, matrix.columns.length)
        for matrix, is_projection in replace(sharding, layers=range(sharding.config.layers)).matrices()
        if is_projection
        for module, rows in matrix.rows.items()
    }


def _read(folder: Path, shapes: Shapes) -> dict[str, Factors]:
    """The configuration names modules as PEFT saw them, which may be inside a model with a vision tower."""
    config, written = read_config(folder / _CONFIG), _read_file(folder)
    prefix = next((match[1] for name in written if (match := _TEXT_MODEL.match(name))), "model.")
    shapes = {prefix + module.removeprefix("model."): shape for module, shape in shapes.items()}
    tensors = _by_module(written, shapes)
    stored = {module for module, _ in tensors}
    try:
        modules = filter(config.targets, shapes if config.names_its_targets else stored)
        factors = {module: _factors(module, tensors, config, shapes) for module in sorted(modules)}
    except re.error as error:
        raise SetupError(f"its {_CONFIG} has the invalid pattern {error.pattern!r}: {error}") from None
    if not factors:
        raise SetupError("its target_modules and layers_to_transform leave nothing for it to change")
    return {"model." + module.removeprefix(prefix): each for module, each in factors.items()}


def _read_file(folder: Path) -> dict[str, Tensor]:
    if not (folder / _WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise SetupError(f"adapter_model.bin is a pickle, which is never read; save it again as {_WEIGHTS}")
    try:
        stored = load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {folder / _WEIGHTS}: {error}") from None
    return {name: tensor for name, tensor in stored.items() if not _FOR_IMAGES.search(name)}


def _by_module(stored: dict[str, Tensor], shapes: Shapes) -> dict[tuple[str, str], Tensor]:
    """By module, and `A` or `B`."""
    tensors = {}
    for name, tensor in stored.items():
        if not (match := _TENSOR.fullmatch(name)) or match[1] not in shapes:
            ends = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in shapes))
            raise SetupError(
                f"its tensor {name!r} is not supported: only lora_A and lora_B of {ends} in this model's "
                "layers are, and none of embeddings, the head or routed experts"
            )
        if tensor.dtype not in _PLAIN_TYPES:
            raise SetupError(f"its tensor {name!r} is stored as {str(tensor.dtype).removeprefix('torch.')}")
        tensors[match[1], match[2]] = tensor
    return tensors


def _factors(
    module: str, tensors: Mapping[tuple[str, str], Tensor], config: PeftConfig, shapes: Shapes
) -> Factors:
    rank, (outputs, inputs) = config.rank_of(module), shapes[module]
    for side, implied in (("A", [rank, inputs]), ("B", [outputs, rank])):
        if (tensor := tensors.get((module, side))) is None or list(tensor.shape) != implied:
            raise SetupError(
                f"its {module}.lora_{side} is {'missing' if tensor is None else list(tensor.shape)}, and the "
                f"model with its {_CONFIG} implies {implied}; was it made for another model?"
            )
    return Factors(tensors[module, "A"], tensors[module, "B"], config.scale_of(module))


def _check_values(factors: dict[str, Factors], most_rank: int | None, dtype: torch.dtype) -> None:
    for module, (down, up, scale) in factors.items():
        if most_rank and len(down) > most_rank:
            raise SetupError(f"its rank in {module} is {len(down)}, above --max-lora-rank {most_rank}")
        if not all(each.to(dtype).isfinite().all() for each in (down, up.float() * scale)):
            raise SetupError(f"its weights or its alpha for {module} are not finite in the model's type")


def _digest(factors: dict[str, Factors]) -> str:
    """Of the numbers alone, so that neither a name nor the way in which a file is written counts."""
    digest = sha256()
    for module, (down, up, scale) in factors.items():
        digest.update(f"{module}|{len(down)}|{scale!r}|".encode())
        for tensor in (down, up):
            digest.update(tensor.float().numpy().data)
    return digest.hexdigest()[:32]
