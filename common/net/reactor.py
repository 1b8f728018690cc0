"""Where an engine's loop waits: on its sockets, and on the results of other threads.

Those threads post calls instead of touching anything, so all state belongs to the loop's thread.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import zmq

Post = Callable[[Callable[[], None]], None]


class Reactor:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        os.set_blocking(self._write_fd, False)
        self._poller = zmq.Poller()
        self._readers: dict[object, Callable[[], None]] = {}
        self.watch(self._read_fd, self._run_posted)

    def watch(self, source: zmq.Socket[bytes] | int, read: Callable[[], None]) -> None:
        self._poller.register(source, zmq.POLLIN)
        self._readers[source] = read

    def unwatch(self, source: zmq.Socket[bytes]) -> None:
        self._poller.unregister(source)
        del self._readers[source]

    def post(self, call: Callable[[], None]) -> None:
        """Safe from any thread."""
        self._calls.append(call)
        self.wake()

    def wake(self) -> None:
        """Safe from any thread."""
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._write_fd, b"!")

    def poll(self, timeout_s: float) -> bool:
        """Handles what has arrived, or first arrives within the time. Says whether there was anything."""
        ready = self._poller.poll(max(0, math.ceil(timeout_s * 1000)))
        for source, _ in ready:
            if read := self._readers.get(source):  # an earlier reader may have closed it
                read()
        return bool(ready)

    def run(self) -> None:
        while True:
            self.poll(60)

    def _run_posted(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read_fd, 65_536)
        while self._calls:
            self._calls.popleft()()
