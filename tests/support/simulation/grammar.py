"""Runs the engine's real grammar constraints over a stand-in for llguidance and its thread pool."""

from functools import partial

import numpy as np

from twostroke.deploy.simulator.model import VOCAB_SIZE
from twostroke.engine.sampling.grammar import Grammars

from .model import mask_after


class StandInGrammars(Grammars):
    """Every grammar is the one of `mask_after`, and each mask takes virtual time to compute."""

    def __init__(self, worker) -> None:
        self.eos_token_ids = frozenset()
        self.post = worker.post
        self.threads = _Threads(worker)
        self._vocab_size = VOCAB_SIZE

    def open_matcher(self, request):
        return _StreamMatcher(self.threads)

    def allowed_by(self, matcher):
        return np.frombuffer(mask_after(matcher), np.uint8)


class _StreamMatcher:
    def __init__(self, threads: "_Threads") -> None:
        self._threads = threads
        self._matcher = _Matcher()

    def run(self, new_tokens, job, done) -> None:
        def work() -> None:
            self._matcher.extend(new_tokens)
            job(self._matcher)
            done(None)

        self._threads.submit(work)


class _Matcher(list[int]):
    """Replaces `LLMatcher`. Its whole state is the tokens that it has consumed."""

    def consume_token(self, token: int) -> None:
        self.append(token)

    def deep_copy(self) -> "_Matcher":
        return _Matcher(self)


class _Threads:
    def __init__(self, worker) -> None:
        self._worker = worker

    def submit(self, job, *arguments) -> None:
        world = self._worker.world
        self._worker.later(world.jitter(world.scenario.job_s), partial(job, *arguments))
