"""The settings of `twostroke up`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ...common.config.base import Group, flag_of
from ...common.config.router import Policy, RouterSettings
from ...common.config.server import Backend, WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT, PortRange
from ..ray.settings import MAX_POOL, RaySettings

# These settings, and all that start with `disaggregation_`, apply only to separate prefill and decode pools.
_POOL_NAMES = ("prefill", "decode", "local_prefill_tokens", "disable_single_role_fallback", "require_rdma")


def _router_setting(name: str) -> Any:
    """Declares a field with the default, help text and bounds of the router's field of this name."""
    declared = next(each for each in fields(RouterSettings) if each.name == name)
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(frozen=True, kw_only=True)
class UpSettings(WorkerSettings):
    """The flags of a whole cluster.

    The host and the port are the router's, and every worker gets the rest.
    """

    port: PortRange = Group.API.setting(
        "The router's HTTP port, or a range to choose from; 0 picks a free port", RouterSettings.port
    )
    log_level: Literal["debug", "info", "warning", "error"] = Group.OBSERVABILITY.setting(
        "The lowest severity that the workers and the router log", "warning"
    )
    disaggregation_transfer_backend: Backend | None = Group.DISAGGREGATION.setting(
        "The KV transfer backend (default: cuda-ipc with peer access, else tcp; on Ray, as for `prefill`)",
        None,
    )
    disaggregation_bootstrap_port: PortRange = Group.DISAGGREGATION.setting(
        "The port or range of the prefill workers' bootstrap servers", ANY_PORT
    )
    prefill: int | None = Group.DISAGGREGATION.setting(
        "The number of prefill workers (default: 1, or pdmux on one Hopper GPU)", None, low=1, high=MAX_POOL
    )
    decode: int | None = Group.DISAGGREGATION.setting(
        "The number of decode workers (default: 1)", None, low=1, high=MAX_POOL
    )
    policy: Policy = _router_setting("policy")
    local_prefill_tokens: int | None = _router_setting("local_prefill_tokens")
    health_check_timeout_secs: float = _router_setting("health_check_timeout_secs")
    retry_max_retries: int = _router_setting("retry_max_retries")
    disable_retries: bool = _router_setting("disable_retries")
    disable_single_role_fallback: bool = _router_setting("disable_single_role_fallback")
    on_ray: RaySettings = field(default_factory=RaySettings)

    def __post_init__(self) -> None:
        self._resolve_dp_attention()
        # This comes first, because the base class checks for one worker and would suggest too narrow a range.
        if self.on_ray.ray or self.engine.enable_pdmux:  # Ray decides how many workers share a node.
            self._check_port_ranges(1, prefill=1, decode=1)
        else:
            prefill, decode = self.pools
            self._check_port_ranges(prefill + decode, prefill=prefill, decode=decode)
        super().__post_init__()
        if self.engine.enable_pdmux and (flag := self.disaggregation_flag):
            raise SetupError(f"--enable-pdmux starts one worker for both phases, and cannot go with {flag}")
        if self.on_ray.ray:
            self._check_for_ray()

    @property
    def pools(self) -> tuple[int, int]:
        """The numbers of prefill and decode workers."""
        return self.prefill or 1, self.decode or 1

    @property
    def disaggregation_flag(self) -> str | None:
        """The first given flag that applies only to separate prefill and decode pools, if there is one."""
        for name in self.non_default_names():
            if name in _POOL_NAMES or name.startswith("disaggregation_"):
                return flag_of(name)
        return "--ray" if self.on_ray.ray else None

    @property
    def frozen_after_s(self) -> float:
        """Seconds of failed health checks after which `up` restarts a server.

        It is at least as long as a step may take, and as long as the router waits for a silent worker.
        """
        return max(self.watchdog_timeout, self.health_check_timeout_secs)

    def _check_rendezvous(self) -> None:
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
