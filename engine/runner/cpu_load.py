"""Measures how many of this process's cores other programs leave free."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

_SAMPLE_INTERVAL_S = 0.2
# A core still counts as free when others use this much of it, as the API process and a local client do.
# A busy program that shares a core with one of our threads gets half of it.
_TOLERATED_CORES = 0.35


class CpuTimes(NamedTuple):
    """Clocks in seconds. Only the differences between two readings have a meaning."""

    wall_s: float
    busy_s: float  # CPU time of all programs, this one included, summed over the cores that we may use
    own_s: float  # CPU time of this process


def read_cpu_times(cores: set[int], stat_file: Path = Path("/proc/stat")) -> CpuTimes:
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for line in stat_file.read_text().splitlines():
        name, _, counters = line.partition(" ")
        if name in names:
            user, nice, system, _idle, _iowait, irq, softirq = map(int, counters.split()[:7])
            ticks += user + nice + system + irq + softirq
    return CpuTimes(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), time.process_time())


def count_free_cores(total_cores: int, before: CpuTimes, after: CpuTimes) -> int:
    """The cores that were idle or ran this process between two readings."""
    others_s = (after.busy_s - before.busy_s) - (after.own_s - before.own_s)
    used_by_others = max(0.0, others_s / (after.wall_s - before.wall_s))
    return max(0, int(total_cores - used_by_others + _TOLERATED_CORES))


class CpuLoadMonitor:
    """Keeps `free_cores` current from a background thread, so that it is right after an idle spell too."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self.free_cores = len(self._cores)
        threading.Thread(target=self._sample_forever, name="cpu-load", daemon=True).start()

    def _sample_forever(self) -> None:
        before = read_cpu_times(self._cores)
        while True:
            time.sleep(_SAMPLE_INTERVAL_S)
            after = read_cpu_times(self._cores)
            self.free_cores, before = count_free_cores(len(self._cores), before, after), after
