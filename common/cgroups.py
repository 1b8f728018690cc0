"""Reads the CPU and memory limits of this process's cgroups, under cgroup v1 or v2.

A container, a systemd unit and a Slurm job all set their limits there. The launcher and the memory planner
use these functions to see how much of the host they may use.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota, in cores, of each cgroup that has one."""
    for folder, is_v1 in _cgroups_of("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        match " ".join(_read(folder / name) for name in files).split():
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Returns the free and the total bytes of RAM, each capped by the cgroups' limits.

    All processes in a cgroup count against its limit. Cached files do not, because the kernel can drop them.
    """
    host, own_bytes = psutil.virtual_memory(), psutil.Process().memory_info().rss
    free, total = host.available, host.total
    for folder, is_v1 in _cgroups_of("memory", root):
        if (limit := _read(folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).strip()).isdigit():
            used = re.findall(r"^(?:anon|total_rss) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
            free = min(free, int(limit) - max([own_bytes, *map(int, used)]))
            total = min(total, int(limit))
    return max(0, free), total


def _cgroups_of(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of this process's cgroup and of each ancestor, and whether it is of cgroup v1."""
    for entry in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = entry.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level, bool(controllers)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
