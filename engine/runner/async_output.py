"""Holds a step's results while they are copied to the host, and then turns them into a `RunnerOutput`."""

import math
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..data_parallel.expert_load import read_counts
from ..sampling.logprobs import AsyncLogprobs, read_by_row
from ..scheduler.output import RunnerOutput, TokenSpan


@dataclass(slots=True)
class AsyncRunnerOutput:
    """The results of a step whose copies to the host may still be in flight.

    The model runner fills this in during the step. The executor calls `read` once the step has ended.
    """

    extra_sample_rows: list[int] = field(default_factory=list)  # the row of each token after the spans' own
    logprobs: list[AsyncLogprobs] = field(default_factory=list)
    prompt_logprobs: list[AsyncLogprobs] = field(default_factory=list)
    embeddings: tuple[list[int], Tensor] | None = None  # request rows, and a vector for each
    # The step's spans, and for each of their tokens the sum of its hidden state, in which any NaN shows.
    hidden_sums: tuple[list[TokenSpan], Tensor] | None = None
    image_errors: dict[bytes, str] = field(default_factory=dict)
    drafts: tuple[list[int], Tensor] | None = None  # request rows, and `RunnerOutput.drafts` for each
    draft_states: tuple[list[int], Tensor] | None = None  # request rows, and the bytes of each one's state
    expert_load: Tensor | None = None  # from `ExpertLoad.download`

    def read(self, tokens: list[int]) -> RunnerOutput:
        """Builds the step's output. `tokens` is the host's copy of what `ModelRunner.sample` returned."""
        count = len(tokens) - len(self.extra_sample_rows)
        output = RunnerOutput(tokens[:count], read_by_row(self.logprobs), read_by_row(self.prompt_logprobs))
        output.image_errors = self.image_errors
        for row, token in zip(self.extra_sample_rows, tokens[count:], strict=True):
            output.extra_samples.setdefault(row, []).append(token)
        for row, logprobs in output.prompt_logprobs.items():
            if not all(math.isfinite(each.logprob) for each in logprobs):
                output.nan_rows.add(row)
        if self.embeddings is not None:
            rows, vectors = self.embeddings
            output.embeddings = dict(zip(rows, vectors.tolist(), strict=True))
            output.nan_rows.update(row for row in rows if not math.isfinite(sum(output.embeddings[row])))
        if self.hidden_sums is not None:
            output.nan_rows.update(_rows_with_nan_hidden_states(*self.hidden_sums))
        if self.drafts is not None:
            rows, counts = self.drafts
            output.drafts = dict(zip(rows, map(tuple, counts.tolist()), strict=True))
        if self.draft_states is not None:
            rows, states = self.draft_states
            output.draft_states = dict(zip(rows, map(bytes, states.numpy()), strict=True))
        if self.expert_load is not None:
            output.experts = read_counts(self.expert_load)
        return output


def _rows_with_nan_hidden_states(spans: list[TokenSpan], sums: Tensor) -> list[int]:
    """Returns the rows of the spans in which some token's hidden state is NaN or infinite.

    A decode span that samples is skipped: its logits show a NaN, which may be that of a rejected draft token.
    """
    is_finite, start, rows = np.isfinite(sums.numpy()), 0, []
    for span in () if is_finite.all() else spans:
        end = start + len(span.tokens)
        if (span.sampling is None or len(span.tokens) > 1 + span.draft_length) and not is_finite[
            start:end
        ].all():
            rows.append(span.row)
        start = end
    return rows
