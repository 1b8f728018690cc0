"""Finds a checkpoint's description of its quantisation, and chooses the `QuantConfig` for it and the flags.

It also reads the two short configurations that transformers defines, "fp8" and "mxfp4".
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....common.errors import SetupError
from ...loader.hub import read_json
from ..base import UNQUANTIZED, QuantConfig
from ..formats.fp4 import Mxfp4Format
from ..formats.scaled import fp8_format
from ..online import ONLINE_FP8
from .base import (
    UNQUANTIZED_LM_HEAD,
    CheckpointConfig,
    Rule,
    Size,
    Unsupported,
    every_module,
    modules_under,
    parse_fields,
)
from .compressed_tensors import read_compressed_tensors
from .gptq_awq import read_awq, read_gptq
from .modelopt import read_modelopt

# The files that describe a checkpoint whose config.json does not, and the method that each one implies.
_SIDECARS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_FP8_WORDS = ("activation_scheme", "fmt", "expert_dtype")  # the fields of `_Fp8` whose case does not matter


class _Fp8(Struct):
    """The `quantization_config` whose `quant_method` is "fp8"."""

    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Size, Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None
    moe_quant_algo: str | None = None  # ModelOpt adds this when it requantises only the experts
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None  # vLLM's name for `modules_to_not_convert`


class _Mxfp4(Struct):
    """The `quantization_config` of gpt-oss, in which only the experts are quantised."""

    modules_to_not_convert: list[str] | None = None


def choose_quant_config(flag: str | None, stored: CheckpointConfig | None) -> QuantConfig:
    """Returns the `QuantConfig` for `--quantization` and for the checkpoint's own formats, `stored`.

    A quantised checkpoint is served as it is, so the flag can only confirm what it holds.
    """
    if stored and flag not in (None, *stored.flags):
        raise SetupError(
            f"--quantization {flag} does not agree with this checkpoint, which is quantised with "
            f"{stored.flags[0]} as {stored.name}; leave the flag out"
        )
    if not stored and flag not in (None, "fp8", "modelopt_fp8"):
        raise SetupError(
            f"--quantization {flag} needs a checkpoint that is already in that format, and this one is not "
            "quantised; use --quantization fp8 to quantise weights while they load"
        )
    return stored or (ONLINE_FP8 if flag else UNQUANTIZED)


def read_quant_config(config_json: dict[str, Any], folder: Path) -> CheckpointConfig | None:
    """Returns the formats of the checkpoint in `folder`, or None if none of its matrices is quantised."""
    text_config = config_json.get("text_config")  # Kimi K2.5 states its quantisation only there
    for fields in (config_json, text_config if isinstance(text_config, dict) else {}):
        # Older releases of compressed-tensors used the second name.
        if stated := fields.get("quantization_config") or fields.get("compression_config"):
            return _parse(stated, folder / "config.json", implied_method="")
    for name, method in _SIDECARS.items():
        if (folder / name).exists():
            return _parse(read_json(folder / name), folder / name, method)
    return None


def _parse(stated: object, path: Path, implied_method: str) -> CheckpointConfig | None:
    try:
        fields = msgspec.convert(stated, dict[str, Any])
        method = str(fields.get("quant_method") or implied_method).lower()
        if method.startswith("modelopt") or (not method and fields.keys() & {"quantization", "quant_algo"}):
            method = "modelopt"
        # transformers drops the fields that it does not know, such as `dynamic`, from config.json.
        if method == "gptq" and (sidecar := path.with_name("quantize_config.json")).exists():
            fields = read_json(sidecar) | fields
        if (reader := _READERS.get(method.replace("_", "-"))) is None:
            raise Unsupported(
                repr(method) if method else "an unnamed method (its configuration has no quant_method)"
            )
        config = reader(fields)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use the quantisation in {path}: {error}") from None
    except Unsupported as error:
        raise SetupError(
            f"this checkpoint is quantised with {error}, which is not supported; use FP8, INT8, AWQ, GPTQ, "
            "compressed-tensors' W4A16, MXFP4 or NVFP4, or 16- or 32-bit weights"
        ) from None
    return config if config.formats else None


def _read_fp8(fields: dict[str, Any]) -> CheckpointConfig:
    lowered = {name: fields[name].lower() for name in _FP8_WORDS if isinstance(fields.get(name), str)}
    stated = parse_fields(fields | lowered, _Fp8)
    if stated.fmt not in ("e4m3", "float8_e4m3fn"):
        raise Unsupported(f"the FP8 format {stated.fmt!r}")
    if stated.expert_dtype not in (None, "fp8"):
        raise Unsupported(f"the expert_dtype {stated.expert_dtype!r}")
    if stated.moe_quant_algo:
        raise Unsupported(f"the moe_quant_algo {stated.moe_quant_algo!r}")
    ignored = Rule(modules_under(stated.modules_to_not_convert or stated.ignored_layers), None)
    others = Rule(every_module, fp8_format(stated.activation_scheme, stated.weight_block_size))
    return CheckpointConfig(["fp8"], [ignored, UNQUANTIZED_LM_HEAD, others])


def _read_mxfp4(fields: dict[str, Any]) -> CheckpointConfig:
    ignored = Rule(modules_under(parse_fields(fields, _Mxfp4).modules_to_not_convert), None)
    return CheckpointConfig(["mxfp4"], [ignored, Rule(modules_under(["experts"]), Mxfp4Format())])


_READERS: dict[str, Callable[[dict[str, Any]], CheckpointConfig]] = {
    "fp8": _read_fp8,
    "mxfp4": _read_mxfp4,
    "awq": read_awq,
    "gptq": read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "modelopt": read_modelopt,
}
