"""Runs plans on a device: the only place where the scheduler's numbers meet tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..common.kv_layout import KvLayout
from ..common.messages import Sampling
from .batch import HostBatch, Shape, unpack, upload
from .graphs import StepGraphs
from .kernels.draws import DRAW_COLUMNS, is_filtered, pack_draw
from .kernels.interface import Batch, Kernels
from .kv_pool import layers_of
from .models.decoder import Decoder
from .plan import LAST_SAMPLED, PageUpdate, Plan, Span


class ModelRunner:
    """The pool's last page and the tables' last row are scratch, for padding and warm-up to write to."""

    def __init__(
        self, model: Decoder, kernels: Kernels, kv: Tensor, layout: KvLayout, max_running: int, row_pages: int
    ) -> None:
        self.device = kv.device
        self.max_running = max_running
        self.logits = torch.empty(0)  # of the last forward pass, one row for each span that samples
        self._model = model
        self._kernels = kernels
        self._layers_kv = layers_of(kv, layout)
        self._blocks_ending_at = {block[-1]: n for n, block in enumerate(layout.blocks[:-1], 1)}
        self._page_table = torch.full((max_running + 1, row_pages), len(kv) - 1, dtype=torch.int32).to(
            kv.device
        )
        self._last_sampled = self._page_table.new_zeros(max_running + 1)
        self._graphs: StepGraphs | None = None

    @torch.inference_mode()
    def forward(self, plan: Plan, mark: Callable[[int], None] = lambda blocks: None) -> None:
        """If the plan asks, `mark` is called after each block of layers but the last has been launched."""

        def after_layer(index: int) -> None:
            if plan.marks_blocks and index in self._blocks_ending_at:
                mark(self._blocks_ending_at[index])

        if plan.page_updates:
            self._update_page_table(plan.page_updates)
        host = HostBatch.of(plan, self._kernels)
        first_tokens, _, _, counts = host.sequences
        wanted = (first_tokens + counts - 1)[[span.sampling is not None for span in plan.spans]]
        keep = None if len(wanted) == len(host.tokens) else upload(wanted, self.device)
        hidden = self._graphs.replay(host) if self._graphs and not plan.marks_blocks else None
        if hidden is None:
            buffer = upload(host.packed(host.shape, self.max_running), self.device)
            hidden = self._run(
                unpack(buffer, host.shape, self._page_table, host.sequences), keep, after_layer
            )
        elif keep is not None:
            hidden = hidden.index_select(0, keep)
        self.logits = self._model.head(hidden) if len(wanted) else hidden

    @torch.inference_mode()
    def sample(self, plan: Plan) -> Tensor:
        """Follows `forward` of the same plan. The tokens also stay on the device, for the next step.

        Rank 0 alone samples. The sum that shares its tokens also ends the step on all ranks together.
        """
        collectives = self._model.collectives
        tokens = self._draw(plan) if collectives.rank == 0 else self._last_sampled.zero_()[:0]
        collectives.sum(self._last_sampled)
        return tokens

    def _draw(self, plan: Plan) -> Tensor:
        draws, filtered = [], False
        for span in plan.spans:
            if span.sampling is not None:
                draws.append(pack_draw(span.row, span.sampling, span.start + len(span.tokens)))
                filtered = filtered or is_filtered(span.sampling)
        if not draws:
            return self._last_sampled[:0]
        table = np.frombuffer(bytearray().join(draws), np.int32).reshape(-1, DRAW_COLUMNS)
        return self._kernels.sample(self.logits, upload(table, self.device), self._last_sampled, filtered)

    def warm_up(self, prompt_lengths: list[int], decode_position: int) -> None:
        """Compiles the kernels and takes the memory of these steps now, not under the first requests."""
        row = self.max_running
        for index, length in enumerate(prompt_lengths):
            sampling = Sampling(1, temperature=1.0, top_k=2) if index % 2 else Sampling(1)
            plan = Plan([Span(row, decode_position, [0], sampling), Span(row, 0, [0] * length, sampling)])
            self.forward(plan)
            self.sample(plan)
        for rows in (32, 64, self.max_running):  # the head runs outside the graphs, on any number of rows
            self._model.head(self.logits.new_zeros(rows, self._model.config.hidden_size))

    @torch.inference_mode()
    def capture_graphs(self, shapes: list[Shape]) -> None:
        self._graphs = StepGraphs(shapes, self._run, self._page_table, self.max_running)

    def _run(
        self, batch: Batch, keep: Tensor | None = None, after_layer: Callable[[int], None] = lambda _: None
    ) -> Tensor:
        sampled = self._last_sampled.index_select(0, batch.rows)
        tokens = torch.where(batch.tokens == LAST_SAMPLED, sampled, batch.tokens)
        return self._model.forward(tokens, batch, self._layers_kv, keep, after_layer)

    def _update_page_table(self, updates: list[PageUpdate]) -> None:
        entries: list[int] = []
        pages: list[int] = []
        for update in updates:
            first = update.row * self._page_table.shape[1] + update.first
            entries += range(first, first + len(update.pages))
            pages += update.pages
        where, what = upload(np.array([entries, pages], np.int32), self.device)
        self._page_table.view(-1)[where] = what
