"""The settings of workers and routers, each declared once."""

from dataclasses import dataclass, field
from typing import Literal

from ..auth.allowed_peers import ANY_PEER, AllowedPeers
from ..errors import SetupError
from ..net.address import ANY_PORT, PortRange
from ..protocol.engine import MAX_REPLICAS, Role
from .api import DEFAULT_BOOTSTRAP_PORT, ApiSettings
from .base import Settings, flag_of, setting
from .engine import EngineSettings
from .hicache import HiCacheSettings
from .telemetry import TelemetrySettings

API_KEY_VARIABLE = "TWOSTROKE_API_KEY"

Backend = Literal["tcp", "cuda-ipc", "mooncake", "nixl"]


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    """What workers and routers have in common."""

    host: str = setting("The IPv4 address, IPv6 address or host name to listen on", "127.0.0.1")
    port: PortRange = setting("The HTTP port, or a range; 0 picks a free one", PortRange(30000, 30000))
    allow_unauthenticated: bool = setting(
        "Listen beyond loopback without a cluster key, although whoever reaches a port can use it", False
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting("Least severity that is logged", "info")
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)
    allowed_peers: AllowedPeers = setting(
        "The addresses and CIDR networks that may be dialled, as a comma list "
        "(default: any that is not link-local)",
        ANY_PEER,
    )
    api_key: str | None = setting(
        "The bearer token that every route but health and metrics then needs",
        None,
        secret_in=API_KEY_VARIABLE,
    )
    admin_api_key: str | None = setting(
        "The bearer token for routes that change the cluster, which are otherwise closed beyond loopback "
        "and wherever --api-key is set",
        None,
        secret_in="TWOSTROKE_ADMIN_API_KEY",
    )
    allow_unauthenticated_admin: bool = setting(
        "Without an admin key, open those routes to whoever may generate, on any host", False
    )
    ssl_certfile: str | None = setting("A PEM certificate chain, with which the HTTP port speaks HTTPS", None)
    ssl_keyfile: str | None = setting("That certificate's key (default: in the same file)", None)
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust when dialling an https URL (default: the system's)", None
    )
    keep_alive_timeout: int = setting(
        # Longer than clients keep one, so that none reuses a connection as we close it.
        "Seconds for which an idle HTTP connection is kept",
        75,
        low=1,
    )
    request_timeout_secs: float | None = setting(
        "Seconds after which a request to this HTTP port fails (default: never)", None, low=0.001
    )
    first_token_timeout_secs: float | None = setting(
        "Seconds after which such a request fails if it has no token yet (default: never)", None, low=0.001
    )
    health_generate_timeout: float = setting("Seconds that /health_generate waits for a token", 20.0, low=0.1)
    shutdown_grace_period_secs: float = setting(
        # Kubernetes kills a pod 30 s after its SIGTERM.
        "Seconds for which open requests may go on after SIGTERM; 0 stops at once",
        25.0,
        low=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ssl_keyfile and not self.ssl_certfile:
            raise SetupError("--ssl-keyfile needs --ssl-certfile")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ServerSettings):
    engine: EngineSettings
    api: ApiSettings = field(default_factory=ApiSettings)
    hicache: HiCacheSettings = field(default_factory=HiCacheSettings)
    dp_size: int = setting(
        "Replicas of the engine behind this worker's one address, which divide its threads and memory",
        1,
        aliases=("--data-parallel-size", "-dp"),
        low=1,
        high=MAX_REPLICAS,
    )
    served_model_name: str | None = setting("The name that clients see (default: the model path)", None)
    tokenizer_path: str | None = setting("Where the tokenizer is (default: the model path)", None)
    advertise_host: str | None = setting("The host that peers dial (default: --host)", None)
    pdlb_url: str | None = setting("A router that this worker registers with, again and again", None)
    token_port: PortRange = setting("The port, or a range, on which routers reach the engine", ANY_PORT)
    watchdog_timeout: float = setting(
        "Seconds that one step may take before /health fails, and under `up` that /health may fail",
        300.0,
        low=0.1,
    )
    disaggregation_mode: Role = setting("Which phase to run; `null` runs both", "null")
    disaggregation_transfer_backend: Backend | None = setting(
        "How KV pages move; the same on both sides "
        "(default: mooncake, else nixl, where it is installed and there is an RDMA NIC; otherwise tcp)",
        None,
    )
    disaggregation_ib_device: str | None = setting(
        "RDMA NICs: a name, a comma list, or a JSON map from GPU number to those, inline or in a file "
        "(default: the nearest to each GPU)",
        None,
    )
    require_rdma: bool = setting("Refuse to start unless KV pages move over RDMA", False)
    disaggregation_bootstrap_port: PortRange | None = setting(
        f"Prefill: the bootstrap server's port, or a range (default: {DEFAULT_BOOTSTRAP_PORT} if it is free)",
        None,
    )
    disaggregation_control_port: PortRange = setting(
        "The port, or a range with one for each rank, for hand-off messages", ANY_PORT
    )
    disaggregation_transfer_port: PortRange = setting(
        "The port, or a range, on which the transport listens", ANY_PORT
    )
    disaggregation_enable_kv_checksum: bool = setting(
        "Verify the KV pages that landed against a checksum of those that were sent", False
    )
    disaggregation_timeout: float = setting(
        "Seconds without word from the other side after which a hand-off fails", 10.0, low=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dp_size > 1 and (self.engine.nnodes > 1 or self.engine.dist_init_addr is not None):
            raise SetupError(
                f"--dp-size {self.dp_size} runs its replicas on one host, without --nnodes or "
                "--dist-init-addr; across hosts, start several workers"
            )
        self._check_meeting_place()
        mode = self.disaggregation_mode
        if self.engine.enable_pdmux and mode != "null":
            raise SetupError(
                f"--enable-pdmux needs a worker with both phases, not a {mode} worker; use serve"
            )
        if self.hicache.is_enabled and self.engine.disable_radix_cache:
            raise SetupError("the cache tiers extend the prefix cache, which --disable-radix-cache turns off")
        if (name := self.served_model_name or self.engine.model_path) in self.engine.adapter_paths:
            raise SetupError(f"--lora-paths gives an adapter the model's own name, {name!r}; choose another")
        if self.pdlb_url and mode == "null":
            raise SetupError("--pdlb-url needs a prefill or a decode worker; set --disaggregation-mode")
        self._check_port_ranges(1, prefill=int(mode == "prefill"), decode=int(mode == "decode"))

    def _check_meeting_place(self) -> None:
        if (hosts := self.engine.nnodes) > 1 and self.engine.dist_init_addr is None:
            raise SetupError(f"--nnodes {hosts} needs --dist-init-addr HOST:PORT, an address of host 0")

    def _check_port_ranges(self, workers: int, *, prefill: int, decode: int) -> None:
        """For that many workers with these settings on one host."""
        ranks = self.engine.ranks_per_host
        listeners = {
            "token_port": workers,
            "disaggregation_bootstrap_port": prefill,
            "disaggregation_control_port": (prefill + decode) * ranks,
            "disaggregation_transfer_port": decode * ranks,
        }
        for name, count in listeners.items():
            ports: PortRange = getattr(self, name) or ANY_PORT
            needed = count * self.dp_size
            if ports.first and ports.last - ports.first + 1 < needed:
                raise SetupError(
                    f"{flag_of(name)} {ports} is too few ports for {needed} engine processes; give a range "
                    f"such as {ports.first}-{ports.first + needed - 1}, or leave the flag out"
                )
