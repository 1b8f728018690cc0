"""How one worker is chosen from those of a role that could take a request."""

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

SMALL_GROUP = 8  # in a larger one only a few workers are compared
QUEUE_WEIGHT = 1 / 16  # of a token that is waited for, against one that must be computed or received
REQUESTS_PER_COPY = 8  # of a hot prefix, beyond which it spreads even without a queue
_MAX_PREFIXES = 4096
_choice_counter = itertools.count(1)


class RoutingPolicy(ABC):
    def __init__(self, random: Random) -> None:
        self._random = random

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        """Those that are worth comparing, found without walking a large crew."""
        if (size := len(group)) <= SMALL_GROUP:
            return group
        return group[int(self._random.random() * size)], group[int(self._random.random() * size)]

    @abstractmethod
    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker: ...


class RandomChoice(RoutingPolicy):
    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return self._random.choice(workers)


class PowerOfTwo(RoutingPolicy):
    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return min(self._random.sample(workers, min(2, len(workers))), key=lambda worker: worker.load)


class RoundRobin(RoutingPolicy):
    """Takes whoever has waited longest, which stays fair when the candidates differ from call to call."""

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        return group

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        return _least_recently_chosen(workers)


class CacheAware(RoutingPolicy):
    """Weighs the tokens that a worker lacks against its queue. Equals take turns."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._requests: dict[int, tuple[int, int]] = {}  # by their longest prefix: how many, and its holders

    def shortlist(self, group: WorkerGroup, match: PrefixMatch) -> Sequence[Worker]:
        if len(group) <= SMALL_GROUP:
            return group
        return [*match.some_holders(group, self._random), *super().shortlist(group, match)]

    def choose(self, workers: Sequence[Worker], match: PrefixMatch | None = None) -> Worker:
        assert match
        if len(workers) == 1:
            return workers[0]
        weight, length = self._weigh_cache(*match.longest_prefix(workers[0].role)), match.length
        least, cheapest, failing = math.inf, [], []
        for worker in workers:
            if worker.is_failing:  # it has no queue, so it would get every request; it only takes turns
                failing.append(worker)
                continue
            # A request also counts as one of this length, or those that are cached would make no queue.
            cost = weight * match.num_uncached_tokens(worker) + QUEUE_WEIGHT * (
                worker.pending_prompt_tokens + worker.load * length
            )
            if cost < least:
                least, cheapest = cost, [worker]
            elif cost == least:
                cheapest.append(worker)
        return _least_recently_chosen(cheapest + failing)

    def _weigh_cache(self, prefix: int, holders: int) -> float:
        """From 1 down to 0 as requests share a prefix, since all of them gain by another copy of it.

        A conversation's longest prefix grows with each turn, so it keeps the full weight.
        """
        if not holders:
            return 1.0
        if len(self._requests) >= _MAX_PREFIXES:
            self._requests.clear()
        earlier, former_holders = self._requests.get(prefix, (0, 0))
        if former_holders & ~holders:  # a copy did not last, and more would only evict other prefixes
            earlier = 0
        self._requests[prefix] = earlier + 1, holders
        return max(0.0, 1 - earlier / (REQUESTS_PER_COPY * holders.bit_count()))


def _least_recently_chosen(workers: Sequence[Worker]) -> Worker:
    worker = workers[0] if len(workers) == 1 else min(workers, key=attrgetter("last_chosen"))
    worker.last_chosen = next(_choice_counter)
    return worker


@dataclass(frozen=True)
class Policies:
    prefill: RoutingPolicy
    decode: RoutingPolicy

    @classmethod
    def of(cls, settings: RouterSettings, random: Random) -> Self:
        kinds: dict[Policy, type[RoutingPolicy]] = {
            "cache_aware": PowerOfTwo if settings.mini_lb else CacheAware,  # a proxy sees no tokens
            "power_of_two": PowerOfTwo,
            "round_robin": RoundRobin,
            "random": RandomChoice,
        }
        names = settings.prefill_policy, settings.decode_policy
        return cls(*(kinds[name or settings.policy](random) for name in names))
