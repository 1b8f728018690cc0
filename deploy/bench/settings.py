"""The settings of `twostroke bench`."""

from dataclasses import dataclass, field, fields
from typing import Literal, Self
from urllib.parse import urlsplit

from ...common.config.base import Settings, flag_of, setting
from ...common.errors import SetupError

MAX_TOKENS = 2**24
MAX_RUN_REQUESTS = 10**6  # of a sweep, which holds a run's prompts in memory
MIN_RATE = 0.001
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Lengths:
    """Token counts to draw from uniformly, both ends included."""

    shortest: int
    longest: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `N` or `SHORTEST-LONGEST`."""
        ends = text.split("-")
        if len(ends) <= 2 and all(end.isascii() and end.isdigit() for end in ends):
            shortest, longest = int(ends[0]), int(ends[-1])
            if 1 <= shortest <= longest <= MAX_TOKENS:
                return cls(shortest, longest)
        raise ValueError(f"{text!r} is neither a length from 1 to {MAX_TOKENS} nor a range such as 100-1024")

    def __str__(self) -> str:
        return str(self.shortest) if self.shortest == self.longest else f"{self.shortest}-{self.longest}"


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    sweep: bool = setting("Find goodput: the highest rate at which 90% of the requests are good", False)
    servers: tuple[str, ...] = setting("With --sweep: servers to compare, as `NAME=URL` (default: --url)", ())
    rates: tuple[float, ...] = setting(
        "With --sweep: the rates to run (default: a search that starts at --rate, or at 1)", ()
    )
    gap_limits_ms: tuple[float, ...] = setting(
        "With --sweep: several limits in place of --gap-limit-ms, which share the runs", ()
    )
    duration_s: float = setting(
        "With --sweep: seconds of arrivals at each rate, or as long as --num-requests take", 20.0, low=0
    )
    plot: str | None = setting(
        "With --sweep: a PNG, SVG or PDF file for a plot; needs the `plot` extra", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for declared in fields(self):
            if not self.sweep and getattr(self, declared.name) != declared.default:
                raise SetupError(f"{flag_of(declared.name)} needs --sweep")
        for flag, values, low in (
            ("--rates", self.rates, MIN_RATE),
            ("--gap-limits-ms", self.gap_limits_ms, 0),
        ):
            if values and min(values) < low:
                raise SetupError(f"{flag} must be at least {low}, not {min(values)}")
        for name, equals, url in (each.partition("=") for each in self.servers):
            if not (equals and name.strip() and name.isprintable()) or is_http_url(name):
                raise SetupError(f"--servers takes NAME=URL, such as a=http://127.0.0.1:8000, not {name!r}")
            _check_url(f"--servers {name}", url)
        if len({each.partition("=")[0] for each in self.servers}) < len(self.servers):
            raise SetupError("--servers needs a different name for each")
        check_plot_name(self.plot)


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    url: str = setting("The server, with or without `/v1`", "http://127.0.0.1:8000", aliases=("--base-url",))
    model: str | None = setting("The model to ask for (default: the first in `/v1/models`)", None)
    api_key: str | None = setting("Sent as a bearer token", None, secret_in="TWOSTROKE_BENCH_API_KEY")
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust at an https URL (default: the system's)", None
    )
    endpoint: Literal["completions", "chat"] = setting("Which route to stream from", "completions")
    prompt_format: Literal["ids", "text"] | None = setting(
        "Token ids have an exact length; text is one common word a token (default: ids, but text for chat)",
        None,
    )
    vocab_size: int = setting("Token ids are drawn below this", 256, low=2, high=2**31)
    num_requests: int = setting("How many requests to measure", 32, aliases=("--num-prompts",), low=1)
    warmup_requests: int = setting("Requests sent first, one at a time, and not measured", 1, low=0)
    rate: float | None = setting(
        "Requests a second, arriving at random whatever the server does", None, low=MIN_RATE
    )
    concurrency: int | None = setting("Requests kept in flight (default: 1, without --rate)", None, low=1)
    input_len: Lengths = setting("Prompt tokens, or a range", Lengths(128, 128))
    output_len: Lengths = setting("Answer tokens, or a range", Lengths(64, 64))
    disable_ignore_eos: bool = setting(
        "Leave out `ignore_eos`, for servers that refuse it; answers may then end early", False
    )
    seed: int = setting("Decides prompts, lengths and arrival times", 0, low=0)
    first_token_limit_ms: float = setting("A good request's first token takes at most this", 1000.0, low=0)
    gap_limit_ms: float = setting("The 99th percentile of a good request's gaps is at most this", 25.0, low=0)
    timeout_s: float = setting("Seconds of silence after which a request has failed", 300.0, low=0.001)
    json: str | None = setting("A file for the result as JSON; `-` prints it instead of the table", None)
    sweep_options: SweepSettings = field(default_factory=SweepSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_url("--url", self.url)
        if self.rate is not None and self.concurrency is not None:
            raise SetupError("give --rate or --concurrency, not both")
        if self.endpoint == "chat" and self.prompt_format == "ids":
            raise SetupError("--endpoint chat takes no token ids; use --prompt-format text")
        if self.sweep_options.sweep:
            self._check_for_sweep()

    def _check_for_sweep(self) -> None:
        sweep = self.sweep_options
        rivals = {
            "--sweep or --concurrency": self.concurrency,
            "--servers or --url": sweep.servers and self.url != BenchSettings.url,
            "--rates or --rate": sweep.rates and self.rate,
            "--gap-limits-ms or --gap-limit-ms": sweep.gap_limits_ms
            and self.gap_limit_ms != BenchSettings.gap_limit_ms,
        }
        for flags, are_both_given in rivals.items():
            if are_both_given:
                raise SetupError(f"give {flags}, not both")
        if max(self.num_requests, max(sweep.rates or [self.rate or 1]) * sweep.duration_s) > MAX_RUN_REQUESTS:
            raise SetupError(
                f"a run of a sweep has at most {MAX_RUN_REQUESTS:,} requests; "
                "lower the rate, --duration-s or --num-requests"
            )

    @property
    def api_url(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + "/v1"

    @property
    def sends_text(self) -> bool:
        return self.endpoint == "chat" or self.prompt_format == "text"


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_url(flag: str, url: str) -> None:
    if not is_http_url(url):
        raise SetupError(f"{flag} needs an address such as http://127.0.0.1:8000, not {url!r}")
    if url.rstrip("/").endswith(("/completions", "/models", "/generate")):
        raise SetupError(f"{flag} ends at /v1 or before it, unlike {url!r}; --endpoint picks the route")


def check_plot_name(name: str | None) -> None:
    if name and not name.lower().endswith(PLOT_SUFFIXES):
        raise SetupError(f"--plot needs a name that ends in {', '.join(PLOT_SUFFIXES)}, not {name!r}")
