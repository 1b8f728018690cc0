"""How one worker is chosen from those of a role that could take a request."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self
from weakref import WeakKeyDictionary

from ..common.settings import Policy, RouterSettings
from .workers import Worker

Choose = Callable[[Sequence[Worker]], Worker]


@dataclass(frozen=True)
class Policies:
    prefill: Choose
    decode: Choose

    @classmethod
    def of(cls, settings: RouterSettings, random: Random) -> Self:
        names = settings.prefill_policy, settings.decode_policy
        return cls(*(_make_policy(name or settings.policy, random) for name in names))


def _make_policy(name: Policy, random: Random) -> Choose:
    match name:
        case "random":
            return random.choice
        case "round_robin":
            return _round_robin()
        case "power_of_two":
            return lambda workers: min(random.sample(workers, min(2, len(workers))), key=lambda w: w.load)


def _round_robin() -> Choose:
    """Takes whoever has waited longest, which stays fair when the candidates differ from call to call."""
    turns = itertools.count(1)
    last_turn: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    def choose(workers: Sequence[Worker]) -> Worker:
        worker = min(workers, key=lambda candidate: last_turn.get(candidate, 0))
        last_turn[worker] = next(turns)
        return worker

    return choose
