"""Computes one run's TTFT, ITL, throughput and SLO attainment from its traces.

`goodput_per_s` is this run's rate of requests that met both SLOs. `goodput.py` searches over many runs for
the highest rate at which 90% do.

The structs are also the JSON that `--json` writes, in which `first_token_ms` is TTFT and `gap_ms` is ITL.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec import Struct

from .settings import BenchSettings

# A server sustains a load if this share of the requests meet both the TTFT SLO and the ITL SLO.
SLO_ATTAINMENT_TARGET = 0.9


@dataclass
class Trace:
    """The client's record of one request. Times are `time.perf_counter` readings."""

    started_s: float
    ended_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0  # as the server counts them; 0 if it does not say
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def itls_ms(self) -> list[float]:
        return [(later - earlier) * 1000 for earlier, later in pairwise(self.token_times_s)]


class LatencyStats(Struct, frozen=True):
    """The distribution of one latency, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class RequestResult(Struct, frozen=True):
    """The latencies and token counts of one request."""

    start_s: float  # from the start of the run
    first_token_ms: float | None
    gap_p99_ms: float | None  # None with fewer than two tokens
    latency_ms: float
    prompt_tokens: int
    output_tokens: int
    error: str | None

    def is_good(self, ttft_limit_ms: float, itl_limit_ms: float) -> bool:
        """Whether the request completed, and both its TTFT and its p99 ITL met their SLOs."""
        if self.error is not None or self.first_token_ms is None:
            return False
        return self.first_token_ms <= ttft_limit_ms and (self.gap_p99_ms or 0) <= itl_limit_ms


class BenchResult(Struct, frozen=True, kw_only=True):
    """The result of one run.

    `good_share` is the SLO attainment: the share of all requests that met both SLOs. The other figures omit
    failed requests.
    """

    url: str
    model: str
    rate: float | None
    concurrency: int | None
    input_len: str
    output_len: str
    images: str | None = None  # those of each request, as in "2 of 1024x768"
    seed: int
    duration_s: float
    completed: int
    failed: int
    errors: dict[str, int]  # how often each occurred
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    first_token_ms: LatencyStats | None
    gap_ms: LatencyStats | None
    latency_ms: LatencyStats | None
    first_token_limit_ms: float
    gap_limit_ms: float
    good_share: float
    goodput_per_s: float
    requests: list[RequestResult]  # These allow judging the run against other SLOs later.


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Returns a percentile of sorted values, interpolating between the two nearest ranks."""
    rank = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return below + (above - below) * (rank % 1)


def summarise(settings: BenchSettings, model: str, traces: Sequence[Trace]) -> BenchResult:
    began_s = min(trace.started_s for trace in traces)
    duration_s = max(trace.ended_s for trace in traces) - began_s
    requests = [_request_result(trace, began_s) for trace in traces]
    completed = [trace for trace in traces if trace.error is None]
    prompt_tokens = sum(trace.prompt_tokens for trace in completed)
    output_tokens = sum(trace.output_tokens for trace in completed)
    good = sum(request.is_good(settings.first_token_limit_ms, settings.gap_limit_ms) for request in requests)
    return BenchResult(
        url=settings.url,
        model=model,
        rate=settings.rate,
        concurrency=None if settings.rate else settings.concurrency or 1,
        input_len=str(settings.input_len),
        output_len=str(settings.output_len),
        images=settings.images,
        seed=settings.seed,
        duration_s=duration_s,
        completed=len(completed),
        failed=len(traces) - len(completed),
        errors=dict(Counter(trace.error for trace in traces if trace.error is not None).most_common()),
        prompt_tokens=prompt_tokens,
        cached_prompt_tokens=sum(trace.cached_tokens for trace in completed),
        output_tokens=output_tokens,
        requests_per_s=len(completed) / duration_s,
        prompt_tokens_per_s=prompt_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        first_token_ms=_latency_stats([each.first_token_ms or 0 for each in requests if each.error is None]),
        gap_ms=_latency_stats([itl_ms for trace in completed for itl_ms in trace.itls_ms]),
        latency_ms=_latency_stats([each.latency_ms for each in requests if each.error is None]),
        first_token_limit_ms=settings.first_token_limit_ms,
        gap_limit_ms=settings.gap_limit_ms,
        good_share=good / len(traces),
        goodput_per_s=good / duration_s,
        requests=requests,
    )


def _request_result(trace: Trace, began_s: float) -> RequestResult:
    itls_ms = sorted(trace.itls_ms)
    return RequestResult(
        start_s=trace.started_s - began_s,
        first_token_ms=(trace.token_times_s[0] - trace.started_s) * 1000 if trace.token_times_s else None,
        gap_p99_ms=percentile(itls_ms, 99) if itls_ms else None,
        latency_ms=(trace.ended_s - trace.started_s) * 1000,
        prompt_tokens=trace.prompt_tokens,
        output_tokens=trace.output_tokens,
        error=trace.error,
    )


def _latency_stats(values: list[float]) -> LatencyStats | None:
    if not values:
        return None
    ordered = sorted(values)
    p50, p90, p99 = (percentile(ordered, percent) for percent in (50, 90, 99))
    return LatencyStats(statistics.fmean(ordered), p50, p90, p99, ordered[-1])
