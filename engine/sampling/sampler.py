"""Samples the tokens of one batch from its logits. The model runner calls it, on rank 0 only.

A *draw* is the sampling of one token. Each span that samples has one row of logits and one draw, and a prompt
with `n` samples has `n - 1` more draws from the same row. Every draw is made exactly once:

- Rows that need no logits processor are sampled straight from the model's logits, in one kernel call. For
  most batches, that is all the work.
- The other rows are copied to float32, passed through `LogitsProcessors`, and then sampled. They go in chunks
  of `MAX_CHUNK_ROWS`, which bounds the scratch memory at any batch size.

Logprobs are computed last, from the model's unchanged logits. Nothing here waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...common.protocol.engine import Sampling, Scoring
from ..kernels.attention.interface import Ints
from ..kernels.interface import Kernels
from ..request import sampling_of
from ..runner.input_batch import upload
from ..scheduler.output import ProcessorInput, SchedulerOutput, TokenSpan
from .logits_processors import LogitsProcessors
from .logprobs import MAX_CHUNK_ROWS, AsyncLogprobs
from .seeding import LOGITS_ROW, NO_TOKEN, ROW, draw_table, has_filters, pack_draw

# For a position that got no input, because its request has ended or its grammar mask is late. The scheduler
# discards the token.
_NO_PROCESSING = ProcessorInput(0, 0, Sampling(1), 0, None, [], None)


def scratch_bytes(rows: int, vocab_size: int, num_executors: int) -> int:
    """The sampler's device memory: token counts for each row, and six float32 chunks for each executor."""
    return (rows + num_executors * 6 * MAX_CHUNK_ROWS) * vocab_size * 4


class _DrawGroup(NamedTuple):
    """The draws of one call of the sampling kernel."""

    table: Tensor  # [draws, DRAW_COLUMNS], see seeding.py
    has_filters: bool
    # For a chunk that is processed first: its rows of logits, and the (request row, position) of each.
    logits_rows: Tensor | None = None
    positions: Sequence[tuple[int, int]] = ()


class SamplingMetadata(NamedTuple):
    """A batch's draws. Their order is one for each span that samples, and then the extra samples."""

    groups: list[_DrawGroup]
    order: Tensor | None  # puts the groups' concatenated tokens in that order; None if they are in it
    extra_sample_rows: list[int]  # the request row of each extra sample
    table: Ints  # of all draws, on the host
    scorings: dict[int, Scoring]  # by draw, for those that want logprobs


class Sampler:
    """Turns a batch's logits into tokens and logprobs.

    The runner calls `prepare` before the forward pass, and `sample` after it. Each sampled token is also
    stored in `last_sampled`, where the next step finds it on the device.
    """

    def __init__(self, kernels: Kernels, last_sampled: Tensor, vocab_size: int) -> None:
        self._kernels = kernels
        self._last_sampled = last_sampled
        self._device = last_sampled.device
        self._processors = LogitsProcessors(len(last_sampled), vocab_size, self._device)

    def prepare(self, batch: SchedulerOutput) -> SamplingMetadata | None:
        """Uploads the parameters of the batch's draws. Returns None if no span samples."""
        packed: list[bytes] = []
        scorings: dict[int, Scoring] = {}
        for span in batch.spans:
            if (sampling := span.sampling) is not None:
                if sampling.scoring is not None:
                    scorings[len(packed)] = sampling.scoring
                packed.append(pack_draw(span.row, sampling, span.start + len(span.tokens), len(packed)))
        if not packed:
            return None
        if batch.processed_rows:
            return self._prepare_with_processors(batch, packed, scorings)
        table = draw_table(packed)
        group = _DrawGroup(upload(table, self._device), has_filters(table))
        return SamplingMetadata([group], None, [], table, scorings)

    def sample(
        self, logits: Tensor, metadata: SamplingMetadata, inputs: Sequence[ProcessorInput]
    ) -> tuple[Tensor, list[AsyncLogprobs]]:
        """Returns a token for each draw, and the requested logprobs. `logits` are left unchanged.

        A draw gets `NO_TOKEN` if the model's logits for it contain NaN or infinity.
        """
        self._processors.update(inputs)
        by_position = {(each.row, each.position): each for each in inputs}
        parts = [self._sample_group(logits, group, by_position) for group in metadata.groups]
        tokens = parts[0] if metadata.order is None else torch.cat(parts).index_select(0, metadata.order)
        draws, logprobs = list(metadata.scorings), []
        for first in range(0, len(draws), MAX_CHUNK_ROWS):
            chunk = draws[first : first + MAX_CHUNK_ROWS]
            table, scorings = metadata.table[chunk], [metadata.scorings[draw] for draw in chunk]
            chunk_logits = logits.index_select(0, self._upload(table[:, LOGITS_ROW]))
            chunk_tokens = tokens.index_select(0, self._upload(chunk)).clamp_(min=0)  # NO_TOKEN is no index
            rows = table[:, ROW].tolist()
            logprobs.append(AsyncLogprobs(self._kernels, chunk_logits, chunk_tokens, rows, scorings))
        return tokens, logprobs

    def warm_up(self, logits: Tensor, row: int) -> None:
        """Runs every logits processor on a full chunk, to load their kernels and allocate their memory."""
        mask = b"\xff" * (-(-logits.shape[1] // 32) * 4)
        for top_k in (0, 2):
            sampling = Sampling(1, 1.0, top_k, presence_penalty=1, logit_bias=((0, 1),), scoring=Scoring(2))
            spans = [TokenSpan(row, 0, [0], sampling)] * (MAX_CHUNK_ROWS + 1)
            metadata = self.prepare(SchedulerOutput(spans, processed_rows={row}))
            assert metadata is not None
            inputs = [ProcessorInput(row, 1, sampling, 0, [0], [], mask)]
            self.sample(logits[:1].repeat(len(spans), 1), metadata, inputs)

    def _prepare_with_processors(
        self, batch: SchedulerOutput, packed: list[bytes], scorings: dict[int, Scoring]
    ) -> SamplingMetadata:
        """Adds the extra samples' draws, and divides all draws into the unprocessed group and the chunks."""
        num_spans, positions = len(packed), {}
        for logits_row, span in enumerate(span for span in batch.spans if span.sampling is not None):
            if span.row in batch.processed_rows and (sampling := span.sampling):
                positions[logits_row] = row, position = span.row, span.start + len(span.tokens)
                for sample in range(1, sampling.samples):
                    if sampling.scoring is not None:
                        scorings[len(packed)] = sampling.scoring
                    packed.append(pack_draw(row, sampling_of(sampling, sample), position, logits_row))
        table, processed = draw_table(packed), list(positions)
        members = [np.flatnonzero(~np.isin(table[:, LOGITS_ROW], processed))]  # each group's draws
        draws = table[members[0]]
        groups = [_DrawGroup(self._upload(draws), has_filters(draws))] if len(draws) else []
        for first in range(0, len(processed), MAX_CHUNK_ROWS):
            chunk = processed[first : first + MAX_CHUNK_ROWS]
            members.append(np.flatnonzero(np.isin(table[:, LOGITS_ROW], chunk)))
            draws, keys = table[members[-1]], [positions[logits_row] for logits_row in chunk]
            draws[:, LOGITS_ROW] = np.searchsorted(chunk, draws[:, LOGITS_ROW])  # the row within the chunk
            groups.append(_DrawGroup(self._upload(draws), has_filters(draws), self._upload(chunk), keys))
        order = self._upload(np.concatenate(members).argsort())
        return SamplingMetadata(groups, order, table[num_spans:, ROW].tolist(), table, scorings)

    def _sample_group(
        self, logits: Tensor, group: _DrawGroup, inputs: dict[tuple[int, int], ProcessorInput]
    ) -> Tensor:
        if group.logits_rows is None:
            return self._kernels.sample(logits, group.table, self._last_sampled, group.has_filters, raw=True)
        chunk = logits.index_select(0, group.logits_rows)
        # The NaN check comes first, because masks add infinities and extreme penalties can add NaN.
        is_finite = chunk.abs().amax(-1) < torch.inf
        chunk = chunk.float()
        self._processors.apply(chunk, [inputs.get(position, _NO_PROCESSING) for position in group.positions])
        tokens = self._kernels.sample(chunk, group.table, self._last_sampled, group.has_filters, raw=False)
        return tokens.masked_fill_(~is_finite[group.table[:, LOGITS_ROW]], NO_TOKEN)

    def _upload(self, indices: ArrayLike) -> Tensor:
        return upload(np.array(indices, np.int32), self._device)
