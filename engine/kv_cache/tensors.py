"""The memory of the KV pool."""

import mmap

import torch
from torch import Tensor

from ...common.kv_layout import KvLayout
from ..kernels.interface import FP8


def allocate(layout: KvLayout, pages: int, device: torch.device) -> Tensor:
    """[pages, items of a page], zeroed, as one allocation of its own, which CUDA IPC can share."""
    dtype = FP8 if layout.is_fp8 else getattr(torch, layout.dtype)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or it could be cut from a block that something else also lives in
        return torch.zeros(pages, layout.page_bytes // dtype.itemsize, dtype=dtype, device=device)
    # Fresh mapped memory reads as zeros, and costs nothing until it is first written.
    memory = mmap.mmap(-1, pages * layout.page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(pages, -1)


def layers_of(pool: Tensor, layout: KvLayout) -> list[Tensor]:
    """A view for each layer: [pages, kv heads, key or value, token, feature]."""
    views: list[Tensor] = []
    for block in layout.blocks:
        start, size = (n // pool.element_size() for n in layout.extent(block, range(layout.kv_heads)))
        shape = layout.kv_heads, len(block), 2, layout.page_size, layout.head_size
        views += torch.unflatten(pool[:, start : start + size], 1, shape).unbind(2)
    return views
