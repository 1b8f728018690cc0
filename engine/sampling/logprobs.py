"""Logprobs of a few rows of logits. Nothing here waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...common.protocol.engine import Logprobs, Scoring
from ..runner.input_batch import download, upload

ROWS_AT_ONCE = 64  # of anything as wide as the vocabulary that a step makes beyond its plain logits


class Scores:
    """Of one token for each row of `logits`, as that row's scoring asks."""

    def __init__(self, logits: Tensor, tokens: Tensor, scorings: Sequence[Scoring]) -> None:
        self._scorings = scorings
        logprobs = torch.log_softmax(logits, -1, dtype=torch.float32)
        wanted = tokens[:, None]
        if widest := max(len(scoring.token_ids) for scoring in scorings):
            named = np.zeros((len(scorings), widest), np.int32)
            for row, scoring in zip(named, scorings, strict=True):
                row[: len(scoring.token_ids)] = scoring.token_ids
            wanted = torch.cat((wanted, upload(named, logits.device)), dim=1)
        most = min(max(scoring.top for scoring in scorings), logits.shape[1])
        found = logprobs.gather(1, wanted.long()), *logprobs.topk(most)
        self._found = [download(tensor) for tensor in found]

    def read(self) -> list[Logprobs]:
        """Only once the step has ended."""
        wanted, tops, top_tokens = (tensor.tolist() for tensor in self._found)
        return [
            Logprobs(own[0], tokens[: scoring.top], top[: scoring.top], own[1 : 1 + len(scoring.token_ids)])
            for scoring, own, top, tokens in zip(self._scorings, wanted, tops, top_tokens, strict=True)
        ]
