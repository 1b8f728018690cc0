"""Accepts HTTP connections, and bounds the time, memory and file descriptors that each can hold.

Every HTTP port uses this module. A `Connection` sits between the socket and uvicorn's or aiohttp's protocol,
and passes it one request at a time. Replies go straight to the socket, so streaming a token costs nothing
here.
"""

import asyncio
import contextlib
import http
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from typing import Any, cast

from aiohttp import web

from ..api.errors import ApiError, headers_for
from .http_framing import MAX_HEADER_BYTES, MAX_HEADERS, RequestFraming

# A client has this long for the TLS handshake and request head, and for each `_BODY_STEP_BYTES` of body.
READ_TIMEOUT_S = 20.0
_BODY_STEP_BYTES = 2**14
_MIN_WAIT_BEFORE_EVICTION_S = 0.5  # a real client has sent its request by then
_ACCEPT_RETRY_S = 0.02
_MAX_WAITING_CONNECTIONS = 4096
_MAX_UNREAD_BYTES = MAX_HEADER_BYTES  # must fit a whole head, which stays unread until it is complete
_ACCEPTS_PER_ITERATION = 32  # this limit and the next apply to each iteration of the event loop
_PARTS_PER_ITERATION = 64

log = logging.getLogger(__name__)

# Builds the HTTP server's protocol for one connection. The protocol must call the argument after each reply.
ProtocolFactory = Callable[[Callable[[], None]], asyncio.Protocol]


class HttpListener:
    """Accepts connections on a socket that is already listening.

    Connections may use `descriptor_share` of the process's file descriptors, so that its own links to other
    processes always find one. At that limit, a new client replaces the connection that has waited longest
    for a request. The event loop's own server would accept until no descriptor is left.
    """

    def __init__(
        self,
        sock: socket.socket,
        create_protocol: ProtocolFactory,
        *,
        descriptor_share: float,
        keep_alive_s: float,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.create_protocol, self.keep_alive_s = create_protocol, keep_alive_s
        self.connections: set[Connection] = set()
        # The connections that are waiting for their client, with the time when each began to, oldest first.
        self.waiting: dict[Connection, float] = {}
        self._sock, self._tls = sock, tls
        self._max_connections = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * descriptor_share)
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._sock.setblocking(False)
        self._watch_socket()

    def stop(self) -> None:
        """Stops accepting connections. The listening socket and the existing connections stay open."""
        self._loop.remove_reader(self._sock.fileno())
        if self._retry:
            self._retry.cancel()

    def unsent_bytes(self) -> int:
        return sum(each.transport.get_write_buffer_size() for each in self.connections if each.transport)

    def abort_connections(self) -> None:
        for connection in list(self.connections):
            connection.abort()

    def check_capacity(self) -> None:
        """Raises a 503 once requests occupy 15/16 of the connections, which leaves room for health checks."""
        limit = self._max_connections - self._max_connections // 16
        if len(self.connections) - len(self.waiting) >= limit:
            raise ApiError(
                503, f"the server has {limit} open requests, the most that its `ulimit -n` allows; try again"
            )

    def _watch_socket(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        for attempt in range(_ACCEPTS_PER_ITERATION):
            if (
                len(self.connections) >= self._max_connections
                or len(self.waiting) >= _MAX_WAITING_CONNECTIONS
            ):
                if attempt == 0:  # only then is a client known to be in the backlog
                    self._evict_or_pause()
                return
            try:
                sock, _ = self._sock.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # something else in the process has used up the descriptors
                log.debug("cannot accept a connection: %s", error)
                self._evict_or_pause()
                return
            task = self._loop.create_task(self._open(Connection(self, sock), sock))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)

    def _evict_or_pause(self) -> None:
        """Closes the connection that has waited longest, or else leaves new clients in the backlog."""
        oldest = next(iter(self.waiting), None)
        if oldest and self._loop.time() - self.waiting[oldest] >= _MIN_WAIT_BEFORE_EVICTION_S:
            oldest.abort()
        else:
            self._loop.remove_reader(self._sock.fileno())
            self._retry = self._loop.call_later(_ACCEPT_RETRY_S, self._watch_socket)

    async def _open(self, connection: "Connection", sock: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, sock, ssl=self._tls)
        except OSError as error:
            log.debug("a TLS handshake failed: %r", error)
            connection.connection_lost(error)


class Connection(asyncio.Protocol):
    """One client's connection. It has a deadline whenever the server is waiting for the client.

    In this class, "the server" is uvicorn's or aiohttp's protocol object.
    """

    def __init__(self, listener: HttpListener, sock: socket.socket) -> None:
        self.transport: asyncio.Transport | None = None  # set after the TLS handshake
        self._listener, self._sock = listener, sock
        self._loop = asyncio.get_running_loop()
        self._protocol: asyncio.Protocol | None = None  # the server; None once it is detached
        self._request = RequestFraming()
        self._unread = bytearray()
        self._body_step_bytes = 0
        self._is_head_passed_on = self._is_response_due = False
        self._is_server_full = self._is_client_full = self._is_reading_paused = False
        self._deadline: asyncio.TimerHandle | None = None
        self._next_feed: asyncio.Handle | None = None
        listener.connections.add(self)
        self._wait_for_client(READ_TIMEOUT_S)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self not in self._listener.connections:
            self.transport.abort()
            return
        self._server_side = _ServerTransport(self, self.transport)
        self._protocol = self._listener.create_protocol(self._on_response_complete)
        self._protocol.connection_made(cast(asyncio.Transport, self._server_side))

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        self._stop_waiting()
        self._detach_server(exc)

    def data_received(self, data: bytes) -> None:
        if self._protocol:
            self._unread += data
        if self._next_feed is None:
            self._feed()
        if len(data) >= _MAX_UNREAD_BYTES:  # uvloop would read up to 8 MiB before it serves another socket
            self._set_reading_paused(True)
            self._feed_soon()

    def pause_writing(self) -> None:
        self._is_client_full = True
        if self._protocol:
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._is_client_full = False
        if self._protocol:
            self._protocol.resume_writing()
        if self._unread:
            self._feed_soon()

    def set_server_full(self, is_full: bool) -> None:
        """Records whether the server has paused reading. That delay does not count against the client."""
        was_full, self._is_server_full = self._is_server_full, is_full
        if was_full and not is_full:
            self._feed_soon()
            if self._is_response_due and not self._request.is_complete:
                self._wait_for_client(READ_TIMEOUT_S)

    def close(self) -> None:
        """Closes once the reply is sent, or when the client has stopped reading it."""
        if self.transport is None or self.transport.is_closing():
            return
        if self._is_head_passed_on and not self._request.is_complete:
            self._server_side.detach()
            self._loop.call_soon(self._linger)  # not within the HTTP server's own call
        else:
            self.transport.close()
            self._is_response_due = False
            self._wait_for_client(self._listener.keep_alive_s + READ_TIMEOUT_S)

    def abort(self) -> None:
        self._listener.connections.discard(self)
        self._stop_waiting()
        if self.transport:
            self.transport.abort()
        else:
            with contextlib.suppress(OSError):  # the event loop owns the socket, and closes it at this EOF
                self._sock.shutdown(socket.SHUT_RDWR)

    def _feed_soon(self) -> None:
        self._next_feed = self._next_feed or self._loop.call_soon(self._feed)

    def _feed(self) -> None:
        """Passes the buffered bytes to the server, a bounded number of parts at a time."""
        self._next_feed = None
        if self.transport is None or self.transport.is_closing():
            return
        try:
            for _ in range(_PARTS_PER_ITERATION):
                if not self._feed_one_part():
                    break
            else:
                self._feed_soon()
        except ApiError as error:
            self._refuse(error)
        self._set_reading_paused(len(self._unread) > _MAX_UNREAD_BYTES)

    def _feed_one_part(self) -> bool:
        """Passes a request's head or the next part of its body to the server. Returns whether it could."""
        if not (self._protocol and self._unread) or self._is_server_full:
            return False
        if self._request.is_complete:
            if self._is_response_due or self._is_client_full:  # a pipelined request waits for its turn
                return False
            self._request, self._is_head_passed_on = RequestFraming(), False
        request = self._request
        is_head, had_begun = not request.method, request.has_begun
        if not (part := request.pop_part(self._unread)):
            if request.has_begun and not had_begun and self._is_idle:
                self._wait_for_client(READ_TIMEOUT_S)
            return False
        if is_head:
            if request.method != b"GET":
                self._listener.check_capacity()
            self._is_head_passed_on = self._is_response_due = True
        self._body_step_bytes += len(part)
        if request.is_complete:
            self._on_request_complete()
        elif is_head or (self._is_response_due and self._body_step_bytes >= _BODY_STEP_BYTES):
            self._wait_for_client(READ_TIMEOUT_S)
        self._protocol.data_received(part)
        return True

    def _on_response_complete(self) -> None:
        self._is_response_due = False
        if self._request.is_complete:
            self._on_request_complete()
        else:
            self._wait_for_client(READ_TIMEOUT_S)  # one deadline for the rest of the unwanted body
        if self._unread:
            self._feed_soon()

    def _on_request_complete(self) -> None:
        """After a complete request, clears the deadline if the response is due, or else sets an idle one."""
        if self._is_response_due:
            self._stop_waiting()
        else:
            # The HTTP server closes an idle connection first. This ends one whose client does not read.
            self._wait_for_client(self._listener.keep_alive_s + READ_TIMEOUT_S, is_idle=True)

    def _wait_for_client(self, timeout_s: float, *, is_idle: bool = False) -> None:
        self._stop_waiting()
        self._is_idle, self._body_step_bytes = is_idle, 0
        if self in self._listener.connections:
            self._listener.waiting[self] = self._loop.time()
            unsent_bytes = self.transport.get_write_buffer_size() if self.transport else 0
            self._deadline = self._loop.call_later(timeout_s, self._on_deadline, unsent_bytes)

    def _stop_waiting(self) -> None:
        self._listener.waiting.pop(self, None)
        if self._deadline:
            self._deadline.cancel()

    def _on_deadline(self, earlier_unsent_bytes: int) -> None:
        is_reading_reply = (
            self.transport and 0 < self.transport.get_write_buffer_size() < earlier_unsent_bytes
        )
        if is_reading_reply or (self._is_server_full and self._is_response_due):
            self._wait_for_client(READ_TIMEOUT_S)
        elif self._protocol and self._request.has_begun and not self._request.is_complete:
            part = "body" if self._request.method else "headers"
            self._refuse(ApiError(408, f"the request's {part} stalled for the limit of {READ_TIMEOUT_S:g} s"))
        else:
            self.abort()

    def _refuse(self, error: ApiError) -> None:
        """Answers with an error in place of the server, or aborts if the request already has its response."""
        assert self.transport
        if self.transport.is_closing() or (self._is_head_passed_on and not self._is_response_due):
            self.abort()  # the request has had its response
            return
        self.transport.write(_response_for(error, self._request.path))
        self._linger()

    def _linger(self) -> None:
        """Discards further input. Closing would reset the connection before the client reads the reply."""
        self._detach_server(None)
        self._is_response_due = False
        if self.transport is None or self.transport.is_closing():
            return
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._set_reading_paused(False)
        self._wait_for_client(READ_TIMEOUT_S)

    def _detach_server(self, error: Exception | None) -> None:
        """Tells the server that the client has disconnected, although the socket may stay open."""
        self._unread.clear()
        if protocol := self._protocol:
            self._protocol = None
            self._server_side.detach()
            protocol.connection_lost(error)

    def _set_reading_paused(self, is_paused: bool) -> None:
        if self.transport and is_paused != self._is_reading_paused and not self.transport.is_closing():
            self._is_reading_paused = is_paused
            (self.transport.pause_reading if is_paused else self.transport.resume_reading)()


class _ServerTransport:
    """The transport that the HTTP server sees. Writes go to the socket, and `Connection` handles the rest."""

    def __init__(self, connection: Connection, transport: asyncio.Transport) -> None:
        self._connection: Connection | None = connection
        self._transport = transport
        self.write: Callable[[bytes], None] = transport.write
        self.is_closing: Callable[[], bool] = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def detach(self) -> None:
        self._connection, self.write, self.is_closing = None, lambda _: None, lambda: True

    def pause_reading(self) -> None:
        if self._connection:
            self._connection.set_server_full(True)

    def resume_reading(self) -> None:
        if self._connection:
            self._connection.set_server_full(False)

    def close(self) -> None:
        if self._connection:
            self._connection.close()


def aiohttp_protocol_factory(runner: web.AppRunner, **options: Any) -> ProtocolFactory:
    """Adapts aiohttp to `HttpListener`. `runner` must be set up, and `options` go to its `RequestHandler`."""
    assert runner.server
    server = runner.server

    def create_protocol(on_response_complete: Callable[[], None]) -> asyncio.Protocol:
        protocol = _AiohttpProtocol(
            server,
            loop=asyncio.get_running_loop(),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=2 * MAX_HEADERS,  # so that `RequestFraming` is the one that refuses
            read_bufsize=_MAX_UNREAD_BYTES,
            auto_decompress=False,
            **options,
        )
        protocol.on_response_complete = on_response_complete
        return protocol

    return create_protocol


class _AiohttpProtocol(web.RequestHandler):
    on_response_complete: Callable[[], None]

    async def finish_response(self, *arguments: Any, **options: Any) -> Any:
        # This call writes the whole response, and then waits for a client that may never read it.
        self.on_response_complete()
        return await super().finish_response(*arguments, **options)


def _response_for(error: ApiError, path: str) -> bytes:
    """Returns a complete HTTP response for the error, which closes the connection."""
    body = error.body(path)
    headers = {"content-type": "application/json", "content-length": str(len(body)), "connection": "close"}
    lines = [f"HTTP/1.1 {error.status} {http.HTTPStatus(error.status).phrase}"]
    lines += (f"{name}: {value}" for name, value in (headers | headers_for(error.status)).items())
    return "\r\n".join([*lines, "", ""]).encode() + body
