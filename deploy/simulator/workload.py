"""Short requests of every kind, many of which share a prefix."""

import itertools
from random import Random
from typing import Any

from ...common.protocol.engine import Sampling, Scoring, Submit
from .model import VOCAB_SIZE
from .scenario import MOST_TOKENS

_TOKENS = range(VOCAB_SIZE)


class Workload:
    def __init__(self, random: Random, fills_pools: bool) -> None:
        self._lengths = [(1, 12), (25, 40), (25, 40)] if fills_pools else [(1, 8), (1, 12), (1, 24)]
        self._longest = self._lengths[-1][1]
        self._random = random
        self._numbers = itertools.count()
        self._prefixes = [random.choices(_TOKENS, k=self._longest) for _ in range(2)]

    def plain(self, new_tokens: int) -> Submit:
        return Submit(f"r{next(self._numbers)}", self._prompt(), Sampling(new_tokens))

    def any(self) -> Submit:
        random, name, prompt = self._random, f"r{next(self._numbers)}", self._prompt()
        kind, priority = random.random(), random.choice([0, 0, 0, -1, 5])
        if kind < 0.05:
            return Submit(name, prompt, Sampling(1), embed=True, priority=priority)
        if kind < 0.07:  # a worker must refuse it
            prompt[-1] = VOCAB_SIZE
        # A long answer outgrows a small pool, and gets far enough for its failures to be forgiven.
        new_tokens = random.randint(1, MOST_TOKENS - self._longest if random.random() < 0.12 else 6)
        sampling = Sampling(new_tokens, seed=random.getrandbits(32), **self._wishes(prompt))
        return Submit(name, prompt, sampling, priority=priority)

    def _prompt(self) -> list[int]:
        random = self._random
        length = random.randint(*random.choice(self._lengths))
        shared = random.choice([0, length, random.randint(0, length)])
        return random.choice(self._prefixes)[:shared] + random.choices(_TOKENS, k=length - shared)

    def _wishes(self, prompt: list[int]) -> dict[str, Any]:
        random = self._random
        wishes: dict[str, Any] = {}
        if random.random() < 0.15:
            wishes["samples"] = random.choice([2, 2, 3, 5])
        if random.random() < 0.15:
            wishes["grammar"] = "stand-in"
        if random.random() < 0.15:
            wishes["presence_penalty"] = 1.0
        if random.random() < 0.2:
            wishes["scoring"] = Scoring(prompt_from=random.choice([None, random.randint(1, len(prompt))]))
        if random.random() < 0.25:
            wishes["stop_token_ids"] = frozenset(random.sample(_TOKENS, 8))
            wishes["min_new_tokens"] = random.choice([0, 0, 3])
        return wishes
