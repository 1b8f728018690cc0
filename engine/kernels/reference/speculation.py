"""The reference kernels of speculation, in plain PyTorch."""

import torch
from torch import Tensor


def resolve_spans(tokens: Tensor, positions: Tensor, rows: Tensor, state: Tensor, scratch_row: int) -> Tensor:
    """Implements `Kernels.resolve_spans`."""
    positions += state[-1, rows] * (rows != scratch_row)
    return torch.where(tokens < 0, state[(-1 - tokens).clamp(min=0), rows].clamp(min=0), tokens)


def find_ngram(history: Tensor, rows: Tensor, lasts: Tensor, min_length: int, max_length: int) -> Tensor:
    """Implements `Kernels.find_ngram`. It narrows the matches down, one token back at a time."""
    found = torch.full_like(lasts, -1)
    for index in lasts.nonzero()[:, 0].tolist():
        tokens, last = history[rows[index]], int(lasts[index])
        ends = torch.arange(last, device=history.device)
        for back in range(min(max_length, last)):
            ends = ends[(ends >= back) & (tokens[ends - back] == tokens[last - back])]
            if back + 1 >= min_length and len(ends):
                found[index] = ends[-1]
    return found
