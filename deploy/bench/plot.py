"""Plots a sweep: TTFT and ITL against the request rate, and each server's goodput."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .goodput import SweepResult, describe_workload
from .results import SLO_ATTAINMENT_TARGET, RequestResult, percentile

LIMIT_COLOUR = "#b2182b"
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#555555", "#d55e00", "#999933")
_MARKERS = "os^Dv"


def use_decimal_ticks(axis: Axis, steps: tuple[float, ...] = (1,)) -> None:
    """Labels a logarithmic axis with plain numbers, at these multiples of each power of ten."""
    axis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))


def write_plot(path: str, result: SweepResult) -> None:
    figure = Figure(figsize=(14, 4.8), layout="constrained")
    figure.suptitle(describe_workload(result))
    ttft, itl, goodput = figure.subplots(1, 3)
    ttft.set_title(f"p{100 * SLO_ATTAINMENT_TARGET:g} TTFT")
    _draw_latency(ttft, result, lambda each: each.first_token_ms or 0, [result.first_token_limit_ms])
    itl.set_title(f"p{100 * SLO_ATTAINMENT_TARGET:g} of the requests' p99 ITL")
    _draw_latency(itl, result, lambda each: each.gap_p99_ms or 0, result.gap_limits_ms)
    _draw_goodput(goodput, result)
    names = [server.name.replace("$", r"\$") for server in result.servers]  # `$` would start mathtext.
    marks = [*ttft.get_lines()[: len(names)], *ttft.collections[:1]]
    names += ["some requests failed, and are left out"] * bool(ttft.collections)
    figure.legend(marks, names, loc="outside lower center", ncols=min(6, len(names)), frameon=False)
    figure.savefig(path)


def _draw_latency(
    axes: Axes, result: SweepResult, latency_ms: Callable[[RequestResult], float], limits_ms: list[float]
) -> None:
    for index, server in enumerate(result.servers):
        points = {}
        for run in server.runs:
            if times_ms := sorted(latency_ms(each) for each in run.result.requests if each.error is None):
                points[run.rate] = percentile(times_ms, 100 * SLO_ATTAINMENT_TARGET)
        marker = _MARKERS[index % len(_MARKERS)]
        axes.plot([*points], [*points.values()], color=_colour(index), marker=marker, markersize=4)
        if failed := [run.rate for run in server.runs if run.result.failed and run.rate in points]:
            axes.scatter(failed, [points[rate] for rate in failed], color="black", marker="x", zorder=3)
    for limit_ms in limits_ms:
        axes.axhline(limit_ms, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
        beside = axes.get_yaxis_transform()
        axes.text(1.01, limit_ms, f"{limit_ms:,g}", color=LIMIT_COLOUR, va="center", transform=beside)
    axes.set(xlabel="Requests/s", ylabel="ms", xlim=(0, None))
    axes.grid(alpha=0.25)
    if min(limits_ms) > 0:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        use_decimal_ticks(axes.yaxis, (1, 2, 5) if high < 2000 * low else (1,))


def _draw_goodput(axes: Axes, result: SweepResult) -> None:
    width = 0.8 / len(result.servers)
    for index, server in enumerate(result.servers):
        places = [limit - 0.4 + (index + 0.5) * width for limit in range(len(server.goodput))]
        bars = axes.bar(places, [each.rate or 0 for each in server.goodput], width, color=_colour(index))
        labels = [str(each).replace("at least ", "≥").replace("under ", "<") for each in server.goodput]
        axes.bar_label(bars, labels, padding=2, fontsize=9, rotation=90 * (len(bars) / width > 12))
    axes.set_xticks(range(len(result.gap_limits_ms)), [f"{each:g} ms" for each in result.gap_limits_ms])
    axes.set(title="Goodput", xlabel="ITL SLO", ylabel="Requests/s", ymargin=0.15)
    axes.set_ylim(bottom=0)


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
