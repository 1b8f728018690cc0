"""A channel for writes that cannot be cancelled, so that failing and settling are two events.

One thread writes, and may be stuck in the library. Another keeps the stall deadline.
"""

import logging
import threading
import time
from collections import deque
from contextlib import suppress

from ..interface import CLOSED, ByteRange, WriteCallback, WriteResult, require_inside
from .writer import RdmaWriter

log = logging.getLogger(__name__)


class _Write:
    """Reports at most one failure that has not settled, and then one outcome that has."""

    def __init__(self, ranges: list[ByteRange], report: WriteCallback) -> None:
        self.ranges = ranges
        self.error: str | None = None
        self.moved_at = time.monotonic()
        self._report = report
        self._settled = False
        self._reporting = threading.RLock()

    def advance(self) -> None:
        self.moved_at = time.monotonic()

    def fail(self, error: str) -> None:
        with self._reporting:
            if self.error is None and not self._settled:
                self.error = error
                self._report(WriteResult(error, settled=False))

    def settle(self, error: str | None = None) -> None:
        with self._reporting:
            if not self._settled:
                self._settled, self.error = True, self.error or error
                self._report(WriteResult(self.error))


class RdmaChannel:
    """Its lists are bounded by the pool: every write in them owns pages."""

    def __init__(self, writer: RdmaWriter, pools_bytes: tuple[int, int], stall_timeout_s: float) -> None:
        self._writer = writer
        self._pools_bytes = pools_bytes
        self._timeout_s = stall_timeout_s
        self._changed = threading.Condition()
        self._queued = deque[_Write]()  # these have touched nothing, so they can settle at any time
        self._running: _Write | None = None
        self._uncertain: list[_Write] = []  # the library gave up on them, and their bytes may still land
        self._moved_at = 0.0
        self._closed = False
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="kv-writer", daemon=True).start()
        threading.Thread(target=self._watch, name="kv-deadline", daemon=True).start()

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        with self._changed:
            if not self._closed:
                self._queued.append(_Write(ranges, report))
                self._changed.notify()
                return
        report(WriteResult(CLOSED))

    def close(self) -> None:
        with self._changed:
            self._closed, running = True, self._running
            self._changed.notify()
        if running is not None:
            running.fail(CLOSED)
        self._drop_queued(CLOSED)

    def forget(self) -> None:
        self.close()
        self._writer.abandoned = True
        with self._changed:
            writes = [*self._uncertain, *filter(None, [self._running])]
            self._uncertain.clear()
        for write in writes:
            write.settle(CLOSED)

    def _drop_queued(self, error: str) -> None:
        with self._changed:
            writes, self._queued = self._queued, deque()
        for write in writes:
            write.settle(error)

    def _run(self) -> None:
        with suppress(Exception):  # the first write tries again, and has somebody to tell
            self._writer.connect()
        while self._await_work():
            try:
                self._writer.connect()
            except Exception as error:
                self._drop_queued(_reason(error))
                continue
            with self._changed:
                write = self._running = self._queued.popleft() if self._queued and not self._closed else None
                self._moved_at = time.monotonic()
            if write is not None:
                self._carry_out(write)
        self._ended.set()
        self._writer.disconnect()

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._closed)
            return not self._closed

    def _carry_out(self, write: _Write) -> None:
        certain = True
        try:
            require_inside(write.ranges, *self._pools_bytes)
            certain = False
            certain = self._writer.write(write)
        except Exception as error:
            (write.settle if certain else write.fail)(_reason(error))
        with self._changed:
            self._running, self._moved_at = None, time.monotonic()
            if not certain:
                self._uncertain.append(write)
        if certain:
            write.settle()

    def _watch(self) -> None:
        left_s = self._timeout_s
        while not self._ended.wait(left_s):
            with self._changed:
                running, now = self._running, time.monotonic()
                oldest = running if running and running.error is None else next(iter(self._queued), None)
                left_s = (max(self._moved_at, oldest.moved_at) if oldest else now) + self._timeout_s - now
            if left_s <= 0:
                error = f"timed out after {self._timeout_s:g} s: {self._writer.stall}"
                if running is not None:
                    running.fail(error)
                self._drop_queued(error)
                left_s = self._timeout_s


def _reason(error: Exception) -> str:
    if not isinstance(error, OSError):
        log.error("a KV write failed", exc_info=error)
    return str(error) or type(error).__name__
