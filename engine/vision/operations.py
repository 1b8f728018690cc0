"""Replaces a few operations in a vision tower of transformers'. `tower.py` calls `replace_operations`.

Attention runs in the engine's kernel. A patch embedding runs as a GEMM, because cuDNN is slow at such a
convolution and plans anew for each image size. All of these report their arithmetic to `sliced_call.spend`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from ..kernels.interface import Kernels
from ..models.transformers_backend.attention import set_attention
from .sliced_call import is_sliced, spend

# With "flash" in the name, a tower passes the bounds of its sequences and builds no mask of all pairs.
_ATTENTION = "twostroke_flash"
# A sliced call divides attention by heads, into parts of about this much arithmetic: 1 ms on an H100.
_MAX_ATTENTION_FLOPS = {"cuda": 4e11, "cpu": 4e9}


def replace_operations(tower: nn.Module, kernels: Kernels) -> None:
    set_attention(tower, _ATTENTION)
    module: Any
    for module in tower.modules():
        module.engine_kernels = kernels
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module.weight, module.bias)  # type: ignore[method-assign]
        elif type(module) in (nn.Conv2d, nn.Conv3d) and _is_patch_embedding(module):
            module.forward = partial(_embed_patches, module)


def attend(
    kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, max_length: int, scale: float
) -> Tensor:
    """Returns `Kernels.encoder_attention` in a new tensor, [patches, heads, head size]."""
    (patches, heads, size), out = query.shape, query.new_empty(query.shape)
    if not is_sliced():
        kernels.encoder_attention(query, key, value, out, bounds, max_length, scale)
        return out
    head_flops = 4 * patches * max_length * size
    max_heads = max(1, int(_MAX_ATTENTION_FLOPS[query.device.type] // head_flops))
    # The parts are about equal. For a small remainder, PyTorch's FlashAttention might split the keys and so
    # round differently.
    num_parts = -(-heads // max_heads)
    for parts in zip(*(each.tensor_split(num_parts, 1) for each in (query, key, value, out)), strict=True):
        spend(head_flops * parts[0].shape[1])
        kernels.encoder_attention(parts[0], parts[1], parts[2], parts[3], bounds, max_length, scale)
    return out


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    spend(2 * x.numel() * weight.shape[0])
    return functional.linear(x, weight, bias)


def _is_patch_embedding(conv: Any) -> bool:
    is_unpadded = conv.padding == "valid" or not any(conv.padding)
    return bool(conv.stride == conv.kernel_size and is_unpadded and conv.groups == max(conv.dilation) == 1)


def _embed_patches(conv: Any, x: Tensor) -> Tensor:
    """Computes a convolution whose windows do not overlap. `x` is [batch, channels, *axes]."""
    axes = len(conv.kernel_size)
    for axis, size in enumerate(conv.kernel_size, 2):
        x = x.unfold(axis, size, size)
    patches = x.movedim(1, 1 + axes).flatten(1 + axes)
    return _linear(conv.weight.flatten(1), conv.bias, patches).movedim(-1, 1)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    **options: Any,
) -> tuple[Tensor, None]:
    """Maps [batch, heads, patches, head size] to [batch, patches, heads, head size], as transformers asks."""
    if option := next((name for name in ("softcap", "sliding_window", "s_aux") if options.get(name)), None):
        raise NotImplementedError(f"the tower's attention has {option}")
    batch, heads, length, size = query.shape
    scale = size**-0.5 if scaling is None else scaling
    if attention_mask is not None or key.shape != query.shape or value.shape != query.shape:
        mask = attention_mask
        if mask is not None and mask.dim() == 2:  # it marks the patches that are not padding
            mask = mask.bool()[:, None, None]
        spend(4 * query.numel() * key.shape[2])
        out = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous(), None
    query, key, value = (_by_patch(each) for each in (query, key, value))
    if cu_seq_lens_q is None:
        cu_seq_lens_q = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=query.device)
    out = attend(module.engine_kernels, query, key, value, cu_seq_lens_q, int(max_length_q or length), scale)
    return out.view(batch, length, heads, size), None


def _by_patch(x: Tensor) -> Tensor:
    """Returns [patches, heads, head size] with each patch's heads side by side, usually without a copy."""
    x = x.transpose(1, 2).flatten(0, 1)
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, flash_attention_mask)
