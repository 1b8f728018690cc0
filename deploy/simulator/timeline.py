"""Virtual time, and processes that live in it."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush

from ...common.net.reactor import Reactor

Call = Callable[[], None]


class Timeline:
    moments_per_s = 512  # what reaches a process within one of these, it takes in one turn

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Call]] = []
        self._serials = itertools.count()

    def clock(self) -> float:
        return self.now

    def at(self, time: float, call: Call) -> None:
        heappush(self._due, (time, next(self._serials), call))

    def later(self, delay_s: float, call: Call) -> None:
        heappush(self._due, (self.now + delay_s, next(self._serials), call))

    def run(self, duration_s: float) -> None:
        due, end = self._due, self.now + duration_s
        while due and due[0][0] <= end:
            self.now, _, call = heappop(due)
            call()
        self.now = end


class Process(Reactor):
    """Calls that are due wait while it is frozen, and are lost when it is killed."""

    def __init__(self, timeline: Timeline) -> None:
        self.is_alive = True
        self.killed_at = math.inf
        self.frozen_until = 0.0
        self._timeline = timeline
        self._moments_per_s = timeline.moments_per_s
        self._calls = deque()
        self._moments: dict[int, list[Call]] = {}

    @property
    def is_frozen(self) -> bool:
        return self._timeline.now < self.frozen_until

    def at(self, time: float, call: Call) -> None:
        """Calls keep their order unless their times say otherwise."""
        moment = int(time * self._moments_per_s) + 1
        if moment in self._moments:
            self._moments[moment].append(call)
        else:
            self._moments[moment] = [call]
            self._timeline.at(moment / self._moments_per_s, partial(self._wake, moment))

    def later(self, delay_s: float, call: Call) -> None:
        self.at(self._timeline.now + delay_s, call)

    def post(self, call: Call) -> None:
        self.at(self._timeline.now, call)

    def wake(self) -> None:
        self.post(nothing)

    def poll(self, timeout_s: float) -> bool:
        calls = self._calls
        if not calls:
            return False
        while calls:
            calls.popleft()()
        return True

    def freeze(self, duration_s: float) -> None:
        self.frozen_until = max(self.frozen_until, self._timeline.now + duration_s)
        self.at(self.frozen_until, nothing)

    def kill(self) -> None:
        self.is_alive, self.killed_at, self.frozen_until = False, self._timeline.now, 0.0

    def work(self) -> None:
        """Does all that it can do now."""
        self.poll(0)

    def _wake(self, moment: int) -> None:
        self._calls += self._moments.pop(moment)
        if self.is_alive and self._timeline.now >= self.frozen_until:
            self.work()


class Pipe:
    """Carries calls to a process in order, however long each is delayed."""

    def __init__(self, timeline: Timeline, process: Process) -> None:
        self._timeline = timeline
        self._process = process
        self._last_at = 0.0

    def send(self, delay_s: float, call: Call) -> None:
        self._last_at = max(self._last_at, self._timeline.now + delay_s)
        self._process.at(self._last_at, call)


def nothing() -> None:
    pass
