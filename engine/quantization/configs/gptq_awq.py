"""Reads the configurations of GPTQ and AWQ checkpoints, as transformers, GPTQModel and AutoAWQ write them."""

from typing import Any

from msgspec import Struct

from ..formats.integer import AwqFormat, GptqFormat
from .base import (
    UNQUANTIZED_LM_HEAD,
    CheckpointConfig,
    Rule,
    Unsupported,
    every_module,
    modules_matching,
    modules_under,
    parse_fields,
)

_PER_CHANNEL = -1
_OLD_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}  # in quant_config.json


class _Gptq(Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    static_groups: bool = False  # activation order then leaves the groups consecutive
    sym: bool = False  # if it is not stated, the stored zero points are used, which is always right
    format: str = "gptq"
    checkpoint_format: str | None = None  # the older name of `format`
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    # Maps "+:REGEX" or "REGEX" to other values of these fields, and "-:REGEX" to modules left unquantised.
    dynamic: dict[str, dict[str, Any] | None] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    modules_to_not_convert: list[str] | None = None
    adapter: object = None
    rotation: object = None


class _Awq(_Gptq):
    bits: int = 4
    format: str = "gemm"
    version: str | None = None  # the older name of `format`
    backend: str | None = None


def read_gptq(fields: dict[str, Any]) -> CheckpointConfig:
    return CheckpointConfig(("gptq", "moe_wna16"), _rules(fields, _Gptq))


def read_awq(fields: dict[str, Any]) -> CheckpointConfig:
    renamed = {_OLD_AWQ_NAMES.get(name, name): value for name, value in fields.items()}
    return CheckpointConfig(("awq", "moe_wna16"), _rules(renamed, _Awq))


def _rules(fields: dict[str, Any], kind: type[_Gptq]) -> list[Rule]:
    stated = parse_fields(fields, kind)
    rules = [Rule(modules_under(stated.modules_to_not_convert), None)]
    rules += [] if stated.lm_head else [UNQUANTIZED_LM_HEAD]
    for pattern, overrides in (stated.dynamic or {}).items():
        if pattern.startswith("-:"):
            rules.append(Rule(modules_matching(pattern[2:]), None))
        else:
            overridden = _format(parse_fields(fields | (overrides or {}), kind))
            rules.append(Rule(modules_matching(pattern.removeprefix("+:")), overridden))
    if listed := stated.modules_in_block_to_quantize:
        names = [name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)]
        return [*rules, Rule(modules_under([*names, "lm_head"]), _format(stated))]
    return [*rules, Rule(every_module, _format(stated))]


def _format(stated: _Gptq) -> GptqFormat:
    method = "AWQ" if isinstance(stated, _Awq) else "GPTQ"
    if stated.bits not in ((4,) if isinstance(stated, _Awq) else (4, 8)):
        raise Unsupported(f"{stated.bits}-bit {method}")
    if _enum_value(stated.pack_dtype) != "int32":
        raise Unsupported(f"{method}'s pack_dtype {stated.pack_dtype!r}")
    if stated.adapter or stated.rotation:
        raise Unsupported(f"{method}'s {'adapter' if stated.adapter else 'rotation'}")
    group = None if stated.group_size == _PER_CHANNEL else stated.group_size
    if group is not None and group < 1:
        raise Unsupported(f"the group_size {group}")
    if isinstance(stated, _Awq):
        layout = _enum_value(stated.version or stated.checkpoint_format or stated.format)
        if _enum_value(stated.backend or "") in ("llm-awq", "llmawq"):
            layout = "llm-awq"
        if layout != "gemm":
            raise Unsupported(f"AWQ's {layout!r} layout")
        return AwqFormat(group, 4, is_symmetric=False)
    layout = "marlin" if stated.is_marlin_format else _enum_value(stated.checkpoint_format or stated.format)
    if layout not in ("gptq", "gptq_v2"):
        raise Unsupported(f"GPTQ's {layout!r} layout")
    has_act_order = bool(group) and stated.desc_act and not stated.static_groups
    return GptqFormat(group, stated.bits, stated.sym, has_act_order, is_v1=layout == "gptq")


def _enum_value(text: str) -> str:
    """Returns "gemm" for "GEMM", and for "AWQLinearVersion.GEMM", which is how Python prints an enum."""
    return text.rpartition(".")[2].lower()
