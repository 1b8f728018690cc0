"""Reads the configuration of a checkpoint from NVIDIA's ModelOpt, in config.json or hf_quant_config.json."""

from collections import defaultdict
from typing import Any

from msgspec import Struct

from ..formats.fp4 import ModelOptNvfp4Format
from ..formats.scaled import fp8_format
from .base import (
    UNQUANTIZED_LM_HEAD,
    CheckpointConfig,
    Rule,
    Stored,
    Unsupported,
    every_module,
    modules_under,
    parse_fields,
)
from .compressed_tensors import QuantArgs, require_fp8_kv_cache

_NVFP4 = ModelOptNvfp4Format()
_ALGORITHMS: dict[str, Stored] = {
    "FP8": fp8_format("static"),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8_format("dynamic"),
    "FP8_PB_WO": fp8_format("unrounded", (128, 128)),
    "W8A16_FP8": fp8_format("unrounded"),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class _Algorithm(Struct):
    quant_algo: str | None  # None if only the KV cache was calibrated
    group_size: int | None = None


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None  # for MIXED_PRECISION, by module
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None  # how config.json spells `exclude_modules`
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: QuantArgs | str | None = None  # how config.json spells `kv_cache_quant_algo`


def read_modelopt(fields: dict[str, Any]) -> CheckpointConfig:
    stated = parse_fields(fields.get("quantization", fields), _ModelOpt)
    excluded = stated.exclude_modules if stated.ignore is None else stated.ignore
    rules = [UNQUANTIZED_LM_HEAD] if excluded is None else [Rule(modules_under(excluded), None)]
    used: list[_Algorithm] = [stated]
    if _name_of(stated) == "MIXED_PRECISION":
        if not stated.quantized_layers:
            raise Unsupported("ModelOpt's 'MIXED_PRECISION' without quantized_layers")
        used, modules = list(stated.quantized_layers.values()), defaultdict(list)
        for module, algorithm in stated.quantized_layers.items():
            modules[_format(algorithm)].append(module)
        rules = [Rule(modules_under(names), stored) for stored, names in modules.items()]
    else:
        rules.append(Rule(every_module, _format(stated)))
    if not isinstance(kv := stated.kv_cache_quant_algo or stated.kv_cache_scheme, str):
        require_fp8_kv_cache(kv)
    elif kv.upper() not in ("FP8", "NONE"):
        raise Unsupported(f"{kv!r} keys and values")
    flags = {"modelopt_fp4" if rule.format == _NVFP4 else "modelopt_fp8" for rule in rules if rule.format}
    has_fp4_inputs = any(_name_of(algorithm) == "NVFP4" for algorithm in used)
    return CheckpointConfig(["modelopt", *sorted(flags)], rules, "float4" if has_fp4_inputs else "")


def _name_of(algorithm: _Algorithm) -> str:
    return str(algorithm.quant_algo).upper()


def _format(algorithm: _Algorithm) -> Stored | None:
    if algorithm.quant_algo is None:
        return None
    if (stored := _ALGORITHMS.get(_name_of(algorithm))) is None:
        raise Unsupported(f"ModelOpt's {algorithm.quant_algo!r}")
    if stored == _NVFP4 and algorithm.group_size not in (None, _NVFP4.group):
        raise Unsupported(f"NVFP4 in groups of {algorithm.group_size}")
    return stored
