"""Pool sizes from a workload's averages, without simulating. `plan` and Ray start there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..bench.results import GOOD_SHARE
from .profile import Profile

_MOST_BUSY = 0.9  # a queue that is fuller takes long to recover from a burst
_LENGTH_VARIANCE = 1 / 3  # over the squared mean, of prompts that are spread evenly from 0
_MOST_WORKERS = 2**16


@dataclass(frozen=True)
class Load:
    requests_per_s: float
    prompt_tokens: float  # these are means, for one request
    output_tokens: float
    cached_tokens: float = 0.0  # of the prompt, which prefill does not compute


@dataclass(frozen=True)
class Targets:
    first_token_s: float = 1.0
    gap_s: float = 0.025  # at a request's 99th percentile


class Sizes(NamedTuple):
    prefill: int
    decode: int


def pool_sizes(profile: Profile, load: Load, targets: Targets) -> Sizes:
    """At least one of each, with a device of its own.

    No number of workers meets a target that an idle one misses, so that pool is then sized only to keep up.
    """
    if load.requests_per_s <= 0 or load.prompt_tokens <= 0:
        return Sizes(1, 1)
    return Sizes(_prefill_workers(profile, load, targets), _decode_workers(profile, load, targets))


def mean_batch(profile: Profile, load: Load, workers: int) -> float:
    """Of each decode worker. By Little's law, it is the tokens that are asked for in the time of its step."""
    tokens_per_s = load.requests_per_s * max(0.0, load.output_tokens - 1) / workers
    for rows in range(1, profile.max_running_requests + 1):
        if (batch := tokens_per_s * _decode_step_s(profile, load, rows)) <= rows:
            return batch
    return math.inf


def _prefill_workers(profile: Profile, load: Load, targets: Targets) -> int:
    computed = max(1.0, load.prompt_tokens - load.cached_tokens)
    pairs = computed * (load.prompt_tokens - computed / 2)
    together = max(1, int(profile.chunked_prefill_size // computed))  # a queue is read in shared steps
    work_s = profile.step_s(tokens=together * computed, pairs=together * pairs) / together
    alone_s = profile.step_s(tokens=computed, pairs=pairs) + profile.overhead_s(load.prompt_tokens)
    slack_s = targets.first_token_s - alone_s

    def suffices(workers: int) -> bool:
        busy = load.requests_per_s * work_s / workers
        # The tail of a queue with random arrivals. The router takes the better of two, which act as one.
        decay = 2 / (1 + _LENGTH_VARIANCE) * min(workers, 2) * max(0.0, 1 - busy) / work_s
        late_share = busy * math.exp(-decay * slack_s) if slack_s > 0 else 0.0
        return busy <= _MOST_BUSY and late_share <= 1 - GOOD_SHARE

    return _fewest(suffices)


def _decode_workers(profile: Profile, load: Load, targets: Targets) -> int:
    gap_s = targets.gap_s if _decode_step_s(profile, load, 1) <= targets.gap_s else math.inf
    held = load.prompt_tokens + load.output_tokens
    most_rows = min(profile.max_running_requests, max(1.0, profile.max_total_tokens / held))

    def suffices(workers: int) -> bool:
        batch = mean_batch(profile, load, workers)
        peak = max(1.0, batch + 2 * math.sqrt(batch))
        return peak <= most_rows and _decode_step_s(profile, load, peak) <= gap_s

    return _fewest(suffices)


def _decode_step_s(profile: Profile, load: Load, rows: float) -> float:
    return profile.step_s(rows, rows * (load.prompt_tokens + load.output_tokens / 2))


def _fewest(suffices: Callable[[int], bool]) -> int:
    too_few, enough = 0, 1
    while enough < _MOST_WORKERS and not suffices(enough):
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough
