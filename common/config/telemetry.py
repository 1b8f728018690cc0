"""The settings of a server's metrics, log and traces."""

import importlib.metadata
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from ..errors import SetupError
from .base import Settings, setting

SGLANG_PREFIX = "sglang:"

_PREFIX = re.compile(r"[a-zA-Z_][a-zA-Z0-9_:]{0,62}[_:]")
_TRACING_PACKAGES = (
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-grpc",
    "opentelemetry-exporter-otlp-proto-http",
)


@dataclass(frozen=True, kw_only=True)
class TelemetrySettings(Settings):
    log_format: Literal["text", "json"] = setting("`json` writes each log line as one object", "text")
    log_requests: bool = setting(
        "Log each request's id, status, token counts and times, at any --log-level; never its text", False
    )
    metrics_prefix: str = setting(
        "What the metrics under SGLang's names start with; the `twostroke_` ones stay", SGLANG_PREFIX
    )
    enable_trace: bool = setting(
        "Send an OpenTelemetry trace of each request to this HTTP port; needs the extra `otel`", False
    )
    otlp_traces_endpoint: str | None = setting(
        "Send traces there: `HOST:PORT` for gRPC, or a URL with a path for HTTP "
        "(default: `$OTEL_EXPORTER_OTLP_ENDPOINT`, else localhost:4317)",
        None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _PREFIX.fullmatch(self.metrics_prefix):
            raise SetupError(
                "--metrics-prefix must be a name of letters, digits, `_` and `:` that ends in one of the "
                f"last two, such as `sglang_`, not {self.metrics_prefix[:80]!r}"
            )
        if self.collector is not None and not _is_collector(self.collector):
            raise SetupError(
                "--otlp-traces-endpoint needs HOST:PORT, or a URL such as http://collector:4318/v1/traces; "
                "credentials go in OTEL_EXPORTER_OTLP_HEADERS"
            )
        try:
            for package in _TRACING_PACKAGES if self.traces else ():
                importlib.metadata.distribution(package)
        except importlib.metadata.PackageNotFoundError:
            raise SetupError(f"traces need {package}; in a clone, run `pip install '.[otel]'`") from None

    @property
    def traces(self) -> bool:
        return self.enable_trace or self.otlp_traces_endpoint is not None

    @property
    def collector(self) -> str | None:
        """As a URL. One without a scheme has no TLS, as in SGLang."""
        endpoint = self.otlp_traces_endpoint
        return endpoint if endpoint is None or "://" in endpoint else f"http://{endpoint}"


def _is_collector(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_reachable = bool(url.hostname and url.port != 0 and not url.hostname.isdigit())
    except ValueError:
        return False
    return is_reachable and url.scheme in ("http", "https") and not ("@" in url.netloc or url.query)
