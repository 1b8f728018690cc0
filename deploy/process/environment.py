"""Reads what a process inherits from its environment: its CPU allowance and the cluster key."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...common.auth.cluster_key import KEY_VARIABLE, ClusterKeys


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores in the affinity mask, capped by the cgroup's CPU quota.

    Threads beyond the quota would only be throttled.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota, in cores, of this process's cgroup and each ancestor, under cgroup v1 or v2."""
    for entry in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = entry.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def read_cluster_keys() -> ClusterKeys:
    """Reads the cluster key. Child processes inherit the variable, so the key is never on a command line."""
    return ClusterKeys.parse(os.environ.get(KEY_VARIABLE, ""))
