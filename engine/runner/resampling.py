"""Samples a position a second time without computing it again, for models with recurrent layers.

When a request's grammar mask is not ready in time for sampling, the scheduler discards the sampled token and
schedules the position again. That is harmless for KV, but would apply the position's input token to a
recurrent state twice. So the model runner keeps the last hidden state of each row that has a grammar, and the
second step samples from that.
"""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..scheduler.output import SchedulerOutput, TokenSpan
from .input_batch import upload


class KeptHiddenStates:
    """The hidden state from which each row last sampled. `states` is [rows + 1, hidden size]."""

    def __init__(self, states: Tensor) -> None:
        self._states = states

    def mask_resampled(self, step: SchedulerOutput) -> SchedulerOutput:
        """Returns the step for the forward pass, in which each resampled span is a token of padding."""
        spans, scratch_row = step.spans.copy(), len(self._states) - 1
        for index in step.resampled_spans:
            spans[index] = TokenSpan(scratch_row, 0, [0], spans[index].sampling)
        return replace(step, spans=spans)

    def exchange(self, step: SchedulerOutput, hidden: Tensor) -> Tensor:
        """Keeps the hidden states of `step.kept_spans`, and fills in those of `step.resampled_spans`.

        `hidden` and the result have one row for each span that samples, and one for each draft token.
        """
        places = np.cumsum([(span.sampling is not None) + span.draft_length for span in step.spans]) - 1

        def places_and_rows(spans: list[int]) -> Tensor:
            pairs = [places[spans], [step.spans[index].row for index in spans]]
            return upload(np.array(pairs, np.int32), hidden.device)

        if step.kept_spans:
            kept, rows = places_and_rows(step.kept_spans)
            self._states[rows] = hidden[kept]
        if step.resampled_spans:
            resampled, rows = places_and_rows(step.resampled_spans)
            hidden = torch.index_put(hidden, (resampled,), self._states[rows])
        return hidden
