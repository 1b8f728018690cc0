"""Runs `twostroke bench --sweep`, and prints its result."""

import math
import sys
from collections.abc import Iterator

import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from .goodput import Run, ServerResult, SweepResult
from .outputs import write_json
from .results import GOOD_SHARE
from .settings import BenchSettings
from .sweep import Sweep, empty_result

_MOST_CACHED = 0.1  # of the prompts' tokens; a chat template alone is less


def run_sweep(settings: BenchSettings) -> None:
    """Exits with status 1, after printing the result, if a server's sweep ended early."""
    result = uvloop.run(_sweep_all(settings))
    if settings.json != "-":
        print_sweep(result)
    write_json(settings.json, result)
    if settings.sweeping.plot:
        from .plot import write_plot

        write_plot(settings.sweeping.plot, result)
    if any(server.problem for server in result.servers):
        sys.exit(1)


async def _sweep_all(settings: BenchSettings) -> SweepResult:
    named = [each.partition("=")[::2] for each in settings.sweeping.servers] or [("server", settings.url)]
    sweeps = [Sweep(settings, name, url) for name, url in named]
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
