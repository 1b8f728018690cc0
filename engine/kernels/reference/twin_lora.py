"""Each token's own LoRA adapter, in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor

from ..interface import AdapterStack, AdapterWork


def divide_adapters(chosen: Tensor, adapters: int) -> AdapterWork:
    """A tile for each adapter that is in use, as wide as the step."""
    numbers = torch.unique(chosen[chosen >= 0])
    return AdapterWork(
        numbers, torch.where(chosen == numbers[:, None], torch.arange(len(chosen)).to(chosen), -1)
    )


def add_adapters(out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork) -> Tensor:
    for number, tile in zip(work.adapters.tolist(), work.tokens, strict=True):
        tokens = tile[tile >= 0]
        narrow = x.index_select(0, tokens) @ stack.down[number].mT
        parts = zip(narrow, pairwise(stack.bounds), strict=True)
        out.index_add_(0, tokens, torch.cat([h @ stack.up[number, a:b].T for h, (a, b) in parts], 1))
    return out
