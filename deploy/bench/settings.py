"""The settings of `twostroke bench`."""

from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import urlsplit

from ...common.errors import SetupError
from ...common.setting import Settings, setting

MAX_TOKENS = 2**24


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
class BenchSettings(Settings):
    url: str = setting("The server, with or without `/v1`", "http://127.0.0.1:8000", aliases=("--base-url",))
    model: str | None = setting("The model to ask for (default: the first in `/v1/models`)", None)
    api_key: str | None = setting("Sent as a bearer token", None, secret_in="TWOSTROKE_BENCH_API_KEY")
    endpoint: Literal["completions", "chat"] = setting("Which route to stream from", "completions")
    prompt_format: Literal["ids", "text"] | None = setting(
        "Token ids have an exact length; text is one common word a token (default: ids, but text for chat)",
        None,
    )
    vocab_size: int = setting("Token ids are drawn below this", 256, low=2, high=2**31)
    num_requests: int = setting("How many requests to measure", 32, aliases=("--num-prompts",), low=1)
    warmup_requests: int = setting("Requests sent first, one at a time, and not measured", 1, low=0)
    rate: float | None = setting(
        "Requests a second, arriving at random whatever the server does", None, low=0.001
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_http_url(self.url):
            raise SetupError(f"--url needs an address such as http://127.0.0.1:8000, not {self.url!r}")
        if self.url.rstrip("/").endswith(("/completions", "/models", "/generate")):
            raise SetupError(
                f"--url ends at /v1 or before it, unlike {self.url!r}; --endpoint picks the route"
            )
        if self.rate is not None and self.concurrency is not None:
            raise SetupError("give --rate or --concurrency, not both")
        if self.endpoint == "chat" and self.prompt_format == "ids":
            raise SetupError("--endpoint chat takes no token ids; use --prompt-format text")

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
