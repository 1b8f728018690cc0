"""Notes when the load generator itself falls behind, so that its delays are not blamed on a server."""

import asyncio
import contextlib
import errno
import os
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from .stream import Trace

_TICK_S = 0.004
_LEAST_STALL_S = 0.002  # timers are only as fine as a millisecond
# How aiohttp ends its message when this host has no descriptor or port left for a connection.
_OWN_ERRORS = tuple(f"[{os.strerror(code)}]" for code in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL))


class Stalls:
    """The times at which the event loop was too busy, or was kept from running, to see a token arrive."""

    def __init__(self) -> None:
        self._starts_s: list[float] = []
        self._totals_s = [0.0]  # before each stall, and after the last

    @property
    def total_s(self) -> float:
        return self._totals_s[-1]

    def add(self, start_s: float, end_s: float) -> None:
        self._starts_s.append(start_s)
        self._totals_s.append(self.total_s + end_s - start_s)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        async def watch() -> None:
            while True:
                due_s = time.perf_counter() + _TICK_S
                await asyncio.sleep(_TICK_S)
                if (now_s := time.perf_counter()) > due_s + _LEAST_STALL_S:
                    self.add(due_s, now_s)

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()

    def excused(self, trace: Trace) -> Trace:
        """The best that the server may have done: the trace by a clock that stands still in each stall."""
        if (trace.error or "").endswith(_OWN_ERRORS):
            return Trace(trace.started_s, trace.ended_s, [trace.started_s])  # it was never sent
        times_s = [*map(self._without_stalls, trace.token_times_s)]
        return replace(trace, started_s=self._without_stalls(trace.started_s), token_times_s=times_s)

    def _without_stalls(self, at_s: float) -> float:
        if not (begun := bisect_right(self._starts_s, at_s)):
            return at_s
        return max(at_s - self._totals_s[begun], self._starts_s[begun - 1] - self._totals_s[begun - 1])
