"""Parses `--lora-paths`. An entry is `PATH`, `NAME=PATH`, or a JSON object in SGLang's or vLLM's form."""

from collections.abc import Iterable

import msgspec

from ..errors import SetupError

MAX_ADAPTERS = 256


class _SglangEntry(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str
    pinned: bool = False  # This is ignored, because every adapter stays on the device.


class _VllmEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # This is ignored. In vLLM it is only a label.


def parse_adapter_paths(entries: Iterable[str]) -> dict[str, str]:
    """Returns each adapter's folder or Hugging Face name, keyed by the name that requests use."""
    paths: dict[str, str] = {}
    for text in entries:
        name, path = _name_and_path(text)
        if not (name and path and (name + path).isprintable()):
            raise SetupError(f"--lora-paths takes NAME=PATH or PATH, not {text!r}")
        if name in paths:
            raise SetupError(f"--lora-paths gives the name {name!r} twice")
        paths[name] = path
    if len(paths) > MAX_ADAPTERS:
        raise SetupError(f"--lora-paths gives {len(paths)} adapters, and the limit is {MAX_ADAPTERS}")
    return paths


def format_lora_entry(name: str, path: str) -> str:
    """Returns a `--lora-paths` entry in the JSON form, which is safe for any name and path."""
    return msgspec.json.encode(_SglangEntry(name, path)).decode()


def _name_and_path(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith("{"):
        name, is_named, path = text.partition("=")
        return name, path if is_named else name
    try:
        if "name" in msgspec.json.decode(text):
            vllm_entry = msgspec.json.decode(text, type=_VllmEntry)
            return vllm_entry.name, vllm_entry.path
        entry = msgspec.json.decode(text, type=_SglangEntry)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"--lora-paths cannot read {text!r}: {error}") from None
    return entry.lora_name, entry.lora_path
