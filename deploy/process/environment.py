"""Reads what a process inherits from its environment: its CPU allowance and the cluster key."""

import os
from pathlib import Path

from ...common.auth.cluster_key import KEY_VARIABLE, ClusterKeys
from ...common.cgroups import cpu_quotas


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores in the affinity mask, capped by the cgroup's CPU quota.

    Threads beyond the quota would only be throttled.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *cpu_quotas(root)])))


def read_cluster_keys() -> ClusterKeys:
    """Reads the cluster key. Child processes inherit the variable, so the key is never on a command line."""
    return ClusterKeys.parse(os.environ.get(KEY_VARIABLE, ""))
