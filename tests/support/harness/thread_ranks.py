"""Computes a model's logits on one rank, or on several ranks that run as threads of this process."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import torch

from twostroke.common.distributed.ranks import RankPosition
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.distributed.pipeline import Pipeline
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kv_cache import tensors as kv_pool
from twostroke.engine.layers.base import LayerContext
from twostroke.engine.loader.checkpoint import Checkpoint
from twostroke.engine.models.sharding import Sharding
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.base import UNQUANTIZED
from twostroke.engine.runner.model_runner import ModelRunner
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

from ..models.tiny_models import random_prompts

PROMPTS = random_prompts(*[6] * 12)
_CPU = torch.device("cpu")


def last_logits(runner):
    """Returns each prompt's last logits, after two prefill chunks and one decode step."""
    rows = range(len(PROMPTS))
    config, pages = runner._model.config, itertools.count()
    layout = config.kv_layout(16, "float32", "fp8_e4m3" if runner._kv.itemsize == 1 else "auto")
    updates = [
        PageUpdate(row, 0, list(itertools.islice(pages, layout.shape_of(group).state_pages or 1)), group)
        for row in rows
        for group in range(len(config.pattern))
    ]
    for start, end in ((0, 3), (3, 5), (5, 6)):
        spans = [TokenSpan(row, start, PROMPTS[row][start:end], Sampling(1)) for row in rows]
        runner.forward(SchedulerOutput(spans, updates))
    return runner.logits.float().cpu()


class ThreadCollectives:
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier
        self.is_alone = self.size == 1

    def all_gather(self, part):
        self._parts[self.rank] = part.clone()
        self._barrier.wait(60)
        parts = list(self._parts)
        self._barrier.wait(60)
        return parts

    def all_reduce(self, part):
        return part.copy_(sum(self.all_gather(part)))

    def all_reduce_max(self, part):
        return part.copy_(torch.stack(self.all_gather(part)).amax(0))


class ThreadGroup:
    """Implements the part of a process group that `Pipeline` uses."""

    def __init__(self, rank, links):
        self._rank, self._links = rank, links

    def send(self, tensors, rank, _tag):
        return SimpleNamespace(wait=lambda: self._links[self._rank, rank].put(tensors[0].clone()))

    def recv(self, tensors, rank, _tag):
        return SimpleNamespace(wait=lambda: tensors[0].copy_(self._links[rank, self._rank].get(timeout=60)))


def rank_of(folder, rank, ranks, ep_size=1, kv_cache_dtype="auto", stage=0, stages=1):
    source = read_model(Path(folder))
    config = source.config
    whole = config.kv_layout(16, "float32", kv_cache_dtype)
    layout = whole.of_stage(stage, stages)
    has_scale_groups = bool(source.quant and source.quant.has_scale_groups)
    return source, Sharding.of(config, layout, rank, ranks, ep_size, has_scale_groups), layout.per_rank(ranks)


def build_model(folder, source, sharding, quant=None, **context):
    """Builds a rank's model in float32 without loading it. `quant` is for a checkpoint that states none."""
    checkpoint, quant = Checkpoint(Path(folder), Path(folder)), source.quant or quant or UNQUANTIZED
    return source.family(
        LayerContext(checkpoint, quant, torch.float32, _CPU, TorchKernels(), sharding, **context)
    )


def planned_bytes(folder, quant=None, **stage):
    """Returns the size that the memory planner expects of a model's weights, without tensor parallelism."""
    source, sharding, _ = rank_of(folder, 0, 1, **stage)
    return build_model(folder, replace(source, quant=quant or source.quant), sharding).total_bytes()


def runners_on_ranks(folder, ranks, quant=None, stages=1, **options):
    """Returns a runner for each rank of a worker that has `stages` pipeline stages of `ranks` ranks."""
    meetings = [([None] * ranks, threading.Barrier(ranks)) for _ in range(stages)]
    links = {pair: SimpleQueue() for pair in itertools.permutations(range(ranks * stages), 2)}

    def load(place):
        source, sharding, layout = rank_of(
            folder, place.rank, ranks, stage=place.stage, stages=stages, **options
        )
        collectives = ThreadCollectives(place.rank, *meetings[place.stage])
        context = {"collectives": collectives, "cos_sin": source.cos_sin(16), "has_kv_scales": layout.is_fp8}
        decoder = build_model(folder, source, sharding, quant, **context)
        decoder.load_weights(decoder.ctx.checkpoint)
        pipeline = Pipeline(place, ThreadGroup(place.worker_rank, links)) if stages > 1 else None
        return ModelRunner(
            decoder, decoder.ctx.kernels, kv_pool.allocate(layout, 256, _CPU), layout, 16, 1, pipeline
        )

    places = [RankPosition.of(rank, ranks * stages, stages) for rank in range(ranks * stages)]
    # The stages load in turn. A stage's ranks load together, since a self-check may have collectives.
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(load, places))


def on_all(runners, run):
    """Calls `run` on every rank at once, and returns rank 0's result."""
    with ThreadPoolExecutor(len(runners)) as threads:
        first, *_ = threads.map(run, runners)
    return first


def logits_on_ranks(folder, ranks, quant=None, **options):
    return on_all(runners_on_ranks(folder, ranks, quant, **options), last_logits)
