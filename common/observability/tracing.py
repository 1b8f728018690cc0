"""Exports OpenTelemetry traces of requests.

The server that receives a request over HTTP exports all of its spans, on its own clock. Engines only report
durations (`StageSpan`). This module is imported only if tracing is on, because its libraries are an optional
extra.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Sampler
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ... import __version__
from ..errors import SetupError
from .request_timing import StageSpan, TraceMark

_LAST_EXPORT_S = 1.0  # the longest that a dead collector may delay shutdown
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_W3C = TraceContextTextMapPropagator()

Attributes = Mapping[str, str | int | float | list[str]]


class Span:
    """An OpenTelemetry span that has started."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def mark(self) -> TraceMark | None:
        """Returns the context for child work that starts now, or None if the trace is not sampled."""
        if not (context := self._span.get_span_context()).trace_flags.sampled:
            return None
        return TraceMark(context.trace_id.to_bytes(16), context.span_id.to_bytes(8), time.time_ns())

    def headers(self) -> dict[str, str]:
        """Returns the W3C headers that make an outgoing HTTP call a child of this span."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span, Context()))
        return headers

    def end(self, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes(attributes)
        if error is not None:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end()


class Tracer:
    """Creates spans and exports them over OTLP.

    No call waits for the collector: a thread exports from a bounded queue, which drops spans when it is full.
    The tracer sets no global provider, because FastAPI would then trace every route and every write.
    """

    def __init__(self, collector: str | None, role: str) -> None:
        try:
            self._processor = BatchSpanProcessor(_exporter(collector))
        except (ValueError, OSError) as error:
            raise SetupError(f"an OTEL_ variable is wrong: {error}") from None
        resource = Resource.create()
        is_named = not str(resource.attributes["service.name"]).startswith("unknown_service")
        self._name = str(resource.attributes["service.name"]) if is_named else "twostroke"
        self._resource = resource.merge(Resource({"service.version": __version__}))
        self._request_tracer = self._tracer_for(role, None)
        self._child_tracer = self._tracer_for(role, ALWAYS_ON)  # a mark exists only in a sampled trace
        self._tracer_by_role = {role: self._child_tracer}

    def begin_request(self, name: str, headers: Mapping[str, str]) -> Span:
        """Starts an HTTP request's span, as a child of the caller's `traceparent` if that is valid."""
        parent = _W3C.extract(headers, Context())
        return Span(self._request_tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def begin_at(self, name: str, mark: TraceMark) -> Span:
        """Starts a child span of the mark, dated to when the mark was made."""
        return Span(self._child_tracer.start_span(name, _context_of(mark), start_time=mark.sent_ns))

    def begin_now(self, name: str, mark: TraceMark) -> Span:
        """Starts a child span of the mark at the current time."""
        return Span(self._child_tracer.start_span(name, _context_of(mark)))

    def add_stages(self, role: str, worker: str, spans: Iterable[StageSpan]) -> None:
        """Exports an engine's stage spans. It assumes that a request reached the engine when it was sent."""
        if role not in self._tracer_by_role:
            self._tracer_by_role[role] = self._tracer_for(role, ALWAYS_ON)
        start_span, attributes = self._tracer_by_role[role].start_span, {"twostroke.worker": worker}
        for each in spans:
            start_ns = each.mark.sent_ns + round(each.start_s * 1e9)
            span = start_span(each.stage, _context_of(each.mark), attributes=attributes, start_time=start_ns)
            span.end(start_ns + round(each.length_s * 1e9))

    async def close(self) -> None:
        """Exports the remaining spans, and waits at most `_LAST_EXPORT_S` for that."""
        thread = threading.Thread(target=self._processor.shutdown, daemon=True)
        thread.start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_EXPORT_S):
                while thread.is_alive():
                    await asyncio.sleep(0.01)

    def _tracer_for(self, role: str, sampler: Sampler | None) -> trace.Tracer:
        """Returns a tracer whose service name has the role. `OTEL_TRACES_SAMPLER` is the default."""
        resource = self._resource.merge(Resource({"service.name": f"{self._name}-{role}"}))
        provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("twostroke", __version__)


def _context_of(mark: TraceMark) -> Context:
    trace_id, span_id = int.from_bytes(mark.trace_id), int.from_bytes(mark.parent_id)
    parent = trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _exporter(collector: str | None) -> SpanExporter:
    """Returns the gRPC exporter, or the HTTP one if the URL has a path or an OTEL_ variable asks for it."""
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"the protocol must be grpc or http/protobuf, not {protocol!r}")
    has_path = bool(collector and urlsplit(collector).path.strip("/"))
    if protocol == "grpc" and not has_path:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(collector and collector.rstrip("/"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(
        collector if has_path or not collector else f"{collector.rstrip('/')}/v1/traces"
    )
