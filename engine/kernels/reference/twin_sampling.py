"""Sampling in plain torch, as `draws.py` defines it."""

import torch
from torch import Tensor

from ...sampling import seeding as columns

_ROWS_AT_ONCE = 16  # bounds the scratch memory, which is several times the logits'
_LOW_32 = 0xFFFFFFFF


def sample(logits: Tensor, draws: Tensor, last_sampled: Tensor, filtered: bool, raw: bool) -> Tensor:
    highest = logits.amax(-1)  # torch's maximum is NaN if any value is, and is quicker to find
    is_finite = highest.isfinite() & logits.amin(-1).isfinite()
    if highest.isnan().any():
        logits = logits.masked_fill(logits.isnan(), -torch.inf)
    tokens = logits.argmax(-1)
    temperatures = draws.view(torch.float32)[:, columns.TEMPERATURE]
    if temperatures.any():
        for rows in torch.split(temperatures.nonzero()[:, 0], _ROWS_AT_ONCE):
            scores = logits[rows].float()
            scores = (scores - scores.amax(-1, keepdim=True)) / temperatures[rows, None]
            if filtered:
                scores.masked_fill_(scores < _least_kept(scores, draws[rows]), -torch.inf)
            tokens[rows] = (scores + _gumbel(draws[rows], scores.shape[1])).argmax(-1)
    last_sampled[draws[:, columns.ROW]] = tokens.int()
    return (tokens.masked_fill(~is_finite, columns.NO_TOKEN) if raw else tokens).int()


def _least_kept(scores: Tensor, draws: Tensor) -> Tensor:
    """The lowest score of each row that passes the filters. A row's best score is 0."""
    vocab_size = scores.shape[1]
    top_k = draws[:, columns.TOP_K, None].long()
    top_p, min_p = (draws.view(torch.float32)[:, column, None] for column in (columns.TOP_P, columns.MIN_P))
    ranked = scores.sort(descending=True).values
    least = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size) - 1)
    mass = (ranked.exp() * (ranked >= least)).double().cumsum(-1)
    edge = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=vocab_size - 1)
    least = torch.where(top_p < 1, ranked.gather(1, edge), least)
    return torch.maximum(least, min_p.log())


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * columns.MIX_A) & _LOW_32
    x = ((x ^ (x >> 15)) * columns.MIX_B) & _LOW_32
    return x ^ (x >> 15)


def _gumbel(draws: Tensor, vocab_size: int) -> Tensor:
    low, high = (draws[:, column, None].long() & _LOW_32 for column in (columns.KEY_LOW, columns.KEY_HIGH))
    bits = _mix(_mix(torch.arange(vocab_size, device=draws.device) ^ low) ^ high)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
