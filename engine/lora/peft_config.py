"""Reads a LoRA adapter's adapter_config.json as PEFT does: its target modules, and their ranks and scales.

A field that could change the adapter's output and that the engine does not implement is refused by name.
"""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...common.errors import SetupError
from ..loader.hub import read_json

_Rank = Annotated[int, Meta(ge=1)]
# These fields describe the training, or only tune a feature that another field would have to turn on.
_IGNORED_FIELDS = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
        *("task_type", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        *("fan_in_fan_out", "ensure_weight_tying"),  # PEFT ignores both on a linear layer
    }
)
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Most others, such as PiSSA and OLoRA, change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class PeftConfig(Struct, frozen=True):
    """The supported fields, with PEFT's defaults. Module names are like `model.layers.0.mlp.up_proj`."""

    r: _Rank = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    @property
    def names_its_targets(self) -> bool:
        """Whether `target_modules` names the modules, which "all-linear" does not.

        With "all-linear", the targets are the modules for which the adapter has tensors.
        """
        return isinstance(self.target_modules, list) or self.target_modules.lower() != "all-linear"

    def targets(self, module: str) -> bool:
        if _matches(module, self.exclude_modules):
            return False
        if isinstance(self.target_modules, str):
            return not self.names_its_targets or _matches(module, self.target_modules)
        matches_suffix = _matches(module, self.target_modules) and self._is_in_target_layers(module)
        return module in self.target_modules or matches_suffix

    def rank_of(self, module: str) -> int:
        return int(_lookup_pattern(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _lookup_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _is_in_target_layers(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or "layers"
        numbers = "|".join(map(str, [layers] if isinstance(layers, int) else layers))
        names = lists if isinstance(lists, str) else "|".join(lists)
        return not numbers or bool(re.search(rf"(^|\.)({names})\.({numbers})\.", module))


def read_config(path: Path) -> PeftConfig:
    """Reads and checks adapter_config.json.

    An unknown field may change the adapter's output, so it is accepted only if it is false or empty.
    """
    given = {name: value for name, value in read_json(path).items() if value is not None}
    for name, value in given.items():
        if name in _SUPPORTED_VALUES and value not in _SUPPORTED_VALUES[name]:
            supported = ", ".join(map(json.dumps, _SUPPORTED_VALUES[name]))
            raise _unsupported(name, value, f"; these are: {supported}")
        if value and name not in {*_SUPPORTED_VALUES, *_IGNORED_FIELDS, *PeftConfig.__struct_fields__}:
            raise _unsupported(name, value, "; merge this adapter into the model's weights instead")
    try:
        return msgspec.convert(given, PeftConfig, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def _unsupported(name: str, value: Any, advice: str) -> SetupError:
    return SetupError(f"{name}={json.dumps(value)[:80]} in its adapter_config.json is not supported{advice}")


def _matches(module: str, names: str | list[str]) -> bool:
    """Whether `names` selects the module.

    As in PEFT, a single string is a regular expression, and a list holds suffixes of module names.
    """
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _lookup_pattern(values: dict[str, Any], module: str, default: float) -> float:
    """Returns the value of the first key that, as a regular expression, matches the end of `module`."""
    return next((value for key, value in values.items() if re.search(rf"(^|\.)({key})$", module)), default)
