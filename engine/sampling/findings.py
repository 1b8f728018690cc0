"""What a step has found beyond its plain draws, while that is on its way to the host."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..scheduler.output import Detail, Span
from .logprobs import Scores


@dataclass
class Findings:
    """Each entry has the rows that it is for: one for each item, in the items' order."""

    tokens: list[tuple[list[int], Tensor]] = field(default_factory=list)
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    prompt_scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    embeddings: list[tuple[list[int], Tensor]] = field(default_factory=list)
    # A step's spans, and for each of their tokens the sum of its hidden state, in which any NaN shows.
    state_sums: list[tuple[list[Span], Tensor]] = field(default_factory=list)

    def read(self) -> dict[int, Detail]:
        """Only once the step has ended."""
        details: dict[int, Detail] = defaultdict(Detail)
        for rows, tokens in self.tokens:
            for row, token in zip(rows, tokens.tolist(), strict=True):
                details[row].tokens.append(token)
        for rows, scores in self.scores:
            for row, logprobs in zip(rows, scores.read(), strict=True):
                details[row].logprobs.append(logprobs)
        for rows, scores in self.prompt_scores:
            for row, logprobs in zip(rows, scores.read(), strict=True):
                details[row].prompt_logprobs.append(logprobs)
        for rows, embeddings in self.embeddings:
            for row, embedding in zip(rows, embeddings.tolist(), strict=True):
                details[row].embedding = embedding
        for spans, sums in self.state_sums:
            for row in _rows_with_nan_states(spans, sums):
                details[row].has_nan_states = True
        return details


def _rows_with_nan_states(spans: list[Span], sums: Tensor) -> Iterator[int]:
    """Passes over a single token that samples: its logits show a NaN, and it may be a rejected draft."""
    is_finite, start = np.isfinite(sums.numpy()), 0
    if is_finite.all():
        return
    for span in spans:
        end = start + len(span.tokens)
        if (span.sampling is None or len(span.tokens) > 1) and not is_finite[start:end].all():
            yield span.row
        start = end
