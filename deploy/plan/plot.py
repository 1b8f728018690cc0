"""The layouts that were tried, against the limits."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ..bench.plot import LIMIT_COLOUR, label_plainly
from ..bench.results import GOOD_SHARE
from .search import Trial, best
from .sizing import Targets

_RECOMMENDED, _ENOUGH, _NOT_ENOUGH = "#1b7837", "#a6dba0", "#bbbbbb"


def write_plot(path: str, title: str, trials: Sequence[Trial], targets: Targets) -> None:
    results, chosen = [trial.result for trial in trials], best(trials)
    panels = {
        "Good requests, %": ([100 * each.good_share for each in results], 100 * GOOD_SHARE),
        "First token, 90th percentile, ms": (
            [each.first_token_ms.p90 if each.first_token_ms else 0 for each in results],
            1000 * targets.first_token_s,
        ),
        "Gap, 99th percentile, ms": (
            [each.gap_ms.p99 if each.gap_ms else 0 for each in results],
            1000 * targets.gap_s,
        ),
    }
    names = [str(trial.layout) for trial in trials]
    colours = [
        _RECOMMENDED if each is chosen else _ENOUGH if each.is_good else _NOT_ENOUGH for each in trials
    ]
    figure = Figure(figsize=(12, 1.5 + 0.35 * len(trials)), layout="constrained")
    figure.suptitle(f"{title}. Recommended: {chosen.layout if chosen else 'none'}")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, (values, limit)) in zip(all_axes, panels.items(), strict=True):
        axes.barh(names, values, color=colours)
        axes.axvline(limit, color=LIMIT_COLOUR, linestyle="--")
        axes.set_xlabel(label)
        if max(values) > 10 * limit:  # an overloaded layout would flatten the others
            axes.set_xscale("log")
            label_plainly(axes.xaxis)
    all_axes[0].invert_yaxis()
    figure.savefig(path)
