"""Samples the cluster once a second, and builds the `StatusReport` of the last minute from those samples."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile

from ... import __version__
from ...common.api.errors import ApiError
from ...common.api.http.request_log import RequestLog
from ...common.observability.request_timing import STAGES
from ...common.protocol.engine import EngineStats
from ..workers.worker import Worker
from .report import Latency, Percentiles, Point, PoolReport, Rates, StageRow, State, StatusReport, WorkerRow

_INTERVAL_S = 1.0
_INTERVALS = 60
_INTERVALS_PER_POINT = 5  # engines report twice a second, so a single interval would flicker
_WORKERS_PER_ITERATION = 64  # sampling this many takes about a millisecond, during which every stream waits
_USUAL_STAGES = {
    "prefill": ("reservation", "queue", "prefill", "transfer"),
    "decode": ("admission", "receive", "queue", "decode"),
}
_UNSPLIT_STAGES = {"decode": ("queue", "prefill", "decode")}

# A counter's key is a name, a role and a name, or a role, a request stage and a name.
Counts = dict[str | tuple[str, ...], float]


class StatusCollector:
    """Builds the status page's report, with the cluster's rates and latencies.

    It uses only what the router already receives, so a viewer adds no load on the workers. `degradation`
    raises an `ApiError` if no request can be served. `--mini-lb` passes neither `retries` nor `stats_of`,
    because it has no connection to the engines.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        request_log: RequestLog,
        degradation: Callable[[], str | None],
        retries: Callable[[], int] | None = None,
        stats_of: Callable[[Worker], EngineStats | None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
        unsplit: bool = False,
    ) -> None:
        self._usual_stages = _UNSPLIT_STAGES if unsplit else _USUAL_STAGES
        self._workers = workers
        self._request_log = request_log
        self._degradation = degradation
        self._retries = retries
        self._stats_of = stats_of
        self._clock = clock
        self._last: dict[object, Counts] = {self: self._router_counts()}
        self._intervals: deque[Counts] = deque(maxlen=_INTERVALS)
        self._history: deque[Point] = deque(maxlen=_INTERVALS)

    async def run(self) -> None:
        self._last[self] = self._router_counts()  # the server may have been loading until now
        while True:
            await asyncio.sleep(_INTERVAL_S)
            await self.sample()

    async def sample(self) -> None:
        """Records how much each counter has grown since the last sample.

        Engines are keyed by boot id, so one that joins or restarts causes no jump.
        """
        latest: dict[object, Counts] = {self: self._router_counts()}
        deltas = _total([_deltas(self._last[self], latest[self])])
        for count, worker in enumerate(list(self._workers), 1):
            if count % _WORKERS_PER_ITERATION == 0:
                await asyncio.sleep(0)
            if stats := self._stats_of(worker):
                key = worker.info.boot_id, worker.role
                latest[key] = counts = _engine_counts(worker.role, stats)
                for name, value in _deltas(self._last.get(key, counts), counts).items():
                    deltas[name] += value
        self._last = latest
        self._intervals.append(deltas)
        recent = _total(list(self._intervals)[-_INTERVALS_PER_POINT:])
        self._history.append(Point(self._rates(recent), self._latency(recent["seconds"])))

    def report(self) -> StatusReport:
        state: State
        try:
            state = "degraded" if (cause := self._degradation()) else "ready"
        except ApiError as error:
            state, cause = "unavailable", str(error)
        window = _total(self._intervals)
        models = dict.fromkeys(each.served.name for each in self._workers if each.served and not each.problem)
        return StatusReport(
            version=__version__,
            model=", ".join(models) or None,
            state=state,
            cause=cause,
            requests_in_flight=self._request_log.open_requests,
            window_s=window["seconds"],
            rates=self._rates(window),
            latency=self._latency(window["seconds"]),
            pools=[self._pool(role, window) for role in self._usual_stages],
            history=list(self._history),
        )

    def _router_counts(self) -> Counts:
        statuses = self._request_log.statuses
        return {
            "seconds": self._clock(),
            "requests": statuses.total(),
            "failed": sum(count for status, count in statuses.items() if status >= 500),
            "refused": statuses[429],
            "retries": self._retries() if self._retries else 0,
        }

    def _rates(self, counts: Counts) -> Rates:
        seconds = counts["seconds"] or math.inf
        rates = Rates(counts["requests"] / seconds, round(counts["failed"]), round(counts["refused"]))
        if self._retries:
            rates.retries = round(counts["retries"])
            rates.output_tokens_per_s = counts["sampled"] / seconds
            rates.prompt_tokens_per_s = (counts["cached"] + counts["computed"]) / seconds
            rates.cache_hit_rate = _ratio(counts["cached"], counts["cached"] + counts["computed"])
            # Both workers count a hand-off, so each figure is taken from only one role.
            rates.transfers_per_s = counts["prefill", "transfer", "count"] / seconds
            rates.transfer_bytes_per_s = counts["prefill", "bytes"] / seconds
            rates.transfers_failed = round(counts["decode", "failed"])
        return rates

    def _latency(self, window_s: float) -> Latency:
        since = self._clock() - max(window_s, _INTERVAL_S)
        recent = list(takewhile(lambda each: each.ended_at >= since, reversed(self._request_log.recent)))
        return Latency(
            _percentiles([each.ttft_s for each in recent]),
            _percentiles([each.itl_s for each in recent if each.itl_s is not None]),
            _percentiles([each.latency_s for each in recent]),
        )

    def _pool(self, role: str, window: Counts) -> PoolReport:
        members = [(worker, self._stats_of(worker)) for worker in self._workers if worker.role == role]
        timings = [stats.timings.stages for _, stats in members if stats]
        stages = []
        for stage in dict.fromkeys((*self._usual_stages[role], *STAGES) if timings else ()):
            requests = sum(each[stage].requests for each in timings if stage in each)
            mean_s = _ratio(window[role, stage, "seconds"], window[role, stage, "count"])
            if stage in self._usual_stages[role] or requests or mean_s is not None:
                stages.append(StageRow(stage, requests, mean_s))
        rows = [_row(worker, stats) for worker, stats in members]
        return PoolReport(role, sorted(rows, key=lambda row: not row.problem), stages)


def _engine_counts(role: str, stats: EngineStats) -> Counts:
    counts: Counts = {
        "sampled": stats.generation_tokens_total,
        "cached": stats.prompt_tokens_cached_total,
        "computed": stats.prompt_tokens_computed_total,
        (role, "bytes"): stats.kv_transfer_bytes_total,
        (role, "failed"): stats.kv_transfers_failed_total,
    }
    for stage, each in stats.timings.stages.items():
        counts[role, stage, "count"] = sum(each.seconds.counts)
        counts[role, stage, "seconds"] = each.seconds.total
    return counts


def _row(worker: Worker, stats: EngineStats | None) -> WorkerRow:
    if stats is None:
        return WorkerRow(worker.name, worker.unavailable_reason, worker.load)
    cached = stats.prompt_tokens_cached_total
    return WorkerRow(
        worker.name,
        worker.unavailable_reason,
        worker.load,
        running=stats.num_running_reqs,
        queued=stats.num_queue_reqs,
        queued_prompt_tokens=stats.queued_prompt_tokens,
        kv_usage=stats.kv_usage,
        cache_hit_rate=_ratio(cached, cached + stats.prompt_tokens_computed_total),
    )


def _deltas(before: Counts, after: Counts) -> Counts:
    return {name: value - before.get(name, 0) for name, value in after.items()}


def _total(intervals: Iterable[Mapping[str | tuple[str, ...], float]]) -> Counts:
    """Sums the intervals. A missing counter reads as 0."""
    total: Counts = defaultdict(float)
    for interval in intervals:
        for name, value in interval.items():
            total[name] += value
    return total


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _percentiles(values: list[float]) -> Percentiles | None:
    """Returns the median and the 99th percentile, or None for no values."""
    values.sort()
    indices = (math.ceil(share * len(values)) - 1 for share in (0.5, 0.99))
    return Percentiles(*(values[index] for index in indices)) if values else None
