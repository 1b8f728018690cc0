"""The settings of `twostroke up`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ...common.config.base import flag_of, setting
from ...common.config.router import Policy, RouterSettings
from ...common.config.server import Backend, WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT, PortRange
from ..ray.settings import MAX_POOL, RaySettings

FOR_THE_ROUTER = (
    "policy",
    "local_prefill_tokens",
    "health_check_timeout_secs",
    "retry_max_retries",
    "disable_retries",
    "disable_single_role_fallback",
)
_OF_POOLS = ("prefill", "decode", "local_prefill_tokens", "disable_single_role_fallback", "require_rdma")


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
        "How KV pages move (default: cuda-ipc on GPUs with peer access, else tcp; on Ray, as for a worker)",
        None,
    )
    disaggregation_bootstrap_port: PortRange = setting(
        "Prefill: the bootstrap server's port, or a range", ANY_PORT
    )
    prefill: int | None = setting(
        "How many prefill workers to start (default: 1, or none on a single Hopper GPU)",
        None,
        low=1,
        high=MAX_POOL,
    )
    decode: int | None = setting("How many decode workers to start (default: 1)", None, low=1, high=MAX_POOL)
    policy: Policy = _as_on_the_router("policy")
    local_prefill_tokens: int | None = _as_on_the_router("local_prefill_tokens")
    health_check_timeout_secs: float = setting(
        "Seconds of silence after which the router takes a worker for dead",
        RouterSettings.health_check_timeout_secs,
        low=1,
    )
    retry_max_retries: int = _as_on_the_router("retry_max_retries")
    disable_retries: bool = _as_on_the_router("disable_retries")
    disable_single_role_fallback: bool = _as_on_the_router("disable_single_role_fallback")
    on_ray: RaySettings = field(default_factory=RaySettings)

    def __post_init__(self) -> None:
        # First, or the check for one worker would suggest too narrow a range.
        if self.on_ray.ray or self.engine.enable_pdmux:  # how many workers share a node is Ray's choice
            self._check_port_ranges(1, prefill=1, decode=1)
        else:
            prefill, decode = self.pools
            self._check_port_ranges(prefill + decode, prefill=prefill, decode=decode)
        super().__post_init__()
        if self.engine.enable_pdmux and (flag := self.flag_for_pools):
            raise SetupError(f"--enable-pdmux starts one worker for both phases, and cannot go with {flag}")
        if self.on_ray.ray:
            self._check_for_ray()

    @property
    def pools(self) -> tuple[int, int]:
        return self.prefill or 1, self.decode or 1

    @property
    def flag_for_pools(self) -> str | None:
        """One that was given, and has a meaning only with a worker for each phase."""
        for each in fields(self):
            is_of_pools = each.name in _OF_POOLS or each.name.startswith("disaggregation_")
            if is_of_pools and getattr(self, each.name) != each.default:
                return flag_of(each.name)
        return "--ray" if self.on_ray.ray else None

    @property
    def frozen_after_s(self) -> float:
        """No server is replaced for a pause that a step may take, or that the router would wait out."""
        return max(self.watchdog_timeout, self.health_check_timeout_secs)

    def _check_meeting_place(self) -> None:
        if self.engine.nnodes > 1 and not self.on_ray.ray:
            raise SetupError(f"--nnodes {self.engine.nnodes} needs --ray; without it `up` uses one machine")

    def _check_for_ray(self) -> None:
        prefill, decode = self.pools
        self.on_ray.check_size("prefill", prefill)
        self.on_ray.check_size("decode", decode)
        if self.engine.base_gpu_id or self.engine.gpu_id_step > 1:
            raise SetupError("Ray chooses the GPUs; leave --base-gpu-id and --gpu-id-step out")
        if self.disaggregation_transfer_backend == "cuda-ipc":
            raise SetupError("on Ray a worker sees only its own GPUs, so cuda-ipc cannot reach its peers")
