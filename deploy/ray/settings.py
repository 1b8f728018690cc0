"""The flags of `up` that concern Ray, and those of `scale`."""

from dataclasses import dataclass, fields

from ...common.config.base import Settings, flag_of, setting
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError
from ...common.net.address import Address
from ...common.protocol.engine import Role
from ..bench.settings import BenchSettings

MAX_POOL = 64
_FOR_THE_AUTOSCALER = ("first_token_limit_ms", "gap_limit_ms", "scale_window_secs")


@dataclass(frozen=True, kw_only=True)
class RaySettings(Settings):
    ray: str | None = setting(
        "Run the workers on the Ray cluster whose head is at `HOST:PORT`; `auto` asks this machine's node",
        None,
    )
    min_prefill: int = setting("On Ray: the fewest prefill workers to scale to", 1, low=1, high=MAX_POOL)
    max_prefill: int = setting("On Ray: the most prefill workers to scale to", MAX_POOL, low=1, high=MAX_POOL)
    min_decode: int = setting("On Ray: the fewest decode workers to scale to", 1, low=1, high=MAX_POOL)
    max_decode: int = setting("On Ray: the most decode workers to scale to", MAX_POOL, low=1, high=MAX_POOL)
    placement_timeout_secs: float = setting(
        "On Ray: seconds to wait for room for new workers; raise it if Ray adds nodes on demand", 5.0, low=0
    )

    profile: str | None = setting(
        "On Ray: size the pools by their load, with this file of step times from `twostroke plan`", None
    )
    first_token_limit_ms: float = setting(
        "With --profile: the time to a first token to aim at", BenchSettings.first_token_limit_ms, low=0.001
    )
    gap_limit_ms: float = setting(
        "With --profile: the gap between tokens to aim at", BenchSettings.gap_limit_ms, low=0.001
    )
    scale_window_secs: float = setting(
        "With --profile: seconds over which the load is averaged; a pool shrinks after ten such times",
        30.0,
        low=1,
        high=3600,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (each.name for each in fields(self) if getattr(self, each.name) != each.default):
            if self.ray is None:
                raise SetupError(f"{flag_of(name)} needs --ray")
            if self.profile is None and name in _FOR_THE_AUTOSCALER:
                raise SetupError(f"{flag_of(name)} needs --profile")
        if self.ray and self.ray != "auto":
            try:
                Address.parse(self.ray)
            except ValueError as error:
                raise SetupError(f"--ray takes `auto` or the head's HOST:PORT, and {error}") from None

    def bounds(self, role: Role) -> tuple[int, int]:
        return getattr(self, f"min_{role}"), getattr(self, f"max_{role}")

    def check_size(self, role: Role, size: int) -> None:
        low, high = self.bounds(role)
        if size < low:
            raise SetupError(f"--{role} {size} is below `up`'s --min-{role} {low}")
        if size > high:
            raise SetupError(f"--{role} {size} is above `up`'s --max-{role} {high}")


@dataclass(frozen=True, kw_only=True)
class ScaleSettings(Settings):
    url: str = setting("The router of `up --ray`", "http://127.0.0.1:8000")
    prefill: int | None = setting(
        "How many prefill workers to have (default: as now)", None, low=1, high=MAX_POOL
    )
    decode: int | None = setting(
        "How many decode workers to have (default: as now)", None, low=1, high=MAX_POOL
    )
    timeout_s: float = setting(
        "Seconds to wait for the workers to start or drain; 0 does not wait", 900.0, low=0
    )
    admin_api_key: str | None = setting("The router's admin key", None, secret_in="TWOSTROKE_ADMIN_API_KEY")
    api_key: str | None = setting(
        "The router's API key, if it has no admin key", None, secret_in=API_KEY_VARIABLE
    )
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust at an https URL (default: the system's)", None
    )
