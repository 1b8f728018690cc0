"""The plain PyTorch references of the kernels in `kernels/vision/`, which the CPU also runs."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def encoder_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, bounds: Tensor, max_length: int, scale: float
) -> None:
    """Implements `Kernels.encoder_attention`."""
    for first, end in pairwise(bounds.tolist()):
        q, k, v = (each[None, first:end].transpose(1, 2) for each in (query, key, value))
        out[first:end] = functional.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Implements `Kernels.rotate_halves`."""
    first, second = x.float().chunk(2, -1)
    x.copy_(x.float() * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None])
