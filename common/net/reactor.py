"""The poller on which an engine's process waits for its sockets and for the results of other threads.

Other threads post callbacks instead of changing shared state, so all of the engine's state belongs to the
thread that polls, and needs no locks.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import zmq

Post = Callable[[Callable[[], None]], None]


class Reactor:
    """Runs a callback when a socket is readable or another thread has posted one, on the polling thread."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        os.set_blocking(self._write_fd, False)
        self._poller = zmq.Poller()
        self._readers: dict[object, Callable[[], None]] = {}
        self.watch(self._read_fd, self._run_posted)

    def watch(self, source: zmq.Socket[bytes] | int, read: Callable[[], None]) -> None:
        """Calls `read` from `poll` whenever the ZMQ socket or file descriptor is readable."""
        self._poller.register(source, zmq.POLLIN)
        self._readers[source] = read

    def unwatch(self, source: zmq.Socket[bytes]) -> None:
        self._poller.unregister(source)
        del self._readers[source]

    def post(self, call: Callable[[], None]) -> None:
        """Queues a callback for the polling thread. Any thread may call it."""
        self._calls.append(call)
        self.wake()

    def wake(self) -> None:
        """Makes the current or next `poll` return. Any thread may call it."""
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._write_fd, b"!")

    def poll(self, timeout_s: float) -> bool:
        """Waits up to `timeout_s` for events, and runs their callbacks. Returns whether there were any."""
        ready = self._poller.poll(max(0, math.ceil(timeout_s * 1000)))
        for source, _ in ready:
            if read := self._readers.get(source):  # an earlier callback may have unwatched it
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
