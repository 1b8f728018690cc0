"""Reads the configuration of a compressed-tensors checkpoint, as LLM Compressor writes it."""

import re
from typing import Any

import torch
from msgspec import Struct, field

from ..formats.fp4 import Mxfp4Format, Nvfp4Format
from ..formats.integer import IntQuantizedFormat, PackQuantizedFormat
from ..formats.scaled import Activations, ScaledFormat, fp8_format
from .base import (
    CheckpointConfig,
    Rule,
    Selector,
    Size,
    Stored,
    Unsupported,
    every_module,
    modules_matching,
    parse_fields,
)


class QuantArgs(Struct):
    """How compressed-tensors describes the quantisation of weights, activations or the KV cache."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    dynamic: bool | str = False  # "local" means dynamic too
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | str | None = None
    actorder: str | bool | None = None

    @property
    def number_type(self) -> str:
        """The type as errors name it, such as "float8" or "asymmetric int4"."""
        return f"{'' if self.symmetric else 'asymmetric '}{self.type.lower()}{self.num_bits}"

    @property
    def granularity(self) -> str:
        """The strategy, which older releases leave to be inferred from the group size."""
        inferred = "tensor" if self.group_size is None else "group" if self.group_size > 0 else "channel"
        return (self.strategy or inferred).lower()

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns of a block, which older releases write as "128x128"."""
        if not isinstance(self.block_structure, str):
            return self.block_structure
        if not (sizes := re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,5})", self.block_structure.lower())):
            raise Unsupported(f"the block_structure {self.block_structure!r}")
        return int(sizes[1]), int(sizes[2])


class _ConfigGroup(Struct):
    targets: list[str] = field(default_factory=lambda: ["Linear"])
    weights: QuantArgs | None = None
    input_activations: QuantArgs | None = None
    output_activations: QuantArgs | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    format: str = "float-quantized"
    config_groups: dict[str, _ConfigGroup] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    kv_cache_scheme: QuantArgs | None = None


def read_compressed_tensors(fields: dict[str, Any]) -> CheckpointConfig:
    stated = parse_fields(fields, _CompressedTensors)
    if stated.transform_config or stated.moe_sparsity_config:
        raise Unsupported("a transform_config" if stated.transform_config else "a moe_sparsity_config")
    if (sparse := (stated.sparsity_config or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"the sparse format {sparse!r}")
    require_fp8_kv_cache(stated.kv_cache_scheme)
    by_target: dict[str, Stored] = {}
    unquantized_inputs = set()
    for group in (stated.config_groups or {}).values():
        if group.output_activations:
            raise Unsupported("output_activations")
        if group.input_activations and not group.weights:
            raise Unsupported("input_activations without weights")
        if group.weights:
            if "Embedding" in group.targets or any("embed_tokens" in target for target in group.targets):
                raise Unsupported("a quantised embedding")
            stored = _format(group.weights, group.input_activations, (group.format or stated.format).lower())
            by_target |= dict.fromkeys(group.targets, stored)
            if group.input_activations and not isinstance(stored, ScaledFormat):
                unquantized_inputs.add(group.input_activations.number_type)
    flags = ["compressed-tensors"]
    if any(isinstance(each, ScaledFormat) and each.dtype == torch.int8 for each in by_target.values()):
        flags.append("w8a8_int8")
    if any(isinstance(each, PackQuantizedFormat) for each in by_target.values()):
        flags.append("moe_wna16")
    rules = [Rule(_selector(target), None) for target in stated.ignore or ()]
    # As in the library, an exact name goes before a regular expression, and that before a class name.
    for target in sorted(by_target, key=lambda each: (each == "Linear", each.startswith("re:"), each)):
        rules.append(Rule(_selector(target), by_target[target]))
    return CheckpointConfig(flags, rules, " and ".join(sorted(unquantized_inputs)))


def require_fp8_kv_cache(scheme: QuantArgs | None) -> None:
    if scheme and scheme.number_type != "float8":
        raise Unsupported(f"{scheme.number_type} keys and values")


def _selector(target: str) -> Selector:
    if target.startswith("re:"):
        return modules_matching(target[3:])
    return every_module if target == "Linear" else target.__eq__


def _format(weights: QuantArgs, inputs: QuantArgs | None, layout: str) -> Stored:
    """Returns the format of one config group, whose tensors have the compression format `layout`."""
    layouts: tuple[str, ...]
    if weights.number_type == "float8":
        stored, layouts = _fp8_format(weights, inputs), ("float-quantized", "naive-quantized")
    elif weights.number_type == "float4":
        stored, layouts = _fp4_format(weights)
    elif weights.type.lower() == "int" and weights.num_bits in (4, 8):
        stored = _integer_format(weights, inputs, layout)
        layouts = "pack-quantized", "int-quantized", "naive-quantized"
    else:
        raise Unsupported(f"{weights.number_type} weights")
    if layout not in (*layouts, "mixed-precision"):
        raise Unsupported(f"compressed-tensors' format {layout!r} for {weights.number_type} weights")
    return stored


def _activations(inputs: QuantArgs | None, number_type: str) -> Activations:
    """Returns how a W8A8 GEMM quantises its inputs, which must have the same type as its weights."""
    if inputs is None:
        return "unrounded"
    if inputs.number_type != number_type:
        raise Unsupported(f"{inputs.number_type} activations for {number_type} weights")
    return "static" if str(inputs.dynamic).lower() == "false" else "dynamic"


def _fp8_format(weights: QuantArgs, inputs: QuantArgs | None) -> Stored:
    activations = _activations(inputs, "float8")
    if (strategy := weights.granularity) not in ("tensor", "channel", "block"):
        raise Unsupported(f"the weight strategy {strategy!r} for float8 weights")
    return fp8_format(activations, weights.block if strategy == "block" else None)


def _fp4_format(weights: QuantArgs) -> tuple[Stored, tuple[str, ...]]:
    scheme = weights.granularity, weights.group_size
    if scheme == ("tensor_group", 16):
        return Nvfp4Format(), ("nvfp4-pack-quantized",)
    if scheme == ("group", 32):
        return Mxfp4Format(), ("mxfp4-pack-quantized",)
    raise Unsupported(f"float4 weights with the strategy {scheme[0]!r} and the group_size {scheme[1]}")


def _integer_format(weights: QuantArgs, inputs: QuantArgs | None, layout: str) -> Stored:
    if (strategy := weights.granularity) not in ("tensor", "channel", "group"):
        raise Unsupported(f"the weight strategy {strategy!r} for {weights.number_type} weights")
    group = weights.group_size if strategy == "group" else None
    if strategy == "group" and (group is None or group < 1):
        raise Unsupported(f"the group_size {group}")
    has_act_order = bool(group) and str(weights.actorder).lower() in ("group", "dynamic", "true")
    # Where a mixed checkpoint names no format for a group, the library packs weight-only schemes.
    is_packed = layout == "pack-quantized" or (layout == "mixed-precision" and inputs is None)
    if inputs and weights.num_bits == 8 and not is_packed:
        if has_act_order or not weights.symmetric:
            raise Unsupported("W8A8 weights that are asymmetric or have activation order")
        return ScaledFormat(group, _activations(inputs, "int8"), dtype=torch.int8)
    kind = PackQuantizedFormat if is_packed else IntQuantizedFormat
    return kind(group, weights.num_bits, weights.symmetric, has_act_order)
