"""Reads the PEFT adapters of `--lora-paths` into host memory, and checks them against the model.

Each adapter gets a digest of its contents. Requests and page hashes use that digest rather than the name, so
two workers share cached pages exactly when their adapters are equal.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ..layers.parameter import UNQUANTIZED_DTYPES, MatrixShard
from ..loader.hub import adapter_folder
from .peft_config import PeftConfig, read_config

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_TEXT_MODEL_PREFIX = re.compile(
    r"(?:base_model\.model\.)?((?:model\.)?(?:language|text)_model\.(?:model\.)?)layers\."
)
_VISION_MODULE = re.compile(
    r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|connector|embed_vision|embed_audio)\."
)

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each module that an adapter may target


class LoraWeights(NamedTuple):
    """One module's update, `scale * lora_b @ lora_a`. Both matrices are whole, as they were stored."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return len(self.lora_a)


@dataclass(frozen=True)
class Adapter:
    modules: dict[str, LoraWeights]  # by the module's name in the base model
    digest: str
    changes_tower: bool = False  # it has weights for a vision tower, which are not applied


def read_adapters(
    settings: EngineSettings, matrices: Iterable[MatrixShard], dtype: torch.dtype
) -> dict[str, Adapter]:
    """Returns the adapters by the names that requests use. `matrices` are those of all pipeline stages."""
    shapes = {name: (rows.length, m.columns.length) for m in matrices for name, rows in m.rows.items()}
    adapters = {}
    for name, path in settings.adapter_paths.items():
        try:
            modules, changes_tower = _read_adapter(adapter_folder(path, [_CONFIG, _WEIGHTS]), shapes)
            _check_values(modules, settings.max_lora_rank, dtype)
        except SetupError as error:
            raise SetupError(f"cannot use the adapter {name!r}: {error}") from None
        adapters[name] = Adapter(modules, _digest(modules), changes_tower)
    return adapters


def digests_of(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    return {name: adapter.digest for name, adapter in adapters.items()}


def _read_adapter(folder: Path, shapes: Shapes) -> tuple[dict[str, LoraWeights], bool]:
    """Returns an adapter's weights by the base model's module names, and whether it has any for a tower.

    An adapter names modules as PEFT saw them, which may be inside a model that has a vision tower.
    """
    config, everything = read_config(folder / _CONFIG), _read_tensors(folder)
    stored = {name: tensor for name, tensor in everything.items() if not _VISION_MODULE.search(name)}
    # A `lora_B` stays zero if the training data had no images.
    changes_tower = any(everything[name].any() for name in everything.keys() - stored if "lora_A" not in name)
    prefix = next((match[1] for name in stored if (match := _TEXT_MODEL_PREFIX.match(name))), "model.")
    shapes = {prefix + module.removeprefix("model."): shape for module, shape in shapes.items()}
    tensors = _group_by_module(stored, shapes)
    candidates = shapes if config.names_its_targets else {module for module, _ in tensors}
    try:
        targets = sorted(filter(config.targets, candidates))
        modules = {module: _module_weights(module, tensors, config, shapes) for module in targets}
    except re.error as error:
        raise SetupError(f"its {_CONFIG} has the invalid pattern {error.pattern!r}: {error}") from None
    if not modules:
        raise SetupError("its target_modules and layers_to_transform leave nothing for it to change")
    return {
        "model." + module.removeprefix(prefix): weights for module, weights in modules.items()
    }, changes_tower


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / _WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise SetupError(f"adapter_model.bin is a pickle, which is never read; save it again as {_WEIGHTS}")
    try:
        return load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {folder / _WEIGHTS}: {error}") from None


def _group_by_module(stored: dict[str, Tensor], shapes: Shapes) -> dict[tuple[str, str], Tensor]:
    """Keys each tensor by its module and by "A" or "B", and refuses any other kind of tensor."""
    tensors = {}
    for name, tensor in stored.items():
        if not (match := _LORA_TENSOR.fullmatch(name)) or match[1] not in shapes:
            supported = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in shapes))
            raise SetupError(
                f"its tensor {name!r} is not supported: only lora_A and lora_B of {supported} in this "
                "model's layers can be loaded. An adapter cannot change the embeddings, the LM head or "
                "routed experts; merge such an adapter into the model's weights instead"
            )
        if tensor.dtype not in UNQUANTIZED_DTYPES.values():
            raise SetupError(
                f"its tensor {name!r} is stored as {str(tensor.dtype).removeprefix('torch.')}; "
                "save the adapter in float32, bfloat16 or float16"
            )
        tensors[match[1], match[2]] = tensor
    return tensors


def _module_weights(
    module: str, tensors: Mapping[tuple[str, str], Tensor], config: PeftConfig, shapes: Shapes
) -> LoraWeights:
    rank, (outputs, inputs) = config.rank_of(module), shapes[module]
    for side, expected in (("A", [rank, inputs]), ("B", [outputs, rank])):
        if (tensor := tensors.get((module, side))) is None or list(tensor.shape) != expected:
            raise SetupError(
                f"its {module}.lora_{side} is {'missing' if tensor is None else list(tensor.shape)}, and the "
                f"model with its {_CONFIG} implies {expected}; was it made for another model?"
            )
    return LoraWeights(tensors[module, "A"], tensors[module, "B"], config.scale_of(module))


def _check_values(modules: dict[str, LoraWeights], max_rank: int | None, dtype: torch.dtype) -> None:
    for module, (lora_a, lora_b, scale) in modules.items():
        if max_rank and len(lora_a) > max_rank:
            raise SetupError(
                f"its rank in {module} is {len(lora_a)}, above --max-lora-rank {max_rank}; raise that limit"
            )
        if not all(each.to(dtype).isfinite().all() for each in (lora_a, lora_b.float() * scale)):
            raise SetupError(f"its weights or its alpha for {module} are not finite in the model's type")


def _digest(modules: dict[str, LoraWeights]) -> str:
    """Hashes only the values, so neither the adapter's name nor the way its files are written matters."""
    digest = sha256()
    for module, (lora_a, lora_b, scale) in modules.items():
        digest.update(f"{module}|{len(lora_a)}|{scale!r}|".encode())
        for tensor in (lora_a, lora_b):
            digest.update(tensor.float().numpy().data)
    return digest.hexdigest()[:32]
