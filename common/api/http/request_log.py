"""Records each HTTP request in the metrics, the log and the traces. A request's text is never recorded.

A server has one `RequestLog`, and creates one `RequestRecord` for each generation or embedding request.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...config.telemetry import TelemetrySettings
from ...observability.metrics import ApiMetrics
from ...observability.request_timing import StageSpan
from ...protocol.engine import Submit
from ..inputs.prompt import Prompt
from ..inputs.request import ApiRequest
from ..text.output_processor import SampleOutput

if TYPE_CHECKING:
    from ...observability.tracing import Span, Tracer

_RECENT_REQUESTS = 2048

log = logging.getLogger(__name__)

Fields = dict[str, str | int | float | list[str]]


class Latencies(NamedTuple):
    """The latencies of one completed request, for the status page. `itl_s` is its last output's mean ITL."""

    ended_at: float
    ttft_s: float
    itl_s: float | None
    latency_s: float


class RequestLog:
    """A server's request metrics, its tracer, and the latencies of its most recent requests."""

    def __init__(self, settings: TelemetrySettings, role: str) -> None:
        self.metrics = ApiMetrics(settings.metrics_prefix)
        self.logs_requests = settings.log_requests
        self.statuses: Counter[int] = Counter()
        self.open_requests = 0
        self.recent: deque[Latencies] = deque(maxlen=_RECENT_REQUESTS)
        self.tracer: Tracer | None = None
        self.metrics.in_flight.set_function(lambda: self.open_requests)
        if settings.log_requests:
            log.setLevel(logging.INFO)
        if settings.traces:
            from ...observability import tracing

            self.tracer = tracing.Tracer(settings.collector, role)

    def info(self, message: str, fields: Fields) -> None:
        """Logs a line with structured fields, if `--log-requests` is set."""
        if self.logs_requests:
            log.info(message, extra={"fields": fields})

    def on_spans(self, role: str, worker: str, spans: list[StageSpan]) -> None:
        """Adds the spans that an engine has reported to their requests' traces."""
        if self.tracer:
            self.tracer.add_stages(role, worker, spans)

    async def close(self) -> None:
        if self.tracer:
            await self.tracer.close()


class RequestRecord:
    """Measures one request from its arrival. The caller must call `end` exactly once."""

    def __init__(
        self, request_log: RequestLog, method: str, route: str, headers: Mapping[str, str], x_request_id: str
    ) -> None:
        self.arrived_at = time.monotonic()
        self.span: Span | None = None
        self._request_log, self._method, self._route = request_log, method, route
        self._x_request_id = x_request_id
        self._request: ApiRequest | None = None
        self._metrics = [request_log.metrics]  # the model's own metrics join these once it is known
        request_log.open_requests += 1
        if request_log.tracer:
            self.span = request_log.tracer.begin_request(f"{method} {route}", headers)
        self._mark = self.span and self.span.mark()

    def on_tokenized(self, request: ApiRequest) -> None:
        self._request = request
        self._metrics.append(self._request_log.metrics.for_model(request.model.name))
        self._request_log.metrics.tokenize_s.observe(time.monotonic() - self.arrived_at)
        if self._mark and self._request_log.tracer:
            self._request_log.tracer.begin_at("tokenize", self._mark).end({})

    def submit_for(self, prompt: Prompt, batch_age_s: float | None) -> Submit:
        """Returns the prompt's `Submit`. Its trace context has the current time, so send it at once."""
        trace = self.span and self.span.mark()
        return replace(prompt.submit, rid=prompt.rid, trace=trace, batch_age_s=batch_age_s)

    def end(self, status: int, cause: object = None, outputs: Sequence[SampleOutput] = ()) -> None:
        request_log = self._request_log
        request_log.open_requests -= 1
        request_log.statuses[status] += 1
        first_token_s = min((each.first_token_s for each in outputs if each.first_token_s), default=None)
        for metrics in self._metrics:
            metrics.requests.labels(self._route, status).inc()
            if first_token_s:
                metrics.ttft_s.observe(first_token_s)
        if outputs and all(output.finish for output in outputs):
            self._record_latencies(outputs, first_token_s)
        if not (self.span or request_log.logs_requests):
            return
        # The message of a 4xx error may quote the request, so only a 5xx error is recorded.
        error = str(cause or f"status {status}") if status >= 500 else None
        summary = self._summary(outputs, first_token_s)
        fields: Fields = {"route": self._route, "status": status, "x_request_id": self._x_request_id}
        fields |= summary | {"duration_s": round(time.monotonic() - self.arrived_at, 6)}
        if error:
            fields["error"] = error
        if self.span:
            fields["trace_id"] = self.span.trace_id
            attributes: Fields = {f"twostroke.{name}": value for name, value in summary.items()}
            attributes["http.request.method"], attributes["http.route"] = self._method, self._route
            self.span.end(attributes | {"http.response.status_code": status}, error)
        request_log.info("request ended", fields)

    def _record_latencies(self, outputs: Sequence[SampleOutput], first_token_s: float | None) -> None:
        latency_s, itl_s = max(each.latency_s for each in outputs), None
        for metrics in self._metrics:
            metrics.latency_s.observe(latency_s)
            for output in outputs:
                if (num_intervals := len(output.tokens) - 1) > 0:
                    itl_s = (output.latency_s - output.first_token_s) / num_intervals
                    metrics.tpot_s.observe(itl_s)
        if first_token_s:
            self._request_log.recent.append(Latencies(time.monotonic(), first_token_s, itl_s, latency_s))

    def _summary(self, outputs: Sequence[SampleOutput], first_token_s: float | None) -> Fields:
        """Returns the ids, token counts and TTFT that the log line and the trace span share."""
        if (request := self._request) is None:
            return {}
        rids = list(dict.fromkeys(prompt.rid for prompt in request.prompts))
        summary: Fields = {"request_id": rids[0] if len(rids) == 1 else request.id}
        if len(rids) > 1:
            summary["prompt_ids"] = rids
        summary["prompt_tokens"] = sum(len(prompt.tokens) for prompt in request.prompts)
        summary["cached_tokens"] = sum(
            each.prompt_output.cached_tokens for each in outputs if each.sample == 0
        )
        summary["output_tokens"] = sum(len(each.tokens) for each in outputs)
        if first_token_s:
            summary["first_token_s"] = round(first_token_s, 6)
        return summary
