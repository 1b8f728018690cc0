"""A `Channel` that runs one peer's blocking writes on a thread. The tcp and cuda-ipc transports use it."""

import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from .interface import CLOSED, REVOKED, ByteRange, WriteCallback, WriteResult, describe_error


class BlockingWriter(Protocol):
    """Writes to one peer with blocking calls, and raises `OSError` on failure.

    `_TcpWriter` and `_IpcWriter` implement it. Only `interrupt` is called from another thread.
    """

    def connect(self) -> None:
        """Connects to the peer, unless it is already connected."""

    def write(self, ticket: int, ranges: list[ByteRange]) -> bool:
        """Returns True once every byte has landed, or False if the peer has revoked the ticket."""

    def interrupt(self) -> None:
        """Makes a blocked `connect` or `write` return soon."""

    def disconnect(self) -> None:
        """Releases the connection or the mapping of the peer's pool."""


class ThreadedChannel:
    """Runs writes in order. When one fails, the writes queued behind it fail with the same error.

    The queue needs no limit of its own, because every write in it owns pages of the pool.
    """

    def __init__(self, writer: BlockingWriter) -> None:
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

    def on_peer_exit(self) -> None:
        """Does nothing, because `close` already settles every write."""

    def _run(self) -> None:
        with suppress(Exception):  # the first write connects again, and reports any error
            self._writer.connect()
        failure, num_to_fail = None, 0
        while job := self._queue.get():
            ticket, ranges, report = job
            if self._closed or num_to_fail:
                num_to_fail = max(0, num_to_fail - 1)
                report(WriteResult(failure or CLOSED))
                continue
            failure = self._try_write(ticket, ranges)
            if failure not in (None, REVOKED):
                num_to_fail = self._queue.qsize()  # otherwise each queued write would time out in turn
            report(WriteResult(failure))
        self._writer.disconnect()

    def _try_write(self, ticket: int, ranges: list[ByteRange]) -> str | None:
        try:
            self._writer.connect()
            return None if self._writer.write(ticket, ranges) else REVOKED
        except Exception as error:  # a write that is never reported would hold its pages for ever
            return describe_error(error)
