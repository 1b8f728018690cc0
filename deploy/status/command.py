"""The entry point of `twostroke status`. It fetches a router's `/status.json` and prints it as tables."""

import asyncio
import signal
from collections.abc import Iterator

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ...common.auth.route_access import bearer
from ...common.config.server import API_KEY_VARIABLE, ServerSettings
from ...common.errors import SetupError
from ...common.net.http_client import CALL_ERRORS, Origin, open_session, read_at_most, to_setup_error
from ...router.status.report import Percentiles, PoolReport, StatusReport
from .settings import StatusSettings

_TIMEOUT_S = 10.0
_MAX_REPORT_BYTES = 2**25
_PIPE_WIDTH = 200
_NONE = "-"
_COLOURS = {"ready": "green", "degraded": "yellow", "unavailable": "red"}


def run_status(settings: StatusSettings) -> None:
    """Prints the report. Raises `SetupError` afterwards if the cluster cannot serve a request."""
    router = Origin.parse(settings.url, "--url")
    try:
        report = asyncio.run(_fetch(router, settings))
    except SetupError as error:
        raise SetupError(f"no status from {router}: {error}") from None
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit quietly if the output is piped to `head`.
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(_render(report))
    if report.state == "unavailable":
        raise SetupError("the cluster cannot serve a request")


async def _fetch(router: Origin, settings: StatusSettings) -> StatusReport:
    url, headers = f"{router}/status.json", bearer(settings.api_key)
    try:
        async with (
            open_session(ServerSettings(ssl_ca_certs=settings.ssl_ca_certs), _TIMEOUT_S) as http,
            http.get(url, headers=headers, allow_redirects=False) as reply,
        ):
            status, body = reply.status, await read_at_most(reply.content, _MAX_REPORT_BYTES)
    except CALL_ERRORS as error:
        raise to_setup_error(error) from None
    if status == 401:
        raise SetupError(f"its API key is missing or wrong; give it in {API_KEY_VARIABLE} or --api-key")
    if status == 503:
        raise SetupError("it answers with status 503, as it does while it starts")
    try:
        return msgspec.json.decode(body, type=StatusReport)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SetupError(
            f"it is not a Twostroke router (/status.json gave status {status} and no report); "
            "a worker has /metrics instead"
        ) from None


def _render(report: StatusReport) -> Group:
    state = Text(report.state, f"bold {_COLOURS[report.state]}")
    title = Text.assemble(state, _safe_text(f"  {report.model or ''}"))
    parts: list[RenderableType] = [title, *([_safe_text(report.cause)] if report.cause else [])]
    parts += "", _summary_table(report)
    for pool in report.pools:
        parts += "", *_pool_tables(pool)
    return Group(*parts)


def _summary_table(report: StatusReport) -> Table:
    rates, latency, grid = report.rates, report.latency, Table.grid(Column(style="bold"), padding=(0, 2))
    megabytes_per_s = rates.transfer_bytes_per_s and rates.transfer_bytes_per_s / 1e6
    rows = {
        "Window": f"the last {report.window_s:.0f} s",
        "Requests": f"{_number(rates.requests_per_s)}/s, {report.requests_in_flight} in flight, "
        f"{rates.requests_failed} failed, {rates.requests_refused} refused, {_number(rates.retries)} retries",
        "Output": f"{_number(rates.output_tokens_per_s)} tokens/s",
        "Prompts": f"{_number(rates.prompt_tokens_per_s)} tokens/s, {_percent(rates.cache_hit_rate)} cached",
        "Transfers": f"{_number(rates.transfers_per_s)}/s, {_number(megabytes_per_s)} MB/s, "
        f"{_number(rates.transfers_failed)} failed",
        "TTFT": _percentiles(latency.first_token_s),
        "ITL": _percentiles(latency.token_gap_s),
        "End to end": _percentiles(latency.whole_s),
    }
    for name, text in rows.items():
        grid.add_row(name, text)
    return grid


def _pool_tables(pool: PoolReport) -> Iterator[RenderableType]:
    usable = sum(not worker.problem for worker in pool.workers)
    yield _safe_text(f"{pool.role}: {usable} of {len(pool.workers)} usable", "bold")
    workers = _table("worker", "running", "queued", "queued tokens", "cache hits", "KV usage")
    for each in pool.workers:
        counts = each.load if each.running is None else each.running, each.queued, each.queued_prompt_tokens
        shares = each.cache_hit_rate, each.kv_usage
        workers.add_row(_safe_text(each.name), *map(_number, counts), *map(_percent, shares))
    stages = _table("stage", "requests now", "mean time")
    for stage in pool.stages:
        stages.add_row(_safe_text(stage.stage), _number(stage.requests), _time(stage.mean_s))
    yield from (table for table in (workers, stages) if table.rows)
    yield from (_safe_text(f" {each.name}: {each.problem}", "red") for each in pool.workers if each.problem)


def _table(first: str, *figures: str) -> Table:
    columns = Column(first, overflow="fold"), *(Column(name, justify="right") for name in figures)
    return Table(*columns, box=None, header_style="dim")


def _safe_text(text: str, style: str = "") -> Text:
    """Wraps text from a worker, so that neither Rich markup nor terminal escapes in it take effect."""
    return Text("".join(char if char.isprintable() else "?" for char in text), style)


def _number(value: float | None) -> str:
    if value is None:
        return _NONE
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2 if value < 1 else 1):g}"


def _percent(share: float | None) -> str:
    return _NONE if share is None else f"{share:.0%}"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    return f"{_number(seconds * 1000)} ms" if seconds < 1 else f"{_number(seconds)} s"


def _percentiles(times: Percentiles | None) -> str:
    return f"median {_time(times.p50)}, p99 {_time(times.p99)}" if times else _NONE
