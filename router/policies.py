"""How one worker is chosen from those of a role that could take a request."""

import itertools
from collections.abc import Callable, Sequence
from random import Random

from ..common.settings import Policy
from .workers import Worker

Choose = Callable[[Sequence[Worker]], Worker]


def make_policy(name: Policy, random: Random) -> Choose:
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
    last_turn: dict[Worker, int] = {}

    def choose(workers: Sequence[Worker]) -> Worker:
        worker = min(workers, key=lambda candidate: last_turn.get(candidate, 0))
        last_turn[worker] = next(turns)
        return worker

    return choose
