"""Sets torch's number of CPU threads, and lowers it while other programs use this process's cores."""

import functools
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

import torch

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
    """Returns how many cores were idle or ran this process between two readings."""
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


_process_monitor = functools.cache(CpuLoadMonitor)


def use_threads(count: int) -> None:
    """Sets the number of OpenMP threads for the calling thread's operations."""
    torch.get_num_threads()  # without this, the first operation would adopt any thread's latest count
    torch.set_num_threads(count)


class AdaptiveThreads:
    """Gives one compute thread at most `limit` OpenMP threads, and fewer while other programs use the cores.

    Every parallel operation ends in a barrier at which OpenMP's threads spin. If one of them has lost its
    core to another program, the rest wait for a whole time slice, hundreds of times in each forward pass.
    Two threads on two busy cores are then over ten times slower than one thread. Sleeping at the barrier
    would slow decoding on idle cores, so the thread count follows the number of free cores instead.

    `sharers` is the number of compute threads in this process that divide the free cores.
    """

    def __init__(self, limit: int, sharers: int = 1) -> None:
        self._limit, self._sharers = limit, sharers
        self._monitor = _process_monitor() if limit > 1 else None
        self._count = 0

    def adjust(self) -> None:
        """The compute thread calls this between operations. It costs nothing unless the count changes."""
        free_cores = self._monitor.free_cores // self._sharers if self._monitor else 1
        count = max(1, min(self._limit, free_cores))
        if count != self._count:
            use_threads(count)
            self._count = count
