"""Compares the goodput of a disaggregated cluster with that of unsplit replicas on the same devices.

`command.py` calls it for `plan --compare-devices`. Each side is tuned: the disaggregated cluster by its share
of prefill workers, and the replicas by their chunked prefill size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .prediction import Layout
from .search import CHUNK_SIZES, Candidate, Simulator, chunk_sizes_to_try
from .sizing import pool_sizes
from .traffic import Traffic

RATE_STEP = 1.05  # The rates that are tried are its powers, and a rate's exponent is called its level.
_LOWEST_ESTIMATE = 0.01  # requests per second
_MAX_STEPS_DOWN = 64  # A layout that fails at a 23rd of the first rate is taken to have no goodput.


@dataclass(frozen=True)
class Goodput:
    """The highest rate that a layout was found to sustain, with its result at that rate."""

    requests_per_s: float  # 0 if it sustains none; the result is then that of the lowest rate tried
    candidate: Candidate


class _Start(NamedTuple):
    """Where a search begins."""

    rates: tuple[float, float]  # for each device, disaggregated and unsplit
    prefill_share: float
    chunk: int | None


class Comparison:
    """Finds goodputs for one kind of traffic. It simulates each layout at most once at each rate."""

    def __init__(self, simulator: Simulator, traffic: Traffic) -> None:
        self._simulator, self._traffic = simulator, traffic
        self._candidates: dict[tuple[Layout, int], Candidate] = {}
        self._previous: _Start | None = None

    def run(self, devices: int) -> tuple[Goodput, Goodput]:
        """Returns the goodput of the best disaggregated layout, and that of the best unsplit one.

        The search starts from the previous call's result, scaled to these devices, or else from an estimate.
        """
        workers, ranks = devices // self._simulator.ranks, self._simulator.ranks

        def other_shares(layout: Layout) -> list[Layout]:
            stride = max(1, workers // 16)
            counts = layout.prefill - stride, layout.prefill + stride
            return [replace(layout, prefill=n, decode=workers - n) for n in counts if 0 < n < workers]

        def other_chunks(layout: Layout) -> list[Layout]:
            chunks = [*CHUNK_SIZES, None]
            at = chunks.index(layout.chunked_prefill_size)
            return [replace(layout, chunked_prefill_size=n) for n in chunks[max(0, at - 1) : at + 2]]

        start = self._previous or self._estimate(devices)
        prefill = min(workers - 1, max(1, round(workers * start.prefill_share)))
        split_level, unsplit_level = (round(math.log(devices * each, RATE_STEP)) for each in start.rates)
        split = self._tune(Layout(prefill, workers - prefill, ranks=ranks), split_level, other_shares)
        unsplit = self._tune(Layout(0, workers, start.chunk, ranks=ranks), unsplit_level, other_chunks)
        if split.requests_per_s and unsplit.requests_per_s:
            self._previous = _Start(
                (split.requests_per_s / devices, unsplit.requests_per_s / devices),
                split.candidate.layout.prefill / workers,
                unsplit.candidate.layout.chunked_prefill_size,
            )
        return split, unsplit

    def _estimate(self, devices: int) -> _Start:
        """Finds the highest rate that fits by the queueing formulas, with room for the reused prefixes."""
        profile, slo, traffic = self._simulator.profile, self._simulator.slo, self._traffic

        def devices_for(rate: float) -> tuple[int, int]:
            prefill, decode = pool_sizes(profile, replace(traffic.load, requests_per_s=rate), slo)
            return max(prefill, math.ceil(rate * traffic.reused_tokens / profile.max_total_tokens)), decode

        rate = _LOWEST_ESTIMATE
        while sum(needed := devices_for(rate * RATE_STEP)) <= devices:
            rate *= RATE_STEP
        chunk = chunk_sizes_to_try(profile, traffic.draw(rate), slo, devices)[0]
        return _Start((rate / devices, rate / devices), needed[0] / sum(needed), chunk)

    def _tune(self, layout: Layout, level: int, neighbours: Callable[[Layout], list[Layout]]) -> Goodput:
        """Finds the layout's highest good rate, and moves on while another layout is good at the next one."""
        layout = self._climb(layout, level, neighbours)
        while (good := self._highest_level(layout, level)) is not None:
            level = good + 1
            better = self._climb(layout, level, neighbours)
            if not self._evaluate(better, level).meets_slo:
                return Goodput(RATE_STEP**good, self._evaluate(layout, good))
            layout = better
        return Goodput(0.0, self._evaluate(layout, level - _MAX_STEPS_DOWN))

    def _climb(self, layout: Layout, level: int, neighbours: Callable[[Layout], list[Layout]]) -> Layout:
        """Moves to the best neighbour at this level, until a layout meets the SLO or none is better."""
        while not self._evaluate(layout, level).meets_slo:
            better = max([layout, *neighbours(layout)], key=lambda each: self._score(each, level))
            if better == layout:
                break
            layout = better
        return layout

    def _highest_level(self, layout: Layout, first: int) -> int | None:
        """Steps away from the first level by doubling distances until the verdict changes, and bisects."""
        is_good = self._evaluate(layout, first).meets_slo
        near, far = first, first + (1 if is_good else -1)
        while self._evaluate(layout, far).meets_slo == is_good:
            if first - far >= _MAX_STEPS_DOWN:
                return None
            near, far = far, first + 2 * (far - first)
        good, bad = sorted((near, far))
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._evaluate(layout, middle).meets_slo else (good, middle)
        return good

    def _score(self, layout: Layout, level: int) -> float:
        return round(self._evaluate(layout, level).result.good_share, 2)

    def _evaluate(self, layout: Layout, level: int) -> Candidate:
        if (layout, level) not in self._candidates:
            workload = self._traffic.draw(RATE_STEP**level)
            # A request that takes longer than this has missed the SLO.
            slo, longest = self._simulator.slo, max(each.output_length for each in workload.arrivals)
            patience_s = slo.ttft_s + 2 * longest * slo.itl_s
            self._candidates[layout, level] = self._simulator.evaluate(layout, workload, patience_s)
        return self._candidates[layout, level]
