"""Writes responses to clients, with backpressure. `RequestHandler` uses both classes here.

`ResponseWriter` writes one response no faster than its client reads, and drops a client that stops reading.
`StreamScheduler` shares the event loop fairly among the SSE streams that have new tokens.
"""

import asyncio
import time
import types
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send

from ..errors import headers_for
from .json_encoding import Slices, encode_on_thread

MAX_WRITE_BYTES = 64 * 2**10
MAX_BUFFERED_BYTES = 4 * 2**20  # a larger response has no Content-Length, and is encoded as it is read
WRITE_TIMEOUT_S = 60.0
# This key in an ASGI scope holds the HTTP server's own `send`. FastAPI wraps `send` in several layers, and
# bypassing them saves about 3 of 33 µs of CPU time per streamed token (measured as for `begin_write`).
SERVER_SEND = "twostroke.send"

_FINISHED = object()
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseWriter:
    """Writes one response. Its `async with` block raises `TimeoutError` if a write stalls for too long.

    The headers go through the app's `send`, which adds the request's id. The body bypasses the app.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, on_disconnect: Callable[[], None]) -> None:
        self.is_disconnected = False
        self._receive = receive
        self._send_headers = send
        self._send: Send = scope[SERVER_SEND]
        self._on_disconnect = on_disconnect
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
        del self._watcher  # its traceback refers back to `self`, and a cycle would wait for a full collection
        self._next_check.cancel()
        await self._deadline.__aexit__(*error)  # type: ignore[arg-type]

    async def start_stream(self) -> None:
        await self._send_headers({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    def begin_write(self, data: bytes) -> bool:
        """Writes stream data from a plain callback, without waking the request's task.

        The ASGI `send` is a coroutine, but it suspends only when the client is behind. So this method runs it
        by hand up to its first suspension. It returns True if the write has completed. Otherwise the caller's
        task must call `write`, which finishes this write first.

        Waking a task for each token costs more than encoding the token. With 256 chat streams on a worker's
        API, under uvicorn and uvloop, this method lowered the CPU time per streamed token from 42 to 30 µs.
        Both are medians of 200 alternating steps in one process, and include detokenising and the socket
        write.
        """
        message = {"type": "http.response.body", "body": data, "more_body": True}
        steps = (self._send(message) if len(data) <= MAX_WRITE_BYTES else self._write(data, True)).__await__()
        if (awaited := next(steps, _FINISHED)) is _FINISHED:
            return True
        self._sending_since = time.monotonic()
        self._begun_write = _resumed(steps, awaited)
        return False

    async def write(self, data: bytes, *, more: bool = True) -> None:
        """Writes part of the body, and waits while the client is behind. `more=False` ends the response."""
        if begun := self._begun_write:
            self._begun_write = None
            await begun
        await self._write(data, more)

    async def _write(self, data: bytes, more: bool) -> None:
        """Sends the data in parts, because the server buffers whatever a single `send` gives it."""
        start = 0
        while True:
            part = data[start : (start := start + MAX_WRITE_BYTES)]
            is_last = start >= len(data)
            self._sending_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": part, "more_body": more or not is_last})
            self._sending_since = None
            if is_last or self.is_disconnected:
                return

    async def write_json(self, status: int, body: bytes) -> None:
        """Writes a complete JSON response."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += ((name.encode(), value.encode()) for name, value in headers_for(status).items())
        await self._send_headers({"type": "http.response.start", "status": status, "headers": headers})
        await self.write(body, more=False)

    async def write_large_json(self, slices: Slices) -> None:
        """Encodes a large JSON response on a thread, and writes it with the status 200."""
        start, is_all = await encode_on_thread(slices, MAX_BUFFERED_BYTES)
        if is_all:
            await self.write_json(200, start)
            return
        headers = [(b"content-type", b"application/json")]
        await self._send_headers({"type": "http.response.start", "status": 200, "headers": headers})
        await self.write(start)
        await self.write_slices(slices)
        await self.write(b"", more=False)

    async def write_slices(self, slices: Slices) -> None:
        is_done = False
        while not (is_done or self.is_disconnected):
            data, is_done = await encode_on_thread(slices, MAX_BUFFERED_BYTES)
            await self.write(data)

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.is_disconnected = True
        self._on_disconnect()

    def _check_progress(self) -> None:
        if self._sending_since is not None and time.monotonic() - self._sending_since > WRITE_TIMEOUT_S:
            self._deadline.reschedule(0)
        else:
            self._next_check = asyncio.get_running_loop().call_later(
                WRITE_TIMEOUT_S / 4, self._check_progress
            )


@types.coroutine
def _resumed(steps: Generator[Any, None, None], awaited: object) -> Generator[Any, None, None]:
    """Lets a task take over a coroutine that was run by hand up to its first suspension."""
    yield awaited
    yield from steps


STREAMS_PER_ITERATION = 32


class Stream(Protocol):
    """A streaming response that the `StreamScheduler` can tell to write. `RequestHandler` implements it."""

    def write_pending(self) -> None:
        """Writes the stream's pending events. It must neither block nor raise."""


class StreamScheduler:
    """Lets at most `STREAMS_PER_ITERATION` streams write in each iteration of the event loop.

    One iteration accepts only one connection and reads only one message from each engine, so iterations must
    be short. A server that falls behind then keeps reading tokens while streams wait, and catches up by
    writing several tokens at once.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[Stream, None] = OrderedDict()

    def enqueue(self, stream: Stream) -> None:
        """Queues a stream in arrival order. A stream that is already queued keeps its place."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._run_streams)
        self._waiting[stream] = None

    def _run_streams(self) -> None:
        for _ in range(min(STREAMS_PER_ITERATION, len(self._waiting))):
            self._waiting.popitem(last=False)[0].write_pending()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._run_streams)
