"""What a sweep's runs show, and which rate to try next. These structs are also the JSON of `--sweep`."""

import math
from collections.abc import Sequence

from msgspec import Struct

from .results import GOOD_SHARE, BenchResult, RequestResult

VERSION = 1
PRECISION = 1.05  # a search ends when a rate that holds and one that does not are this close


class SloAttainment(Struct, frozen=True):
    gap_limit_ms: float
    good_share: float
    good_share_without_stalls: float  # if the load generator's own delays and errors are excused

    @property
    def holds(self) -> bool:
        return self.good_share >= GOOD_SHARE

    @property
    def is_in_doubt(self) -> bool:
        return not self.holds and self.good_share_without_stalls >= GOOD_SHARE


class Run(Struct, frozen=True):
    rate: float
    verdicts: list[SloAttainment]  # in the order of the sweep's gap limits
    stalled_s: float  # for which the load generator was behind
    result: BenchResult


class Goodput(Struct, frozen=True):
    gap_limit_ms: float
    rate: float | None  # the highest that held
    missed_rate: float | None  # the next higher one that was run
    generator_was_limit: bool  # at that one, so that the server may do more

    def __str__(self) -> str:
        if self.rate is None:
            return "unknown" if self.generator_was_limit else f"under {self.missed_rate:g}"
        return "at least " * (self.missed_rate is None or self.generator_was_limit) + f"{self.rate:g}"


class ServerResult(Struct):
    name: str
    url: str
    model: str
    goodput: list[Goodput] = []
    runs: list[Run] = []  # lowest rate first
    problem: str | None = None  # why its sweep ended early

    def add(self, run: Run) -> None:
        self.runs = sorted([*self.runs, run], key=lambda each: each.rate)
        self.goodput = [_goodput(self.runs, index) for index in range(len(run.verdicts))]


class SweepResult(Struct, kw_only=True):
    version: int = VERSION
    input_len: str
    output_len: str
    seed: int
    duration_s: float
    first_token_limit_ms: float
    gap_limits_ms: list[float]
    servers: list[ServerResult] = []


def good_share(requests: Sequence[RequestResult], first_token_limit_ms: float, gap_limit_ms: float) -> float:
    return sum(each.is_good(first_token_limit_ms, gap_limit_ms) for each in requests) / len(requests)


def next_rate(goodput: Sequence[Goodput], lowest: float, highest: float) -> float | None:
    """Doubles or halves until a limit's goodput lies between two rates, and then bisects. None at the end."""
    for each in goodput:
        if each.rate and each.missed_rate:
            if each.missed_rate > each.rate * PRECISION:
                return float(f"{math.sqrt(each.rate * each.missed_rate):.3g}")
        elif each.rate and 2 * each.rate <= highest:
            return 2 * each.rate
        elif each.missed_rate and each.missed_rate / 2 >= lowest:
            return each.missed_rate / 2
    return None


def _goodput(runs: Sequence[Run], limit: int) -> Goodput:
    held = max((run.rate for run in runs if run.verdicts[limit].holds), default=None)
    missed = next((run for run in runs if run.rate > (held or 0)), None)
    return Goodput(
        runs[0].verdicts[limit].gap_limit_ms,
        held,
        missed.rate if missed else None,
        missed is not None and missed.verdicts[limit].is_in_doubt,
    )
