"""What a checkpoint's configuration says of FP8, in each published layout.

Lists of targets and of ignored modules are not read: the type of a stored matrix says the same, exactly.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError

Inputs = Literal["dynamic", "static", "unrounded"]
_Size = Annotated[int, Meta(ge=1, le=2**20)]


@dataclass(frozen=True)
class Fp8Scheme:
    inputs: Inputs
    block: tuple[int, int] | None = None  # rows and columns; without it, a scale for each tensor or row
    at_load: bool = False

    def __str__(self) -> str:
        blocks = f", {self.block[0]}x{self.block[1]} blocks" if self.block else ""
        return "fp8" if self.at_load else f"fp8 as stored ({self.inputs} activations{blocks})"


AT_LOAD = Fp8Scheme("dynamic", at_load=True)

_MODELOPT = {
    "FP8": Fp8Scheme("static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Scheme("dynamic"),
    "FP8_PB_WO": Fp8Scheme("unrounded", (128, 128)),
}


class _Unsupported(Exception):
    pass


class _Fp8(Struct):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None


class _Numbers(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    dynamic: bool | str = False
    strategy: str | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _Group(Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None


class _CompressedTensors(Struct):
    format: str = "float-quantized"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    kv_cache_scheme: _Numbers | None = None


class _ModelOpt(Struct):
    quant_algo: str | None  # None if only the KV cache was calibrated
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _Numbers | str | None = None  # the same, in config.json


def choose_scheme(settings: EngineSettings, stored: Fp8Scheme | None) -> Fp8Scheme | None:
    """An FP8 checkpoint is taken as it is. Random weights in its place have to be rounded."""
    if stored and settings.load_format != "dummy":
        return stored
    return AT_LOAD if stored or settings.quantization else None


def read_scheme(stated: object, path: Path) -> Fp8Scheme | None:
    """From a `quantization_config`, or from all of an `hf_quant_config.json`. None if no matrix is FP8."""
    try:
        fields = msgspec.convert(stated, dict[str, Any])
        method = str(fields.get("quant_method") or "").lower()
        if method.startswith("modelopt") or (not method and fields.keys() & {"quantization", "quant_algo"}):
            return _modelopt(msgspec.convert(fields.get("quantization", fields), _ModelOpt))
        if method == "fp8":
            return _fp8(msgspec.convert(fields, _Fp8))
        if method.replace("_", "-") == "compressed-tensors":
            return _compressed_tensors(msgspec.convert(fields, _CompressedTensors))
        raise _Unsupported(repr(method) if method else "no quant_method")
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use the quantisation in {path}: {error}") from None
    except _Unsupported as error:
        raise SetupError(
            f"this checkpoint is quantised with {error}, which is not supported; "
            "use FP8 (fp8, compressed-tensors or modelopt), or 16- or 32-bit weights"
        ) from None


def _fp8(stated: _Fp8) -> Fp8Scheme:
    if stated.fmt != "e4m3":
        raise _Unsupported(f"the FP8 format {stated.fmt!r}")
    if stated.expert_dtype not in (None, "fp8"):
        raise _Unsupported(f"the expert_dtype {stated.expert_dtype!r}")
    return Fp8Scheme(stated.activation_scheme, stated.weight_block_size)


def _modelopt(stated: _ModelOpt) -> Fp8Scheme | None:
    if stated.quant_algo is not None and stated.quant_algo.upper() not in _MODELOPT:
        raise _Unsupported(f"ModelOpt's {stated.quant_algo!r}")
    if not isinstance(kv := stated.kv_cache_quant_algo or stated.kv_cache_scheme, str):
        _require_fp8("keys and values", kv)
    elif kv.upper() not in ("FP8", "NONE"):
        raise _Unsupported(f"{kv!r} keys and values")
    return _MODELOPT.get(str(stated.quant_algo).upper())


def _compressed_tensors(stated: _CompressedTensors) -> Fp8Scheme | None:
    if stated.transform_config:
        raise _Unsupported("a transform_config")
    if (sparse := (stated.sparsity_config or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"the sparse format {sparse!r}")
    _require_fp8("keys and values", stated.kv_cache_scheme)
    groups = (stated.config_groups or {}).values()
    if any(group.output_activations for group in groups):
        raise _Unsupported("output_activations")
    if any(group.input_activations and not group.weights for group in groups):
        raise _Unsupported("input_activations without weights")
    schemes = {_group(group.weights, group.input_activations) for group in groups if group.weights}
    if schemes and stated.format not in ("float-quantized", "naive-quantized"):
        raise _Unsupported(f"compressed-tensors' format {stated.format!r}")
    if len(schemes) > 1:
        raise _Unsupported("config_groups that differ in their blocks or activations")
    return schemes.pop() if schemes else None


def _require_fp8(what: str, numbers: _Numbers | None) -> None:
    if numbers and (numbers.type.lower(), numbers.num_bits, numbers.symmetric) != ("float", 8, True):
        shifted = "" if numbers.symmetric else "asymmetric "
        raise _Unsupported(f"{shifted}{numbers.type}{numbers.num_bits} {what}")


def _group(weights: _Numbers, inputs: _Numbers | None) -> Fp8Scheme:
    _require_fp8("weights", weights)
    _require_fp8("activations", inputs)
    if (strategy := (weights.strategy or "tensor").lower()) not in ("tensor", "channel", "block"):
        raise _Unsupported(f"the weight strategy {strategy!r}")
    kind: Inputs = "unrounded" if inputs is None else "dynamic" if inputs.dynamic else "static"
    return Fp8Scheme(kind, weights.block_structure if strategy == "block" else None)
