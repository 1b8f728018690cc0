"""Derives goodput from the runs of a sweep, and chooses the next rate to run.

Goodput is the highest request rate at which 90% of requests meet the TTFT and ITL SLOs. The structs are also
the JSON that `bench --sweep` writes.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from .results import SLO_ATTAINMENT_TARGET, BenchResult, RequestResult

VERSION = 1
_SEARCH_PRECISION = 1.05  # The search ends when a passing and a failing rate are within this ratio.


class SloAttainment(Struct, frozen=True):
    """The share of a run's requests that met the TTFT SLO and one ITL SLO."""

    gap_limit_ms: float
    good_share: float  # the SLO attainment, from 0 to 1
    good_share_without_stalls: float  # with the load generator's own delays and errors removed

    @property
    def is_met(self) -> bool:
        return self.good_share >= SLO_ATTAINMENT_TARGET

    @property
    def is_inconclusive(self) -> bool:
        """Whether the run missed the SLOs, but would have met them without the load generator's stalls."""
        return not self.is_met and self.good_share_without_stalls >= SLO_ATTAINMENT_TARGET


class Run(Struct, frozen=True):
    """One benchmark run of a sweep, at one request rate."""

    rate: float
    verdicts: list[SloAttainment]  # one for each ITL SLO, in the sweep's order
    stalled_s: float  # the total time for which the load generator was stalled
    result: BenchResult


class Goodput(Struct, frozen=True):
    """A server's goodput at one ITL SLO, which lies between `rate` and `missed_rate`."""

    gap_limit_ms: float
    rate: float | None  # the highest rate that met the SLOs
    missed_rate: float | None  # the next higher rate that was run
    generator_was_limit: bool  # The miss may be the load generator's fault, so the server may do more.

    def __str__(self) -> str:
        if self.rate is None:
            return "unknown" if self.generator_was_limit else f"under {self.missed_rate:g}"
        return "at least " * (self.missed_rate is None or self.generator_was_limit) + f"{self.rate:g}"


class ServerResult(Struct):
    """One server's runs, and its goodput at each ITL SLO."""

    name: str
    url: str
    model: str
    goodput: list[Goodput] = []
    runs: list[Run] = []  # lowest rate first
    problem: str | None = None  # why this server's sweep ended early

    def add(self, run: Run) -> None:
        self.runs = sorted([*self.runs, run], key=lambda each: each.rate)
        self.goodput = [_goodput(self.runs, index) for index in range(len(run.verdicts))]


class SweepResult(Struct, kw_only=True):
    version: int = VERSION
    input_len: str
    output_len: str
    images: str | None = None  # as in `BenchResult`
    seed: int
    duration_s: float
    first_token_limit_ms: float
    gap_limits_ms: list[float]
    servers: list[ServerResult] = []


def slo_attainment(requests: Sequence[RequestResult], ttft_limit_ms: float, itl_limit_ms: float) -> float:
    return sum(each.is_good(ttft_limit_ms, itl_limit_ms) for each in requests) / len(requests)


def next_rate(goodput: Sequence[Goodput], lowest: float, highest: float) -> float | None:
    """Returns the next rate to run, or None when the search is over.

    For each SLO, the rate doubles or halves until two runs bracket the goodput, and is then bisected.
    """
    for each in goodput:
        if each.rate and each.missed_rate:
            if each.missed_rate > each.rate * _SEARCH_PRECISION:
                return float(f"{math.sqrt(each.rate * each.missed_rate):.3g}")
        elif each.rate and 2 * each.rate <= highest:
            return 2 * each.rate
        elif each.missed_rate and each.missed_rate / 2 >= lowest:
            return each.missed_rate / 2
    return None


def _goodput(runs: Sequence[Run], limit: int) -> Goodput:
    passed = max((run.rate for run in runs if run.verdicts[limit].is_met), default=None)
    missed = next((run for run in runs if run.rate > (passed or 0)), None)
    return Goodput(
        runs[0].verdicts[limit].gap_limit_ms,
        passed,
        missed.rate if missed else None,
        missed is not None and missed.verdicts[limit].is_inconclusive,
    )


def describe_workload(result: BenchResult | SweepResult) -> str:
    images = f", images: {result.images}" if result.images else ""
    return f"{result.input_len} tokens in, {result.output_len} out{images}"
