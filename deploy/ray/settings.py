"""The Ray flags of `twostroke up`, and the flags of `twostroke scale`."""

from dataclasses import dataclass

from ...common.config.base import ClientSettings, Group, Settings, flag_of
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError
from ...common.net.address import Address
from ...common.protocol.engine import Role
from ..bench.settings import BenchSettings

MAX_POOL = 64
_FOR_THE_AUTOSCALER = ("first_token_limit_ms", "gap_limit_ms", "scale_window_secs")


@dataclass(frozen=True, kw_only=True)
class RaySettings(Settings):
    ray: str | None = Group.RAY.setting(
        "Run the workers on the Ray cluster whose head is at `HOST:PORT`; `auto` uses this machine's cluster",
        None,
    )
    min_prefill: int = Group.RAY.setting("The minimum number of prefill workers", 1, low=1, high=MAX_POOL)
    max_prefill: int = Group.RAY.setting(
        "The maximum number of prefill workers", MAX_POOL, low=1, high=MAX_POOL
    )
    min_decode: int = Group.RAY.setting("The minimum number of decode workers", 1, low=1, high=MAX_POOL)
    max_decode: int = Group.RAY.setting(
        "The maximum number of decode workers", MAX_POOL, low=1, high=MAX_POOL
    )
    placement_timeout_secs: float = Group.RAY.setting(
        "Seconds to wait for a new worker's resources; raise it if Ray adds nodes on demand", 5.0, low=0
    )

    profile: str | None = Group.RAY.setting(
        "Autoscale the pools, using this profile from `twostroke plan --measure`", None
    )
    first_token_limit_ms: float = Group.RAY.setting(
        "With --profile: the SLO for TTFT, in milliseconds", BenchSettings.first_token_limit_ms, low=0.001
    )
    gap_limit_ms: float = Group.RAY.setting(
        "With --profile: the SLO for p99 ITL, in milliseconds", BenchSettings.gap_limit_ms, low=0.001
    )
    scale_window_secs: float = Group.RAY.setting(
        "With --profile: seconds over which the load is averaged; a pool shrinks after ten such windows",
        30.0,
        low=1,
        high=3600,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.non_default_names():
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
        """Returns the minimum and the maximum size of this role's pool."""
        return getattr(self, f"min_{role}"), getattr(self, f"max_{role}")

    def check_size(self, role: Role, size: int) -> None:
        """Raises `SetupError` if the size is outside this role's bounds."""
        low, high = self.bounds(role)
        if size < low:
            raise SetupError(f"--{role} {size} is below `up`'s --min-{role} {low}")
        if size > high:
            raise SetupError(f"--{role} {size} is above `up`'s --max-{role} {high}")


@dataclass(frozen=True, kw_only=True)
class ScaleSettings(ClientSettings):
    url: str = Group.API.setting("The URL of the router that `up --ray` started", "http://127.0.0.1:8000")
    prefill: int | None = Group.RAY.setting(
        "The new number of prefill workers (default: unchanged)", None, low=1, high=MAX_POOL
    )
    decode: int | None = Group.RAY.setting(
        "The new number of decode workers (default: unchanged)", None, low=1, high=MAX_POOL
    )
    timeout_s: float = Group.TIMEOUTS.setting(
        "Seconds to wait for the workers to start or drain; 0 does not wait", 900.0, low=0
    )
    admin_api_key: str | None = Group.SECURITY.setting(
        "The router's admin key", None, secret_in="TWOSTROKE_ADMIN_API_KEY"
    )
    api_key: str | None = Group.SECURITY.setting(
        "The router's API key, if it has no admin key", None, secret_in=API_KEY_VARIABLE
    )
