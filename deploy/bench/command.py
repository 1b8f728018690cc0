"""Runs a benchmark from the command line, and prints its result."""

import gc
import sys

import msgspec
import uvloop
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from ..process.signals import allow_many_connections
from .load import run_bench
from .outputs import check_outputs, write_json
from .results import BenchResult
from .settings import BenchSettings
from .sweep_command import run_sweep

_ERRORS_SHOWN = 5


def run_command(settings: BenchSettings) -> None:
    """Exits with status 1, after printing the result, if any request failed."""
    check_outputs(settings.json, settings.sweeping.plot)
    allow_many_connections()
    gc.freeze()  # or a full collection here would be measured as the server's gap
    if settings.sweeping.sweep:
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
