"""A model's logits on one rank, or on several that are threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from support.tiny_models import random_prompts
from twostroke.common.kv_layout import KvLayout
from twostroke.common.messages import Sampling
from twostroke.engine import kv_pool
from twostroke.engine.kernels.twins import TorchKernels
from twostroke.engine.models.config import read_model
from twostroke.engine.models.decoder import Decoder
from twostroke.engine.models.parts import Parts
from twostroke.engine.models.sharding import Sharding
from twostroke.engine.models.tensors import TensorReader
from twostroke.engine.models.weights import Checkpoint
from twostroke.engine.plan import PageUpdate, Plan, Span
from twostroke.engine.runner import ModelRunner

PROMPTS = random_prompts(*[6] * 12)
_CPU = torch.device("cpu")


def last_logits(runner):
    """Of each prompt, read in two chunks and a decode step."""
    rows = range(len(PROMPTS))
    for start, end in ((0, 3), (3, 5), (5, 6)):
        spans = [Span(row, start, PROMPTS[row][start:end], Sampling(1)) for row in rows]
        runner.forward(Plan(spans, [PageUpdate(row, 0, [row]) for row in rows]))
    return runner.logits.float().cpu()


class ThreadCollectives:
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def gather(self, part):
        self._parts[self.rank] = part.clone()
        self._barrier.wait(60)
        parts = list(self._parts)
        self._barrier.wait(60)
        return parts

    def sum(self, part):
        return part.copy_(sum(self.gather(part)))


def rank_of(folder, rank, ranks, ep_size=1, kv_cache_dtype="auto"):
    source = read_model(Path(folder))
    config = source.config
    layout = KvLayout(config.layers, config.kv_heads, 16, config.head_size, "float32", kv_cache_dtype)
    return source, Sharding.of(config, layout, rank, ranks, ep_size), layout.per_rank(ranks)


def logits_on_ranks(folder, ranks, scheme=None, **division):
    """`scheme` is for a checkpoint that has none."""
    sums, barrier = [None] * ranks, threading.Barrier(ranks)

    def run(rank, source, sharding, layout):
        reader = TensorReader(
            Checkpoint(Path(folder), Path(folder)), torch.float32, _CPU, source.scheme or scheme
        )
        parts = Parts(sharding, reader, TorchKernels(), source.cos_sin(16), layout.is_fp8)
        decoder = Decoder(parts, ThreadCollectives(rank, sums, barrier))
        return last_logits(
            ModelRunner(decoder, parts.kernels, kv_pool.allocate(layout, 16, _CPU), layout, 16, 1)
        )

    with ThreadPoolExecutor(ranks) as threads:
        runs = [threads.submit(run, rank, *rank_of(folder, rank, ranks, **division)) for rank in range(ranks)]
    return runs[0].result()
