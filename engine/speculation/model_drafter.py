"""Drafts with a standalone draft model, on rank 0. `draft_model_planner.py` schedules its work."""

from typing import Self

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..runner.cuda_graphs import BASE_GRAPH_TOKENS
from ..runner.input_batch import HostBatch
from ..runner.model_runner import ModelRunner
from ..runner.row_state import RowState
from ..scheduler.output import SchedulerOutput, Speculation, TokenSpan
from .drafter import ChainDrafter


class ModelDrafter(ChainDrafter):
    """The drafter of a smaller model, which has a `ModelRunner` and a KV pool of its own.

    After a fully accepted draft, the draft model lacks KV for a request's last two tokens. So every pass
    computes two, which at these batch sizes costs no more than one. The two vocabularies may differ at their
    ends, so only token ids below `vocab_size` pass between the models.
    """

    span_length = 2

    def __init__(self, row_state: RowState, runner: ModelRunner, vocab_size: int) -> None:
        super().__init__(row_state, runner.kernels, runner.page_table)
        self._runner, self._vocab_size = runner, vocab_size

    def prepare(self, plan: Speculation, host: HostBatch) -> None:
        if plan.draft_model_pages:
            self._runner.update_page_table(plan.draft_model_pages)
        if plan.draft_model_prefill:
            self._runner.forward(SchedulerOutput(plan.draft_model_prefill))

    def plan_warm_up(self, plan: Speculation) -> None:
        plan.draft_model_rows[self._row_state.scratch_row] = self._runner.max_running, 0

    def run_uncaptured(self) -> None:
        self._runner.warm_up_lm_head()
        if shapes := self._runner.graph_shapes:
            self._runner.run_graph_shapes(
                [shape for shape in shapes if shape.num_tokens <= BASE_GRAPH_TOKENS]
            )
        with self._runner.tiled_for_partition(), self._runner.only_representative_layers():
            super().run_uncaptured()

    def capture_graphs(self) -> None:
        """A draft model that cannot run in a graph drafts eagerly. pdmux captures its prefill graphs anew."""
        if not (shapes := self._runner.graph_shapes):
            return
        if not self._runner.has_graphs:
            self._runner.warm_up_lm_head()
            self._runner.capture_graphs([shape for shape in shapes if shape.num_tokens <= BASE_GRAPH_TOKENS])
        with self._runner.tiled_for_partition():
            super().capture_graphs()

    def for_another_executor(self, num_sms: int | None) -> Self:
        other = super().for_another_executor(num_sms)
        other._runner = self._runner.for_another_executor(num_sms)
        return other

    def _span_of_pass(self, plan: Speculation, span: TokenSpan, index: int) -> TokenSpan:
        row, previous_token = plan.draft_model_rows[span.row]
        return TokenSpan(row, span.start + index - 1, [previous_token, *span.tokens][index : index + 2], None)

    def _compute_logits(
        self, batch: ForwardBatch, rows: Tensor, num_kept: Tensor, is_first: Tensor
    ) -> Tensor:
        # If the previous span accepted n draft tokens, the token before the last is the nth of those.
        earlier = batch.tokens[::2]
        earlier.copy_(torch.where(is_first & (num_kept > 1), -num_kept, earlier))
        tokens = self._row_state.resolve(batch, torch.stack((rows, rows), 1).flatten())
        batch.tokens = tokens.clamp_(max=self._vocab_size - 1)
        return self._runner.logits_of_batch(batch, slice(1, None, 2))[:, : self._vocab_size].contiguous()
