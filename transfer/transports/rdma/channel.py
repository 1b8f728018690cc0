"""The `Channel` of the Mooncake and NIXL transports.

Neither library can cancel a write, so a write that fails may still land. The channel therefore reports two
events: the failure at once, and a settled result once the write is no longer in flight. One thread runs the
writes, and may block inside the library. A second thread enforces the stall time-out.
"""

import threading
import time
from collections import deque
from contextlib import suppress

from ..interface import CLOSED, ByteRange, WriteCallback, WriteResult, describe_error, require_in_bounds
from .writer import PendingWrite, RdmaWriter


class RdmaChannel:
    """Runs one peer's writes in order, and fails them all when none progresses for `stall_timeout_s`.

    Its lists need no limit of their own, because every write in them owns pages of the pool.
    """

    def __init__(self, writer: RdmaWriter, pools_bytes: tuple[int, int], stall_timeout_s: float) -> None:
        self._writer = writer
        self._pools_bytes = pools_bytes
        self._timeout_s = stall_timeout_s
        self._changed = threading.Condition()
        self._queued = deque[PendingWrite]()  # not started, so they can settle at any time
        self._running: PendingWrite | None = None
        self._unsettled: list[PendingWrite] = []  # failed in the library, but their bytes may still land
        self._progress_at = 0.0
        self._closed = False
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="kv-writer", daemon=True).start()
        threading.Thread(target=self._watch_for_stalls, name="kv-deadline", daemon=True).start()

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        with self._changed:
            if not self._closed:
                self._queued.append(PendingWrite(ranges, report))
                self._changed.notify()
                return
        report(WriteResult(CLOSED))

    def close(self) -> None:
        with self._changed:
            self._closed, running = True, self._running
            self._changed.notify()
        if running is not None:
            running.fail(CLOSED)
        self._fail_queued(CLOSED)

    def on_peer_exit(self) -> None:
        self.close()
        self._writer.peer_exited = True
        with self._changed:
            writes = [*self._unsettled, *filter(None, [self._running])]
            self._unsettled.clear()
        for write in writes:
            write.settle(CLOSED)

    def _fail_queued(self, error: str) -> None:
        with self._changed:
            writes, self._queued = self._queued, deque()
        for write in writes:
            write.settle(error)

    def _run(self) -> None:
        with suppress(Exception):  # the first write connects again, and reports any error
            self._writer.connect()
        while self._wait_for_write():
            try:
                self._writer.connect()
            except Exception as error:
                self._fail_queued(describe_error(error))
                continue
            with self._changed:
                write = self._running = self._queued.popleft() if self._queued and not self._closed else None
                self._progress_at = time.monotonic()
            if write is not None:
                self._run_write(write)
        self._stopped.set()
        self._writer.disconnect()

    def _wait_for_write(self) -> bool:
        """Blocks until a write is queued. Returns False if the channel is closed instead."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._closed)
            return not self._closed

    def _run_write(self, write: PendingWrite) -> None:
        can_settle = True
        try:
            require_in_bounds(write.ranges, *self._pools_bytes)
            can_settle = False
            can_settle = self._writer.write(write)
        except Exception as error:
            (write.settle if can_settle else write.fail)(describe_error(error))
        with self._changed:
            self._running, self._progress_at = None, time.monotonic()
            if not can_settle:
                self._unsettled.append(write)
        if can_settle:
            write.settle()

    def _watch_for_stalls(self) -> None:
        left_s = self._timeout_s
        while not self._stopped.wait(left_s):
            with self._changed:
                running, now = self._running, time.monotonic()
                oldest = running if running and running.error is None else next(iter(self._queued), None)
                stalled_since = max(self._progress_at, oldest.progress_at) if oldest else now
            left_s = stalled_since + self._timeout_s - now
            if left_s <= 0:
                error = f"timed out after {self._timeout_s:g} s: {self._writer.stall_reason}"
                if running is not None:
                    running.fail(error)
                self._fail_queued(error)
                left_s = self._timeout_s
