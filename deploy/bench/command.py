"""Runs `twostroke bench --sweep`, and prints its result."""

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
from .goodput import Run, ServerResult, SweepResult
from .outputs import check_outputs, write_json
from .results import GOOD_SHARE, BenchResult
from .settings import BenchSettings
from .sweep import Sweep, empty_result

_ERRORS_SHOWN = 5
_MOST_CACHED = 0.1  # of the prompts' tokens; a chat template alone is less


def run_command(settings: BenchSettings) -> None:
    """Exits with status 1, after printing the result, if any request failed."""
    check_outputs(settings.json, settings.sweep_options.plot)
    allow_many_connections()
    gc.freeze()  # or a full collection here would be measured as the server's gap
    if settings.sweep_options.sweep:
        run_sweep(settings)
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        disable=not sys.stderr.isatty(),
    ) as progress:
        row = progress.add_task("Requests", total=settings.num_requests)
        result = uvloop.run(run_bench(settings, lambda: progress.update(row, advance=1, refresh=True)))
    if settings.json != "-":
        print_table(result)
    write_json(settings.json, result)
    if result.failed:
        sys.exit(1)


def print_table(result: BenchResult) -> None:
    load = f"{result.rate:g} requests/s" if result.rate else f"concurrency {result.concurrency}"
    print(f"{result.model} at {result.url}: {load}, {result.input_len} tokens in, {result.output_len} out")
    times = Table("ms", "mean", "median", "90th", "99th", "max", box=box.SIMPLE_HEAD)
    for column in times.columns[1:]:
        column.justify = "right"
    spreads = {"First token": result.first_token_ms, "Gap": result.gap_ms, "Request": result.latency_ms}
    for name, spread in spreads.items():
        if spread:
            times.add_row(name, *(f"{value:,.1f}" for value in msgspec.structs.astuple(spread)))
    if times.rows:
        Console().print(times)
    limits = f"first token within {result.first_token_limit_ms:g} ms, gaps within {result.gap_limit_ms:g} ms"
    rows = [
        ("Requests", f"{result.completed} completed, {result.failed} failed, in {result.duration_s:.2f} s"),
        ("Throughput", f"{result.requests_per_s:,.2f} requests/s"),
        ("Output", f"{result.output_tokens_per_s:,.1f} tokens/s ({result.output_tokens:,} tokens)"),
        (
            "Prompts",
            f"{result.prompt_tokens_per_s:,.1f} tokens/s "
            f"({result.prompt_tokens:,} tokens, {result.cached_prompt_tokens:,} of them cached)",
        ),
        ("Goodput", f"{result.goodput_per_s:,.2f} requests/s ({result.good_share:.0%} good: {limits})"),
        *(("Failed", f"{count} x {error}") for error, count in list(result.errors.items())[:_ERRORS_SHOWN]),
    ]
    for name, text in rows:
        print(f"  {name:<12}{text}")


def run_sweep(settings: BenchSettings) -> None:
    """Exits with status 1, after printing the result, if a server's sweep ended early."""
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
    for sweep in sweeps:  # all of them first, so that a mistake in the last shows at once
        await sweep.prepare()
    result = empty_result(settings)
    for sweep in sweeps:
        result.servers.append(sweep.result)
        async for run in sweep.runs():
            print(describe_run(sweep.result.name, run), file=sys.stderr)
            if settings.json != "-":  # so that a sweep that is stopped leaves its runs
                write_json(settings.json, result)
    return result


def describe_run(name: str, run: Run) -> str:
    shares = ", ".join(f"{_percent(each.good_share)} at {each.gap_limit_ms:g} ms" for each in run.verdicts)
    failed = f"{run.result.failed} of {len(run.result.requests)} failed"
    return f"{name}, {run.rate:g} requests/s: {failed}; good: {shares}"


def print_sweep(result: SweepResult) -> None:
    limits = [f"{limit_ms:g} ms" for limit_ms in result.gap_limits_ms]
    runs = _table("Rate", "Failed", "First token, ms", "Gap, ms", *(f"Good at\n{each}" for each in limits))
    goodput = _table(*(f"Gaps within {each}" for each in limits))
    for server in result.servers:
        for run in server.runs:
            first, gap = run.result.first_token_ms, run.result.gap_ms
            runs.add_row(
                server.name * (run is server.runs[0]),
                f"{run.rate:g}",
                str(run.result.failed),
                f"{first.p50:,.0f} / {first.p90:,.0f}" if first else "",
                f"{gap.p50:,.1f} / {gap.p99:,.1f}" if gap else "",
                *("?" * each.is_in_doubt + _percent(each.good_share) for each in run.verdicts),
            )
        goodput.add_row(server.name, *map(str, server.goodput))
    console = Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    print(f"{result.input_len} tokens in, {result.output_len} out")
    console.print(runs)
    print("First tokens are the median and the 90th percentile, and gaps the median and the 99th.\n")
    print(
        f"Goodput, in requests/s: the highest rate at which {GOOD_SHARE:.0%} are good, "
        f"with a first token within {result.first_token_limit_ms:g} ms"
    )
    console.print(goodput)
    for server in result.servers:
        for caveat in _caveats(server):
            print(f"{server.name}: {caveat}")


def _caveats(server: ServerResult) -> Iterator[str]:
    for run in server.runs:
        at, result = f"at {run.rate:g} requests/s", run.result
        if any(verdict.is_in_doubt for verdict in run.verdicts):
            yield (
                f"{at} (?) the load generator may have been the limit: but for its own delays and errors, "
                f"enough requests are good. It stalled for {run.stalled_s:.2f} of {result.duration_s:.2f} s"
            )
        if result.errors:
            error, count = next(iter(result.errors.items()))
            yield f"{at}, the commonest failure was {count} x {error}"
        if result.cached_prompt_tokens > _MOST_CACHED * result.prompt_tokens:
            yield f"{at}, {result.cached_prompt_tokens:,} prompt tokens came from its cache"
    for index, goodput in enumerate(server.goodput):
        lower = [
            run.rate
            for run in server.runs
            if not run.verdicts[index].holds and run.rate < (goodput.rate or 0)
        ]
        if lower:
            yield (
                f"with gaps within {goodput.gap_limit_ms:g} ms, {goodput.rate:g} requests/s held but "
                f"{lower[0]:g} did not; a longer --duration-s leaves less to chance"
            )
    if server.problem:
        yield server.problem


def _table(*columns: str) -> Table:
    table = Table("Server", *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, column in enumerate(table.columns):
        column.justify, column.overflow = "right" if index else "left", "fold"
    return table


def _percent(share: float) -> str:
    """Rounded down, so that no share that misses reads as one that holds."""
    return f"{math.floor(100 * share + 1e-9)}%"
