"""Runs `twostroke plan`: measures a profile if asked to, runs a search or a comparison, and prints it."""

import gc
import math
import sys
from collections.abc import Callable
from pathlib import Path

import uvloop
from rich.console import Console

from ...common.errors import SetupError
from ..bench.outputs import check_outputs, check_writable, write_json
from ..process.child import Child
from ..process.parent import MoeSizes
from ..process.signals import allow_many_connections
from . import output
from .comparison import Comparison
from .dp_attention import DpAttention
from .fit import fit
from .probe import measure_timings
from .profile import Profile, profile_text, read_profile
from .search import Search, Simulator, recommend
from .settings import PlanSettings
from .sizing import Slo
from .trace_file import read_trace
from .traffic import TRAFFIC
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
    status = console.status("Simulating")
    simulator = _build_simulator(settings, lambda what: status.update(f"Simulating {what}"))
    if settings.compare_devices:
        with status:
            rows = _compare(simulator, settings)
        if settings.json != "-":
            output.print_comparison(rows, simulator, settings)
        write_json(settings.json, output.comparison_as_json(rows))
        return
    profile, slo = simulator.profile, simulator.slo
    workload = (
        Workload(mean_load(traced), traced, slice(None)) if traced else _synthetic(settings, profile, slo)
    )
    with status:
        candidates = Search(simulator, workload).run()
    if settings.json != "-":
        output.print_search(workload.load, candidates, simulator, settings)
    write_json(settings.json, output.search_as_json(workload.load, candidates))
    if settings.plot:
        from .plot import write_plot

        write_plot(settings.plot, output.describe_load(workload.load), candidates, slo)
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


def _build_simulator(settings: PlanSettings, progress: Callable[[str], None]) -> Simulator:
    profile, dp_attention = read_profile(settings.profile), None
    if settings.attn_dp_size > 1:
        dp_attention = DpAttention(
            profile,
            uvloop.run(_probe_model(settings)),
            settings.attn_dp_size,
            has_all_to_all=settings.moe_a2a_backend != "none",
            bytes_per_s=settings.interconnect_gbps * 1e9 / 8,
            latency_s=settings.collective_latency_us / 1e6,
        )
        profile = dp_attention.rank_profile()
    slo = Slo(settings.first_token_limit_ms / 1000, settings.gap_limit_ms / 1000)
    return Simulator(profile, slo, (settings.link_gbps or math.inf) * 1e9 / 8, dp_attention, progress)


async def _probe_model(settings: PlanSettings) -> MoeSizes:
    probe = Child("the model probe", "process.model_probe", settings.engine_flags)
    try:
        return await probe.ready(MoeSizes)
    finally:
        await probe.stop()


def _compare(simulator: Simulator, settings: PlanSettings) -> list[output.ComparisonRow]:
    names: list[str] = [settings.traffic] if settings.traffic else list(TRAFFIC)
    for name in names:
        try:
            simulator.check_slo_is_reachable(TRAFFIC[name].draw(1.0).arrivals)
        except SetupError as error:
            raise SetupError(f"for {name} traffic, {error}") from None
    rows = []
    for name in names:
        comparison = Comparison(simulator, TRAFFIC[name])
        rows += [output.ComparisonRow(name, n, *comparison.run(n)) for n in sorted(settings.compare_devices)]
    return rows
