"""Allocates the tensor of the KV pool, and gives the model runner a view of it for each layer."""

import mmap

import torch
from torch import Tensor

from ...common.kv_layout import DRAFT_HEAD, KvLayout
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


def layers_of(pool: Tensor, layout: KvLayout, group: int = 0) -> list[Tensor]:
    """Returns a view of the pool for each layer of a group.

    An attention layer's view is [pages, KV heads, key or value, page size, head size]. A recurrent layer's
    view is float32 [pages, state heads, values], in which `values` is a power of two. The state of one head
    is the concatenation of its values in each of the request's state pages.
    """
    shape = layout.shape_of(group)
    of_head: tuple[int, ...] = (2, layout.page_size, -1)
    if shape.state_pages:
        pool, of_head = pool.view(torch.float32), (-1,)
    views: list[Tensor] = []
    for layer_slice in layout.slices_of(group):
        start, size = (n // pool.itemsize for n in layout.extent(layer_slice, range(shape.heads), group))
        sizes = shape.heads, len(layer_slice), *of_head
        views += torch.unflatten(pool[:, start : start + size], 1, sizes).unbind(2)
    return views


def head_of(pool: Tensor, layout: KvLayout) -> Tensor:
    """Returns the view of the pool for the draft head's layer, in the shape that `layers_of` describes."""
    return layers_of(pool, layout, DRAFT_HEAD)[0]
