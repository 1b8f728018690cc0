"""The settings of `twostroke bench`."""

from dataclasses import dataclass, field
from typing import Literal, Self
from urllib.parse import urlsplit

from ...common.config.base import ClientSettings, Group, Settings, flag_of
from ...common.errors import SetupError

MAX_TOKENS = 2**24
MAX_RUN_REQUESTS = 10**6  # A sweep holds all the prompts of one run in memory.
MAX_IMAGE_SIDE = 8192
MIN_RATE = 0.001
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Lengths:
    """An inclusive range of token counts, from which lengths are drawn uniformly."""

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


@dataclass(frozen=True)
class ImageSize:
    """The size of the images that the benchmark sends, in pixels."""

    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `WIDTHxHEIGHT`, or one number for a square."""
        sides = text.lower().split("x")
        if len(sides) <= 2 and all(
            side.isascii() and side.isdigit() and 1 <= int(side) <= MAX_IMAGE_SIDE for side in sides
        ):
            return cls(int(sides[0]), int(sides[-1]))
        raise ValueError(f"{text!r} is not a size such as 1280x720, with sides from 1 to {MAX_IMAGE_SIDE}")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    """The flags of `bench --sweep`. Each of the others is an error without `--sweep`."""

    sweep: bool = Group.SWEEP.setting(
        "Find the goodput: the highest request rate at which 90% of requests meet both SLOs", False
    )
    servers: tuple[str, ...] = Group.SWEEP.setting(
        "The servers to compare, each as `NAME=URL` (default: --url)", ()
    )
    rates: tuple[float, ...] = Group.SWEEP.setting(
        "The request rates to run (default: a search that starts at --rate, or at 1)", ()
    )
    gap_limits_ms: tuple[float, ...] = Group.SWEEP.setting(
        "Several ITL SLOs instead of --gap-limit-ms; the same runs are judged against each", ()
    )
    duration_s: float = Group.SWEEP.setting(
        "Seconds of arrivals at each rate; a run has at least --num-requests requests", 20.0, low=0
    )
    plot: str | None = Group.SWEEP.setting(
        "Plot the sweep to this PNG, SVG or PDF file; needs the `plot` extra", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.sweep and (names := self.non_default_names()):
            raise SetupError(f"{flag_of(names[0])} needs --sweep")
        if self.rates and min(self.rates) < MIN_RATE:
            raise SetupError(f"--rates must be at least {MIN_RATE}, not {min(self.rates)}")
        if self.gap_limits_ms and min(self.gap_limits_ms) < 0:
            raise SetupError(f"--gap-limits-ms must be at least 0, not {min(self.gap_limits_ms)}")
        for name, equals, url in (each.partition("=") for each in self.servers):
            if not (equals and name.strip() and name.isprintable()) or is_http_url(name):
                raise SetupError(f"--servers takes NAME=URL, such as a=http://127.0.0.1:8000, not {name!r}")
            _check_url(f"--servers {name}", url)
        if len({each.partition("=")[0] for each in self.servers}) < len(self.servers):
            raise SetupError("--servers needs a different name for each server")
        check_plot_name(self.plot)


@dataclass(frozen=True, kw_only=True)
class BenchSettings(ClientSettings):
    """The server, the workload and the SLOs of a benchmark."""

    url: str = Group.API.setting(
        "The server's base URL, with or without `/v1`", "http://127.0.0.1:8000", aliases=("--base-url",)
    )
    model: str | None = Group.API.setting("The model to request (default: the first in `/v1/models`)", None)
    api_key: str | None = Group.SECURITY.setting(
        "The bearer token to send", None, secret_in="TWOSTROKE_BENCH_API_KEY"
    )
    endpoint: Literal["completions", "chat"] = Group.API.setting("The API route to benchmark", "completions")
    prompt_format: Literal["ids", "text"] | None = Group.WORKLOAD.setting(
        "Send token ids, for exact lengths, or one common word per token (default: ids; text for chat)", None
    )
    vocab_size: int = Group.WORKLOAD.setting(
        "Draw prompt token ids below this number", 256, low=2, high=2**31
    )
    num_requests: int = Group.WORKLOAD.setting(
        "The number of requests to measure", 32, aliases=("--num-prompts",), low=1
    )
    warmup_requests: int = Group.WORKLOAD.setting(
        "The number of unmeasured requests to send first, one at a time", 1, low=0
    )
    rate: float | None = Group.WORKLOAD.setting(
        "Send this many requests per second, with Poisson arrivals", None, low=MIN_RATE
    )
    concurrency: int | None = Group.WORKLOAD.setting(
        "Keep this many requests in flight (default: 1, without --rate)", None, low=1
    )
    input_len: Lengths = Group.WORKLOAD.setting("The prompt length in tokens, or a range", Lengths(128, 128))
    output_len: Lengths = Group.WORKLOAD.setting("The output length in tokens, or a range", Lengths(64, 64))
    num_images: int = Group.WORKLOAD.setting(
        "Send this many different JPEG images before each prompt's text; needs --endpoint chat",
        0,
        low=0,
        high=1024,
    )
    image_size: ImageSize = Group.WORKLOAD.setting(
        "Each image's width and height in pixels", ImageSize(1024, 1024)
    )
    disable_ignore_eos: bool = Group.WORKLOAD.setting(
        "Omit `ignore_eos`, for servers that reject it; outputs may then end early", False
    )
    seed: int = Group.WORKLOAD.setting("The seed for prompts, lengths and arrival times", 0, low=0)
    first_token_limit_ms: float = Group.SLO.setting("The SLO for TTFT, in milliseconds", 1000.0, low=0)
    gap_limit_ms: float = Group.SLO.setting(
        "The SLO for each request's p99 ITL, in milliseconds", 25.0, low=0
    )
    timeout_s: float = Group.TIMEOUTS.setting(
        "Fail a request after this many seconds without data", 300.0, low=0.001
    )
    json: str | None = Group.OUTPUT.setting(
        "Write the result to this JSON file; `-` prints it instead of the table", None
    )
    sweep_options: SweepSettings = field(default_factory=SweepSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_url("--url", self.url)
        if self.rate is not None and self.concurrency is not None:
            raise SetupError("give --rate or --concurrency, not both")
        if self.endpoint == "chat" and self.prompt_format == "ids":
            raise SetupError("--endpoint chat takes no token ids; use --prompt-format text")
        if self.num_images and self.endpoint != "chat":
            raise SetupError("--num-images needs --endpoint chat")
        if self.image_size != BenchSettings.image_size and not self.num_images:
            raise SetupError("--image-size needs --num-images")
        if self.sweep_options.sweep:
            self._check_for_sweep()

    def _check_for_sweep(self) -> None:
        sweep = self.sweep_options
        conflicts = {
            "--sweep or --concurrency": self.concurrency,
            "--servers or --url": sweep.servers and self.url != BenchSettings.url,
            "--rates or --rate": sweep.rates and self.rate,
            "--gap-limits-ms or --gap-limit-ms": sweep.gap_limits_ms
            and self.gap_limit_ms != BenchSettings.gap_limit_ms,
        }
        for flags, are_both_given in conflicts.items():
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
    def images(self) -> str | None:
        """The images of each request in words, such as "2 of 1024x768", or None without any."""
        return f"{self.num_images} of {self.image_size}" if self.num_images else None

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
