"""The flags of `twostroke plan`."""

from dataclasses import dataclass
from typing import Any, Literal

from ...common.config.base import ClientSettings, Group, flag_of
from ...common.config.engine import MAX_RANKS, EngineSettings, Quantization
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError
from ..bench.settings import BenchSettings, Lengths, check_plot_name, is_http_url
from .sizing import MAX_DEVICES

# These settings describe workers with DP attention, and mean nothing without it.
_DP_ATTENTION_NAMES = (
    *("model_path", "quantization", "tp_size", "ep_size", "moe_a2a_backend"),
    *("interconnect_gbps", "collective_latency_us"),
)


@dataclass(frozen=True, kw_only=True)
class PlanSettings(ClientSettings):
    profile: str = Group.MODEL.setting(
        "The JSON profile that holds a worker's step times; --measure writes it"
    )
    measure: str | None = Group.MODEL.setting(
        "Write the profile by measuring this URL: an idle `serve` worker, or a router with one pair", None
    )
    api_key: str | None = Group.SECURITY.setting(
        "The API key of the server at --measure", None, secret_in=API_KEY_VARIABLE
    )
    rate: float | None = Group.WORKLOAD.setting(
        "Requests per second, with Poisson arrivals", None, low=0.001, high=1e6
    )
    input_len: Lengths | None = Group.WORKLOAD.setting(
        "With --rate: the prompt length in tokens, or a range", None
    )
    output_len: Lengths | None = Group.WORKLOAD.setting(
        "With --rate: the output length in tokens, or a range", None
    )
    trace: str | None = Group.WORKLOAD.setting(
        "A JSON lines or CSV file of requests to plan for, instead of --rate", None
    )
    compare_devices: tuple[int, ...] = Group.WORKLOAD.setting(
        "Instead of --rate: find the goodput of this many devices, disaggregated and as unsplit replicas", ()
    )
    traffic: Literal["chat", "agent"] | None = Group.WORKLOAD.setting(
        "With --compare-devices: the only kind of traffic to simulate (default: both)", None
    )
    attn_dp_size: int = Group.PARALLELISM.setting(
        "Plan for workers with this many attention ranks, each on a device like the measured worker's",
        1,
        low=1,
        high=MAX_RANKS,
    )
    model_path: str | None = Group.MODEL.setting(
        "With --attn-dp-size: the measured MoE model, of which no weights are read",
        None,
        aliases=("--model",),
    )
    quantization: Quantization | None = Group.MODEL.setting(
        "With --attn-dp-size: the measured worker's --quantization", None
    )
    tp_size: int | None = Group.PARALLELISM.setting(
        "A worker's GPUs: --attn-dp-size times the measured worker's (default: --attn-dp-size)", None, low=1
    )
    ep_size: int = Group.PARALLELISM.setting("With --attn-dp-size: the workers' --ep-size", 1, low=1)
    moe_a2a_backend: Literal["none", "torch"] = Group.PARALLELISM.setting(
        "With --attn-dp-size: the workers' --moe-a2a-backend", "none"
    )
    interconnect_gbps: float = Group.PARALLELISM.setting(
        "With --attn-dp-size: the assumed bandwidth from one GPU to the others, in Gbit/s", 400.0, low=0.1
    )
    collective_latency_us: float = Group.PARALLELISM.setting(
        "With --attn-dp-size: the assumed latency of a dispatch or a combine, in microseconds",
        20.0,
        low=0,
        high=1e6,
    )
    first_token_limit_ms: float = Group.SLO.setting(
        "The SLO for TTFT, in milliseconds", BenchSettings.first_token_limit_ms, low=0.001
    )
    gap_limit_ms: float = Group.SLO.setting(
        "The SLO for each request's p99 ITL, in milliseconds", BenchSettings.gap_limit_ms, low=0.001
    )
    link_gbps: float | None = Group.DISAGGREGATION.setting(
        "A prefill worker's KV transfer bandwidth in Gbit/s (default: only the profile's overhead counts)",
        None,
        low=0.1,
    )
    plot: str | None = Group.OUTPUT.setting(
        "Plot the result to this PNG, SVG or PDF file; needs the `plot` extra", None
    )
    json: str | None = Group.OUTPUT.setting(
        "Write the result to this JSON file; `-` prints it instead of the table", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.measure and not is_http_url(self.measure):
            raise SetupError(
                f"--measure needs an address such as http://127.0.0.1:8000, not {self.measure!r}"
            )
        if self.ssl_ca_certs and not self.measure:
            raise SetupError("--ssl-ca-certs needs --measure")
        drawn = self.rate, self.input_len, self.output_len
        if self.trace and any(drawn):
            raise SetupError(
                "--trace has its own times and lengths; leave out --rate, --input-len and --output-len"
            )
        if any(drawn) and not all(drawn):
            raise SetupError("--rate, --input-len and --output-len must be given together")
        self._check_dp_attention()
        self._check_comparison()
        limits = self.first_token_limit_ms, self.gap_limit_ms
        has_limits = limits != (PlanSettings.first_token_limit_ms, PlanSettings.gap_limit_ms)
        if not self.has_workload and (
            not self.measure
            or has_limits
            or self.link_gbps
            or self.plot
            or self.json
            or self.attn_dp_size > 1
        ):
            raise SetupError(
                "give a workload: --rate with --input-len and --output-len, or --trace, or --compare-devices"
            )
        check_plot_name(self.plot)

    @property
    def has_workload(self) -> bool:
        return bool(self.rate or self.trace or self.compare_devices)

    @property
    def engine_flags(self) -> dict[str, Any]:
        """The fields of `EngineSettings` that describe a worker with DP attention."""
        tp_size = self.tp_size or self.attn_dp_size
        ep_size = self.ep_size if self.moe_a2a_backend == "none" else tp_size
        sizes = {"tp_size": tp_size, "attn_dp_size": self.attn_dp_size, "ep_size": ep_size}
        return {"model_path": self.model_path, "quantization": self.quantization, **sizes}

    def _check_dp_attention(self) -> None:
        if self.attn_dp_size == 1:
            if name := next((each for each in self.non_default_names() if each in _DP_ATTENTION_NAMES), None):
                raise SetupError(
                    f"{flag_of(name)} needs --attn-dp-size; without DP attention, measure a worker that has "
                    "the flags you want"
                )
        elif not self.model_path:
            raise SetupError("--attn-dp-size needs --model-path, for the size of the model's experts")
        elif self.ep_size not in (1, EngineSettings(**self.engine_flags).ep_size):
            raise SetupError(f"--moe-a2a-backend sets the EP size itself; leave --ep-size {self.ep_size} out")

    def _check_comparison(self) -> None:
        if self.traffic and not self.compare_devices:
            raise SetupError("--traffic needs --compare-devices")
        if self.compare_devices and (self.rate or self.trace or self.plot):
            raise SetupError(
                "--compare-devices has its own traffic and no plot; leave out --rate, --trace and --plot"
            )
        size = self.attn_dp_size
        for devices in self.compare_devices:
            if devices % size or not 2 * size <= devices <= MAX_DEVICES:
                raise SetupError(
                    f"--compare-devices {devices} must be from {2 * size} to {MAX_DEVICES}, and divide into "
                    f"workers of {size} device(s)"
                )
