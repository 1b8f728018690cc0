"""How many threads torch gives the operations of one thread."""

import functools

import torch

from .cpu_load import CpuLoadMonitor

_process_monitor = functools.cache(CpuLoadMonitor)


def use_threads(count: int) -> None:
    torch.get_num_threads()  # or this thread's first operation would take the count that any thread set last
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
