"""The settings of `twostroke plan`."""

from dataclasses import dataclass

from ...common.config.base import Settings, setting
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError
from ..bench.settings import BenchSettings, Lengths, check_plot_name, is_http_url


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    profile: str = setting("The JSON file with a worker's step times")
    measure: str | None = setting(
        "First write the profile, from the URL of an idle `serve` worker or a router with one pair", None
    )
    api_key: str | None = setting("Sent there as a bearer token", None, secret_in=API_KEY_VARIABLE)
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust there, at an https URL (default: the system's)", None
    )
    rate: float | None = setting("Requests a second, arriving at random", None, low=0.001, high=1e6)
    input_len: Lengths | None = setting("With --rate: prompt tokens, or a range", None)
    output_len: Lengths | None = setting("With --rate: answer tokens, or a range", None)
    trace: str | None = setting("In place of those: a file of requests, as JSON lines or CSV", None)
    first_token_limit_ms: float = setting(
        "A good request's first token takes at most this", BenchSettings.first_token_limit_ms, low=0.001
    )
    gap_limit_ms: float = setting(
        "The 99th percentile of a good request's gaps is at most this", BenchSettings.gap_limit_ms, low=0.001
    )
    link_gbps: float | None = setting(
        "Gigabits a second at which a prefill worker sends pages (default: no time beyond the profile's)",
        None,
        low=0.1,
    )
    plot: str | None = setting("A PNG, SVG or PDF file for a plot; needs the `plot` extra", None)
    json: str | None = setting("A file for the result as JSON; `-` prints it instead of the table", None)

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
            raise SetupError("--rate, --input-len and --output-len go together")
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
