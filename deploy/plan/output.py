"""Formats the results of `twostroke plan` as tables and as JSON, for `command.py`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from ...common.protocol.engine import MAX_REPLICAS
from ..bench.results import SLO_ATTAINMENT_TARGET
from ..ray.settings import MAX_POOL
from .comparison import RATE_STEP, Goodput
from .prediction import Layout
from .search import Candidate, Simulator, recommend
from .settings import PlanSettings
from .sizing import Load
from .traffic import TRAFFIC


class ComparisonRow(NamedTuple):
    """The result of `--compare-devices` for one kind of traffic and one number of devices."""

    traffic: str
    devices: int
    disaggregated: Goodput
    unsplit: Goodput


def describe_load(load: Load) -> str:
    means = f"{load.prompt_tokens:,.0f} tokens in and {load.output_tokens:,.0f} out on average"
    return f"{load.requests_per_s:,.4g} requests/s, {means}"


def print_search(
    load: Load, candidates: Sequence[Candidate], simulator: Simulator, settings: PlanSettings
) -> None:
    print(describe_load(load))
    table = Table("Devices", "Layout", "Good", "TTFT, ms", "ITL, ms", box=box.SIMPLE_HEAD)
    for column in (table.columns[0], *table.columns[2:]):
        column.justify = "right"
    for each in candidates:
        good = f"{math.floor(100 * each.result.good_share)}%"
        table.add_row(str(each.layout.devices), str(each.layout), good, *_latencies(each))
    Console().print(table)
    print("TTFT is shown as p50 / p90, and ITL as p50 / p99. An unsplit worker runs both prefill and decode.")
    _print_conditions(simulator, settings)
    if (chosen := recommend(candidates)) is None:
        print("None of these layouts meets the limits, and more workers are unlikely to help. Raise a limit.")
    elif simulator.dp_attention:
        print(f"Recommended: {_advice_with_dp_attention(chosen.layout, settings)}")
    else:
        print(f"Recommended: {_advice(chosen.layout)}")


def print_comparison(rows: Sequence[ComparisonRow], simulator: Simulator, settings: PlanSettings) -> None:
    print("Simulated from the step times of one worker. No cluster of these sizes was measured.")
    table = Table("Traffic", "Devices", "Layout", "Goodput", "TTFT, ms", "ITL, ms", box=box.SIMPLE_HEAD)
    for column in (table.columns[1], *table.columns[3:]):
        column.justify = "right"
    for row in rows:
        for each in (row.disaggregated, row.unsplit):
            layout, rate = str(each.candidate.layout), f"{each.requests_per_s:,.1f}"
            table.add_row(row.traffic, str(row.devices), layout, rate, *_latencies(each.candidate))
    Console().print(table)
    print(f"Goodput is the highest good rate in requests/s, to within {RATE_STEP - 1:.0%}.")
    print("TTFT is shown as p50 / p90, and ITL as p50 / p99. An unsplit worker runs both prefill and decode.")
    for name in dict.fromkeys(row.traffic for row in rows):
        print(f"{name.capitalize()} traffic has {TRAFFIC[name].description}.")
    link = (
        f"a limit of {settings.link_gbps:g} Gbit/s"
        if settings.link_gbps
        else "no limit; --link-gbps sets one"
    )
    print(f"The bandwidth of each prefill device's KV transfers is assumed to have {link}.")
    _print_conditions(simulator, settings)


def search_as_json(load: Load, candidates: Sequence[Candidate]) -> dict[str, object]:
    """Returns the `--json` output of a search, whose field names are public."""
    chosen = recommend(candidates)
    return {
        "workload": asdict(load),
        "recommended": chosen and _as_json(chosen),
        "tried": [*map(_as_json, candidates)],
    }


def comparison_as_json(rows: Sequence[ComparisonRow]) -> dict[str, object]:
    """Returns the `--json` output of a comparison, whose field names are public."""

    def describe(goodput: Goodput) -> dict[str, object]:
        return {"goodput_per_s": goodput.requests_per_s} | _as_json(goodput.candidate)

    return {
        "simulated": [
            row._asdict() | {"disaggregated": describe(row.disaggregated), "unsplit": describe(row.unsplit)}
            for row in rows
        ]
    }


def _latencies(candidate: Candidate) -> tuple[str, str]:
    ttft, itl = candidate.result.first_token_ms, candidate.result.gap_ms
    return (
        f"{ttft.p50:,.0f} / {ttft.p90:,.0f}" if ttft else "",
        f"{itl.p50:,.1f} / {itl.p99:,.1f}" if itl else "",
    )


def _print_conditions(simulator: Simulator, settings: PlanSettings) -> None:
    print(
        f"{SLO_ATTAINMENT_TARGET:.0%} of the requests must be good: TTFT within "
        f"{settings.first_token_limit_ms:g} ms, p99 ITL within {settings.gap_limit_ms:g} ms."
    )
    if simulator.dp_attention:
        print(
            f"A worker has {simulator.ranks} attention ranks, each with a KV pool of "
            f"{simulator.profile.max_total_tokens:,} tokens. Their collectives were not measured, and are "
            f"assumed to take {settings.collective_latency_us:g} µs plus their bytes at "
            f"{settings.interconnect_gbps:g} Gbit/s."
        )


def _advice_with_dp_attention(layout: Layout, settings: PlanSettings) -> str:
    """Describes the layout, with the flags of each of its workers."""
    engine = settings.engine_flags
    flags = f"--tp-size {engine['tp_size']} --attn-dp-size {layout.ranks}"
    flags += f" --ep-size {engine['ep_size']}" * (engine["ep_size"] > 1)
    if settings.moe_a2a_backend != "none":
        flags += f" --moe-a2a-backend {settings.moe_a2a_backend}"
    if layout.chunked_prefill_size:  # A worker divides the flag's value among its ranks.
        flags += f" --chunked-prefill-size {layout.chunked_prefill_size * layout.ranks}"
    return f"{layout} (each worker with {flags})"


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


def _as_json(candidate: Candidate) -> dict[str, object]:
    figures = {name: getattr(candidate.result, name) for name in ("good_share", "first_token_ms", "gap_ms")}
    layout = candidate.layout
    pools = {"prefill": layout.prefill, "decode": layout.decode} if layout.prefill else {}
    sizes = {"devices": layout.devices, "prefill": 0, "decode": 0, "unsplit": 0 if pools else layout.decode}
    return sizes | pools | {"chunked_prefill_size": layout.chunked_prefill_size} | figures
