"""Drafts with an MTP or EAGLE-3 head, and keeps the head's KV up to date in every step.

The head's KV at position p is computed from the target model's hidden state at p and the token at p + 1. A
prefill span knows its next tokens, apart from the one that it samples. A decode span does not, so it writes
the head's KV one position earlier than the target model's: each of its tokens is paired with the hidden state
before it. For the span's first token, that state comes from the previous step, or from a hand-off or a fork.
The head's KV is thus final for all computed tokens but the last, whatever was sampled or rejected.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..models.heads.base import DraftHead
from ..models.heads.target_states import TargetStates
from ..runner.input_batch import HostBatch, download, upload
from ..runner.model_runner import ModelRunner
from ..scheduler.output import Speculation, TokenSpan
from .drafter import ChainDrafter


def state_bytes(rows: int, max_drafts: int, hidden_size: int, dtype: torch.dtype) -> int:
    """Returns the memory of the hidden states that a `HeadDrafter` keeps between steps."""
    return rows * (max_drafts + 3) * hidden_size * dtype.itemsize


class HeadDrafter(ChainDrafter):
    """The drafter of a `DraftHead`, whose KV is the view `kv` of the target model's pool."""

    span_length = 1

    def __init__(self, runner: ModelRunner, head: DraftHead, kv: Tensor, max_step_tokens: int) -> None:
        """`runner` is the target model's, and `max_step_tokens` includes a graph's padding."""
        row_state, page_table = runner.row_state, runner.page_table
        self._head, self._kv, self._max_step_tokens, self._images = head, kv, max_step_tokens, runner.images
        # For each row, the hidden states of its latest span, so that `RowState.num_kept` selects the last
        # one that counts. A speculative span starts at index 1, and any other puts its last state at 0. The
        # last index carries the head's output from one pass to the next.
        self._states = head.ctx.empty(len(page_table), row_state.max_drafts + 3, head.hidden_size).zero_()
        self._spare_index = row_state.max_drafts + 2
        super().__init__(row_state, runner.kernels, page_table, runner.vocab_size)

    def prepare(self, plan: Speculation, host: HostBatch) -> None:
        """Uploads the states that a hand-off or a fork has brought, and the table that `observe` reads."""
        if plan.restored_states:
            rows, states = zip(*plan.restored_states, strict=True)
            words = upload(np.frombuffer(bytearray().join(states), np.int32), self._kv.device)
            self._states[self._upload_rows(list(rows)), 0] = words.view(self._states.dtype).view(
                len(rows), -1
            )
        firsts, _, _, counts = host.sequences
        indices, lasts, num_speculative = np.arange(len(host.tokens)), firsts + counts - 1, len(plan.slacks)
        offsets = indices - firsts.repeat(counts)
        table = np.empty((len(indices), 4), np.int32)
        next_tokens, is_earlier, sources, state_indices = table.T
        next_tokens[:-1], next_tokens[lasts] = host.tokens[1:], [token or 0 for token in plan.next_tokens]
        is_earlier[:] = np.repeat([token is None for token in plan.next_tokens], counts)
        # Token i's own state is row 2 * i in `observe`, and its row's state from an earlier step 2 * i + 1.
        sources[:] = 2 * indices + is_earlier * np.where(offsets, -2, 1)
        state_indices[:] = np.where(indices < counts[:num_speculative].sum(), offsets + 1, self._spare_index)
        state_indices[lasts[num_speculative:]] = 0
        upload(table, self._kv.device, into=self._token_table[: len(table)])

    def new_target_states(self, num_tokens: int) -> TargetStates:
        return self._head.new_target_states(num_tokens)

    def observe(self, tokens: Tensor, batch: ForwardBatch, states: TargetStates | None) -> None:
        """Writes the head's KV for the step's tokens. A padding token reads a stale entry of the table."""
        assert states is not None
        next_tokens, is_earlier, sources, state_indices = self._token_table[: len(tokens)].unbind(1)
        hidden, kept = self._head.read_target(states), self._row_state.num_kept.index_select(0, batch.rows)
        all_states, first_indices = self._states.flatten(0, 1), batch.rows * self._states.shape[1]
        both = torch.stack((hidden, all_states.index_select(0, first_indices + kept)), 1)
        all_states[first_indices + state_indices] = hidden
        own_batch = replace(batch, positions=(batch.positions - is_earlier).clamp_(min=0))
        if batch.rope_positions is not None:
            own_batch.rope_positions = (batch.rope_positions - is_earlier).clamp_(min=0)
        next_tokens = torch.where(is_earlier > 0, tokens, next_tokens.clamp(min=0))
        self._head.store_kv(next_tokens, both.flatten(0, 1).index_select(0, sources), own_batch, self._kv)

    def download_states(self, rows: list[int]) -> Tensor:
        return download(self._states[self._upload_rows(rows), 0].view(torch.uint8))

    def _allocate_inputs(self) -> None:
        super()._allocate_inputs()
        self._token_table = self._page_table.new_zeros(self._max_step_tokens, 4)

    def _span_of_pass(self, plan: Speculation, span: TokenSpan, index: int) -> TokenSpan:
        return TokenSpan(span.row, span.start + index - 1, span.tokens[index : index + 1], None)

    def _compute_logits(self, batch: ForwardBatch, rows: Tensor, index: Tensor) -> Tensor:
        tokens, kept = self._row_state.resolve(batch, rows), self._row_state.num_kept.index_select(0, rows)
        hidden = self._states[rows, torch.where(index > 0, self._spare_index, kept)]
        if self._images:
            self._images.shift_positions(batch)
        output = self._head.forward(tokens, hidden, batch, self._kv)
        self._states[rows, self._spare_index] = output
        return self._head.compute_logits(output)

    def _upload_rows(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, np.int32), self._kv.device)
