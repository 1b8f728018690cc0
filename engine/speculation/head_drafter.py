"""Drafts with an MTP or EAGLE-3 head, and keeps the head's KV up to date in every step.

The head's KV at position p is computed from the target model's hidden state at p and the token at p + 1. A
prefill span knows its next tokens, apart from the one that it samples. A decode span does not, so it writes
the head's KV one position earlier than the target model's: each of its tokens is paired with the hidden state
before it. For the span's first token, that state comes from the previous step, or from a hand-off or a fork.
The head's KV is thus final for all computed tokens but the last, whatever was sampled or rejected.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from ...common.protocol.engine import Sampling
from ..data_parallel.dispatch import PassSizes
from ..kernels.attention.interface import ForwardBatch, Ints
from ..models.heads.base import DraftHead
from ..models.heads.target_states import TargetStates
from ..runner.cuda_graphs import MAX_PADDING_TOKENS
from ..runner.input_batch import HostBatch, download, upload
from ..runner.model_runner import ModelRunner
from ..scheduler.output import Speculation, StepSize, TokenSpan
from .drafter import ChainDrafter, Draft


def state_bytes(rows: int, max_drafts: int, hidden_size: int, dtype: torch.dtype) -> int:
    """Returns the memory of the hidden states that a `HeadDrafter` keeps between steps."""
    return rows * (max_drafts + 3) * hidden_size * dtype.itemsize


class HeadDrafter(ChainDrafter):
    """The drafter of a `DraftHead`, whose KV is the view `kv` of the target model's pool."""

    span_length = 1

    def __init__(
        self,
        runner: ModelRunner,
        head: DraftHead,
        lm_head: Callable[[Tensor], Tensor],
        kv: Tensor,
        max_step_tokens: int,
    ) -> None:
        """`runner` is the target model's, and `lm_head` maps the head's output to logits.

        `max_step_tokens` includes a graph's padding.
        """
        row_state, page_table = runner.row_state, runner.page_table
        self._head, self._lm_head, self._kv, self._images = head, lm_head, kv, runner.images
        # For each row, the hidden states of its latest span, so that `RowState.num_kept` selects the last
        # one that counts. A speculative span starts at index 1, and any other puts its last state at 0. The
        # last index carries the head's output from one pass to the next.
        self._states = head.ctx.empty(len(page_table), row_state.max_drafts + 3, head.hidden_size).zero_()
        self._spare_index = row_state.max_drafts + 2
        self._spare_index_on_device = page_table.new_full((1,), self._spare_index)
        scratch = row_state.scratch_row * self._states.shape[1]
        self._padding = np.tile(np.array([0, 0, 0, scratch, scratch], np.int32), (max_step_tokens, 1))
        super().__init__(row_state, runner.kernels, page_table)

    def prepare(self, plan: Speculation, host: HostBatch) -> None:
        """Uploads the states that a hand-off or a fork has brought, and the table that `observe` reads."""
        if plan.restored_states:
            rows, states = zip(*plan.restored_states, strict=True)
            words = upload(np.frombuffer(bytearray().join(states), np.int32), self._kv.device)
            values = words.view(self._states.dtype).view(len(rows), -1)
            self._states[self._upload_rows(list(rows)), 0] = values
        table = self._build_token_table(plan, host)
        upload(table, self._kv.device, into=self._token_table[: len(table)])

    def new_target_states(self, num_tokens: int) -> TargetStates:
        return self._head.new_target_states(num_tokens)

    def observe(self, tokens: Tensor, batch: ForwardBatch, states: TargetStates | None) -> None:
        """Writes the head's KV for the step's tokens, and keeps the target model's states for later steps."""
        assert states is not None
        table = self._token_table[: len(tokens)]
        next_tokens, is_earlier, sources, first_states, own_states = table.unbind(1)
        hidden = self._head.read_target(states)
        num_kept = self._row_state.num_kept.index_select(0, batch.rows)
        all_states = self._states.flatten(0, 1)
        both = torch.stack((hidden, all_states.index_select(0, first_states + num_kept)), 1).flatten(0, 1)
        all_states[own_states] = hidden
        own_batch = replace(batch, positions=batch.positions - is_earlier)
        if batch.rope_positions is not None:
            own_batch.rope_positions = batch.rope_positions - is_earlier
        next_tokens = torch.addcmul(next_tokens, is_earlier, tokens)
        self._head.store_kv(next_tokens, both.index_select(0, sources), own_batch, self._kv)

    def draft_with_other_ranks(self, plan: Speculation, drafts: list[Draft], sizes: list[StepSize]) -> None:
        """Runs as many passes as the rank with the longest draft, because all ranks share the head's experts.

        A rank that has no draft token for a pass computes one for the scratch row.
        """
        for index, counts in enumerate(zip_longest(*(size.draft_passes for size in sizes), fillvalue=0)):
            pass_sizes = [StepSize(count) for count in counts]
            if dispatcher := self._head.ctx.dispatcher:
                dispatcher.begin_pass(PassSizes.of(pass_sizes))
            drafts = [draft for draft in drafts if len(draft.span.tokens) > index + 1]
            padding = Draft(TokenSpan(self._row_state.scratch_row, 1, [0] * (index + 2), Sampling(1)), 0)
            self._launch_pass(plan, drafts or [padding], index, pass_sizes)

    def download_states(self, rows: list[int]) -> Tensor:
        return download(self._states[self._upload_rows(rows), 0].view(torch.uint8))

    def _build_token_table(self, plan: Speculation, host: HostBatch) -> Ints:
        """Returns a row for each token of the step, and then enough rows for a graph's padding.

        The columns are:

        - the next token, or 0 if the token's KV goes one position earlier
        - 1 if it does
        - the hidden state to pair it with: 2 * i for token i's, or 2 * i + 1 for that from an earlier step
        - where its row's states begin in the flattened `_states`
        - where its own state goes there
        """
        firsts, rows, _, counts = host.sequences
        indices, lasts, num_speculative = np.arange(len(host.tokens)), firsts + counts - 1, len(plan.slacks)
        offsets = indices - firsts.repeat(counts)
        table = self._padding[: len(indices) + MAX_PADDING_TOKENS].copy()
        next_tokens, is_earlier, sources, first_states, own_states = table[: len(indices)].T
        is_earlier[:] = np.repeat([token is None for token in plan.next_tokens], counts)
        next_tokens[:-1] = host.tokens[1:] * (1 - is_earlier[:-1])
        next_tokens[lasts] = [token or 0 for token in plan.next_tokens]
        sources[:] = 2 * indices + is_earlier * np.where(offsets, -2, 1)
        first_states[:] = rows.repeat(counts) * self._states.shape[1]
        own_states[:] = np.where(indices < counts[:num_speculative].sum(), offsets + 1, self._spare_index)
        own_states[lasts[num_speculative:]] = 0
        own_states += first_states
        return table

    def _allocate_inputs(self) -> None:
        super()._allocate_inputs()
        self._token_table = upload(self._padding.copy(), self._kv.device)

    def _span_of_pass(self, plan: Speculation, span: TokenSpan, index: int) -> TokenSpan:
        return TokenSpan(span.row, span.start + index - 1, span.tokens[index : index + 1], None)

    def _compute_logits(
        self, batch: ForwardBatch, rows: Tensor, num_kept: Tensor, is_first: Tensor
    ) -> Tensor:
        tokens = self._row_state.resolve(batch, rows)
        indices = torch.where(is_first, num_kept, self._spare_index_on_device)
        hidden = self._states.flatten(0, 1).index_select(0, indices.add_(rows, alpha=self._states.shape[1]))
        if self._images:
            self._images.shift_positions(batch)
        output = self._head.forward(tokens, hidden, batch, self._kv)
        self._states[rows, self._spare_index] = output
        return self._lm_head(output)

    def _upload_rows(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, np.int32), self._kv.device)
