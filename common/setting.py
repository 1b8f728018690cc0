"""How a setting is declared. The flags and their help derive from these declarations.

A field's flag is its name with dashes. A field that is itself a settings class adds its own flags.
"""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from .errors import SetupError


def setting(
    text: str,
    default: Any = MISSING,
    *,
    aliases: tuple[str, ...] = (),
    low: float | None = None,
    high: float | None = None,
) -> Any:
    """A field with its help text, other spellings of its flag, and its inclusive bounds."""
    return field(default=default, metadata={"help": text, "aliases": aliases, "low": low, "high": high})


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
            if value is not None and high is not None and not value <= high:
                raise SetupError(f"{flag_of(declared.name)} must be at most {high}, not {value}")
