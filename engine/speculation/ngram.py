"""N-gram drafting, also called prompt lookup. It searches a request's own tokens on the device.

The drafter finds an earlier occurrence of a request's last 2 to 8 tokens, and drafts what followed. It uses
the longest match, and of those the latest.
"""

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..kernels.interface import Kernels
from ..models.heads.target_states import TargetStates
from ..request import Request
from ..runner.captured_step import CapturedCall
from ..runner.input_batch import HostBatch, upload
from ..runner.row_state import NO_DRAFT, RowState
from ..scheduler.output import Speculation, TokenSpan
from .drafter import Draft, Drafter

_MIN_MATCH, _MAX_MATCH = 2, 8
_UPLOAD_BUDGET_TOKENS = 2**16  # a step uploads no further request's tokens once it has uploaded this many


def history_bytes(rows: int, context_length: int) -> int:
    """Returns the memory of an `NgramDrafter`'s table of tokens."""
    return rows * context_length * 4


class NgramPlanner:
    """The `DraftPlanner` of n-gram drafting, which sends a request's tokens before its first draft.

    The device records every token that it computes, but never sees those of a cached or imported prefix.
    """

    def select(self, plan: Speculation, spans: dict[Request, TokenSpan], length: int) -> list[Request]:
        budget = _UPLOAD_BUDGET_TOKENS
        for request in spans:
            if budget > 0 and not request.speculation.has_history:
                plan.histories.append((request.row, request.tokens[:]))
                request.speculation.has_history = True
                budget -= len(request.tokens)
        return [request for request in spans if request.speculation.has_history]


class NgramDrafter(Drafter):
    """Keeps every running request's tokens on the device, and drafts for all of them in one CUDA graph."""

    def __init__(self, row_state: RowState, kernels: Kernels, context_length: int) -> None:
        super().__init__(row_state)
        self._kernels = kernels
        self._history = row_state.shared.new_zeros(row_state.scratch_row + 1, context_length)
        self._offsets = torch.arange(row_state.max_drafts, device=row_state.device)
        width = -(-self._max_requests // 4) * 4  # Triton recompiles for a pointer that is not aligned
        self._padding = np.tile(np.array([[row_state.scratch_row], [0], [0]], np.int32), width)
        self._allocate_inputs()

    def prepare(self, plan: Speculation, host: HostBatch) -> None:
        for row, tokens in plan.histories:
            upload(np.array(tokens, np.int32), self._history.device, into=self._history[row, : len(tokens)])

    def observe(self, tokens: Tensor, batch: ForwardBatch, states: TargetStates | None) -> None:
        self._history[batch.rows, batch.positions] = tokens

    def draft(self, plan: Speculation, drafts: list[Draft]) -> None:
        table = self._padding.copy()
        table.T[: len(drafts)] = [(span.row, span.start - slack, span.tokens[0]) for span, slack in drafts]
        upload(table, self._table.device, into=self._table)
        self._call()

    def capture_graphs(self) -> None:
        self._call.capture()

    def _allocate_inputs(self) -> None:
        """The table has each span's row, its start without the tokens that were kept, and its first token."""
        self._table = upload(self._padding.copy(), self._history.device)
        self._call = CapturedCall(self._look_up)

    def _look_up(self) -> None:
        state, history, (rows, starts, tokens) = self._row_state, self._history, self._table
        lasts = starts.clone()
        tokens = self._kernels.resolve_spans(tokens, lasts, rows, state.shared, state.scratch_row)
        history[rows, lasts] = tokens
        ends = self._kernels.find_ngram(history, rows, lasts, _MIN_MATCH, _MAX_MATCH)[:, None]
        # A match close to the end means that the output is looping, so the draft repeats the loop.
        found = history[rows[:, None], ends + 1 + self._offsets % (lasts[:, None] - ends)]
        state.drafts.T[rows] = found.masked_fill_(ends < 0, NO_DRAFT)
