"""Sizes the KV pool from the device's memory, and allocates it."""

import mmap
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ..common.errors import SetupError
from ..common.kv_layout import KvLayout
from ..common.settings import EngineSettings

_DEFAULT_FRACTION = {"cuda": 0.88, "cpu": 0.5}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def count_pages(
    settings: EngineSettings,
    layout: KvLayout,
    device: torch.device,
    taken_bytes: int,
    scratch_bytes: int,
    most: int,
) -> int:
    """Call it with the weights (`taken_bytes`) loaded. `scratch_bytes` must stay free for the steps."""
    free, total = _memory(device)
    room = free - scratch_bytes
    if settings.max_total_tokens is not None:
        pages = settings.max_total_tokens // layout.page_size
        if pages == 0:
            raise SetupError(f"--max-total-tokens {settings.max_total_tokens} is less than one page")
        if settings.mem_fraction_static is not None:
            room = min(room, int(settings.mem_fraction_static * total) - taken_bytes)
        if pages * layout.page_bytes > room:
            raise SetupError(
                f"--max-total-tokens {settings.max_total_tokens} needs {_gib(pages * layout.page_bytes)} "
                f"on {device}, and there is room for {_gib(max(room, 0))}"
            )
        return pages
    fraction = settings.mem_fraction_static or _DEFAULT_FRACTION[device.type]
    pages = min(room, int(fraction * total) - taken_bytes) // layout.page_bytes
    if pages < 1:
        raise SetupError(
            f"no memory is left for KV pages on {device}: the weights take {_gib(taken_bytes)}, "
            f"--mem-fraction-static {fraction:.3g} allows {_gib(fraction * total)}, and {_gib(free)} is free"
        )
    return min(pages, most)


def allocate(layout: KvLayout, pages: int, device: torch.device) -> Tensor:
    """[pages, *layout.page_shape], zeroed, as one allocation of its own, which CUDA IPC can share."""
    dtype = getattr(torch, layout.dtype)
    if device.type == "cuda":
        return torch.zeros(pages, *layout.page_shape, dtype=dtype, device=device)
    # Fresh mapped memory reads as zeros, and costs nothing until it is first written.
    memory = mmap.mmap(-1, pages * layout.page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(pages, *layout.page_shape)


def _memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. In a container, its limit is the total."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    total = min([host.total, *(int(limit) for limit in limits if limit.isdigit())])
    return min(host.available, total - psutil.Process().memory_info().rss), total


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
