"""Tests the data behind the status page, and the `twostroke status` command that prints it."""

import asyncio
import json

import pytest

from support.harness.dispatcher import pools, worker
from support.servers.clusters import free_port
from support.servers.processes import read_samples, wait_until
from twostroke.common.api.http.request_log import Latencies, RequestLog
from twostroke.common.config.router import WorkerUrl
from twostroke.common.config.telemetry import TelemetrySettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import EngineStats
from twostroke.deploy.status.command import run_status
from twostroke.deploy.status.settings import StatusSettings
from twostroke.router.status.collector import StatusCollector
from twostroke.router.status.report import Percentiles, StageRow


@pytest.fixture
def status(capsys, monkeypatch):
    """Runs the command, and gives what it printed with its error."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(url, **settings):
        try:
            run_status(StatusSettings(url=url, **settings))
        except SetupError as error:
            return capsys.readouterr().out, str(error)
        return capsys.readouterr().out, None

    return run


def test_rates_cover_the_last_minute_and_a_restart_makes_no_jump():
    now, request_log, workers = [0.0], RequestLog(TelemetrySettings(), "router"), pools(1, 1)
    stats = {each: EngineStats(generation_tokens_total=10**6) for each in workers}
    prefill, decode = stats.values()
    status_collector = StatusCollector(
        workers, request_log, lambda: None, lambda: 0, stats.get, lambda: now[0]
    )

    def wait(seconds):
        for _ in range(seconds):
            now[0] += 1
            asyncio.run(status_collector.sample())
        return status_collector.report()

    assert status_collector.report().rates.requests_per_s == wait(1).rates.output_tokens_per_s == 0
    prefill.prompt_tokens_cached_total, prefill.prompt_tokens_computed_total = 300, 100
    prefill.kv_transfer_bytes_total = decode.kv_transfer_bytes_total = 1000
    prefill.timings.stages["transfer"].seconds.add(0.5, 4)
    decode.generation_tokens_total += 50
    decode.timings.stages["prefill"].requests = 2
    request_log.statuses.update({200: 16, 400: 1, 429: 2, 503: 1})
    request_log.recent += (Latencies(1.0, index / 100, None, 2.0) for index in range(1, 101))
    report = wait(9)
    rates = report.rates
    assert (rates.requests_per_s, rates.requests_failed, rates.requests_refused) == (2, 1, 2)
    assert (rates.output_tokens_per_s, rates.prompt_tokens_per_s, rates.cache_hit_rate) == (5, 40, 0.75)
    assert (rates.transfers_per_s, rates.transfer_bytes_per_s) == (0.4, 100)
    assert (report.latency.first_token_s, report.latency.token_gap_s) == (Percentiles(0.5, 0.99), None)
    assert [pool.stages[-1] for pool in report.pools] == [
        StageRow("transfer", 0, 0.5),
        StageRow("prefill", 2, None),
    ]

    workers[1].boot, stats[workers[1]] = worker("decode").boot, EngineStats(generation_tokens_total=7)
    assert wait(40).rates.output_tokens_per_s == 1
    report = wait(20)
    assert (report.window_s, len(report.history), report.rates.output_tokens_per_s) == (60, 60, 0)
    assert report.rates.cache_hit_rate is report.latency.first_token_s is None


def test_the_page_needs_no_key_but_its_data_does(servers, status, mini_lb):
    workers = [servers.worker(role) for role in ("prefill", "decode")]
    router = servers.router(workers[:1], workers[1:], mini_lb=mini_lb, api_key="key").wait_ready()
    code, page = router.call("GET", "/status")
    assert code == 200 and page.startswith("<!doctype html>") and "127.0.0.1" not in page
    assert "API key is missing or wrong" in status(router.url)[1]
    text, error = status(router.url, api_key="key")
    assert error is None and text.startswith("ready") and all(each.url in text for each in workers)
    report = json.loads(status(router.url, api_key="key", json=True)[0])
    assert [[row["name"] for row in pool["workers"]] for pool in report["pools"]] == [
        [w.url] for w in workers
    ]


def test_a_cluster_that_cannot_serve_is_shown_and_is_an_error(servers, status):
    prefill = servers.worker("prefill", served_model_name="\x1b[2J[red]m")
    gone = WorkerUrl(url=f"http://127.0.0.1:{free_port()}")
    router = servers.router([prefill], [gone], disable_single_role_fallback=True)
    wait_until(
        lambda: all(part in status(router.url)[0] for part in ("prefill: 1 of 1", "cannot be reached"))
    )
    text, error = status(router.url)
    assert text.startswith("unavailable  ?[2J[red]m\n") and error == "the cluster cannot serve a request"
    assert "decode: 0 of 1 usable" in text and f"{gone.url}: it cannot be reached" in text


def test_the_command_reports_a_server_that_is_not_a_router(servers, status):
    assert "it is not a Twostroke router" in status(servers.worker().url)[1]
    assert "it cannot be reached" in status(f"127.0.0.1:{free_port()}")[1]
    assert "--url needs a URL" in status("ftp://a")[1]


@pytest.mark.parametrize("prefix", ["sglang_", "twostroke_", "sglang:a_"])
def test_a_prefix_renames_sglangs_metrics_and_leaves_ours(servers, prefix):
    server = servers.worker(settings={"telemetry": TelemetrySettings(metrics_prefix=prefix)}).wait_ready()
    server.engine.stats.timings.stages["admission"].requests = 3
    server.engine.stats.timings.stages["transfer"].seconds.add(0.015)
    labels = 'dp_rank="0",model_name="tiny"'
    assert read_samples(server.url, f"{prefix}num_decode_prealloc_queue_reqs") == {labels: 3}
    buckets = read_samples(server.url, f"{prefix}kv_transfer_latency_ms_bucket")
    assert [buckets[f'dp_rank="0",le="{edge}",model_name="tiny"'] for edge in (10.0, 20.0, "+Inf")] == [
        0,
        1,
        1,
    ]
    assert read_samples(server.url, "twostroke_num_running_reqs") == {"": 0}
    assert read_samples(server.url, "sglang:num_running_reqs") == {}


@pytest.mark.parametrize("prefix", ["sglang", "my-app_", "1_", "_", "a_\n"])
def test_a_prefix_that_gives_invalid_metric_names_is_refused(prefix):
    with pytest.raises(SetupError, match="--metrics-prefix must be"):
        TelemetrySettings(metrics_prefix=prefix)
