"""The host tier's memory: slots that each hold one rank's part of a page, byte for byte."""

import fcntl
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import SetupError
from ..loader.memory_plan import memory_of

_CGROUP_FIGURES = ("/sys/fs/cgroup/memory.stat", "/sys/fs/cgroup/memory/memory.stat")
_SPARE_BYTES = 2**28
_RUN_BYTES = 8 * 2**20  # a step's own small copies share the link, and wait for the copy that is under way
_pinned: list[Tensor] = []  # never unmapped, or CUDA would take whatever is mapped there next for it


def allocate(slots: int, page_bytes: int, device: torch.device) -> Tensor:
    """[slots, bytes of a page]. It is all taken now, so that a lack of memory never ends a running worker."""
    size_bytes = slots * page_bytes
    with open("/proc/meminfo") as turn:  # workers that start together must see what the others have taken
        fcntl.flock(turn, fcntl.LOCK_EX)
        if size_bytes > (free := _free_bytes()):
            raise SetupError(
                f"the host tier needs {size_bytes / 1e9:.1f} GB for each rank, and {free / 1e9:.1f} GB is "
                "free; lower --hicache-size or --hicache-ratio"
            )
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    host = torch.frombuffer(memory, dtype=torch.uint8).view(slots, page_bytes)
    if device.type == "cuda":  # torch's own pinned memory would round the size up to a power of two
        cudart = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if code := int(cudart.cudaHostRegister(host.data_ptr(), size_bytes, 0)):
            raise SetupError(
                f"CUDA cannot pin {size_bytes / 1e9:.1f} GB for the host tier (error {code}); "
                "lower --hicache-size or --hicache-ratio"
            )
        _pinned.append(host)
    return host


def _free_bytes() -> int:
    """In a container, what its other workers have taken counts against its limit too."""
    free, total = memory_of(torch.device("cpu"))
    figures = "".join(path.read_text() for path in map(Path, _CGROUP_FIGURES) if path.exists())
    taken = max(map(int, re.findall(r"^(?:anon|total_rss) (\d+)$", figures, re.MULTILINE)), default=0)
    return max(0, min(free, total - taken) - _SPARE_BYTES)


def copy_rows(source: Tensor, sources: Sequence[int], target: Tensor, targets: Sequence[int]) -> None:
    """On a GPU it only queues the copies, which take no processor from the steps."""
    for first, to, count in _runs(sources, targets, max(1, _RUN_BYTES // source.shape[1])):
        target[to : to + count].copy_(source[first : first + count], non_blocking=True)


def _runs(sources: Sequence[int], targets: Sequence[int], most: int) -> Iterator[tuple[int, int, int]]:
    """Rows that are adjacent on both sides."""
    start = 0
    for end in range(1, len(sources) + 1):
        if (
            end == len(sources)
            or end - start == most
            or (sources[end] - sources[start], targets[end] - targets[start]) != (end - start, end - start)
        ):
            yield sources[start], targets[start], end - start
            start = end
