"""What a server records of each request: its metrics, a line in the log, and a trace. Never its text."""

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
    """Of one request that was answered in full."""

    ended_at: float
    first_token_s: float
    token_gap_s: float | None
    whole_s: float


class RequestLog:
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

    def note(self, message: str, fields: Fields) -> None:
        if self.logs_requests:
            log.info(message, extra={"fields": fields})

    def take_spans(self, role: str, worker: str, spans: list[StageSpan]) -> None:
        if self.tracer:
            self.tracer.add_stages(role, worker, spans)

    async def close(self) -> None:
        if self.tracer:
            await self.tracer.close()


class Entry:
    """One request, from its arrival. `end` is called once."""

    def __init__(self, journal: RequestLog, method: str, route: str, headers: Mapping[str, str]) -> None:
        self.arrived_at = time.monotonic()
        self.span: Span | None = None
        self._journal, self._method, self._route = journal, method, route
        self._job: ApiRequest | None = None
        self._metrics = [journal.metrics]  # and its model's, once that is known
        journal.open_requests += 1
        if journal.tracer:
            self.span = journal.tracer.begin_request(f"{method} {route}", headers)
        self._mark = self.span and self.span.mark()

    def note_job(self, job: ApiRequest) -> None:
        self._job = job
        self._metrics.append(self._journal.metrics.of_model(job.model.name))
        self._journal.metrics.tokenize_s.observe(time.monotonic() - self.arrived_at)
        if self._mark and self._journal.tracer:
            self._journal.tracer.begin_at("tokenize", self._mark).end({})

    def submit_for(self, prompt: Prompt, batch_age_s: float | None) -> Submit:
        """To be sent at once."""
        trace = self.span and self.span.mark()
        return replace(prompt.submit, rid=prompt.rid, trace=trace, batch_age_s=batch_age_s)

    def end(self, status: int, cause: object = None, answers: Sequence[SampleOutput] = ()) -> None:
        journal = self._journal
        journal.open_requests -= 1
        journal.statuses[status] += 1
        first_token_s = min((each.first_token_s for each in answers if each.first_token_s), default=None)
        for metrics in self._metrics:
            metrics.requests.labels(self._route, status).inc()
            if first_token_s:
                metrics.first_token_s.observe(first_token_s)
        if answers and all(answer.finish for answer in answers):
            self._note_latencies(answers, first_token_s)
        if not (self.span or journal.logs_requests):
            return
        # The cause of a refusal may quote the request.
        error = str(cause or f"status {status}") if status >= 500 else None
        figures = self._figures(answers, first_token_s)
        fields: Fields = {"route": self._route, "status": status}
        fields |= figures | {"duration_s": round(time.monotonic() - self.arrived_at, 6)}
        if error:
            fields["error"] = error
        if self.span:
            fields["trace_id"] = self.span.trace_id
            attributes: Fields = {f"twostroke.{name}": value for name, value in figures.items()}
            attributes["http.request.method"], attributes["http.route"] = self._method, self._route
            self.span.end(attributes | {"http.response.status_code": status}, error)
        journal.note("request ended", fields)

    def _note_latencies(self, answers: Sequence[SampleOutput], first_token_s: float | None) -> None:
        whole_s, gap_s = max(each.latency_s for each in answers), None
        for metrics in self._metrics:
            metrics.latency_s.observe(whole_s)
            for answer in answers:
                if (gaps := len(answer.tokens) - 1) > 0:
                    metrics.token_gap_s.observe(gap_s := (answer.latency_s - answer.first_token_s) / gaps)
        if first_token_s:
            self._journal.recent.append(Latencies(time.monotonic(), first_token_s, gap_s, whole_s))

    def _figures(self, answers: Sequence[SampleOutput], first_token_s: float | None) -> Fields:
        if (job := self._job) is None:
            return {}
        rids = list(dict.fromkeys(prompt.rid for prompt in job.prompts))
        figures: Fields = {"request_id": rids[0] if len(rids) == 1 else job.id}
        if len(rids) > 1:
            figures["prompt_ids"] = rids
        figures["prompt_tokens"] = sum(len(prompt.tokens) for prompt in job.prompts)
        figures["cached_tokens"] = sum(each.reading.cached_tokens for each in answers if each.sample == 0)
        figures["output_tokens"] = sum(len(each.tokens) for each in answers)
        if first_token_s:
            figures["first_token_s"] = round(first_token_s, 6)
        return figures
