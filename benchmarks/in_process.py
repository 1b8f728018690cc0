"""Runs an engine in the benchmark's own process, for measurements that must leave HTTP out."""

import gc
import itertools
from collections.abc import Callable
from pathlib import Path

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.loader import load
from twostroke.engine.request import Request

# Takes prompts and their output lengths, and returns when all have finished.
Generate = Callable[[list[list[int]], list[int]], None]


def start_engine(settings: EngineSettings, temperature: float = 0.0) -> Generate:
    """Starts an engine, and returns a function that runs requests on it, each with a seed of its own."""
    loaded = load.load_rank(settings, Ranks(), Path(settings.model_path), lambda _: None)
    engine, seeds = load.start_engine(loaded, Ranks(), lambda: None), itertools.count()
    gc.freeze()  # as a worker does

    def generate(prompts: list[list[int]], output_lengths: list[int]) -> None:
        for prompt, length in zip(prompts, output_lengths, strict=True):
            engine.scheduler.add(
                Request("", prompt, Sampling(length, temperature=temperature, seed=next(seeds)))
            )
        tokens, made_progress = 0, True
        while not engine.scheduler.idle:
            made_progress = engine.advance(may_schedule=made_progress)
            tokens += len(engine.scheduler.outbox)
            engine.scheduler.outbox.clear()
        assert tokens == sum(output_lengths)

    return generate
