"""Builds the requests that `plan` simulates, either at random or from the busiest part of a trace."""

import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..bench.settings import Lengths
from ..bench.workload import Arrival, draw_arrivals
from .profile import Profile
from .sizing import Load, Slo, check_device_count, mean_batch_size, pool_sizes

BLOCK_TOKENS = 512  # Each of a trace's `hash_ids` stands for this many tokens.

_MIN_WINDOW_S = 120.0
_MIN_WINDOW_REQUESTS = 500


@dataclass(frozen=True)
class Workload:
    """The requests to simulate, with their averages."""

    load: Load
    arrivals: Sequence[Arrival]
    measured: slice  # The other requests only bring the cluster to its steady state and keep it there.


def synthetic_workload(
    profile: Profile, slo: Slo, rate: float, input_len: Lengths, output_len: Lengths
) -> Workload:
    """Returns Poisson arrivals with uniformly distributed lengths.

    There are enough for the decode batches to turn over several times, and for a growing queue to show.
    """
    load = Load(rate, *((each.shortest + each.longest) / 2 for each in (input_len, output_len)))
    sizes = pool_sizes(profile, load, slo)
    check_device_count(sum(sizes))
    count = round(
        max(500, 150 * sizes.prefill, 6 * sizes.decode * mean_batch_size(profile, load, sizes.decode))
    )
    return Workload(load, draw_arrivals(rate, input_len, output_len, count), slice(count // 6, -count // 6))


def busiest_window(arrivals: Sequence[Arrival]) -> Sequence[Arrival]:
    """Returns the requests of the time window with the most tokens.

    Pools that can serve this window can serve the rest of the trace, which would take long to simulate.
    """
    times = [arrival.timestamp for arrival in arrivals]
    window_ms = max(1000 * _MIN_WINDOW_S, (times[-1] - times[0]) * _MIN_WINDOW_REQUESTS / len(times))
    tokens = [0, *accumulate(arrival.input_length + arrival.output_length for arrival in arrivals)]
    spans = ((first, bisect_right(times, time + window_ms)) for first, time in enumerate(times))
    first, end = max(spans, key=lambda span: tokens[span[1]] - tokens[span[0]])
    return arrivals[first:end]


def mean_load(arrivals: Sequence[Arrival]) -> Load:
    """Returns the request rate and the mean lengths of a trace."""
    duration_s = max(1.0, (arrivals[-1].timestamp - arrivals[0].timestamp) / 1000)
    return Load(
        len(arrivals) / duration_s,
        statistics.fmean(arrival.input_length for arrival in arrivals),
        statistics.fmean(arrival.output_length for arrival in arrivals),
        statistics.fmean(_cached_prefix_lengths(arrivals)),
    )


def _cached_prefix_lengths(arrivals: Sequence[Arrival]) -> Iterator[int]:
    """Yields, for each prompt, the number of leading tokens that an earlier prompt also had."""
    seen: set[int] = set()
    for arrival in arrivals:
        prefixes = list(accumulate(arrival.hash_ids, lambda prefix, block: hash((prefix, block))))
        yield min(arrival.input_length, BLOCK_TOKENS * len(seen.intersection(prefixes)))
        seen.update(prefixes)
