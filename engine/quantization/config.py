"""Chooses a model's `QuantConfig` from its checkpoint and the flags.

It reads the three published formats of FP8 checkpoints (transformers' `fp8`, compressed-tensors and NVIDIA's
ModelOpt), and refuses any other quantisation by name. Their lists of targeted and ignored modules are not
read, because each stored matrix's dtype says exactly the same.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ..loader.hub import read_json
from .base import UNQUANTIZED, QuantConfig
from .fp8 import ONLINE_FP8, Activations, Fp8Config

_Size = Annotated[int, Meta(ge=1, le=2**20)]
_MODELOPT_ALGORITHMS = {
    "FP8": Fp8Config("static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Config("dynamic"),
    "FP8_PB_WO": Fp8Config("unrounded", (128, 128)),
}


class _Unsupported(Exception):
    """Names the feature of a checkpoint's quantisation that the engine does not have."""


class _Fp8(Struct):
    """The `quantization_config` whose `quant_method` is "fp8"."""

    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None


class _QuantArgs(Struct):
    """How compressed-tensors describes the quantisation of weights, activations or the KV cache."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    dynamic: bool | str = False
    strategy: str | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _ConfigGroup(Struct):
    weights: _QuantArgs | None = None
    input_activations: _QuantArgs | None = None
    output_activations: _QuantArgs | None = None


class _CompressedTensors(Struct):
    format: str = "float-quantized"
    config_groups: dict[str, _ConfigGroup] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    kv_cache_scheme: _QuantArgs | None = None


class _ModelOpt(Struct):
    """ModelOpt's description, which is either in config.json or in hf_quant_config.json."""

    quant_algo: str | None  # None if only the KV cache was calibrated
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _QuantArgs | str | None = None  # how config.json spells `kv_cache_quant_algo`


def choose_quant_config(settings: EngineSettings, stored: QuantConfig | None) -> QuantConfig:
    """Returns the `QuantConfig` for the flags and for the checkpoint's own format, `stored`.

    A quantised checkpoint is served as it is. Dummy weights in its place are quantised while they load.
    """
    if stored and settings.load_format != "dummy":
        return stored
    return ONLINE_FP8 if stored or settings.quantization else UNQUANTIZED


def read_quant_config(config_json: dict[str, Any], folder: Path) -> QuantConfig | None:
    """Returns the format of the checkpoint in `folder`, or None if none of its matrices is quantised."""
    text_config = config_json.get("text_config")  # Kimi K2.5 states its quantisation only there
    for fields in (config_json, text_config if isinstance(text_config, dict) else {}):
        # Older releases of compressed-tensors used the second name.
        if stated := fields.get("quantization_config") or fields.get("compression_config"):
            return _parse(stated, folder / "config.json")
    modelopt_file = folder / "hf_quant_config.json"
    return _parse(read_json(modelopt_file), modelopt_file) if modelopt_file.exists() else None


def _parse(stated: object, path: Path) -> QuantConfig | None:
    try:
        fields = msgspec.convert(stated, dict[str, Any])
        method = str(fields.get("quant_method") or "").lower()
        if method.startswith("modelopt") or (not method and fields.keys() & {"quantization", "quant_algo"}):
            return _parse_modelopt(msgspec.convert(fields.get("quantization", fields), _ModelOpt))
        if method == "fp8":
            return _parse_fp8(msgspec.convert(fields, _Fp8))
        if method.replace("_", "-") == "compressed-tensors":
            return _parse_compressed_tensors(msgspec.convert(fields, _CompressedTensors))
        raise _Unsupported(repr(method) if method else "no quant_method")
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use the quantisation in {path}: {error}") from None
    except _Unsupported as error:
        raise SetupError(
            f"this checkpoint is quantised with {error}, which is not supported; "
            "use FP8 (fp8, compressed-tensors or modelopt), or 16- or 32-bit weights"
        ) from None


def _parse_fp8(stated: _Fp8) -> Fp8Config:
    if stated.fmt != "e4m3":
        raise _Unsupported(f"the FP8 format {stated.fmt!r}")
    if stated.expert_dtype not in (None, "fp8"):
        raise _Unsupported(f"the expert_dtype {stated.expert_dtype!r}")
    return Fp8Config(stated.activation_scheme, stated.weight_block_size)


def _parse_modelopt(stated: _ModelOpt) -> Fp8Config | None:
    if stated.quant_algo is not None and stated.quant_algo.upper() not in _MODELOPT_ALGORITHMS:
        raise _Unsupported(f"ModelOpt's {stated.quant_algo!r}")
    if not isinstance(kv := stated.kv_cache_quant_algo or stated.kv_cache_scheme, str):
        _require_fp8("keys and values", kv)
    elif kv.upper() not in ("FP8", "NONE"):
        raise _Unsupported(f"{kv!r} keys and values")
    return _MODELOPT_ALGORITHMS.get(str(stated.quant_algo).upper())


def _parse_compressed_tensors(stated: _CompressedTensors) -> Fp8Config | None:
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
    configs = {_parse_group(group.weights, group.input_activations) for group in groups if group.weights}
    if configs and stated.format not in ("float-quantized", "naive-quantized"):
        raise _Unsupported(f"compressed-tensors' format {stated.format!r}")
    if len(configs) > 1:
        raise _Unsupported("config_groups that differ in their blocks or activations")
    return configs.pop() if configs else None


def _require_fp8(what: str, args: _QuantArgs | None) -> None:
    if args and (args.type.lower(), args.num_bits, args.symmetric) != ("float", 8, True):
        symmetry = "" if args.symmetric else "asymmetric "
        raise _Unsupported(f"{symmetry}{args.type}{args.num_bits} {what}")


def _parse_group(weights: _QuantArgs, inputs: _QuantArgs | None) -> Fp8Config:
    _require_fp8("weights", weights)
    _require_fp8("activations", inputs)
    if (strategy := (weights.strategy or "tensor").lower()) not in ("tensor", "channel", "block"):
        raise _Unsupported(f"the weight strategy {strategy!r}")
    kind: Activations = "unrounded" if inputs is None else "dynamic" if inputs.dynamic else "static"
    return Fp8Config(kind, weights.block_structure if strategy == "block" else None)
