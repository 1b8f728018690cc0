"""Runs `twostroke plan`: measures a profile if asked to, searches for a layout, and prints the result."""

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
from ..bench.results import SLO_ATTAINMENT_TARGET
from ..process.signals import allow_many_connections
from ..ray.settings import MAX_POOL
from .fit import fit
from .prediction import Layout
from .probe import measure_timings
from .profile import Profile, profile_text, read_profile
from .search import Candidate, Search, recommend
from .settings import PlanSettings
from .sizing import Load, Slo
from .trace_file import read_trace
from .workload import Workload, busiest_window, mean_load, synthetic_workload


def run_command(settings: PlanSettings) -> None:
    """Runs the command. If no layout meets the SLO, it prints the result and then exits with status 1."""
    _check_files(settings)
    traced = busiest_window(read_trace(settings.trace)) if settings.trace else None
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    if settings.measure:
        with console.status("Measuring") as status:
            _measure(settings.measure, settings, lambda what: status.update(f"Measuring {what}"))
        print(f"Wrote {settings.profile}", file=sys.stderr)
    if not settings.has_workload:
        return
    profile = read_profile(settings.profile)
    slo = Slo(settings.first_token_limit_ms / 1000, settings.gap_limit_ms / 1000)
    workload = (
        Workload(mean_load(traced), traced, slice(None)) if traced else _synthetic(settings, profile, slo)
    )
    link_bytes_per_s = (settings.link_gbps or math.inf) * 1e9 / 8
    with console.status("Simulating") as status:
        candidates = Search(
            profile, workload, slo, link_bytes_per_s, lambda what: status.update(f"Simulating {what}")
        ).run()
    if settings.json != "-":
        _print_table(workload.load, candidates, settings)
    write_json(settings.json, _as_json(workload.load, candidates))
    if settings.plot:
        from .plot import write_plot

        write_plot(settings.plot, _describe(workload.load), candidates, slo)
    if recommend(candidates) is None:
        sys.exit(1)


def _check_files(settings: PlanSettings) -> None:
    """Raises `SetupError` before any slow work if an output cannot be written or would replace an input."""
    outputs = [name for name in (settings.plot, settings.json) if name and name != "-"]
    paths = [Path(name).resolve() for name in (settings.profile, settings.trace, *outputs) if name]
    if len(set(paths)) < len(paths):
        raise SetupError("--profile, --trace, --plot and --json must name different files")
    check_outputs(settings.json, settings.plot)
    if settings.measure:
        check_writable(Path(settings.profile))


def _measure(url: str, settings: PlanSettings, progress: Callable[[str], None]) -> None:
    """Measures the server at `url`, and writes its profile."""
    allow_many_connections()
    gc.freeze()  # A full garbage collection in this client would be measured as a slow step.
    timings = uvloop.run(measure_timings(url, progress, settings.api_key, settings.ssl_ca_certs))
    Path(settings.profile).write_text(profile_text(fit(timings)))


def _synthetic(settings: PlanSettings, profile: Profile, slo: Slo) -> Workload:
    assert settings.rate and settings.input_len and settings.output_len
    return synthetic_workload(profile, slo, settings.rate, settings.input_len, settings.output_len)


def _describe(load: Load) -> str:
    means = f"{load.prompt_tokens:,.0f} tokens in and {load.output_tokens:,.0f} out on average"
    return f"{load.requests_per_s:,.4g} requests/s, {means}"


def _print_table(load: Load, candidates: Sequence[Candidate], settings: PlanSettings) -> None:
    print(_describe(load))
    table = Table("Devices", "Layout", "Good", "TTFT, ms", "ITL, ms", box=box.SIMPLE_HEAD)
    for column in (table.columns[0], *table.columns[2:]):
        column.justify = "right"
    for candidate in candidates:
        ttft, itl = candidate.result.first_token_ms, candidate.result.gap_ms
        table.add_row(
            str(candidate.layout.devices),
            str(candidate.layout),
            f"{math.floor(100 * candidate.result.good_share)}%",
            f"{ttft.p50:,.0f} / {ttft.p90:,.0f}" if ttft else "",
            f"{itl.p50:,.1f} / {itl.p99:,.1f}" if itl else "",
        )
    Console().print(table)
    print("TTFT is shown as p50 / p90, and ITL as p50 / p99. An unsplit worker runs both prefill and decode.")
    print(
        f"{SLO_ATTAINMENT_TARGET:.0%} of the requests must be good: TTFT within "
        f"{settings.first_token_limit_ms:g} ms, p99 ITL within {settings.gap_limit_ms:g} ms."
    )
    if (chosen := recommend(candidates)) is None:
        print("None of these layouts meets the limits, and more workers are unlikely to help. Raise a limit.")
    else:
        print(f"Recommended: {_advice(chosen.layout)}")


def _advice(layout: Layout) -> str:
    """Describes the layout, with the command that starts it."""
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
    return f"no disaggregation ({command})"


def _as_json(load: Load, candidates: Sequence[Candidate]) -> dict[str, object]:
    """Returns the `--json` output, whose field names are public."""

    def describe(candidate: Candidate) -> dict[str, object]:
        figures = {
            name: getattr(candidate.result, name) for name in ("good_share", "first_token_ms", "gap_ms")
        }
        layout = candidate.layout
        pools = {"prefill": layout.prefill, "decode": layout.decode} if layout.prefill else {}
        sizes = {
            "devices": layout.devices,
            "prefill": 0,
            "decode": 0,
            "unsplit": 0 if pools else layout.decode,
        }
        return sizes | pools | {"chunked_prefill_size": layout.chunked_prefill_size} | figures

    chosen = recommend(candidates)
    return {
        "workload": asdict(load),
        "recommended": chosen and describe(chosen),
        "tried": [*map(describe, candidates)],
    }
