"""The settings that all HTTP servers share, and those of a worker."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ..auth.allowed_peers import ANY_PEER, AllowedPeers
from ..errors import SetupError
from ..net.address import ANY_PORT, PortRange
from ..protocol.engine import MAX_REPLICAS, Role
from .api import DEFAULT_BOOTSTRAP_PORT, ApiSettings
from .base import ClientSettings, Group, flag_of
from .engine import EngineSettings
from .hicache import HiCacheSettings
from .images import ImageSettings
from .response_store import ResponseStoreSettings
from .telemetry import TelemetrySettings

API_KEY_VARIABLE = "TWOSTROKE_API_KEY"

Backend = Literal["tcp", "cuda-ipc", "mooncake", "nixl"]


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ClientSettings):
    """The flags that workers and routers have in common."""

    host: str = Group.API.setting("The IPv4 address, IPv6 address or host name to listen on", "127.0.0.1")
    port: PortRange = Group.API.setting(
        "The HTTP port, or a range to choose from; 0 picks a free port", PortRange(30000, 30000)
    )
    allow_unauthenticated: bool = Group.SECURITY.setting(
        "Listen beyond loopback without a cluster key; anyone who reaches a port can then use it", False
    )
    log_level: Literal["debug", "info", "warning", "error"] = Group.OBSERVABILITY.setting(
        "The lowest severity that is logged", "info"
    )
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)
    response_store: ResponseStoreSettings = field(default_factory=ResponseStoreSettings)
    images: ImageSettings = field(default_factory=ImageSettings)
    allowed_peers: AllowedPeers = Group.SECURITY.setting(
        "The addresses and CIDR networks that may be dialled (default: all but link-local)", ANY_PEER
    )
    api_key: str | None = Group.SECURITY.setting(
        "Require this bearer token, except for health and metrics", None, secret_in=API_KEY_VARIABLE
    )
    admin_api_key: str | None = Group.SECURITY.setting(
        "The bearer token for admin routes, which are otherwise closed beyond loopback or with --api-key",
        None,
        secret_in="TWOSTROKE_ADMIN_API_KEY",
    )
    allow_unauthenticated_admin: bool = Group.SECURITY.setting(
        "Without an admin key, open the admin routes to every client that may generate, on any host", False
    )
    ssl_certfile: str | None = Group.SECURITY.setting("Serve HTTPS with this PEM certificate chain", None)
    ssl_keyfile: str | None = Group.SECURITY.setting(
        "The certificate's private key (default: read from --ssl-certfile)", None
    )
    keep_alive_timeout: int = Group.TIMEOUTS.setting(
        # This exceeds the usual client timeouts, so no client reuses a connection while we close it.
        "Seconds for which an idle HTTP connection stays open",
        75,
        low=1,
    )
    request_timeout_secs: float | None = Group.TIMEOUTS.setting(
        "Fail a request to this HTTP port after this many seconds (default: no limit)", None, low=0.001
    )
    first_token_timeout_secs: float | None = Group.TIMEOUTS.setting(
        "Fail a request to this port if its TTFT exceeds this many seconds (default: none)", None, low=0.001
    )
    health_generate_timeout: float = Group.TIMEOUTS.setting(
        "Seconds that /health_generate waits for a token", 20.0, low=0.1
    )
    shutdown_grace_period_secs: float = Group.TIMEOUTS.setting(
        # Kubernetes kills a pod 30 s after its SIGTERM.
        "Seconds that open requests get to finish after SIGTERM; 0 stops at once",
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
    """The flags of `twostroke serve`, `prefill` and `decode`."""

    engine: EngineSettings
    api: ApiSettings = field(default_factory=ApiSettings)
    hicache: HiCacheSettings = field(default_factory=HiCacheSettings)
    dp_size: int = Group.PARALLELISM.setting(
        "The data parallel (DP) size: engine replicas behind one address, sharing the host's resources",
        1,
        aliases=("--data-parallel-size", "-dp"),
        low=1,
        high=MAX_REPLICAS,
    )
    enable_dp_attention: bool = Group.PARALLELISM.setting(
        "Make --dp-size the number of attention ranks, as --attn-dp-size is, instead of replicas", False
    )
    served_model_name: str | None = Group.API.setting(
        "The model name in the API (default: --model-path)", None
    )
    tokenizer_path: str | None = Group.MODEL.setting(
        "The tokenizer's name or folder (default: --model-path)", None
    )
    advertise_host: str | None = Group.DISAGGREGATION.setting(
        "The address at which peers reach this worker (default: --host)", None
    )
    pdlb_url: str | None = Group.DISAGGREGATION.setting(
        "The URL of a router with which this worker registers periodically", None
    )
    token_port: PortRange = Group.DISAGGREGATION.setting(
        "The port or range of the engine's token socket, to which routers connect", ANY_PORT
    )
    watchdog_timeout: float = Group.TIMEOUTS.setting(
        "Seconds before a stuck step fails /health or ends a worker with DP attention, and before `up` "
        "restarts a failing server",
        300.0,
        low=0.1,
    )
    disaggregation_mode: Role = Group.DISAGGREGATION.setting(
        "The phase that this worker runs; `null` runs both", "null"
    )
    disaggregation_transfer_backend: Backend | None = Group.DISAGGREGATION.setting(
        "The KV transfer backend, the same for both roles (default: mooncake, else nixl, if it is "
        "installed and there is an RDMA NIC; otherwise tcp)",
        None,
    )
    disaggregation_ib_device: str | None = Group.DISAGGREGATION.setting(
        "The RDMA NICs: a name, a comma-separated list, or a JSON map from GPU index to NICs, inline or in "
        "a file (default: the nearest to each GPU)",
        None,
    )
    require_rdma: bool = Group.DISAGGREGATION.setting("Refuse to start unless KV transfer uses RDMA", False)
    disaggregation_bootstrap_port: PortRange | None = Group.DISAGGREGATION.setting(
        f"The port or range of the prefill bootstrap server (default: {DEFAULT_BOOTSTRAP_PORT}, if free)",
        None,
    )
    disaggregation_control_port: PortRange = Group.DISAGGREGATION.setting(
        "The port for hand-off control messages, or a range with one port for each rank", ANY_PORT
    )
    disaggregation_transfer_port: PortRange = Group.DISAGGREGATION.setting(
        "The port or range on which the KV transfer backend listens", ANY_PORT
    )
    disaggregation_enable_kv_checksum: bool = Group.DISAGGREGATION.setting(
        "Verify received KV pages against the sender's checksum", False
    )
    disaggregation_timeout: float = Group.DISAGGREGATION.setting(
        "Seconds without a message from the peer after which a hand-off fails", 10.0, low=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resolve_dp_attention()
        self._resolve_all_to_all()
        if self.dp_size > 1 and (self.engine.nnodes > 1 or self.engine.dist_init_addr is not None):
            raise SetupError(
                f"--dp-size {self.dp_size} runs its replicas on one host, without --nnodes or "
                "--dist-init-addr; across hosts, start several workers"
            )
        self._check_rendezvous()
        mode = self.disaggregation_mode
        if self.engine.enable_pdmux and mode != "null":
            raise SetupError(f"--enable-pdmux runs both phases, unlike a {mode} worker; use `serve`")
        if self.hicache.is_enabled and self.engine.disable_radix_cache:
            raise SetupError("HiCache extends the prefix cache, which --disable-radix-cache turns off")
        if (name := self.served_model_name or self.engine.model_path) in self.engine.adapter_paths:
            raise SetupError(f"--lora-paths gives an adapter the model's own name, {name!r}; choose another")
        if self.pdlb_url and mode == "null":
            raise SetupError("--pdlb-url needs a prefill or a decode worker; set --disaggregation-mode")
        self._check_port_ranges(1, prefill=int(mode == "prefill"), decode=int(mode == "decode"))

    @property
    def num_schedulers(self) -> int:
        """The number of replicas or attention ranks. A router treats each of them as a worker."""
        return self.dp_size * self.engine.attn_dp_size

    def _resolve_dp_attention(self) -> None:
        """Turns `--enable-dp-attention --dp-size N` into `--attn-dp-size N`, which all other code reads."""
        size, attn_dp_size = self.dp_size, self.engine.attn_dp_size
        if self.enable_dp_attention and size > 1 and attn_dp_size in (1, size):
            object.__setattr__(self, "engine", replace(self.engine, attn_dp_size=size))
            object.__setattr__(self, "dp_size", 1)
        elif size > 1 and attn_dp_size > 1:
            raise SetupError(
                f"--dp-size {size} cannot go with --attn-dp-size {attn_dp_size}; "
                "for replicas with DP attention, start several workers"
            )

    def _resolve_all_to_all(self) -> None:
        """Checks the flags that need DP attention, and gives each rank whole experts for all-to-all."""
        engine, has_all_to_all = self.engine, self.engine.moe_a2a_backend != "none"
        asked = {
            "--moe-a2a-backend": has_all_to_all,
            "--enable-two-batch-overlap": engine.enable_two_batch_overlap,
            "--enable-expert-distribution-metrics": engine.enable_expert_distribution_metrics,
        }
        if engine.attn_dp_size == 1 and (flag := next(filter(asked.get, asked), None)):
            raise SetupError(f"{flag} needs DP attention; add --attn-dp-size, or leave it out")
        if not has_all_to_all:
            if engine.deepep_mode != "auto":
                raise SetupError(f"--deepep-mode {engine.deepep_mode} needs --moe-a2a-backend torch")
            return
        if engine.ep_size not in (1, engine.tp_size):
            raise SetupError(
                f"--moe-a2a-backend gives each of the --tp-size {engine.tp_size} ranks whole experts, and "
                f"cannot go with --ep-size {engine.ep_size}; leave --ep-size out"
            )
        is_eager = engine.disable_cuda_graph or engine.deepep_mode == "normal"
        object.__setattr__(
            self, "engine", replace(engine, ep_size=engine.tp_size, disable_cuda_graph=is_eager)
        )

    def _check_rendezvous(self) -> None:
        if (hosts := self.engine.nnodes) > 1 and self.engine.dist_init_addr is None:
            raise SetupError(f"--nnodes {hosts} needs --dist-init-addr HOST:PORT, an address of host 0")

    def _check_port_ranges(self, workers: int, *, prefill: int, decode: int) -> None:
        """Checks that each port range is wide enough for this many workers on one host.

        `prefill` and `decode` are the numbers of those workers that have each role.
        """
        ranks = self.engine.ranks_per_host
        schedulers = -(-self.engine.attn_dp_size // self.engine.nnodes)
        listeners = {
            "token_port": workers * schedulers,
            "disaggregation_bootstrap_port": prefill * schedulers,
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
