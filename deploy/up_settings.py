"""The settings of `twostroke up`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ..common.address import ANY_PORT, PortRange
from ..common.setting import setting
from ..common.settings import Backend, Policy, RouterSettings, WorkerSettings

FOR_THE_ROUTER = (
    "policy",
    "local_prefill_tokens",
    "health_check_timeout_secs",
    "retry_max_retries",
    "disable_retries",
    "disable_single_role_fallback",
)


def _as_on_the_router(name: str) -> Any:
    declared = next(each for each in fields(RouterSettings) if each.name == name)
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(frozen=True, kw_only=True)
class UpSettings(WorkerSettings):
    """The host and the port are the router's. The other worker settings go to every worker."""

    port: PortRange = setting("The router's port, or a range; 0 picks a free one", RouterSettings.port)
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "Least severity that the workers and the router log", "warning"
    )
    disaggregation_transfer_backend: Backend | None = setting(
        "How KV pages move (default: cuda-ipc on GPUs, tcp on the CPU)", None
    )
    disaggregation_bootstrap_port: PortRange = setting(
        "Prefill: the bootstrap server's port, or a range", ANY_PORT
    )
    prefill: int = setting("How many prefill workers to start", 1, low=1, high=64)
    decode: int = setting("How many decode workers to start", 1, low=1, high=64)
    policy: Policy = _as_on_the_router("policy")
    local_prefill_tokens: int = _as_on_the_router("local_prefill_tokens")
    health_check_timeout_secs: float = setting(
        "Seconds of silence after which the router takes a worker for dead",
        RouterSettings.health_check_timeout_secs,
        low=1,
    )
    retry_max_retries: int = _as_on_the_router("retry_max_retries")
    disable_retries: bool = _as_on_the_router("disable_retries")
    disable_single_role_fallback: bool = _as_on_the_router("disable_single_role_fallback")

    def __post_init__(self) -> None:
        # First, or the check for one worker would suggest too narrow a range.
        self._check_port_ranges(self.prefill + self.decode, prefill=self.prefill, decode=self.decode)
        super().__post_init__()
