"""Finds the layout with the fewest devices that meets the targets, by simulating those near an estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...common.errors import SetupError
from ..bench.arrivals import Arrival, draw
from ..bench.results import GOOD_SHARE, BenchResult, summarise
from ..bench.settings import BenchSettings, Lengths
from .prediction import Layout, predict
from .profile import Profile
from .sizing import Load, Targets, mean_batch, pool_sizes

MOST_DEVICES = 256

_CHUNK_SIZES = (32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
_MOST_GROWTH = 3  # times the estimate; what still misses the targets then does not lack devices


@dataclass(frozen=True)
class Trial:
    layout: Layout
    result: BenchResult

    @property
    def is_good(self) -> bool:
        return self.result.good_share >= GOOD_SHARE


@dataclass(frozen=True)
class Workload:
    load: Load
    arrivals: Sequence[Arrival]
    judged: slice  # the others bring the cluster to its steady state, and keep it there


def best(trials: Sequence[Trial]) -> Trial | None:
    """With as many devices, not splitting is simpler."""
    good = (trial for trial in trials if trial.is_good)
    return min(
        good, key=lambda t: (t.layout.devices, t.layout.prefill > 0, -t.result.good_share), default=None
    )


def requests_to_settle(profile: Profile, load: Load, targets: Targets) -> int:
    """Enough for decode's batches to turn over several times, and for a queue that grows to show."""
    sizes = pool_sizes(profile, load, targets)
    _require_few_enough(sum(sizes))
    return round(max(500, 150 * sizes.prefill, 6 * sizes.decode * mean_batch(profile, load, sizes.decode)))


def drawn_workload(
    profile: Profile, targets: Targets, rate: float, input_len: Lengths, output_len: Lengths
) -> Workload:
    load = Load(rate, *((each.shortest + each.longest) / 2 for each in (input_len, output_len)))
    count = requests_to_settle(profile, load, targets)
    return Workload(load, draw(rate, input_len, output_len, count), slice(count // 6, -count // 6))


class Search:
    def __init__(
        self,
        profile: Profile,
        workload: Workload,
        targets: Targets,
        link_bytes_per_s: float,
        progress: Callable[[str], None],
    ) -> None:
        self._profile = profile
        self._workload = workload
        self._targets = targets
        self._link_bytes_per_s = link_bytes_per_s
        self._progress = progress
        self._trials: dict[Layout, Trial] = {}

    def find_split(self) -> Trial:
        """The smallest that is good, or else the one at which the search has given up."""
        self._require_reachable()
        estimate = Layout(*pool_sizes(self._profile, self._workload.load, self._targets))
        _require_few_enough(estimate.devices)
        most = min(MOST_DEVICES, _MOST_GROWTH * estimate.devices + 2)
        return self._try(self._walk(estimate, most))

    def run(self) -> list[Trial]:
        """All that were tried, fewest devices first."""
        split = self.find_split().layout
        workers = split.devices  # not splitting is of interest only where it needs no more
        while workers and self._serves_unsplit(workers):
            workers -= _stride(workers)
        if self._profile.sharing and split.devices <= 3:
            self._try(Layout(1, 1, is_shared=True))
        return sorted(self._trials.values(), key=lambda trial: (trial.layout.devices, trial.layout.prefill))

    def _walk(self, layout: Layout, most_devices: int) -> Layout:
        """Grows the pool that helps more until the targets are met, then shrinks any that can spare some."""
        while not self._try(layout).is_good:
            if not (larger := [each for each in _neighbours(layout, +1) if each.devices <= most_devices]):
                return layout
            layout = max(larger, key=self._merit)
        while smaller := next((each for each in _neighbours(layout, -1) if self._try(each).is_good), None):
            layout = smaller
        return layout

    def _merit(self, layout: Layout) -> tuple[float, float]:
        """Far from the targets no request is good, and only their times show what has helped."""
        result = self._try(layout).result
        return round(result.good_share, 2), -(result.latency_ms.mean if result.latency_ms else float("inf"))

    def _serves_unsplit(self, workers: int) -> bool:
        return any(self._try(Layout(0, workers, chunk)).is_good for chunk in self._chunk_sizes(workers))

    def _chunk_sizes(self, workers: int) -> list[int | None]:
        """The largest whose steps keep to the gap, and the profile's, which does where prompts are rare."""
        profile, load = self._profile, self._workload.load
        rows = min(profile.max_running_requests, 1 + 2 * mean_batch(profile, load, workers))
        context, longest = (
            rows * load.prompt_tokens,
            max(each.input_length for each in self._workload.arrivals),
        )

        def keeps_gap(chunk: int) -> bool:
            pairs = chunk * min(longest, 2 * load.prompt_tokens) / 2
            return profile.step_s(rows, context, chunk, pairs) <= self._targets.gap_s

        if profile.chunked_prefill_size > 0 and keeps_gap(profile.chunked_prefill_size):
            return [None]
        return [*[chunk for chunk in reversed(_CHUNK_SIZES) if keeps_gap(chunk)][:2], None]

    def _try(self, layout: Layout) -> Trial:
        if layout not in self._trials:
            self._progress(str(layout))
            traces = predict(self._profile, layout, self._workload.arrivals, self._link_bytes_per_s)
            limits = BenchSettings(
                first_token_limit_ms=1000 * self._targets.first_token_s,
                gap_limit_ms=1000 * self._targets.gap_s,
            )
            self._trials[layout] = Trial(layout, summarise(limits, "", traces[self._workload.judged]))
        return self._trials[layout]

    def _require_reachable(self) -> None:
        profile, arrivals, targets = self._profile, self._workload.arrivals, self._targets
        longest = max(each.input_length + each.output_length for each in arrivals)
        if longest > profile.max_total_tokens // profile.page_size * profile.page_size:
            raise SetupError(
                f"a request of {longest} tokens does not fit in a worker's pool, "
                f"which by the profile's `max_total_tokens` holds {profile.max_total_tokens}"
            )
        idle_s = {
            "--gap-limit-ms": [
                profile.step_s(1, each.input_length) * (each.output_length > 1) for each in arrivals
            ],
            # A prompt with `hash_ids` may be in the cache.
            "--first-token-limit-ms": [
                profile.overhead_s(each.input_length, is_split=False)
                + profile.prompt_s(1 if each.hash_ids else each.input_length)
                for each in arrivals
            ],
        }
        for (flag, times_s), limit_s in zip(
            idle_s.items(), (targets.gap_s, targets.first_token_s), strict=True
        ):
            if (needed_s := sorted(times_s)[int(GOOD_SHARE * (len(times_s) - 1))]) > limit_s:
                raise SetupError(
                    f"no number of workers meets {flag} {1000 * limit_s:g}: "
                    f"an idle one needs {1000 * needed_s:.1f} ms for {GOOD_SHARE:.0%} of the requests"
                )


def _neighbours(layout: Layout, direction: int) -> list[Layout]:
    prefill, decode = (size + direction * _stride(size) for size in (layout.prefill, layout.decode))
    changed = Layout(prefill, layout.decode), Layout(layout.prefill, decode)
    return [each for each in changed if each.prefill and each.decode]


def _stride(workers: int) -> int:
    """A large pool changes by a twentieth, since the prediction is no finer."""
    return max(1, workers // 20)


def _require_few_enough(devices: int) -> None:
    if devices > MOST_DEVICES:
        raise SetupError(
            f"this workload needs about {devices} workers, and at most {MOST_DEVICES} are simulated; "
            "plan for a part of it, and multiply"
        )
