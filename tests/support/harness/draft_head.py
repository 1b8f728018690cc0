"""Runs a target model and its draft head without a runner or a scheduler, on ranks that are threads."""

import itertools
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.engine.kernels.attention.interface import ForwardBatch, Sequences
from twostroke.engine.kv_cache import tensors
from twostroke.engine.loader.rank_config import build_rank_config
from twostroke.engine.runner.input_batch import upload

from .thread_ranks import ThreadCollectives, on_all

_CONTEXT = 256


def configure(device="cpu", **settings):
    """Returns the `RankConfig` of a worker's only rank."""
    settings = EngineSettings(device=device, **settings)
    return build_rank_config(settings, Ranks(), torch.device(device), Path(settings.model_path) / "digests")


class HeadOnRank:
    """One rank's target model and head, with the pages of one request."""

    def __init__(self, config, **context):
        """`context` replaces fields of the model's `LayerContext`."""
        cos_sin = [table.to(config.device) for table in config.source.cos_sin(_CONTEXT)]
        ctx = replace(config.ctx, checkpoint=config.open_weights(), cos_sin=cos_sin, **context)
        self.model = config.source.family(ctx)
        self.head = config.head.load(self.model, _CONTEXT)
        self.model.load_weights(ctx.checkpoint)
        layout, arch = config.layout, config.source.config
        groups = range(len(arch.pattern))
        width = -(-max(layout.pages_for(_CONTEXT), *(shape.state_pages for shape in layout.shapes)) // 4) * 4
        pages = torch.arange(2 * len(groups) * width, dtype=torch.int32, device=ctx.device)
        self._page_table = pages.flip(0).view(2, -1)  # The last row is scratch space, as in the runner.
        pool = tensors.allocate(layout, self._page_table.numel(), ctx.device)
        views = [tensors.layers_of(pool, layout, group) for group in groups]
        self._layers_kv = [views[arch.group_at(n)][arch.repeat_at(n)] for n in range(arch.layers)]
        self._head_kv = tensors.head_of(pool, layout)

    @torch.inference_mode()
    def draft_logits(self, tokens, chunk_ends):
        """Returns the head's logits from the end of the first chunk on, for each token but the last.

        The target computes the chunks, of which the first only gets its KV stored. The head then goes on
        from its own outputs.
        """
        head, outputs = self.head, []
        for start, end in itertools.pairwise([0, *chunk_ends, *range(chunk_ends[-1] + 1, len(tokens))]):
            batch, next_tokens = self._batch(tokens, start, end), self._ints(tokens[start + 1 : end + 1])
            hidden = self._run_target(batch) if end <= chunk_ends[-1] else outputs[-1][-1:]
            if start:
                outputs.append(head.forward(next_tokens, hidden, batch, self._head_kv))
            else:
                head.store_kv(next_tokens, hidden, batch, self._head_kv)
        return head.compute_logits(torch.cat(outputs)).float().cpu()

    def _run_target(self, batch):
        """Runs the target as for a prefill chunk that needs no logits, and returns the head's input."""
        states, embedded = self.head.new_target_states(len(batch.tokens)), self.model.embed(batch.tokens)
        hooks = [lambda _: None] * 2
        self.model.forward(embedded, batch, self._layers_kv, self._ints([]), *hooks, target_states=states)
        return self.head.read_target(states)

    def _batch(self, tokens, start, end):
        sequences = Sequences(*np.array([[0], [0], [start], [end - start]], np.int32))
        backends = self.model.ctx.kernels.attention.in_use.values()
        metadata = {each: list(map(self._ints, each.build_metadata(sequences))) for each in backends}
        inputs = tokens[start:end], range(start, end), [0] * (end - start)
        return ForwardBatch(*map(self._ints, inputs), metadata, self._page_table, sequences)

    def _ints(self, values):
        return upload(np.array(values, np.int32), self._page_table.device)


def draft_logits_on_ranks(tokens, chunk_ends, tp_size=1, ep_size=1, **settings):
    """Returns `HeadOnRank.draft_logits` of rank 0 of a worker with these settings."""
    config, meeting = configure(**settings), ([None] * tp_size, threading.Barrier(tp_size))
    split = replace(config.settings, tp_size=tp_size, ep_size=ep_size)
    ranks = [
        HeadOnRank(config.resized(split, rank), collectives=ThreadCollectives(rank, *meeting))
        for rank in range(tp_size)
    ]
    return on_all(ranks, lambda rank: rank.draft_logits(tokens, chunk_ends))
