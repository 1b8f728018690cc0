"""Predicts how long a decode step takes on each SM partition, from the steps that have run.

`SmPartitioner` in `engine.py` records every decode step here, and asks before every prefill step.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

_HISTORY_STEPS = 8
# The GEMMs pad a batch to a multiple of about this many requests. On few SMs they are bound by arithmetic, so
# the step that enters a new bucket is slower at once: the 65th request adds 28% at the 8B shape on 32 SMs.
_BUCKET_REQUESTS = 32
_NEXT_BUCKET_FACTOR = 1.3


class DecodeLoad(NamedTuple):
    """The size of a decode step."""

    num_requests: int
    tokens_read: int  # the bytes of weights, KV and state that it moves, in units of one token's KV

    @property
    def bucket(self) -> int:
        """The class of the batch size: 0 for up to 32 requests, 1 for up to 64, and so on."""
        return (self.num_requests - 1) // _BUCKET_REQUESTS


class DecodeCosts:
    """The recent costs of decode steps, in SM-seconds for each token read, by partition and batch size.

    The cost is lower on fewer SMs, so the latest steps on any partition are a safe estimate for a smaller
    one. That partition's own history may give a lower estimate.
    """

    def __init__(self, num_sms: Sequence[int]) -> None:
        self._num_sms = num_sms
        new_history = partial(deque[float], maxlen=_HISTORY_STEPS)
        self._latest: dict[int, deque[float]] = defaultdict(new_history)  # by bucket
        self._own: dict[tuple[int, int], deque[float]] = defaultdict(new_history)  # by partition and bucket

    def record(self, partition: int, load: DecodeLoad, duration_s: float) -> None:
        cost = duration_s * self._num_sms[partition] / load.tokens_read
        self._latest[load.bucket].append(cost)
        self._own[partition, load.bucket].append(cost)

    def longest_s(self, partition: int, load: DecodeLoad) -> float:
        """Returns a cautious prediction of the step's duration, or 0 before any step has been measured."""
        cost = self._cautious_cost(partition, load.bucket)
        return 0.0 if cost == math.inf else cost * load.tokens_read / self._num_sms[partition]

    def shortest_s(self, partition: int, load: DecodeLoad) -> float:
        """Returns the least time that the step may take, or 0 if no such step has been measured."""
        cost = min(self._own[partition, load.bucket], default=0.0)
        return cost * load.tokens_read / self._num_sms[partition]

    def _cautious_cost(self, partition: int, bucket: int) -> float:
        """Returns the lower of the two estimates. An unmeasured bucket is extrapolated from the one below."""
        own = _second_highest(self._own[partition, bucket])
        if own == math.inf and bucket > 0:
            own = _NEXT_BUCKET_FACTOR * self._cautious_cost(partition, bucket - 1)
        return min(own, _second_highest(self._latest[bucket]))


def _second_highest(costs: deque[float]) -> float:
    """Leaves out the highest cost, because a pause of the host can make one step look slow."""
    return sorted(costs)[-2] if len(costs) > 1 else math.inf
