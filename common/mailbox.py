"""How other threads hand their results to a loop, so that all its state belongs to one thread."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

Post = Callable[[Callable[[], None]], None]


class Mailbox:
    """Readable, for a poller, while calls are waiting."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        os.set_blocking(self._write_fd, False)

    def fileno(self) -> int:
        return self._read_fd

    def post(self, call: Callable[[], None]) -> None:
        """Safe from any thread."""
        self._calls.append(call)
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._write_fd, b"!")

    def run_waiting(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read_fd, 65_536)
        while self._calls:
            self._calls.popleft()()
