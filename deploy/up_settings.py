"""The settings of `twostroke up`."""

from dataclasses import dataclass
from typing import Literal

from ..common.address import ANY_PORT, PortRange
from ..common.errors import SetupError
from ..common.settings import Backend, Policy, RouterSettings, WorkerSettings, flag_of, setting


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
    policy: Policy = setting("How to choose among the healthy workers of a role", RouterSettings.policy)
    health_check_timeout_secs: float = setting(
        "Seconds of silence after which the router takes a worker for dead",
        RouterSettings.health_check_timeout_secs,
        low=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        listeners = {
            "token_port": self.prefill + self.decode,
            "disaggregation_bootstrap_port": self.prefill,
            "disaggregation_control_port": self.prefill,
            "disaggregation_transfer_port": self.decode,
        }
        for name, count in listeners.items():
            ports: PortRange = getattr(self, name)
            if ports.first and ports.last - ports.first + 1 < count:
                raise SetupError(
                    f"{flag_of(name)} {ports} is too few ports for {count} workers; "
                    "give a wider range, or leave the flag out"
                )
