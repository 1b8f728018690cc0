"""What a worker has done off its loop, steps and grammars' masks, each taking virtual time."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from llguidance import LLMatcher

from ...engine.kv_cache.specs import KvCacheSpecs
from ...engine.request import Request
from ...engine.sampling.grammar import Bits, Grammars
from ...engine.sampling.matcher_pool import Done, Job, StreamMatcher
from ...engine.scheduler.output import RunnerOutput, SamplingRequest, SchedulerOutput
from .lane import StandInLane
from .model import VOCAB_SIZE, mask_after
from .network import Node


class TimedLane(StandInLane):
    """`before_end` is called as each step is about to end, and `spoil` may then change its outcome."""

    needs_polling = False

    def __init__(
        self,
        pages: int,
        kv_specs: KvCacheSpecs,
        node: Node,
        before_end: Callable[[], None],
        spoil: Callable[[RunnerOutput], None],
    ) -> None:
        super().__init__(pages, kv_specs)
        self._node = node
        self._before_end = before_end
        self._spoil = spoil
        self._outruns_masks = False

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        super().forward(plan, watched)
        self._outruns_masks = watched and self._node.world.random.random() < 0.3

    def forward_done(self) -> bool:
        return self._outruns_masks

    def sample(self, plan: SchedulerOutput, choices: list[SamplingRequest]) -> None:
        super().sample(plan, choices)
        world, host = self._node.world, self._node.host
        delay_s = world.about(world.scenario.step_s)
        if world.spells and world.strikes("step hung", host):
            delay_s += world.scenario.watchdog_s + world.about(1)
        elif world.spells:
            delay_s += world.strikes("step slow", host)
        self._pause(delay_s)

    def result(self) -> RunnerOutput | None:
        if self.paused:
            return None
        self._before_end()
        if (outcome := super().result()) is None:  # only a block has ended
            self._pause(self._node.world.about(self._node.world.scenario.step_s))
        else:
            self._spoil(outcome)
        return outcome

    def _pause(self, delay_s: float) -> None:
        self.paused = True
        self._node.later(delay_s, self._go_on)

    def _go_on(self) -> None:
        self.paused = False


class StandInGrammars(Grammars):
    """The real constraints, over a stand-in for the pool of matchers and its threads."""

    def __init__(self, node: Node) -> None:
        self.eos_token_ids = frozenset()
        self.post = node.post
        self.threads: Any = _Threads(node)
        self._vocab_size = VOCAB_SIZE

    def open_stream(self, request: Request) -> StreamMatcher:
        return _StandInStream(self.threads)

    def allowed_by(self, matcher: LLMatcher) -> Bits:
        return np.frombuffer(mask_after(cast(_Matcher, matcher)), np.uint8)


class _StandInStream:
    def __init__(self, threads: "_Threads") -> None:
        self._threads = threads
        self._matcher = _Matcher()

    def run(self, new_tokens: list[int], job: Job, done: Done) -> None:
        def work() -> None:
            self._matcher.extend(new_tokens)
            job(cast(LLMatcher, self._matcher))
            done(None)

        self._threads.submit(work)


class _Matcher(list[int]):
    def consume_token(self, token: int) -> None:
        self.append(token)

    def deep_copy(self) -> "_Matcher":
        return _Matcher(self)


class _Threads:
    def __init__(self, node: Node) -> None:
        self._node = node

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        self._node.later(self._node.world.about(self._node.world.scenario.job_s), partial(job, *arguments))
