"""The forms in which `--lora-paths` gives an adapter."""

from collections.abc import Iterable

import msgspec

from ..errors import SetupError

MAX_ADAPTERS = 256


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str
    pinned: bool = False  # every adapter is


class _VllmEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # only a label there too


def parse_adapter_paths(words: Iterable[str]) -> dict[str, str]:
    """Each adapter's folder or Hugging Face name, by the name that requests use."""
    paths: dict[str, str] = {}
    for word in words:
        name, path = _name_and_path(word)
        if not (name and path and (name + path).isprintable()):
            raise SetupError(f"--lora-paths takes NAME=PATH or PATH, not {word!r}")
        if name in paths:
            raise SetupError(f"--lora-paths gives the name {name!r} twice")
        paths[name] = path
    if len(paths) > MAX_ADAPTERS:
        raise SetupError(f"--lora-paths gives {len(paths)} adapters, and the limit is {MAX_ADAPTERS}")
    return paths


def format_lora_entry(name: str, path: str) -> str:
    return msgspec.json.encode(_Entry(name, path)).decode()


def _name_and_path(word: str) -> tuple[str, str]:
    if not word.lstrip().startswith("{"):
        name, is_named, path = word.partition("=")
        return name, path if is_named else name
    try:
        if "name" in msgspec.json.decode(word):
            theirs = msgspec.json.decode(word, type=_VllmEntry)
            return theirs.name, theirs.path
        entry = msgspec.json.decode(word, type=_Entry)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"--lora-paths cannot read {word!r}: {error}") from None
    return entry.lora_name, entry.lora_path
