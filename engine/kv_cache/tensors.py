"""Allocates the tensor of the KV pool, and gives the model runner a view of it for each layer."""

import mmap

import torch
from torch import Tensor

from ...common.kv_layout import KvLayout
from ..kernels.interface import FP8


def allocate(layout: KvLayout, pages: int, device: torch.device) -> Tensor:
    """Returns a zeroed [pages, elements of a page] tensor. It is its own allocation, as CUDA IPC needs."""
    dtype = FP8 if layout.is_fp8 else getattr(torch, layout.dtype)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # Otherwise the pool could be cut from a block that holds other tensors too.
        return torch.zeros(pages, layout.page_bytes // dtype.itemsize, dtype=dtype, device=device)
    # Anonymous mapped memory reads as zeros, and takes no RAM until it is first written.
    memory = mmap.mmap(-1, pages * layout.page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(pages, -1)


def layers_of(pool: Tensor, layout: KvLayout) -> list[Tensor]:
    """Returns a view of the pool for each layer: [pages, KV heads, key or value, page size, head size]."""
    views: list[Tensor] = []
    for layer_slice in layout.layer_slices:
        start, size = (n // pool.element_size() for n in layout.extent(layer_slice, range(layout.kv_heads)))
        shape = layout.kv_heads, len(layer_slice), 2, layout.page_size, layout.head_size
        views += torch.unflatten(pool[:, start : start + size], 1, shape).unbind(2)
    return views
