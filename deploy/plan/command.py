"""Runs `twostroke plan`, and prints its result."""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from ...common.errors import SetupError
from ...common.protocol.engine import MAX_REPLICAS
from ..bench.outputs import check_outputs, check_writable, write_json
from ..bench.results import GOOD_SHARE
from ..process.signals import allow_many_connections
from ..ray.settings import MAX_POOL
from .fit import fit
from .prediction import Layout
from .probe import take_timings
from .profile import Profile, profile_text, read_profile
from .search import Search, Trial, Workload, best, drawn_workload
from .settings import PlanSettings
from .sizing import Load, Targets
from .workload import busiest, load_of, read_trace


def run_command(settings: PlanSettings) -> None:
    """Exits with status 1, after printing the result, if nothing that was tried meets the limits."""
    _check_files(settings)
    traced = busiest(read_trace(settings.trace)) if settings.trace else None
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    if settings.measure:
        with console.status("Measuring") as status:
            _measure(settings.measure, settings, lambda what: status.update(f"Measuring {what}"))
        print(f"Wrote {settings.profile}", file=sys.stderr)
    if not settings.has_workload:
        return
    profile = read_profile(settings.profile)
    targets = Targets(settings.first_token_limit_ms / 1000, settings.gap_limit_ms / 1000)
    workload = (
        Workload(load_of(traced), traced, slice(None)) if traced else _drawn(settings, profile, targets)
    )
    link_bytes_per_s = (settings.link_gbps or math.inf) * 1e9 / 8
    with console.status("Simulating") as status:
        trials = Search(
            profile, workload, targets, link_bytes_per_s, lambda what: status.update(f"Simulating {what}")
        ).run()
    if settings.json != "-":
        _print_table(workload.load, trials, settings)
    write_json(settings.json, _as_json(workload.load, trials))
    if settings.plot:
        from .plot import write_plot

        write_plot(settings.plot, _describe(workload.load), trials, targets)
    if best(trials) is None:
        sys.exit(1)


def _check_files(settings: PlanSettings) -> None:
    outputs = [name for name in (settings.plot, settings.json) if name and name != "-"]
    paths = [Path(name).resolve() for name in (settings.profile, settings.trace, *outputs) if name]
    if len(set(paths)) < len(paths):
        raise SetupError("--profile, --trace, --plot and --json must name different files")
    check_outputs(settings.json, settings.plot)
    if settings.measure:
        check_writable(Path(settings.profile))


def _measure(url: str, settings: PlanSettings, progress: Callable[[str], None]) -> None:
    allow_many_connections()
    gc.freeze()  # or a full collection here would be measured as a step
    timings = uvloop.run(take_timings(url, progress, settings.api_key, settings.ssl_ca_certs))
    Path(settings.profile).write_text(profile_text(fit(timings)))


def _drawn(settings: PlanSettings, profile: Profile, targets: Targets) -> Workload:
    assert settings.rate and settings.input_len and settings.output_len
    return drawn_workload(profile, targets, settings.rate, settings.input_len, settings.output_len)


def _describe(load: Load) -> str:
    means = f"{load.prompt_tokens:,.0f} tokens in and {load.output_tokens:,.0f} out on average"
    return f"{load.requests_per_s:,.4g} requests/s, {means}"


def _print_table(load: Load, trials: Sequence[Trial], settings: PlanSettings) -> None:
    print(_describe(load))
    table = Table("Devices", "Layout", "Good", "First token, ms", "Gap, ms", box=box.SIMPLE_HEAD)
    for column in (table.columns[0], *table.columns[2:]):
        column.justify = "right"
    for trial in trials:
        first, gap = trial.result.first_token_ms, trial.result.gap_ms
        table.add_row(
            str(trial.layout.devices),
            str(trial.layout),
            f"{math.floor(100 * trial.result.good_share)}%",
            f"{first.p50:,.0f} / {first.p90:,.0f}" if first else "",
            f"{gap.p50:,.1f} / {gap.p99:,.1f}" if gap else "",
        )
    Console().print(table)
    print("First tokens are the median and the 90th percentile, and gaps the median and the 99th.")
    print(
        f"{GOOD_SHARE:.0%} of the requests must be good: first token within "
        f"{settings.first_token_limit_ms:g} ms, gaps within {settings.gap_limit_ms:g} ms."
    )
    if (chosen := best(trials)) is None:
        print("None of these is enough, and more workers are unlikely to help. Loosen a limit.")
    else:
        print(f"Recommended: {_advice(chosen.layout)}")


def _advice(layout: Layout) -> str:
    if layout.prefill and max(layout.prefill, layout.decode) > MAX_POOL:
        return (
            f"{layout}. `twostroke up` starts at most {MAX_POOL} workers of a role, "
            "so use the Helm chart, or start the workers and `twostroke router` yourself"
        )
    if layout.prefill:
        return f"{layout} (twostroke up --prefill {layout.prefill} --decode {layout.decode})"
    servers = math.ceil(layout.decode / MAX_REPLICAS)
    replicas = math.ceil(layout.decode / servers)
    command = "twostroke serve" + f" --dp-size {replicas}" * (replicas > 1)
    command += f" --chunked-prefill-size {layout.chunked_prefill_size}" * bool(layout.chunked_prefill_size)
    if servers > 1:
        command = f"--dp-size is at most {MAX_REPLICAS}, so balance the load over {servers} of: {command}"
    return f"no split ({command})"


def _as_json(load: Load, trials: Sequence[Trial]) -> dict[str, object]:
    def describe(trial: Trial) -> dict[str, object]:
        figures = {name: getattr(trial.result, name) for name in ("good_share", "first_token_ms", "gap_ms")}
        layout = trial.layout
        pools = {"prefill": layout.prefill, "decode": layout.decode} if layout.prefill else {}
        sizes = {
            "devices": layout.devices,
            "prefill": 0,
            "decode": 0,
            "unsplit": 0 if pools else layout.decode,
        }
        return sizes | pools | {"chunked_prefill_size": layout.chunked_prefill_size} | figures

    chosen = best(trials)
    return {
        "workload": asdict(load),
        "recommended": chosen and describe(chosen),
        "tried": [*map(describe, trials)],
    }
