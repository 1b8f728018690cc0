"""Draws a step's tokens: all plain ones in one go, and then the choices, a few at a time in float32.

What a step has found beyond its plain draws, while that is on its way to the host.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.protocol.engine import Sampling
from ..kernels.interface import Kernels
from ..request import sampling_of
from ..runner.input_batch import download, upload
from ..scheduler.output import RowOutput, SamplingRequest, SchedulerOutput, TokenSpan
from .logits_processors import LogitsProcessors
from .logprobs import ROWS_AT_ONCE, Scores
from .seeding import DRAW_COLUMNS, is_filtered, pack_draw


@dataclass
class PendingOutputs:
    """Each entry has the rows that it is for: one for each item, in the items' order."""

    tokens: list[tuple[list[int], Tensor]] = field(default_factory=list)
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    prompt_scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    embeddings: list[tuple[list[int], Tensor]] = field(default_factory=list)
    # A step's spans, and for each of their tokens the sum of its hidden state, in which any NaN shows.
    state_sums: list[tuple[list[TokenSpan], Tensor]] = field(default_factory=list)

    def read(self) -> dict[int, RowOutput]:
        """Only once the step has ended."""
        details: dict[int, RowOutput] = defaultdict(RowOutput)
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


def _rows_with_nan_states(spans: list[TokenSpan], sums: Tensor) -> Iterator[int]:
    """Passes over a single token that samples: its logits show a NaN, and it may be a rejected draft."""
    is_finite, start = np.isfinite(sums.numpy()), 0
    if is_finite.all():
        return
    for span in spans:
        end = start + len(span.tokens)
        if (span.sampling is None or len(span.tokens) > 1) and not is_finite[start:end].all():
            yield span.row
        start = end


def scratch_bytes(rows: int, vocab_size: int, lanes: int) -> int:
    """Each row's token counts, and each lane's copies of the few rows of logits that it shapes or scores."""
    return (rows + lanes * 6 * ROWS_AT_ONCE) * vocab_size * 4


class Draws(NamedTuple):
    table: Tensor  # see `kernels/draws.py`
    filtered: bool


class Sampler:
    """Every token that it draws also goes to its row of `last_sampled`."""

    def __init__(self, kernels: Kernels, last_sampled: Tensor, vocab_size: int) -> None:
        self._kernels = kernels
        self._last_sampled = last_sampled
        self._device = last_sampled.device
        self._shaping = LogitsProcessors(len(last_sampled), vocab_size, self._device)

    def prepare(self, plan: SchedulerOutput) -> Draws | None:
        """One for each span that samples, if any does."""
        draws, filtered = [], False
        for span in plan.spans:
            if span.sampling is not None:
                draws.append(pack_draw(span.row, span.sampling, span.start + len(span.tokens)))
                filtered = filtered or is_filtered(span.sampling)
        return Draws(self._upload(draws), filtered) if draws else None

    def draw(self, logits: Tensor, draws: Draws | None) -> Tensor:
        """`logits` and the result have a row for each draw. One with NaN or infinity gets `NO_TOKEN`."""
        if draws is None:
            return self._last_sampled[:0]
        return self._kernels.sample(logits, draws.table, self._last_sampled, draws.filtered, raw=True)

    def choose(
        self,
        logits: Tensor,
        plan: SchedulerOutput,
        choices: Sequence[SamplingRequest],
        findings: PendingOutputs,
    ) -> None:
        """Follows `draw`, and leaves `logits` as they are."""
        self._shaping.learn(choices)
        sampling_spans = (span for span in plan.spans if span.sampling is not None)
        index_of = {(span.row, span.start + len(span.tokens)): n for n, span in enumerate(sampling_spans)}
        draws = [(choice, sampling) for choice in choices for sampling in _samplings(choice.sampling)]
        for first in range(0, len(draws), ROWS_AT_ONCE):
            some = draws[first : first + ROWS_AT_ONCE]
            rows = [choice.row for choice, _ in some]
            own = self._select(logits, [index_of[choice.row, choice.position] for choice, _ in some])
            scores = own.to(torch.float32, copy=True)
            self._shaping.apply(scores, [choice for choice, _ in some])
            table = self._upload([pack_draw(each.row, sampling, each.position) for each, sampling in some])
            filtered = any(is_filtered(sampling) for _, sampling in some)
            # A NaN here may be a client's doing.
            tokens = self._kernels.sample(scores, table, self._last_sampled, filtered, raw=False)
            findings.tokens.append((rows, download(tokens)))
            if asked := {n: sampling.scoring for n, (_, sampling) in enumerate(some) if sampling.scoring}:
                if len(asked) < len(some):
                    own, tokens = self._select(own, [*asked]), self._select(tokens, [*asked])
                findings.scores.append(([rows[n] for n in asked], Scores(own, tokens, [*asked.values()])))

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor.index_select(0, upload(np.array(rows, np.int32), self._device))

    def _upload(self, draws: list[bytes]) -> Tensor:
        table = np.frombuffer(bytearray().join(draws), np.int32).reshape(-1, DRAW_COLUMNS)
        return upload(table, self._device)


def _samplings(sampling: Sampling) -> list[Sampling]:
    if sampling.samples == 1:
        return [sampling]
    return [sampling_of(sampling, sample) for sample in range(sampling.samples)]
