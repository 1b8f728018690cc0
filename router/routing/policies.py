"""The load-balancing policies of `--policy`. Each chooses one worker from the candidates of one role.

The `Placer` and `--mini-lb` call them. `cache_aware` is the only one that looks at the prompt.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Self

from ...common.config.router import Policy, RouterSettings
from ..workers.worker import Worker
from .pairing import WorkerGroup
from .prefix_match import PrefixMatch

SMALL_GROUP = 8  # in a larger group, only a shortlist is compared
QUEUE_WEIGHT = 1 / 16  # the cost of a queued token, relative to one that must be computed or received
REQUESTS_PER_COPY = 8  # a hot prefix spreads to another worker after this many requests for each copy
_MAX_PREFIXES = 4096
_choice_counter = itertools.count(1)


class RoutingPolicy(ABC):
    """The base class of `RandomChoice`, `PowerOfTwo`, `RoundRobin` and `CacheAware`."""

    def __init__(self, random: Random) -> None:
        self._random = random

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        """Returns the workers worth comparing: all of a small group, or two random ones of a large group."""
        if (size := len(group)) <= SMALL_GROUP:
            return group
        return group[int(self._random.random() * size)], group[int(self._random.random() * size)]

    @abstractmethod
    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker: ...


class RandomChoice(RoutingPolicy):
    """Chooses a worker uniformly at random."""

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return self._random.choice(workers)


class PowerOfTwo(RoutingPolicy):
    """Chooses the less loaded of two random workers."""

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return min(self._random.sample(workers, min(2, len(workers))), key=lambda worker: worker.load)


class RoundRobin(RoutingPolicy):
    """Chooses the least recently chosen worker, which stays fair when the candidates differ between calls."""

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        return group

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return _least_recently_chosen(workers)


class CacheAware(RoutingPolicy):
    """Chooses the worker with the lowest cost: its uncached prompt tokens plus a weighted queue length.

    Workers with equal costs are chosen round-robin.
    """

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        # For each longest cached prefix: the number of its requests, and the bits of its holders.
        self._requests: dict[int, tuple[int, int]] = {}

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        if len(group) <= SMALL_GROUP:
            return group
        return [*match.some_holders(group, self._random), *super().shortlist(group, match)]

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        assert match
        if len(workers) == 1:
            return workers[0]
        weight, length = self._cache_weight(*match.longest_prefix(workers[0].role)), match.length
        least, cheapest, failing = math.inf, [], []
        for worker in workers:
            if worker.is_failing:  # its queue is empty, so by cost it would get every request
                failing.append(worker)
                continue
            # Each running request also counts as one prompt of this length, or cached requests would add no
            # cost.
            cost = weight * match.num_uncached_tokens(worker) + QUEUE_WEIGHT * (
                worker.pending_prompt_tokens + worker.load * length
            )
            if cost < least:
                least, cheapest = cost, [worker]
            elif cost == least:
                cheapest.append(worker)
        return _least_recently_chosen(cheapest + failing)

    def _cache_weight(self, prefix: int, holders: int) -> float:
        """Returns the weight of uncached tokens, which falls from 1 to 0 as more requests share the prefix.

        All those requests gain from another copy of the prefix, so it should spread. A conversation's longest
        prefix is new at each turn, so it keeps the full weight.
        """
        if not holders:
            return 1.0
        if len(self._requests) >= _MAX_PREFIXES:
            self._requests.clear()
        earlier, former_holders = self._requests.get(prefix, (0, 0))
        if former_holders & ~holders:  # a copy was evicted, and more would only evict other prefixes
            earlier = 0
        self._requests[prefix] = earlier + 1, holders
        return max(0.0, 1 - earlier / (REQUESTS_PER_COPY * holders.bit_count()))


def _least_recently_chosen(workers: Sequence[Worker]) -> Worker:
    worker = workers[0] if len(workers) == 1 else min(workers, key=attrgetter("last_chosen"))
    worker.last_chosen = next(_choice_counter)
    return worker


@dataclass(frozen=True)
class Policies:
    """The policy for each role."""

    prefill: RoutingPolicy
    decode: RoutingPolicy

    @classmethod
    def of(cls, settings: RouterSettings, random: Random) -> Self:
        kinds: dict[Policy, type[RoutingPolicy]] = {
            "cache_aware": PowerOfTwo if settings.mini_lb else CacheAware,  # the proxy sees no tokens
            "power_of_two": PowerOfTwo,
            "round_robin": RoundRobin,
            "random": RandomChoice,
        }
        names = settings.prefill_policy, settings.decode_policy
        return cls(*(kinds[name or settings.policy](random) for name in names))
