"""Builds engines from the real scheduler and the simulator's model, for tests that step them by hand."""

import copy
from collections import deque

from twostroke.common.protocol.engine import EngineStats, Scoring
from twostroke.deploy.simulator.model import PAGE_SIZE, stand_in_specs
from twostroke.engine.core import Engine
from twostroke.engine.kv_cache.page_pool import PagePool
from twostroke.engine.pdmux.engine import PdmuxEngine, SmPartition
from twostroke.engine.scheduler.config import SchedulerConfig
from twostroke.engine.scheduler.scheduler import Scheduler

from ..simulation.executor import StandInExecutor
from ..simulation.model import mask_after
from ..simulation.oracle import Oracle


def check_events(events, prompt, sampling, cancelled=()):
    """Checks all events of one request. A sample may end early only if it was cancelled or failed."""
    oracle = Oracle(prompt, sampling)
    for event in events:
        oracle.check(event)
    assert oracle.positions.keys() <= set(cancelled)


def random_sampling_fields(rng, prompt):
    """Returns random fields of a `Sampling`, for a seeded test."""
    fields = {
        "samples": rng.choice([2, 3, 4, 9]),
        "scoring": Scoring(prompt_from=rng.choice([None, rng.randint(1, len(prompt))])),
        "grammar": "stand-in",
        "presence_penalty": 1.0,
    }
    return {name: value for name, value in fields.items() if rng.random() < 0.3}


class ManualConstraint:
    """A grammar constraint whose next mask is ready only once the test calls the job in `jobs`."""

    def __init__(self, jobs, compile=True):
        self.mask, self._jobs, self._output = None, jobs, []
        if compile:
            jobs.append(self._finish)

    def advance(self, token):
        assert self._finish not in self._jobs
        self.mask = None
        self._output.append(token)
        self._jobs.append(self._finish)

    def fork(self, sample):
        assert not self._output
        return ManualConstraint(self._jobs, compile=False)

    def _finish(self):
        self.mask = mask_after(self._output)


def pdmux_engine(pages=64, clock=lambda: 0.0, **limits):
    """Returns a pdmux engine and its two executors, which share one KV pool and page table."""
    engine = simulated_engine(pages, clock, **limits)
    executors = engine.executor, copy.copy(engine.executor)
    executors[1].plans, executors[1]._queued = [], deque()
    return PdmuxEngine(engine.scheduler, [SmPartition(1, *executors)], clock), *executors


def simulated_engine(pages=64, clock=lambda: 0.0, **limits):
    """Returns an engine with `pages` KV pages. `limits` overrides fields of its `SchedulerConfig`."""
    limits = {"max_running": 8, "chunk_tokens": 16, "growth_tokens": 0, "kv_specs": stand_in_specs()} | limits
    limits = SchedulerConfig(context_length=pages * PAGE_SIZE, **limits)
    pages = limits.max_prefill_pages(limits.context_length)  # more only where there are several groups
    executor = StandInExecutor(pages, limits.kv_specs)
    return Engine(Scheduler(limits, PagePool(pages), EngineStats(), clock), executor, clock)
