"""Reads what a worker serves from its replies. The worker may be SGLang's, which says less than ours."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from ...common.api.inputs.bootstrap_fields import MODEL_HEADER
from ..workers.worker import ServedName

UNKNOWN = "unknown"  # the name of the workers that do not say theirs


class _ServerInfo(msgspec.Struct):
    model_path: str = UNKNOWN
    served_model_name: str | None = None
    has_explicit_name: bool = False
    fingerprint: str = ""
    adapters: dict[str, str] = {}
    lora_paths: list[Any] | dict[str, Any] | None = None
    tokenizer_digest: str | None = None
    api: dict[str, Any] = {}


def served_name(server_info: bytes | None, health_headers: Mapping[str, str]) -> ServedName:
    """`server_info` is None if the worker withheld it, as it does from a proxy without its API key."""
    try:
        if server_info is None:
            fields = dict(parse_qsl(health_headers.get(MODEL_HEADER, "")))
            info = msgspec.convert(fields, _ServerInfo, strict=False)
        else:
            info = msgspec.json.decode(server_info, type=_ServerInfo)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        info = _ServerInfo()
    name = info.served_model_name or info.model_path
    is_explicit = info.has_explicit_name or info.model_path not in (name, UNKNOWN)
    sglang_adapters = [each.get("lora_name") for each in info.lora_paths or () if isinstance(each, dict)]
    adapters = frozenset(each for each in (*info.adapters, *sglang_adapters) if isinstance(each, str))
    info.api.pop("default_bootstrap_port", None)
    text_handling = msgspec.json.encode([info.tokenizer_digest, info.api])
    return ServedName(name, is_explicit, info.fingerprint, adapters, text_handling)
