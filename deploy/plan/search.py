"""Finds the layout with the fewest devices that meets the SLO.

The search starts at the estimate of `sizing.py`, and simulates neighbouring layouts. `command.py` and the Ray
autoscaler's simulation process call it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...common.errors import SetupError
from ..bench.results import SLO_ATTAINMENT_TARGET, BenchResult, summarise
from ..bench.settings import BenchSettings
from ..bench.workload import Arrival
from .dp_attention import DpAttention
from .prediction import Layout, predict
from .profile import Profile
from .sizing import MAX_DEVICES, Slo, check_device_count, mean_batch_size, pool_sizes
from .workload import Workload

CHUNK_SIZES = (32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
# A layout that misses the SLO with this many times the estimated devices is not short of devices.
_MAX_GROWTH = 3


@dataclass(frozen=True)
class Candidate:
    """A layout that was simulated, with its result."""

    layout: Layout
    result: BenchResult

    @property
    def meets_slo(self) -> bool:
        return self.result.good_share >= SLO_ATTAINMENT_TARGET


def recommend(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the smallest candidate that meets the SLO. A tie goes to colocated workers, which are simpler.

    The output of `plan` calls such workers "unsplit".
    """
    good = (candidate for candidate in candidates if candidate.meets_slo)
    return min(
        good, key=lambda t: (t.layout.devices, t.layout.prefill > 0, -t.result.good_share), default=None
    )


@dataclass(frozen=True)
class Simulator:
    """Simulates layouts of one kind of worker, and judges them by one SLO."""

    profile: Profile  # of one device; with `dp_attention`, its `rank_profile`
    slo: Slo
    link_bytes_per_s: float = math.inf
    dp_attention: DpAttention | None = None
    progress: Callable[[str], None] = lambda _: None

    @property
    def ranks(self) -> int:
        """The number of devices in a worker."""
        return self.dp_attention.size if self.dp_attention else 1

    def evaluate(self, layout: Layout, workload: Workload, patience_s: float = math.inf) -> Candidate:
        self.progress(f"{layout} at {workload.load.requests_per_s:,.4g} requests/s")
        traces = predict(
            self.profile, layout, workload.arrivals, self.link_bytes_per_s, self.dp_attention, patience_s
        )
        limits = BenchSettings(
            first_token_limit_ms=1000 * self.slo.ttft_s, gap_limit_ms=1000 * self.slo.itl_s
        )
        return Candidate(layout, summarise(limits, "", traces[workload.measured]))

    def check_slo_is_reachable(self, arrivals: Sequence[Arrival]) -> None:
        """Raises `SetupError` if a request does not fit in a worker, or an idle worker misses the SLO."""
        profile, slo = self.profile, self.slo
        longest = max(each.input_length + each.output_length for each in arrivals)
        if longest > profile.max_total_tokens // profile.page_size * profile.page_size:
            raise SetupError(
                f"a request of {longest} tokens does not fit in a worker's KV cache, "
                f"which by the profile's `max_total_tokens` holds {profile.max_total_tokens}"
            )
        idle_s = {
            "--gap-limit-ms": [
                profile.step_s(1, each.input_length) * (each.output_length > 1) for each in arrivals
            ],
            # A prompt with `hash_ids` may hit the prefix cache.
            "--first-token-limit-ms": [
                profile.overhead_s(each.input_length, has_handoff=False)
                + profile.prefill_s(1 if each.hash_ids else each.input_length)
                for each in arrivals
            ],
        }
        for (flag, times_s), limit_s in zip(idle_s.items(), (slo.itl_s, slo.ttft_s), strict=True):
            if (needed_s := sorted(times_s)[int(SLO_ATTAINMENT_TARGET * (len(times_s) - 1))]) > limit_s:
                raise SetupError(
                    f"no number of workers meets {flag} {1000 * limit_s:g}: "
                    f"an idle worker needs {1000 * needed_s:.1f} ms "
                    f"for {SLO_ATTAINMENT_TARGET:.0%} of the requests"
                )


class Search:
    """The search for one workload. It simulates each layout at most once."""

    def __init__(self, simulator: Simulator, workload: Workload) -> None:
        self._simulator, self._workload = simulator, workload
        self._profile, self._slo, self._ranks = simulator.profile, simulator.slo, simulator.ranks
        self._candidates: dict[Layout, Candidate] = {}

    def find_disaggregated(self) -> Candidate:
        """Returns the smallest disaggregated layout that meets the SLO, or the one at which it gave up."""
        self._simulator.check_slo_is_reachable(self._workload.arrivals)
        prefill, decode = (
            math.ceil(devices / self._ranks)
            for devices in pool_sizes(self._profile, self._workload.load, self._slo)
        )
        estimate = Layout(prefill, decode, ranks=self._ranks)
        check_device_count(estimate.devices)
        max_devices = min(MAX_DEVICES, _MAX_GROWTH * estimate.devices + 2)
        return self._evaluate(self._hill_climb(estimate, max_devices))

    def run(self) -> list[Candidate]:
        """Searches disaggregated and unsplit layouts, and returns all candidates, the smallest first."""
        disaggregated = self.find_disaggregated().layout
        # An unsplit layout matters only if it needs no more devices.
        workers = disaggregated.devices // self._ranks
        while workers and self._meets_slo_unsplit(workers):
            workers -= _stride(workers)
        if self._profile.sharing and disaggregated.devices <= 3:
            self._evaluate(Layout(1, 1, is_shared=True))
        return sorted(
            self._candidates.values(),
            key=lambda candidate: (candidate.layout.devices, candidate.layout.prefill),
        )

    def _hill_climb(self, layout: Layout, max_devices: int) -> Layout:
        """Grows whichever pool helps more until the SLO is met, then shrinks each while it still is."""
        while not self._evaluate(layout).meets_slo:
            if not (larger := [each for each in _neighbours(layout, +1) if each.devices <= max_devices]):
                return layout
            layout = max(larger, key=self._score)
        while smaller := next(
            (each for each in _neighbours(layout, -1) if self._evaluate(each).meets_slo), None
        ):
            layout = smaller
        return layout

    def _score(self, layout: Layout) -> tuple[float, float]:
        """Ranks by SLO attainment, and then by mean latency, which differs even if attainment is 0."""
        result = self._evaluate(layout).result
        return round(result.good_share, 2), -(result.latency_ms.mean if result.latency_ms else float("inf"))

    def _meets_slo_unsplit(self, workers: int) -> bool:
        chunks = chunk_sizes_to_try(self._profile, self._workload, self._slo, workers * self._ranks)
        return any(self._evaluate(Layout(0, workers, chunk, ranks=self._ranks)).meets_slo for chunk in chunks)

    def _evaluate(self, layout: Layout) -> Candidate:
        if layout not in self._candidates:
            self._candidates[layout] = self._simulator.evaluate(layout, self._workload)
        return self._candidates[layout]


def chunk_sizes_to_try(profile: Profile, workload: Workload, slo: Slo, devices: int) -> list[int | None]:
    """Returns the chunked prefill sizes to try on unsplit workers. None stands for the profile's.

    If the profile's size breaks the ITL limit, the two largest sizes that keep it come first. The profile's
    is still tried, because it can be enough when prompts are rare.
    """
    load, longest = workload.load, max(each.input_length for each in workload.arrivals)
    batch_size = min(profile.max_running_requests, 1 + 2 * mean_batch_size(profile, load, devices))

    def meets_itl(chunk: int) -> bool:
        query_key_pairs = chunk * min(longest, 2 * load.prompt_tokens) / 2
        return (
            profile.step_s(batch_size, batch_size * load.prompt_tokens, chunk, query_key_pairs) <= slo.itl_s
        )

    if profile.chunked_prefill_size > 0 and meets_itl(profile.chunked_prefill_size):
        return [None]
    return [*[chunk for chunk in reversed(CHUNK_SIZES) if meets_itl(chunk)][:2], None]


def _neighbours(layout: Layout, direction: int) -> list[Layout]:
    """Returns the layouts in which one pool is a stride larger (+1) or smaller (-1)."""
    prefill, decode = (size + direction * _stride(size) for size in (layout.prefill, layout.decode))
    changed = replace(layout, prefill=prefill), replace(layout, decode=decode)
    return [each for each in changed if each.prefill and each.decode]


def _stride(workers: int) -> int:
    """Returns by how many workers the search changes a pool: 5%, which is the prediction's precision."""
    return max(1, workers // 20)
