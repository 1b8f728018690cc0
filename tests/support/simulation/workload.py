"""Draws the requests of a run. They are short, use every sampling feature, and often share a prefix."""

import itertools
from random import Random
from typing import Any

from twostroke.common.protocol.engine import Sampling, Scoring, Submit
from twostroke.deploy.simulator.model import VOCAB_SIZE

from .scenario import MAX_REQUEST_TOKENS

_TOKENS = range(VOCAB_SIZE)


class Workload:
    def __init__(self, random: Random, fills_pools: bool) -> None:
        self._lengths = [(1, 12), (25, 40), (25, 40)] if fills_pools else [(1, 8), (1, 12), (1, 24)]
        self._longest = self._lengths[-1][1]
        self._random = random
        self._numbers = itertools.count()
        self._prefixes = [random.choices(_TOKENS, k=self._longest) for _ in range(2)]

    def plain_request(self, new_tokens: int) -> Submit:
        return Submit(f"r{next(self._numbers)}", self._prompt(), Sampling(new_tokens))

    def random_request(self) -> Submit:
        random, name, prompt = self._random, f"r{next(self._numbers)}", self._prompt()
        kind, priority = random.random(), random.choice([0, 0, 0, -1, 5])
        if kind < 0.05:
            return Submit(name, prompt, Sampling(1), embed=True, priority=priority)
        if kind < 0.07:  # A worker must refuse a token outside the vocabulary.
            prompt[-1] = VOCAB_SIZE
        # A long output outgrows a small pool, and gets far enough for the router to reset its retry count.
        new_tokens = random.randint(1, MAX_REQUEST_TOKENS - self._longest if random.random() < 0.12 else 6)
        sampling = Sampling(new_tokens, seed=random.getrandbits(32), **self._sampling_params(prompt))
        return Submit(name, prompt, sampling, priority=priority)

    def _prompt(self) -> list[int]:
        random = self._random
        length = random.randint(*random.choice(self._lengths))
        shared = random.choice([0, length, random.randint(0, length)])
        return random.choice(self._prefixes)[:shared] + random.choices(_TOKENS, k=length - shared)

    def _sampling_params(self, prompt: list[int]) -> dict[str, Any]:
        random, params = self._random, {}
        if random.random() < 0.15:
            params["samples"] = random.choice([2, 2, 3, 5])
        if random.random() < 0.15:
            params["grammar"] = "stand-in"
        if random.random() < 0.15:
            params["presence_penalty"] = 1.0
        if random.random() < 0.2:
            params["scoring"] = Scoring(prompt_from=random.choice([None, random.randint(1, len(prompt))]))
        if random.random() < 0.25:
            params["stop_token_ids"] = frozenset(random.sample(_TOKENS, 8))
            params["min_new_tokens"] = random.choice([0, 0, 3])
        return params
