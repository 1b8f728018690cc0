"""An `adapter_config.json`: which modules it changes and how strongly, as PEFT would read it."""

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
# They describe the training, or only tune something that another field would have to turn on.
_WITHOUT_EFFECT = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
        *("task_type", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        *("fan_in_fan_out", "ensure_weight_tying"),  # PEFT heeds neither on a linear layer
    }
)
_ONLY_AS: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Most others, such as PiSSA and OLoRA, change the model's own weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class PeftConfig(Struct, frozen=True):
    """The defaults are PEFT's. A module is named as in the model: `model.layers.0.mlp.up_proj`."""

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
        """If not, they are whatever the adapter has tensors for."""
        return isinstance(self.target_modules, list) or self.target_modules.lower() != "all-linear"

    def targets(self, module: str) -> bool:
        if _is_among(module, self.exclude_modules):
            return False
        if isinstance(self.target_modules, str):
            return not self.names_its_targets or _is_among(module, self.target_modules)
        is_named_in_full = module in self.target_modules
        return is_named_in_full or (_is_among(module, self.target_modules) and self._is_in_a_layer(module))

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _is_in_a_layer(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or "layers"
        numbers = "|".join(map(str, [layers] if isinstance(layers, int) else layers))
        names = lists if isinstance(lists, str) else "|".join(lists)
        return not numbers or bool(re.search(rf"(^|\.)({names})\.({numbers})\.", module))


def read_config(path: Path) -> PeftConfig:
    """A field that we do not know may change the result, so it passes only if it is off or empty."""
    given = {name: value for name, value in read_json(path).items() if value is not None}
    for name, value in given.items():
        if name in _ONLY_AS and value not in _ONLY_AS[name]:
            raise _unsupported(name, value, f"; these are: {', '.join(map(json.dumps, _ONLY_AS[name]))}")
        if value and name not in {*_ONLY_AS, *_WITHOUT_EFFECT, *PeftConfig.__struct_fields__}:
            raise _unsupported(name, value, "; merge this adapter into the model's weights instead")
    try:
        return msgspec.convert(given, PeftConfig, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def _unsupported(name: str, value: Any, advice: str) -> SetupError:
    return SetupError(f"{name}={json.dumps(value)[:80]} in its adapter_config.json is not supported{advice}")


def _is_among(module: str, names: str | list[str]) -> bool:
    """One string is a regular expression, and a list holds the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: dict[str, Any], module: str, default: float) -> float:
    """The first key that matches the end of the module's name decides."""
    return next((value for key, value in values.items() if re.search(rf"(^|\.)({key})$", module)), default)
