"""Drives a real engine inside the test's own process."""

import tempfile
import threading
from pathlib import Path

from twostroke.common.messages import Sampling
from twostroke.common.ranks import Ranks
from twostroke.common.settings import EngineSettings
from twostroke.engine.loading import load_rank, start_engine
from twostroke.engine.request import Request


class LocalEngine:
    def __init__(self, path, **settings):
        self._woken = threading.Event()
        settings = {"device": "cpu", "max_total_tokens": 4096, "cpu_threads": 1} | settings
        with tempfile.TemporaryDirectory() as cache:
            self.loaded = load_rank(
                EngineSettings(model_path=str(path), **settings), Ranks(), Path(cache), lambda _: None
            )
        self.engine = start_engine(self.loaded, Ranks(), self._woken.set)
        self.scheduler = self.engine.scheduler
        self.stats = self.scheduler.stats

    def generate(self, prompts, samplings):
        """`samplings` is one for all prompts or one for each; a number is that many greedy tokens."""
        if isinstance(samplings, int):
            samplings = Sampling(samplings)
        if isinstance(samplings, Sampling):
            samplings = [samplings] * len(prompts)
        requests = [Request("r", list(p), s) for p, s in zip(prompts, samplings, strict=True)]
        for request in requests:
            self.scheduler.add(request)
        engine = self.engine
        while not self.scheduler.idle:
            self._woken.clear()
            if not engine.turn() and not engine.lane.needs_polling:
                assert self._woken.wait(60), "the engine is stuck"
        self.scheduler.outbox.clear()
        self.scheduler.pool.audit([])
        return [request.tokens[request.prompt_length :] for request in requests]
