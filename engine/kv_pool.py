"""The memory of the KV pool."""

import mmap

import torch
from torch import Tensor

from ..common.kv_layout import KvLayout


def allocate(layout: KvLayout, pages: int, device: torch.device) -> Tensor:
    """[pages, *layout.page_shape], zeroed, as one allocation of its own, which CUDA IPC can share."""
    dtype = getattr(torch, layout.dtype)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or it could be cut from a block that something else also lives in
        return torch.zeros(pages, *layout.page_shape, dtype=dtype, device=device)
    # Fresh mapped memory reads as zeros, and costs nothing until it is first written.
    memory = mmap.mmap(-1, pages * layout.page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(pages, *layout.page_shape)
