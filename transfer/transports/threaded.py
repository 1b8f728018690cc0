"""A channel that gives one peer's blocking writes a thread of their own."""

import logging
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from .interface import CLOSED, REVOKED, ByteRange, WriteCallback, WriteResult

log = logging.getLogger(__name__)


class Writer(Protocol):
    """Failures are `OSError`s. Only `interrupt` is called from another thread."""

    def connect(self) -> None:
        """Does nothing if it is connected."""

    def write(self, ticket: int, ranges: list[ByteRange]) -> bool:
        """False if the peer has revoked the ticket."""

    def interrupt(self) -> None: ...

    def disconnect(self) -> None: ...


class ThreadedChannel:
    """The queue is bounded by the pool: every write in it owns pages."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._closed = False
        self._queue: SimpleQueue[tuple[int, list[ByteRange], WriteCallback] | None] = SimpleQueue()
        threading.Thread(target=self._run, name="kv-writer", daemon=True).start()

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        if self._closed:
            report(WriteResult(CLOSED))
        else:
            self._queue.put((ticket, ranges, report))

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        self._writer.interrupt()

    def forget(self) -> None:
        """Closing has settled every write."""

    def _run(self) -> None:
        with suppress(Exception):  # the first write tries again, and has somebody to tell
            self._writer.connect()
        failure, doomed = None, 0
        while job := self._queue.get():
            ticket, ranges, report = job
            if self._closed or doomed:
                doomed = max(0, doomed - 1)
                report(WriteResult(failure or CLOSED))
                continue
            failure = self._attempt(ticket, ranges)
            if failure not in (None, REVOKED):
                doomed = self._queue.qsize()  # or each would wait out its own time-out on the same dead link
            report(WriteResult(failure))
        self._writer.disconnect()

    def _attempt(self, ticket: int, ranges: list[ByteRange]) -> str | None:
        try:
            self._writer.connect()
            return None if self._writer.write(ticket, ranges) else REVOKED
        except Exception as error:  # a write that never settles would hold its pages for ever
            if not isinstance(error, OSError):
                log.exception("a KV write failed")
            return str(error) or type(error).__name__
