"""The plain PyTorch references of the kernels in `kernels/vision/`, which the CPU also runs."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out, because it plans anew for each image size.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def encoder_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, bounds: Tensor, max_length: int, scale: float
) -> None:
    """Implements `Kernels.encoder_attention`, without waiting for the device."""
    patches, mask, is_patch = len(query), None, None
    if patches == (len(bounds) - 1) * max_length:
        q, k, v = (torch.unflatten(each, 0, (-1, max_length)).transpose(1, 2) for each in (query, key, value))
    else:  # Each sequence is padded with the patches that follow it.
        padded = bounds[:-1, None] + torch.arange(max_length, device=bounds.device)
        is_patch = padded < bounds[1:, None]
        q, k, v = (each[padded.clamp(max=patches - 1)].transpose(1, 2) for each in (query, key, value))
        mask = is_patch[:, None, None]
    with sdpa_kernel(_BACKENDS):
        attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    attended = attended.transpose(1, 2).flatten(0, 1)
    out.copy_(
        attended if is_patch is None else attended[(~is_patch).flatten().argsort(stable=True)[:patches]]
    )


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Implements `Kernels.rotate_halves`."""
    first, second = x.float().chunk(2, -1)
    x.copy_(x.float() * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None])
