"""Allocates HiCache's host memory, and copies pages between it and the device.

The host pool is a tensor of slots. A slot holds one rank's part of one page, byte for byte.
"""

import fcntl
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.cgroups import host_memory
from ...common.errors import SetupError
from ...common.kv_layout import adjacent_runs

_ADVICE = "lower --hicache-size or --hicache-ratio"
_SPARE_BYTES = 2**28  # left free for everything else
_MAX_COPY_BYTES = 8 * 2**20  # a step's own small copies share PCIe, and wait behind the copy in progress
# Pinned pools are never unmapped, because CUDA would treat the next mapping at that address as pinned.
_pinned: list[Tensor] = []


def allocate(slots: int, page_bytes: int, device: torch.device) -> Tensor:
    """Returns a [slots, page_bytes] tensor of bytes, which is pinned if the device is a GPU.

    All of it is populated now, so that a lack of memory stops a worker at start-up and never while it serves.
    """
    size_bytes = slots * page_bytes
    with open("/proc/meminfo") as lock:  # Workers that start together must see what the others have taken.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if size_bytes > (free := max(0, host_memory()[0] - _SPARE_BYTES)):
            needs = f"the host tier needs {size_bytes / 1e9:.1f} GB for each rank"
            raise SetupError(f"{needs}, and {free / 1e9:.1f} GB is free; {_ADVICE}")
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    host = torch.frombuffer(memory, dtype=torch.uint8).view(slots, page_bytes)
    if device.type == "cuda":  # torch's own pinned memory would round the size up to a power of two.
        cudart = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if code := int(cudart.cudaHostRegister(host.data_ptr(), size_bytes, 0)):
            problem = f"CUDA cannot pin {size_bytes / 1e9:.1f} GB for the host tier (error {code})"
            raise SetupError(f"{problem}; {_ADVICE}")
        _pinned.append(host)
    return host


def copy_rows(source: Tensor, sources: Sequence[int], target: Tensor, targets: Sequence[int]) -> None:
    """Copies rows of `source` to rows of `target`. On a GPU this only queues DMA copies, which use no SM."""
    max_rows = max(1, _MAX_COPY_BYTES // source.shape[1])
    for start, to, count in adjacent_runs(sources, targets):
        for at in range(0, count, max_rows):
            end = min(count, at + max_rows)
            target[to + at : to + end].copy_(source[start + at : start + end], non_blocking=True)
