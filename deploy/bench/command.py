"""The entry point of `twostroke bench`. It runs one benchmark or a sweep, and prints the result."""

import gc
import math
import sys
from collections.abc import Iterator

import msgspec
import uvloop
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from ..process.signals import allow_many_connections
from .client import run_bench
from .goodput import Run, ServerResult, SweepResult, describe_workload
from .outputs import check_outputs, write_json
from .results import SLO_ATTAINMENT_TARGET, BenchResult
from .settings import BenchSettings
from .sweep import Sweep, empty_result

_ERRORS_SHOWN = 5
# A run gets a warning if more of its prompt tokens were cached. A shared chat template alone stays below it.
_MAX_CACHED_SHARE = 0.1


def run_command(settings: BenchSettings) -> None:
    """Runs the benchmark and prints its result. Exits with status 1 if any request failed."""
    check_outputs(settings.json, settings.sweep_options.plot)
    allow_many_connections()
    gc.freeze()  # Otherwise a full collection in this process would be measured as the server's ITL.
    if settings.sweep_options.sweep:
        run_sweep(settings)
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, auto_refresh=False, disable=is_hidden) as bar:
        row = bar.add_task("Requests", total=settings.num_requests)
        result = uvloop.run(run_bench(settings, lambda: bar.update(row, advance=1, refresh=True)))
    if settings.json != "-":
        print_table(result)
    write_json(settings.json, result)
    if result.failed:
        sys.exit(1)


def print_table(result: BenchResult) -> None:
    load = f"{result.rate:g} requests/s" if result.rate else f"concurrency {result.concurrency}"
    print(f"{result.model} at {result.url}: {load}, {describe_workload(result)}")
    times = Table("ms", "mean", "p50", "p90", "p99", "max", box=box.SIMPLE_HEAD)
    for column in times.columns[1:]:
        column.justify = "right"
    latencies = {"TTFT": result.first_token_ms, "ITL": result.gap_ms, "End to end": result.latency_ms}
    for name, stats in latencies.items():
        if stats:
            times.add_row(name, *(f"{value:,.1f}" for value in msgspec.structs.astuple(stats)))
    if times.rows:
        Console().print(times)
    limits = f"TTFT within {result.first_token_limit_ms:g} ms, p99 ITL within {result.gap_limit_ms:g} ms"
    prompts = f"{result.prompt_tokens:,} tokens, {result.cached_prompt_tokens:,} of them cached"
    print(f"  Requests    {result.completed} completed, {result.failed} failed, in {result.duration_s:.2f} s")
    print(f"  Throughput  {result.requests_per_s:,.2f} requests/s")
    print(f"  Output      {result.output_tokens_per_s:,.1f} tokens/s ({result.output_tokens:,} tokens)")
    print(f"  Prompts     {result.prompt_tokens_per_s:,.1f} tokens/s ({prompts})")
    print(f"  Goodput     {result.goodput_per_s:,.2f} requests/s ({result.good_share:.0%} good: {limits})")
    for error, count in list(result.errors.items())[:_ERRORS_SHOWN]:
        print(f"  Failed      {count} x {error}")


def run_sweep(settings: BenchSettings) -> None:
    """Runs the sweep and prints its result. Exits with status 1 if any server's sweep ended early."""
    result = uvloop.run(_sweep_all(settings))
    if settings.json != "-":
        print_sweep(result)
    write_json(settings.json, result)
    if settings.sweep_options.plot:
        from .plot import write_plot

        write_plot(settings.sweep_options.plot, result)
    if any(server.problem for server in result.servers):
        sys.exit(1)


async def _sweep_all(settings: BenchSettings) -> SweepResult:
    named = [each.partition("=")[::2] for each in settings.sweep_options.servers]
    sweeps = [Sweep(settings, name, url) for name, url in named or [("server", settings.url)]]
    for sweep in sweeps:  # All servers are checked first, so that a mistake in the last shows at once.
        await sweep.prepare()
    result = empty_result(settings)
    for sweep in sweeps:
        result.servers.append(sweep.result)
        async for run in sweep.runs():
            print(describe_run(sweep.result.name, run), file=sys.stderr)
            if settings.json != "-":  # An interrupted sweep then leaves its finished runs in the file.
                write_json(settings.json, result)
    return result


def describe_run(name: str, run: Run) -> str:
    """Returns the progress line for one finished run of a sweep."""
    shares = ", ".join(f"{_percent(each.good_share)} at {each.gap_limit_ms:g} ms" for each in run.verdicts)
    failed = f"{run.result.failed} of {len(run.result.requests)} failed"
    return f"{name}, {run.rate:g} requests/s: {failed}; good: {shares}"


def print_sweep(result: SweepResult) -> None:
    limits = [f"{limit_ms:g} ms" for limit_ms in result.gap_limits_ms]
    latencies = "TTFT p50 / p90, ms", "ITL p50 / p99, ms"
    runs = _table("Rate", "Failed", *latencies, *(f"Good at ITL\n{each}" for each in limits))
    goodput = _table(*(f"p99 ITL within {each}" for each in limits))
    for server in result.servers:
        for run in server.runs:
            ttft, itl = run.result.first_token_ms, run.result.gap_ms
            runs.add_row(
                server.name * (run is server.runs[0]),
                f"{run.rate:g}",
                str(run.result.failed),
                f"{ttft.p50:,.0f} / {ttft.p90:,.0f}" if ttft else "",
                f"{itl.p50:,.1f} / {itl.p99:,.1f}" if itl else "",
                *("?" * each.is_inconclusive + _percent(each.good_share) for each in run.verdicts),
            )
        goodput.add_row(server.name, *map(str, server.goodput))
    console = Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    print(describe_workload(result))
    console.print(runs)
    print(
        f"Goodput, in requests/s: the highest rate at which {SLO_ATTAINMENT_TARGET:.0%} of requests "
        f"meet the ITL SLO and have a TTFT within {result.first_token_limit_ms:g} ms"
    )
    console.print(goodput)
    for server in result.servers:
        for caveat in _caveats(server):
            print(f"{server.name}: {caveat}")


def _caveats(server: ServerResult) -> Iterator[str]:
    """Yields a warning for each reason to distrust this server's figures."""
    for run in server.runs:
        at, result = f"at {run.rate:g} requests/s", run.result
        if any(verdict.is_inconclusive for verdict in run.verdicts):
            yield (
                f"{at} (?) the load generator may have been the limit: without its own delays and errors, "
                f"enough requests are good. It stalled for {run.stalled_s:.2f} of {result.duration_s:.2f} s"
            )
        if result.errors:
            error, count = next(iter(result.errors.items()))
            yield f"{at}, the commonest failure was {count} x {error}"
        if result.cached_prompt_tokens > _MAX_CACHED_SHARE * result.prompt_tokens:
            yield f"{at}, {result.cached_prompt_tokens:,} prompt tokens came from its cache"
    for index, goodput in enumerate(server.goodput):
        missed = [run.rate for run in server.runs if not run.verdicts[index].is_met]
        if missed and missed[0] < (goodput.rate or 0):
            yield (
                f"with p99 ITL within {goodput.gap_limit_ms:g} ms, {goodput.rate:g} requests/s passed but "
                f"{missed[0]:g} did not; a longer --duration-s reduces the noise"
            )
    if server.problem:
        yield server.problem


def _table(*columns: str) -> Table:
    table = Table("Server", *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, column in enumerate(table.columns):
        column.justify, column.overflow = "right" if index else "left", "fold"
    return table


def _percent(share: float) -> str:
    """Formats a share, rounding down so that 89.9% does not read as a passing 90%."""
    return f"{math.floor(100 * share + 1e-9)}%"
