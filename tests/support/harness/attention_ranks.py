"""Runs the model runners of a worker with DP attention, without schedulers, on given batches."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed import HashStore, PrefixStore

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.data_parallel.agreement import size_of_step
from twostroke.engine.data_parallel.overlap_rule import OverlapRule
from twostroke.engine.distributed.collectives import Collectives, _gloo_group
from twostroke.engine.kv_cache import tensors
from twostroke.engine.loader.load import _build_dispatcher
from twostroke.engine.loader.rank_config import build_rank_config
from twostroke.engine.runner.model_runner import ModelRunner
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

ROWS, _ROW_PAGES = 8, 4
ALWAYS_OVERLAP = OverlapRule(2, 2, has_recurrent_state=False)


class AttentionRank:
    """One rank's runner. `world` has all ranks of the worker, and `group` those of its attention rank."""

    def __init__(self, config, world, group):
        cos_sin = [table.to(config.device) for table in config.source.cos_sin(16 * _ROW_PAGES)]
        self.dispatcher, self.index = _build_dispatcher(config, world), config.ctx.sharding.attn_dp_rank
        parts = {"collectives": group, "cos_sin": cos_sin, "dispatcher": self.dispatcher}
        model = config.source.family(replace(config.ctx, checkpoint=config.open_weights(), **parts))
        model.load_weights(model.ctx.checkpoint)
        layout, pages = config.layout, itertools.count()
        self._updates = [
            PageUpdate(row, 0, [*itertools.islice(pages, layout.shape_of(n).state_pages or _ROW_PAGES)], n)
            for row in range(ROWS)
            for n in range(len(model.config.pattern))
        ]
        pool = tensors.allocate(layout, next(pages) + 1, config.device)
        self.runner = ModelRunner(model, config.ctx.kernels, pool, layout, ROWS, _ROW_PAGES)

    def step(self, prompts, part, on_layer_slices=lambda _: None):
        """Computes that `part` of each prompt, and returns its last logits and the step's `ExpertStats`.

        `prompts` has a list of prompts for each attention rank, and an empty list leaves that rank idle.
        """
        steps = [SchedulerOutput([_span(row, each, part) for row, each in enumerate(own)]) for own in prompts]
        step = steps[self.index]
        step.page_updates, step.rank_sizes = self._updates, [size_of_step(each) for each in steps]
        step.reports_layer_progress = True
        self.runner.forward(step, on_layer_slices)
        logits = self.runner.logits.float().cpu()
        return logits, self.runner._output.read([]).experts


def _span(row, prompt, part):
    return TokenSpan(row, part.indices(len(prompt))[0], prompt[part], Sampling(1))


def rank_config(model, rank, size, attn_dp_size, device="cpu", dtype="float32", **settings):
    base = EngineSettings(model_path=model, dtype=dtype)
    config = build_rank_config(base, Ranks(), torch.device(device), Path(model) / "digests")
    sizes = {"tp_size": size, "ep_size": size, "attn_dp_size": attn_dp_size}
    settings = {"enable_expert_distribution_metrics": True, "moe_a2a_backend": "torch"} | settings
    return config.resized(replace(config.settings, **sizes, **settings), rank)


def on_ranks(ranks, run):
    """Calls `run` on every rank at once, and returns all results."""
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(run, ranks))


def ranks_over_gloo(model, size, attn_dp_size, **settings):
    """Returns the ranks of a worker, to be run as threads of this process."""
    store, tp_size = HashStore(), size // attn_dp_size

    def connect(rank):
        place = SimpleNamespace(rank=rank, host="127.0.0.1")
        world, own_store = _gloo_group(place, store, size), PrefixStore(f"group {rank // tp_size}", store)
        return Collectives(world), Collectives(
            _gloo_group(place, own_store, tp_size) if tp_size > 1 else None
        )

    return [
        AttentionRank(rank_config(model, rank, size, attn_dp_size, **settings), *groups)
        for rank, groups in enumerate(on_ranks(range(size), connect))
    ]
