"""How many cores this process may really use.

Where the cluster key enters. A child process inherits the variable, so the key is in no command line.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from ...common.auth.cluster_key import KEY_VARIABLE, ClusterKeys


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut to the cgroup's quota: threads beyond a quota only get throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of our cgroup and of each one above it, under cgroup v2 or v1."""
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
    return ClusterKeys.parse(os.environ.get(KEY_VARIABLE, ""))
