"""An engine's histograms in Prometheus's form."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from .request_timing import BUCKETS, Spread


def histogram(
    name: str,
    description: str,
    labels: Sequence[str],
    series: Iterable[tuple[Sequence[str], Spread]],
    scale: float = 1,
) -> HistogramMetricFamily:
    """Each series has its values of the labels. `scale` changes the unit."""
    family = HistogramMetricFamily(name, description, labels=labels)
    edges = [*(floatToGoString(round(edge * scale, 9)) for edge in BUCKETS), "+Inf"]  # type: ignore[no-untyped-call]
    for values, spread in series:
        family.add_metric(
            values, list(zip(edges, accumulate(spread.counts), strict=True)), spread.total * scale
        )
    return family
