"""How a setting is declared. The flags and their help derive from these declarations.

A field's flag is its name with dashes. A field that is itself a settings class adds its own flags.
"""

import re
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from ..errors import SetupError
from ..net.address import PortRange

_KEY = re.compile(r"[!-~]+")  # what a header carries unchanged


def setting(
    text: str,
    default: Any = MISSING,
    *,
    aliases: tuple[str, ...] = (),
    low: float | None = None,
    high: float | None = None,
    secret_in: str | None = None,
    has_flag: bool = True,
) -> Any:
    """A field with its help text, other spellings of its flag, and its inclusive bounds.

    `secret_in` marks a value that is never shown, and names the environment variable that may hold it.
    Without a flag, only that variable can.
    """
    metadata = {"help": text, "aliases": aliases, "low": low, "high": high, "secret_in": secret_in}
    return field(default=default, repr=secret_in is None, metadata=metadata | {"has_flag": has_flag})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its bounds."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            low, high = declared.metadata.get("low"), declared.metadata.get("high")
            if value is not None and low is not None and not value >= low:
                raise SetupError(f"{flag_of(declared.name)} must be at least {low}, not {value}")
            if declared.metadata.get("secret_in") and value is not None and not _KEY.fullmatch(value):
                name = (
                    flag_of(declared.name)
                    if declared.metadata["has_flag"]
                    else declared.metadata["secret_in"]
                )
                raise SetupError(f"{name} must be printable ASCII without spaces")
            if value is not None and high is not None and not value <= high:
                raise SetupError(f"{flag_of(declared.name)} must be at most {high}, not {value}")


def public_values(settings: Settings) -> dict[str, object]:
    """Every setting but the secrets, flat, as values that JSON has."""
    values: dict[str, object] = {}
    for declared in fields(settings):
        value = getattr(settings, declared.name)
        if isinstance(value, Settings):
            values |= public_values(value)
        elif isinstance(value, PortRange) and value.first == value.last:
            values[declared.name] = value.first
        elif not declared.metadata["secret_in"] and not isinstance(value, tuple):
            values[declared.name] = value if isinstance(value, int | float | None) else str(value)
    return values
