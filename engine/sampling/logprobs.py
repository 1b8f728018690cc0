"""Computes logprobs, for sampled tokens (from the sampler) and for prompt tokens (from the model runner)."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...common.protocol.engine import Logprobs, Scoring
from ..kernels.interface import Kernels
from ..runner.input_batch import download, upload

# The most rows in any vocabulary-wide temporary tensor, apart from the batch's own logits.
MAX_CHUNK_ROWS = 64


class AsyncLogprobs:
    """The logprobs of one chunk of logits. They are copied to the host without waiting for the device.

    `tokens`, `rows` and `scorings` have an entry for each row of `logits`: the token to score, the request's
    row, and the top logprobs and token ids that the request also wants. `with_ranks` adds each token's rank,
    which takes one more pass over the vocabulary.
    """

    def __init__(
        self,
        kernels: Kernels,
        logits: Tensor,
        tokens: Tensor,
        rows: list[int],
        scorings: Sequence[Scoring],
        *,
        with_ranks: bool = False,
    ) -> None:
        self._rows, self._scorings = rows, scorings
        logprobs = kernels.log_softmax(logits)
        wanted = tokens[:, None]
        if max_token_ids := max(len(scoring.token_ids) for scoring in scorings):
            token_ids = np.zeros((len(scorings), max_token_ids), np.int32)
            for row, scoring in zip(token_ids, scorings, strict=True):
                row[: len(scoring.token_ids)] = scoring.token_ids
            wanted = torch.cat((wanted, upload(token_ids, logits.device)), dim=1)
        max_top = min(max(scoring.top for scoring in scorings), logits.shape[1])
        top = (
            _top_k_by_id(logprobs, max_top)
            if kernels.is_batch_invariant and max_top
            else logprobs.topk(max_top)
        )
        results = logprobs.gather(1, wanted.long()), *top
        self._results = [download(tensor) for tensor in results]
        # The comparison overwrites `logprobs`, so that it needs no second tensor of that size.
        self._ranks = download(logprobs.ge_(results[0][:, :1]).sum(-1).int()) if with_ranks else None

    def read(self) -> Iterator[tuple[int, Logprobs]]:
        """Yields each request row with its logprobs. Call it only after the step has ended on the device."""
        ranks = [0] * len(self._rows) if self._ranks is None else self._ranks.tolist()
        columns = self._rows, self._scorings, ranks, *(tensor.tolist() for tensor in self._results)
        for row, scoring, rank, wanted, top, top_tokens in zip(*columns, strict=True):
            by_id = wanted[1 : 1 + len(scoring.token_ids)]
            yield row, Logprobs(wanted[0], top_tokens[: scoring.top], top[: scoring.top], by_id, rank)


def _top_k_by_id(logprobs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `k` highest logprobs and their tokens. In a tie, the lower token id comes first.

    Logits in 16 bits are often equal, and `torch.topk` orders those by `k` and by the number of rows, which
    the batch's other requests decide. So this gives each token a distinct key. No logprob is positive, so a
    higher one has a lower magnitude, and non-negative floats are in the order of their bits.
    """
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    keys += torch.arange(logprobs.shape[1], device=logprobs.device)
    tokens = keys.topk(k, largest=False).indices
    return logprobs.gather(1, tokens), tokens


def read_by_row(chunks: Iterable[AsyncLogprobs]) -> dict[int, list[Logprobs]]:
    """Reads the chunks, and groups their logprobs by request row in the order in which they were computed."""
    by_row: dict[int, list[Logprobs]] = {}
    for chunk in chunks:
        for row, logprobs in chunk.read():
            by_row.setdefault(row, []).append(logprobs)
    return by_row
