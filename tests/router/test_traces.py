"""Traces and request logs, from real routers and worker APIs in front of fake engines."""

import logging
import secrets
import threading

import pytest

from support.servers.fake_servers import next_submit
from support.servers.otlp_collector import over_http
from support.servers.processes import read_metric, wait_until
from twostroke.common.config.telemetry import TelemetrySettings
from twostroke.common.errors import SetupError
from twostroke.common.observability.tracing import Tracer

REQUEST = {"prompt": "ab", "max_tokens": 2}


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    with over_http() as collector:
        yield collector


class ScriptAfterPrefill:
    """Makes a fake decode engine wait for the prefill engine to get each request, as a real one does."""

    def __init__(self, prefill, decode):
        self._prefill, self._decode = prefill, decode

    def __iter__(self):
        wait_until(lambda: len(self._prefill.submits) >= len(self._decode.submits), what="prefill's Submit")
        yield 64


def cluster(servers, endpoint, mini_lb=False):
    """Under the plain proxy, the workers export their own spans."""
    telemetry = TelemetrySettings(otlp_traces_endpoint=endpoint, log_requests=True)
    settings = {"telemetry": telemetry} if mini_lb else {}
    prefill, decode = (servers.worker(role, settings=settings) for role in ("prefill", "decode"))
    if mini_lb:  # the proxy cancels a prefill call that lags behind decode's reply, and its spans never come
        decode.engine.script = ScriptAfterPrefill(prefill.engine, decode.engine)
    return servers.router(
        [prefill], [decode], mini_lb=mini_lb, telemetry=telemetry
    ).wait_ready(), decode.engine


def ask(router, traceparent=None, **fields):
    headers = {"traceparent": traceparent} if traceparent else {}
    with router.begin("/v1/completions", REQUEST | fields, headers) as request:
        return request.result()[0]


def test_without_traces_engines_are_asked_for_no_spans(servers):
    router, engine = cluster(servers, None)
    assert ask(router, f"00-{'1' * 32}-{'2' * 16}-01", rid="mine") == 200
    assert (engine.submits[0].trace, engine.submits[0].rid) == (None, "mine")


def test_a_callers_choice_not_to_sample_holds_and_a_wrong_header_starts_a_trace(collector, servers, mini_lb):
    router, engine = cluster(servers, collector.endpoint, mini_lb)
    assert ask(router, f"00-{'1' * 32}-{'2' * 16}-00") == ask(router, f"00-{'0' * 32}-zz-01") == 200
    unsampled, fresh = (submit.trace for submit in engine.submits)
    spans = collector.trace(fresh.trace_id.hex(), 5 if mini_lb else 3)
    assert unsampled is None and spans == sorted(collector.spans, key=lambda span: span.start_ns)
    (root,) = [span for span in spans if not span.parent]
    assert (root.service, root.name) == ("twostroke-router", "POST /v1/completions")
    ids = {span.id for span in spans}
    assert fresh.parent_id.hex() in ids and all(span.parent in ids for span in spans if span is not root)


@pytest.mark.parametrize(("status", "error"), [(400, None), (500, "Rhubarb")])
def test_only_the_message_of_a_5xx_error_is_recorded(collector, servers, caplog, status, error):
    (router, engine), trace_id = cluster(servers, collector.endpoint), secrets.token_hex(16)
    engine.script = None
    headers = {"traceparent": f"00-{trace_id}-{'2' * 16}-01"}
    with caplog.at_level(logging.INFO), router.begin("/v1/completions", REQUEST, headers) as request:
        engine.fail(next_submit(engine), status, "Rhubarb")
        if status == 500:
            engine.fail(next_submit(engine, 1), 400, "no")
        assert request.result()[0] == 400
        first = next(
            span for span in collector.trace(trace_id, 3 + (status == 500)) if span.name == "attempt"
        )
    assert first.error == (error or "status 400") and (b"Rhubarb" in collector.raw) == bool(error)
    assert ("Rhubarb" in str([getattr(record, "fields", "") for record in caplog.records])) == bool(error)


def test_a_client_disconnect_ends_the_trace(collector, servers):
    router, engine = cluster(servers, collector.endpoint)
    engine.script = None
    with router.begin("/v1/completions", REQUEST):
        mark = next_submit(engine).trace
    root, *_ = collector.trace(mark.trace_id.hex(), 3)
    assert root.attributes["http.response.status_code"] == 499
    assert read_metric(router.url, "twostroke_requests_in_flight") == 0


def test_a_collector_that_does_not_answer_holds_up_neither_requests_nor_the_stop(
    collector, servers, monkeypatch
):
    limits = {"BSP_MAX_QUEUE_SIZE": 4, "BSP_MAX_EXPORT_BATCH_SIZE": 4, "EXPORTER_OTLP_TIMEOUT": 1000}
    for name, value in limits.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    router, _ = cluster(servers, collector.endpoint)
    collector.answering.clear()
    assert ask(router) == 200
    stuck = len(wait_until(lambda: collector.spans))
    assert {ask(router) for _ in range(10)} == {200}
    stop = threading.Thread(target=router.close, daemon=True)
    stop.start()
    wait_until(lambda: not stop.is_alive(), 20, "the router to stop")
    collector.answering.set()
    wait_until(lambda: len(collector.spans) == stuck + 4)  # what the queue has kept


def test_a_stop_sends_the_spans_that_are_left(collector, servers, mini_lb, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1000000")
    router, _ = cluster(servers, collector.endpoint, mini_lb)
    assert ask(router) == 200 and not collector.spans
    router.close()
    assert {span.service for span in wait_until(lambda: collector.spans)} == {"twostroke-router"}


def test_the_standard_variables_choose_the_protocol_and_the_name(collector, servers, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    router, _ = cluster(servers, collector.endpoint.removeprefix("http://").removesuffix("/v1/traces"))
    assert ask(router) == 200 and wait_until(lambda: collector.spans)[0].service == "chat-router"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(SetupError, match="must be grpc or http/protobuf, not 'http/json'"):
        Tracer(collector.endpoint, "router")


@pytest.mark.parametrize(
    "endpoint", ["4317", "ftp://a:1", "a:port", "http://me:secret@a:1", "http://", "[::1:1"]
)
def test_an_invalid_endpoint_is_refused(endpoint):
    with pytest.raises(SetupError, match="--otlp-traces-endpoint needs HOST:PORT") as refusal:
        TelemetrySettings(otlp_traces_endpoint=endpoint)
    assert "secret" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(SetupError, match=r"traces need opentelemetry-sdk.*\[otel\]"):
        TelemetrySettings(enable_trace=True)
