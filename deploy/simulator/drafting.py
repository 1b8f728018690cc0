"""Gives a scheduler and its stand-in lane a stand-in draft model."""

from collections.abc import Callable
from dataclasses import replace

from ...engine.scheduler.scheduler import Scheduler
from ...engine.speculation.draft_model import ModelDrafter
from ...engine.speculation.speculator import MOST_STREAMS, Speculator
from .lane import StandInLane
from .model import VOCAB_SIZE, drafted_token


def add_draft_model(scheduler: Scheduler, lane: StandInLane, pages: int, clock: Callable[[], float]) -> None:
    limits = replace(scheduler.config, max_running=MOST_STREAMS)
    lane.draft = StandInLane(pages, limits.kv_specs, drafted_token)
    drafter = ModelDrafter(limits, pages, VOCAB_SIZE)
    scheduler.speculator = Speculator(drafter, limits.draft_tokens, scheduler.stats, clock)
