"""The simulator's discrete-event core: a virtual clock, and processes whose event loops run on it."""

import itertools
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from typing import Any

from ...common.net.reactor import Reactor

Call = Callable[[], None]


class Timeline:
    """A virtual clock and a queue of timed calls. Calls with equal times run in the order of scheduling."""

    # A process handles all calls that fall into one time slot in a single turn of its loop.
    slots_per_s = 1_000_000

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Call]] = []
        self._serials = itertools.count()

    def clock(self) -> float:
        return self.now

    def at(self, time: float, call: Call) -> None:
        heappush(self._due, (time, next(self._serials), call))

    def later(self, delay_s: float, call: Call) -> None:
        self.at(self.now + delay_s, call)

    def run(self, duration_s: float) -> None:
        """Advances the clock by `duration_s`, and runs every call that falls due on the way."""
        due, end = self._due, self.now + duration_s
        while due and due[0][0] <= end:
            self.now, _, call = heappop(due)
            call()
        self.now = end


class Process(Reactor):
    """The event loop of one simulated process. The timeline wakes it, so it never blocks."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._slots_per_s = timeline.slots_per_s
        self._calls = deque()
        self._calls_by_slot: dict[int, list[Call]] = {}

    def at(self, time: float, call: Call) -> None:
        """Schedules the call for the end of the time slot that holds `time`, after that slot's others."""
        slot = int(time * self._slots_per_s) + 1
        if slot in self._calls_by_slot:
            self._calls_by_slot[slot].append(call)
        else:
            self._calls_by_slot[slot] = [call]
            self._timeline.at(slot / self._slots_per_s, partial(self._on_slot, slot))

    def later(self, delay_s: float, call: Call) -> None:
        self.at(self._timeline.now + delay_s, call)

    def post(self, call: Call) -> None:
        self.at(self._timeline.now, call)

    def wake(self) -> None:
        self.post(do_nothing)

    async def sleep(self, delay_s: float) -> None:
        """Replaces `asyncio.sleep` in a coroutine that `drive` runs."""
        await suspend(partial(self.later, delay_s))

    def poll(self, timeout_s: float) -> bool:
        calls = self._calls
        if not calls:
            return False
        while calls:
            calls.popleft()()
        return True

    def run_until_idle(self) -> None:
        """Does all the work that needs no time to pass."""
        self.poll(0)

    def _on_slot(self, slot: int) -> None:
        self._calls += self._calls_by_slot.pop(slot)
        self.run_until_idle()


class Pipe:
    """Delivers calls to a process in order, as TCP does, however long each one is delayed."""

    def __init__(self, timeline: Timeline, process: Process) -> None:
        self._timeline = timeline
        self._process = process
        self._last_at = 0.0

    def send(self, delay_s: float, call: Call) -> None:
        self._last_at = max(self._last_at, self._timeline.now + delay_s)
        self._process.at(self._last_at, call)


def drive(coroutine: Coroutine[Any, None, None]) -> None:
    """Runs a coroutine without asyncio. The coroutine may wait only through `suspend`."""
    with suppress(StopIteration):
        register = coroutine.send(None)
        register(partial(drive, coroutine))


@types.coroutine
def suspend(register: Callable[[Call], None]) -> Generator[Any, None, None]:
    """Suspends the calling coroutine, and gives `register` the call that resumes it."""
    yield register


def do_nothing() -> None:
    pass
