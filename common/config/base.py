"""How a setting is declared.

A setting is a dataclass field made by `Group.setting`. `deploy/cli/` derives the flags, `--help` and the
reference page from these fields. A field's flag is its name with dashes, and a field that is itself a
`Settings` class adds the flags of that class.
"""

import re
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum
from typing import Any

from ..errors import SetupError
from ..net.address import PortRange

_HEADER_SAFE = re.compile(r"[!-~]+")  # An HTTP header carries these characters unchanged.


class Group(Enum):
    """The headings under which `--help` and the reference page list flags, in this order."""

    MODEL = "Model"
    PARALLELISM = "Devices and parallelism"
    SCHEDULING = "Memory and scheduling"
    DISAGGREGATION = "Disaggregation"
    ROUTING = "Routing"
    DISCOVERY = "Kubernetes service discovery"
    RAY = "Ray and autoscaling"
    SPECULATION = "Speculative decoding"
    LORA = "LoRA"
    HICACHE = "Hierarchical KV cache (HiCache)"
    WORKLOAD = "Workload"
    SLO = "SLOs"
    SWEEP = "Goodput sweep"
    API = "API"
    TIMEOUTS = "Timeouts and retries"
    SECURITY = "Security"
    OBSERVABILITY = "Observability"
    OUTPUT = "Output"

    def setting(
        self,
        text: str,
        default: Any = MISSING,
        *,
        aliases: tuple[str, ...] = (),
        low: float | None = None,
        high: float | None = None,
        secret_in: str | None = None,
        has_flag: bool = True,
    ) -> Any:
        """Declares a field of this group, with its help text, the aliases of its flag, and inclusive bounds.

        `secret_in` marks a value that is never printed, and names an environment variable that can supply it.
        A field with `has_flag=False` is set only by that variable, or by code.
        """
        cli = {"group": self, "help": text, "aliases": aliases, "has_flag": has_flag, "secret_in": secret_in}
        return field(default=default, repr=secret_in is None, metadata=cli | {"low": low, "high": high})


def flag_of(name: str) -> str:
    """Returns the flag of a setting: `tp_size` gives `--tp-size`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of all settings classes. It checks each field against its declared bounds."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, flag = getattr(self, declared.name), flag_of(declared.name)
            low, high, variable = map(declared.metadata.get, ("low", "high", "secret_in"))
            if value is not None and low is not None and not value >= low:
                raise SetupError(f"{flag} must be at least {low}, not {value}")
            if value is not None and high is not None and not value <= high:
                raise SetupError(f"{flag} must be at most {high}, not {value}")
            if value is not None and variable and not _HEADER_SAFE.fullmatch(value):
                source = flag if declared.metadata["has_flag"] else variable
                raise SetupError(f"{source} must be printable ASCII without spaces")

    def non_default_names(self) -> list[str]:
        """Returns the names of the fields that differ from their defaults, in declaration order."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]


@dataclass(frozen=True, kw_only=True)
class ClientSettings(Settings):
    """The base of the settings of every command that sends HTTP requests."""

    ssl_ca_certs: str | None = Group.SECURITY.setting(
        "A PEM file of CA certificates to trust for outgoing TLS connections (default: the system's)", None
    )


def public_values(settings: Settings) -> dict[str, object]:
    """Returns the settings as a flat JSON object, as `/server_info` shows them, without secrets and lists."""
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
