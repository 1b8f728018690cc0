"""Estimates the pool sizes from a workload's averages, with queueing formulas and no simulation.

Both `search.py` and the Ray autoscaler start from this estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import SetupError
from ..bench.results import SLO_ATTAINMENT_TARGET
from .profile import Profile

MAX_DEVICES = 256  # in a simulated cluster

_MAX_UTILISATION = 0.9  # A busier prefill pool takes too long to recover from a burst.
_LENGTH_VARIANCE = 1 / 3  # the variance over the squared mean, for lengths that are uniform from 0
_MAX_WORKERS = 2**16


@dataclass(frozen=True)
class Load:
    """A request rate with the mean lengths of a request. `plan --json` prints these field names."""

    requests_per_s: float
    prompt_tokens: float
    output_tokens: float
    cached_tokens: float = 0.0  # the prompt tokens that hit the prefix cache


@dataclass(frozen=True)
class Slo:
    """The limits on TTFT and ITL that `SLO_ATTAINMENT_TARGET` of the requests must meet."""

    ttft_s: float = 1.0
    itl_s: float = 0.025  # for the 99th percentile of each request's ITLs


class Sizes(NamedTuple):
    """The number of workers of each role."""

    prefill: int
    decode: int


def pool_sizes(profile: Profile, load: Load, slo: Slo) -> Sizes:
    """Estimates the workers of each role, at least one, assuming that each has its own device.

    If even an idle worker misses a limit, no pool size can meet it. That pool is then sized only to keep up
    with the load.
    """
    if load.requests_per_s <= 0 or load.prompt_tokens <= 0:
        return Sizes(1, 1)
    return Sizes(_prefill_workers(profile, load, slo), _decode_workers(profile, load, slo))


def mean_batch_size(profile: Profile, load: Load, workers: int) -> float:
    """Returns a decode worker's mean batch size, or infinity if the workers cannot keep up.

    By Little's law, it is the number of tokens that are requested of the worker during one of its steps.
    """
    tokens_per_s = load.requests_per_s * max(0.0, load.output_tokens - 1) / workers
    for batch_size in range(1, profile.max_running_requests + 1):
        if (batch := tokens_per_s * _decode_step_s(profile, load, batch_size)) <= batch_size:
            return batch
    return math.inf


def check_device_count(devices: int) -> None:
    """Raises `SetupError` if a cluster of this size is too large to simulate."""
    if devices > MAX_DEVICES:
        raise SetupError(
            f"this workload needs about {devices} workers, and at most {MAX_DEVICES} are simulated; "
            "plan for a fraction of the request rate, and scale the pool sizes up by the same factor"
        )


def _prefill_workers(profile: Profile, load: Load, slo: Slo) -> int:
    computed = max(1.0, load.prompt_tokens - load.cached_tokens)
    query_key_pairs = computed * (load.prompt_tokens - computed / 2)
    prompts_per_step = max(1, int(profile.chunked_prefill_size // computed))
    work_s = (
        profile.step_s(tokens=prompts_per_step * computed, query_key_pairs=prompts_per_step * query_key_pairs)
        / prompts_per_step
    )
    alone_s = profile.step_s(tokens=computed, query_key_pairs=query_key_pairs) + profile.overhead_s(
        load.prompt_tokens
    )
    slack_s = slo.ttft_s - alone_s

    def suffices(workers: int) -> bool:
        utilisation = load.requests_per_s * work_s / workers
        # This is the waiting-time tail of an M/G/1 queue. The router picks the less loaded of two workers,
        # so two of them act as one queue.
        decay = 2 / (1 + _LENGTH_VARIANCE) * min(workers, 2) * max(0.0, 1 - utilisation) / work_s
        late_share = utilisation * math.exp(-decay * slack_s) if slack_s > 0 else 0.0
        return utilisation <= _MAX_UTILISATION and late_share <= 1 - SLO_ATTAINMENT_TARGET

    return _fewest(suffices)


def _decode_workers(profile: Profile, load: Load, slo: Slo) -> int:
    itl_s = slo.itl_s if _decode_step_s(profile, load, 1) <= slo.itl_s else math.inf
    kv_tokens = load.prompt_tokens + load.output_tokens
    max_batch_size = min(profile.max_running_requests, max(1.0, profile.max_total_tokens / kv_tokens))

    def suffices(workers: int) -> bool:
        batch = mean_batch_size(profile, load, workers)
        peak = max(1.0, batch + 2 * math.sqrt(batch))
        return peak <= max_batch_size and _decode_step_s(profile, load, peak) <= itl_s

    return _fewest(suffices)


def _decode_step_s(profile: Profile, load: Load, batch_size: float) -> float:
    return profile.step_s(batch_size, batch_size * (load.prompt_tokens + load.output_tokens / 2))


def _fewest(suffices: Callable[[int], bool]) -> int:
    """Returns the smallest number of workers that suffices, by doubling and then bisecting."""
    too_few, enough = 0, 1
    while enough < _MAX_WORKERS and not suffices(enough):
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough
