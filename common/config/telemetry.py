"""The settings of a server's logs, metrics and traces."""

import importlib.metadata
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from ..errors import SetupError
from .base import Group, Settings

SGLANG_PREFIX = "sglang:"

_PREFIX = re.compile(r"[a-zA-Z_][a-zA-Z0-9_:]{0,62}[_:]")
_TRACING_PACKAGES = (
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-grpc",
    "opentelemetry-exporter-otlp-proto-http",
)


@dataclass(frozen=True, kw_only=True)
class TelemetrySettings(Settings):
    """The observability flags. Tracing without its packages fails here, before anything starts."""

    log_format: Literal["text", "json"] = Group.OBSERVABILITY.setting(
        "The log format; `json` writes one object on each line", "text"
    )
    log_requests: bool = Group.OBSERVABILITY.setting(
        "Log each request's id, status, token counts and latencies (not its text) at any --log-level", False
    )
    metrics_prefix: str = Group.OBSERVABILITY.setting(
        "The prefix of the SGLang-compatible metrics; `twostroke_` metrics are unaffected", SGLANG_PREFIX
    )
    enable_trace: bool = Group.OBSERVABILITY.setting(
        "Export an OpenTelemetry trace of each request to this HTTP port; needs the `otel` extra", False
    )
    otlp_traces_endpoint: str | None = Group.OBSERVABILITY.setting(
        "Export traces to this collector: `HOST:PORT` for gRPC, or a URL with a path for HTTP (default: "
        "`$OTEL_EXPORTER_OTLP_ENDPOINT`, else localhost:4317)",
        None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _PREFIX.fullmatch(self.metrics_prefix):
            raise SetupError(
                "--metrics-prefix must be a name of letters, digits, `_` and `:` that ends in one of the "
                f"last two, such as `sglang_`, not {self.metrics_prefix[:80]!r}"
            )
        if self.collector is not None and not _is_valid_collector_url(self.collector):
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
        """Whether tracing is enabled. Naming an endpoint enables it."""
        return self.enable_trace or self.otlp_traces_endpoint is not None

    @property
    def collector(self) -> str | None:
        """The OTLP endpoint as a URL. An endpoint without a scheme uses no TLS, as in SGLang."""
        endpoint = self.otlp_traces_endpoint
        return endpoint if endpoint is None or "://" in endpoint else f"http://{endpoint}"


def _is_valid_collector_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = bool(url.hostname and url.port != 0 and not url.hostname.isdigit())
    except ValueError:
        return False
    return has_address and url.scheme in ("http", "https") and not ("@" in url.netloc or url.query)
