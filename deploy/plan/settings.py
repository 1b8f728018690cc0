"""The flags of `twostroke plan`."""

from dataclasses import dataclass

from ...common.config.base import ClientSettings, Group
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError
from ..bench.settings import BenchSettings, Lengths, check_plot_name, is_http_url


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
        limits = self.first_token_limit_ms, self.gap_limit_ms
        has_limits = limits != (PlanSettings.first_token_limit_ms, PlanSettings.gap_limit_ms)
        if not self.has_workload and (
            not self.measure or has_limits or self.link_gbps or self.plot or self.json
        ):
            raise SetupError("give a workload: --rate with --input-len and --output-len, or --trace")
        check_plot_name(self.plot)

    @property
    def has_workload(self) -> bool:
        return bool(self.rate or self.trace)
