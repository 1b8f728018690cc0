"""The settings of workers and routers, each declared once."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ..auth.allowed_peers import ANY_PEER, AllowedPeers
from ..errors import SetupError
from ..net.address import ANY_PORT, Address, PortRange
from ..protocol.engine import MAX_REPLICAS, Role
from .api import DEFAULT_BOOTSTRAP_PORT, ApiSettings
from .base import Settings, flag_of, setting
from .discovery import DiscoverySettings
from .hicache import TierSettings
from .lora import parse_adapter_paths
from .telemetry import SGLANG_PREFIX, TelemetrySettings

API_KEY_VARIABLE = "TWOSTROKE_API_KEY"
DEFAULT_LOCAL_PREFILL_TOKENS = 128
DEFAULT_MEM_FRACTION = {"cuda": 0.88, "cpu": 0.5}
DEFAULT_DRAFT_TOKENS = 4
MAX_RANKS = 64

Policy = Literal["cache_aware", "power_of_two", "round_robin", "random"]
Backend = Literal["tcp", "cuda-ipc", "mooncake", "nixl"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    model_path: str = setting("A Hugging Face model name, or a folder", aliases=("--model",))
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "`dummy` uses seeded random weights and needs none on disk", "auto"
    )
    device: Literal["auto", "cpu", "cuda"] = setting("`auto` takes a GPU if there is one", "auto")
    base_gpu_id: int = setting("The first of the visible GPUs to use", 0, low=0)
    gpu_id_step: int = setting(
        "The distance from one rank's GPU to the next; 0 makes all ranks share one GPU, for tests", 1, low=0
    )
    tp_size: int = setting(
        "Ranks that each layer is split over (tensor parallelism), on all hosts together",
        1,
        aliases=("--tensor-parallel-size", "--tp", "-tp"),
        low=1,
        high=MAX_RANKS,
    )
    ep_size: int = setting(
        "Groups of those ranks that a model's experts are spread over; a group divides each of its experts",
        1,
        aliases=("--expert-parallel-size", "--ep"),
        low=1,
    )
    pp_size: int = setting(
        "Stages that the layers are divided among (pipeline parallelism), each of --tp-size ranks",
        1,
        aliases=("--pipeline-parallel-size", "--pp", "-pp"),
        low=1,
    )
    nnodes: int = setting("Hosts that the ranks are spread over", 1, low=1, high=MAX_RANKS)
    node_rank: int = setting("Which of those hosts this is; host 0 takes the requests", 0, low=0)
    dist_init_addr: Address | None = setting(
        "Where the ranks meet, on host 0: `HOST:PORT` or `[IPV6]:PORT`", None
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "`auto` is float32 on the CPU and the checkpoint's type on a GPU", "auto"
    )
    quantization: Literal["fp8"] | None = setting(
        "Use FP8 weights and activations, rounding as the model loads; FP8 checkpoints need no flag", None
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8_e4m3"] = setting(
        "The type of the KV cache; `auto` is that of --dtype", "auto"
    )
    context_length: int | None = setting(
        "Most tokens of prompt and answer together (default: the model's limit)", None, low=2
    )
    page_size: int = setting("Tokens in a KV page; a power of two", 16, low=1, high=256)
    max_total_tokens: int | None = setting("Tokens in the KV pool (default: from free memory)", None, low=2)
    mem_fraction_static: float | None = setting(
        "Share of the device's memory for weights and KV pool "
        f"(default: {DEFAULT_MEM_FRACTION['cuda']} of a GPU, {DEFAULT_MEM_FRACTION['cpu']} of the host)",
        None,
        low=0.001,
        high=1,
    )
    max_running_requests: int = setting("Most requests that run at once", 256, low=1, high=4096)
    max_queued_requests: int = setting("Most requests that wait; the next gets a 429", 4096, low=1)
    chunked_prefill_size: int | None = setting(
        "Most prompt tokens in one step; -1 never splits a prompt (default: 8192 on a GPU, 512 on the CPU)",
        None,
        low=-1,
    )
    gap_target_ms: float = setting(
        "The gap between tokens that streams keep beside a prompt, with --enable-pdmux or the router's "
        "--local-prefill-tokens",
        25.0,
        low=1,
    )
    num_reserved_decode_tokens: int = setting(
        "Room that admission leaves for each running request to grow", 512, low=0
    )
    disable_radix_cache: bool = setting("Do not reuse the pages of earlier prompts", False)
    disable_cuda_graph: bool = setting("Launch every kernel by itself", False)
    debug_tensor_dump_output_folder: str | None = setting(
        "Where to save each layer's output in the first 1,000 forward passes; turns CUDA graphs off", None
    )
    enable_pdmux: bool = setting(
        "`serve` and `up`: compute prompts and streams at once, on separate processors of the device", False
    )
    cpu_threads: int | None = setting(
        "The most threads that compute on the CPU, over all ranks of this host (default: one a core)",
        None,
        low=1,
    )
    speculative_algorithm: Literal["NGRAM", "STANDALONE"] | None = setting(
        "Check drafted tokens in each step, from the request's own text or from a draft model",
        None,
        aliases=("--speculative-algo",),
    )
    speculative_draft_model_path: str | None = setting(
        "For STANDALONE: a smaller model with the same tokenizer",
        None,
        aliases=("--speculative-draft-model",),
    )
    speculative_num_steps: int | None = setting(
        f"Most tokens of one draft (default: {DEFAULT_DRAFT_TOKENS})", None, low=1, high=31
    )
    speculative_num_draft_tokens: int | None = setting(
        "The same, counting the token before the draft too, so one more", None, low=2, high=32
    )
    grammar_cache_size_mb: int = setting(
        "MiB of host memory for all compiled grammars; beyond it, some are dropped and rebuilt", 80, low=1
    )
    lora_paths: tuple[str, ...] = setting(
        "LoRA adapters that requests may name, each as `NAME=PATH`: a PEFT folder, or a Hugging Face name",
        (),
        aliases=("--lora-modules",),
    )
    enable_lora: bool = setting("Refuse to start without --lora-paths, which needs no other flag", False)
    max_lora_rank: int | None = setting("Refuse an adapter of a higher rank (default: any)", None, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page_size & (self.page_size - 1):
            raise SetupError(f"--page-size must be a power of two, not {self.page_size}")
        if self.chunked_prefill_size == 0:
            raise SetupError("--chunked-prefill-size must be positive, or -1 to turn chunking off, not 0")
        if self.ranks > MAX_RANKS:
            raise SetupError(f"{self.ranks_as_flags} is {self.ranks} ranks, and the most are {MAX_RANKS}")
        if self.ranks % self.nnodes:
            raise SetupError(f"{self.ranks_as_flags} must be a multiple of --nnodes {self.nnodes}")
        if self.tp_size % self.ep_size:
            raise SetupError(f"--tp-size {self.tp_size} must be a multiple of --ep-size {self.ep_size}")
        if self.enable_pdmux and self.ranks > 1:
            raise SetupError(f"--enable-pdmux divides one device, and cannot go with {self.ranks_as_flags}")
        if self.node_rank >= self.nnodes:
            raise SetupError(f"--node-rank {self.node_rank} must be less than --nnodes {self.nnodes}")
        if not self.adapter_paths and self.enable_lora:
            raise SetupError("--enable-lora needs --lora-paths NAME=PATH: adapters load only at start-up")
        self._check_speculation()

    @property
    def adapter_paths(self) -> dict[str, str]:
        return parse_adapter_paths(self.lora_paths)

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def ranks_as_flags(self) -> str:
        return f"--tp-size {self.tp_size}" + (f" times --pp-size {self.pp_size}" if self.pp_size > 1 else "")

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.nnodes

    @property
    def draft_tokens(self) -> int:
        checked = self.speculative_num_draft_tokens or DEFAULT_DRAFT_TOKENS + 1
        return (self.speculative_num_steps or checked - 1) if self.speculative_algorithm else 0

    def without_speculation(self) -> "EngineSettings":
        unset: dict[str, Any] = {f.name: None for f in fields(self) if f.name.startswith("speculative_")}
        return replace(self, **unset)

    def _check_speculation(self) -> None:
        steps, checked = self.speculative_num_steps, self.speculative_num_draft_tokens
        if (self.speculative_algorithm == "STANDALONE") != bool(self.speculative_draft_model_path):
            raise SetupError(
                "--speculative-algorithm STANDALONE and --speculative-draft-model-path go together"
            )
        if (steps or checked) and not self.speculative_algorithm:
            flag = "--speculative-num-steps" if steps else "--speculative-num-draft-tokens"
            raise SetupError(f"{flag} needs --speculative-algorithm")
        if steps and checked and checked != steps + 1:
            raise SetupError(
                f"a draft is one chain of tokens, so with --speculative-num-steps {steps}, "
                f"--speculative-num-draft-tokens is {steps + 1}, not {checked}; leave one of them out"
            )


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
    tiers: TierSettings = field(default_factory=TierSettings)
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
        if self.tiers.is_on and self.engine.disable_radix_cache:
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


@dataclass(frozen=True, kw_only=True)
class WorkerUrl:
    url: str
    bootstrap_port: int | None = None  # None takes the one that the worker advertises


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ServerSettings):
    port: PortRange = setting("The HTTP port, or a range; 0 picks a free one", PortRange(8000, 8000))
    prefill: tuple[WorkerUrl, ...] = setting("A prefill worker's URL and, optionally, its bootstrap port", ())
    decode: tuple[WorkerUrl, ...] = setting("A decode worker's URL", ())
    discovery: DiscoverySettings = field(default_factory=DiscoverySettings)
    policy: Policy = setting("How to choose among the healthy workers of a role", "cache_aware")
    prefill_policy: Policy | None = setting("The same for prefill workers alone (default: --policy)", None)
    decode_policy: Policy | None = setting("The same for decode workers alone (default: --policy)", None)
    local_prefill_tokens: int | None = setting(
        "A decode worker that lacks at most this many prompt tokens computes them itself; 0 always splits "
        f"(default: {DEFAULT_LOCAL_PREFILL_TOKENS})",
        None,
        low=0,
    )
    mini_lb: bool = setting(
        "Be a plain HTTP proxy, which can also front SGLang's workers; `cache_aware` is then `power_of_two`",
        False,
    )
    tokenizer_path: str | None = setting("Where the tokenizer is (default: where the workers say)", None)
    health_check_timeout_secs: float = setting(
        "Seconds of silence after which a worker is taken for dead", 5.0, low=1
    )
    retry_max_retries: int = setting(
        "Most tries in a row, the first included, in which a request gets no further", 5, low=1, high=16
    )
    disable_retries: bool = setting("Fail a request whose worker or hand-off fails", False)
    disable_single_role_fallback: bool = setting(
        "Let no worker serve whole requests because the other role is gone or out of reach", False
    )
    unsplit: bool = setting("Set by `up`: each of `decode` is a `serve` worker", False, has_flag=False)
    frozen_after_s: float = setting("Set by `up`: when it replaces a silent worker", 0.0, has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mini_lb and self.first_token_timeout_secs:
            raise SetupError("--mini-lb sees no tokens, so give --first-token-timeout-secs to the workers")
        if self.mini_lb and self.telemetry.metrics_prefix != SGLANG_PREFIX:
            raise SetupError("--mini-lb has no metrics of SGLang's, so give --metrics-prefix to the workers")
        if self.mini_lb and self.local_prefill_tokens:
            raise SetupError("--mini-lb sees no tokens, so it cannot honour --local-prefill-tokens")
        if self.local_prefill_tokens is None:
            tokens = 0 if self.mini_lb else DEFAULT_LOCAL_PREFILL_TOKENS
            object.__setattr__(self, "local_prefill_tokens", tokens)

    @property
    def tries(self) -> int:
        return 1 if self.disable_retries else self.retry_max_retries
