"""An OTLP/HTTP receiver on loopback that keeps every span and byte, and that a test can make hang."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

from .processes import wait_until


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    """The spans received so far. While `answering` is cleared, export requests hang."""

    def __init__(self):
        self.endpoint = None
        self.spans = []
        self.raw = b""
        self.answering = threading.Event()
        self.answering.set()

    def on_export(self, request):
        self.raw += request.SerializeToString()
        self.spans += [
            SimpleNamespace(
                service=_values(batch.resource.attributes)["service.name"],
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start_ns=span.start_time_unix_nano,
                end_ns=span.end_time_unix_nano,
                attributes=_values(span.attributes),
                error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
            )
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        self.answering.wait()

    def trace(self, trace_id, count):
        """Waits for `count` spans of the trace, and returns them sorted by start time."""

        def arrived():
            spans = [span for span in self.spans if span.trace_id == trace_id]
            return len(spans) >= count and sorted(spans, key=lambda span: span.start_ns)

        return wait_until(arrived, what=f"{count} spans")


@contextlib.contextmanager
def over_http():
    """Serves a new `Collector` for the block, and yields it."""
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if is_right := self.path == "/v1/traces":
                collector.on_export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200 if is_right else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()
