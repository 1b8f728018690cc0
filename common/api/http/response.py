"""Writes a reply no faster than its client reads, and gives up on a client that has stopped reading.

Lets the streams that have news write, a few in each turn of the event loop.
"""

import asyncio
import time
import types
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol

from starlette.types import Receive, Send

from ..errors import headers_for
from .json_encoding import Slices, encode_on_thread

MAX_WRITE_BYTES = 64 * 2**10
MAX_BUFFERED_BYTES = 4 * 2**20  # a larger reply has no Content-Length, and is encoded as the client reads it
WRITE_TIMEOUT_S = 60.0
# In a scope: `send` without the framework's layers, which each token would have to pass.
SERVER_SEND = "twostroke.send"

_FINISHED = object()
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseWriter:
    """Its block ends in a `TimeoutError` once a write has waited for `STALL_S`."""

    def __init__(self, receive: Receive, send: Send, on_leaving: Callable[[], None]) -> None:
        self.client_left = False
        self._receive = receive
        self._send = send
        self._on_leaving = on_leaving
        self._sending_since: float | None = None
        self._begun_write: Awaitable[None] | None = None
        self._deadline = asyncio.timeout(None)

    async def __aenter__(self) -> "ResponseWriter":
        await self._deadline.__aenter__()
        self._watcher = asyncio.create_task(self._watch_client())
        self._check_progress()
        return self

    async def __aexit__(self, *error: object) -> None:
        self._watcher.cancel()
        del self._watcher  # its error's traceback leads back here, and a cycle waits for a full collection
        self._next_check.cancel()
        await self._deadline.__aexit__(*error)  # type: ignore[arg-type]

    async def start_stream(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    def begin_write(self, data: bytes) -> bool:
        """Needs no task. False means that the client is behind, and a `write` must follow to finish it."""
        message = {"type": "http.response.body", "body": data, "more_body": True}
        steps = (self._send(message) if len(data) <= MAX_WRITE_BYTES else self._write(data, True)).__await__()
        if (awaited := next(steps, _FINISHED)) is _FINISHED:
            return True
        self._sending_since = time.monotonic()
        self._begun_write = _resumed(steps, awaited)
        return False

    async def write(self, data: bytes, *, more: bool = True) -> None:
        if begun := self._begun_write:
            self._begun_write = None
            await begun
        await self._write(data, more)

    async def _write(self, data: bytes, more: bool) -> None:
        """In slices, because the server buffers whatever one send gives it."""
        start = 0
        while True:
            part = data[start : (start := start + MAX_WRITE_BYTES)]
            is_last = start >= len(data)
            self._sending_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": part, "more_body": more or not is_last})
            self._sending_since = None
            if is_last or self.client_left:
                return

    async def whole(self, status: int, body: bytes) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += ((name.encode(), value.encode()) for name, value in headers_for(status).items())
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self.write(body, more=False)

    async def whole_in_slices(self, slices: Slices) -> None:
        """Writes a large JSON reply with the status 200."""
        start, is_all = await encode_on_thread(slices, MAX_BUFFERED_BYTES)
        if is_all:
            await self.whole(200, start)
            return
        headers = [(b"content-type", b"application/json")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.write(start)
        await self.write_slices(slices)
        await self.write(b"", more=False)

    async def write_slices(self, slices: Slices) -> None:
        is_done = False
        while not (is_done or self.client_left):
            data, is_done = await encode_on_thread(slices, MAX_BUFFERED_BYTES)
            await self.write(data)

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.client_left = True
        self._on_leaving()

    def _check_progress(self) -> None:
        if self._sending_since is not None and time.monotonic() - self._sending_since > WRITE_TIMEOUT_S:
            self._deadline.reschedule(0)
        else:
            self._next_check = asyncio.get_running_loop().call_later(
                WRITE_TIMEOUT_S / 4, self._check_progress
            )


@types.coroutine
def _resumed(steps: Generator[Any, None, None], awaited: object) -> Generator[Any, None, None]:
    """Lets a task take over a coroutine that was run by hand up to its first wait."""
    yield awaited
    yield from steps


STREAMS_PER_ITERATION = 32


class Stream(Protocol):
    def write_pending(self) -> None:
        """Neither blocks nor raises."""


class StreamScheduler:
    """A turn of the loop accepts one connection and reads one message from an engine, so turns must be short.

    A server that falls behind then reads on while streams wait, and catches up with several tokens a write.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[Stream, None] = OrderedDict()

    def enqueue(self, stream: Stream) -> None:
        """First come, first served. A stream that is waiting already keeps its place."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._serve)
        self._waiting[stream] = None

    def _serve(self) -> None:
        for _ in range(min(STREAMS_PER_ITERATION, len(self._waiting))):
            self._waiting.popitem(last=False)[0].write_pending()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._serve)
