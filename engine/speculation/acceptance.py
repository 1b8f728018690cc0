"""Accepts draft tokens on the device. `SpeculationRunner` calls it on rank 0, after the step's sampling."""

import numpy as np
import torch
from torch import Tensor

from ..runner.captured_step import CapturedCall
from ..runner.input_batch import download, upload
from ..runner.row_state import NO_DRAFT, RowState
from ..sampling.seeding import NO_TOKEN
from ..scheduler.output import SchedulerOutput
from .draft_lengths import MAX_DRAFTING_REQUESTS, MAX_VERIFIED_TOKENS


class Acceptance:
    """Compares each draft with the tokens that the target model sampled, and updates the `RowState`.

    One CUDA graph serves every step, because it always works on the largest number of drafts.
    """

    def __init__(self, row_state: RowState) -> None:
        self._row_state = row_state
        num_drafts, width = min(MAX_DRAFTING_REQUESTS, row_state.scratch_row), row_state.max_drafts + 1
        self._padding = np.tile(np.array([row_state.scratch_row, 0, 0, 0], np.int32), (num_drafts, 1))
        # For each draft: its row, its first draw, its length, and the most tokens that may be accepted.
        self._table = upload(self._padding.copy(), row_state.device)
        self._sampled = self._table.new_zeros(MAX_VERIFIED_TOKENS + width)
        self._offsets = torch.arange(width, device=row_state.device)
        self._counts = self._table.new_zeros(num_drafts, 2)
        self.call = CapturedCall(self._accept)

    def accept(self, step: SchedulerOutput, sampled: Tensor) -> tuple[list[int], Tensor] | None:
        """Returns the rows that have a draft, and for each its numbers of drafted and accepted tokens.

        `sampled` has a token for each draw of the step. The numbers are on their way to the host.
        """
        plan, drafts, first = step.speculation, [], 0
        assert plan is not None
        for span in step.spans[: len(plan.slacks)]:
            if length := len(span.tokens) - 1:
                drafts.append((span.row, first, length, plan.num_valid.get(span.row, length + 1) - 1))
            first += 1 + length
        if not drafts:
            return None
        table = self._padding.copy()
        table[: len(drafts)] = drafts
        upload(table, sampled.device, into=self._table)
        self._sampled[:first].copy_(sampled[:first])
        self.call()
        return [draft[0] for draft in drafts], download(self._counts[: len(drafts)])

    def matches(self, drafts: Tensor, sampled: Tensor) -> Tensor:
        """Says which draft tokens equal the model's own. Both are [drafts, draft length]."""
        return drafts == sampled

    def _accept(self) -> None:
        """A draft token after which the logits are NaN is not accepted. A later step fails its request."""
        state, (rows, firsts, lengths, limits) = self._row_state, self._table.long().unbind(1)
        drafts, sampled = state.drafts.T[rows], self._sampled[firsts[:, None] + self._offsets]
        is_allowed = (self._offsets[:-1] < limits[:, None]) & (sampled[:, 1:] != NO_TOKEN)
        num_accepted = (self.matches(drafts, sampled[:, :-1]) & is_allowed).cumprod(1).sum(1)
        state.last_sampled[rows] = sampled.gather(1, num_accepted[:, None])[:, 0].clamp_(min=0)
        state.num_kept[rows] = num_accepted.int() + 1
        self._counts.copy_(torch.stack((lengths * (drafts[:, 0] != NO_DRAFT), num_accepted), 1))
