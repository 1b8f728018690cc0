"""Draws `plan --plot`: the goodput, TTFT and ITL of each simulated layout, against the SLO."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ..bench.plot import LIMIT_COLOUR, use_decimal_ticks
from ..bench.results import SLO_ATTAINMENT_TARGET
from .search import Candidate, recommend
from .sizing import Slo

_RECOMMENDED, _ENOUGH, _NOT_ENOUGH = "#1b7837", "#a6dba0", "#bbbbbb"


def write_plot(path: str, title: str, candidates: Sequence[Candidate], slo: Slo) -> None:
    results, chosen = [candidate.result for candidate in candidates], recommend(candidates)
    panels = {
        "Good requests, %": ([100 * each.good_share for each in results], 100 * SLO_ATTAINMENT_TARGET),
        "TTFT p90, ms": (
            [each.first_token_ms.p90 if each.first_token_ms else 0 for each in results],
            1000 * slo.ttft_s,
        ),
        "ITL p99, ms": (
            [each.gap_ms.p99 if each.gap_ms else 0 for each in results],
            1000 * slo.itl_s,
        ),
    }
    names = [str(candidate.layout) for candidate in candidates]
    colours = [
        _RECOMMENDED if each is chosen else _ENOUGH if each.meets_slo else _NOT_ENOUGH for each in candidates
    ]
    figure = Figure(figsize=(12, 1.5 + 0.35 * len(candidates)), layout="constrained")
    figure.suptitle(f"{title}. Recommended: {chosen.layout if chosen else 'none'}")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, (values, limit)) in zip(all_axes, panels.items(), strict=True):
        axes.barh(names, values, color=colours)
        axes.axvline(limit, color=LIMIT_COLOUR, linestyle="--")
        axes.set_xlabel(label)
        if max(values) > 10 * limit:  # On a linear axis, an overloaded layout would hide the others.
            axes.set_xscale("log")
            use_decimal_ticks(axes.xaxis)
    all_axes[0].invert_yaxis()
    figure.savefig(path)
