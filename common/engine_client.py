"""The asyncio client of an engine's token socket.

A router has one client for each engine of the cluster, and a worker's API server has one for each of its
replicas. The messages are in `protocol/engine.py`, and the engine's end is `engine/token_socket.py`.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec
import zmq
from zmq.utils.monitor import parse_monitor_message

from .auth.cluster_key import Credentials
from .errors import SetupError
from .net import zmq_sockets
from .net.address import Address, resolve
from .observability.request_timing import StageSpan
from .protocol.engine import (
    PING_INTERVAL_S,
    Assign,
    CacheNews,
    Drain,
    Duty,
    EngineStats,
    Events,
    Flush,
    FromEngine,
    Ping,
    Status,
    Submit,
    ToEngine,
    TokenEvent,
    WorkerRole,
    decode_from_engine,
    encode,
    new_boot_id,
)
from .protocol.image_files import ImageFileSender
from .protocol.shared_sampling import SharedSamplingSender

_RATE_WINDOW_S = 1.0
_LINGER_MS = 1000  # lets the last cancels leave a socket that is being closed


class CacheWatcher(Protocol):
    """Follows the contents of an engine's prefix cache. The router's prefix index implements it."""

    def watch(self) -> int:
        """Returns the value of `Ping.watch` for the next ping."""

    def on_cache_news(self, news: CacheNews) -> None: ...


class EngineClient:
    """Sends messages to one engine, pings it, and passes its token events and its health to callbacks.

    `on_health` gets None when the engine becomes usable, and otherwise a description of the problem. The
    owner must then cancel its requests on that engine. `on_drain` gets whether the engine is draining. The
    connection counts as lost when the engine has not answered for `silence_s`.
    """

    def __init__(
        self,
        on_events: Callable[[list[TokenEvent]], None],
        on_health: Callable[[str | None], None],
        silence_s: float,
        on_drain: Callable[[bool], None] = lambda draining: None,
    ) -> None:
        self._on_events = on_events
        self._on_health = on_health
        self._on_drain = on_drain
        self._silence_s = silence_s
        self._sock: zmq.Socket[bytes] | None = None
        self._boot_id = ""
        self._stepping: bool | None = None
        self._unanswered_pings = 0
        self._events_read = 0  # since the last ping
        self._is_draining = False
        self._is_read_scheduled = False
        self._shared_sampling: SharedSamplingSender | None = None  # set if the engine supports it
        self._image_files = ImageFileSender()
        self._lost = asyncio.Event()
        self._serials = itertools.count(1)
        self._waiters: dict[int, asyncio.Future[Status | None]] = {}
        self._rate_window_start: tuple[float, int] | None = None  # a time, and the tokens sampled by then
        self.duty: Duty | None = None  # the engine's role and cordon, from the latest `Status`
        self.holds_drain: Callable[[], bool] = lambda: False  # supplies `Ping.holds_drain`
        self.on_spans: Callable[[list[StageSpan]], None] = lambda spans: None
        self.stats: EngineStats | None = None  # from the latest `Status`
        self.status: Status | None = None
        self.watcher: CacheWatcher | None = None
        self.tokens_per_s = 0.0
        self.last_busy_tokens_per_s = 0.0

    async def run(self, address: Address, boot_id: str, credentials: Credentials | None) -> None:
        """Connects to the engine that has this boot id, and pings it. Returns when the connection is lost."""
        try:
            ip = await asyncio.to_thread(resolve, address.host)
        except SetupError as error:
            self._on_health(str(error))
            return
        self._reset_connection(boot_id)
        with self._connected(Address(ip, address.port), credentials):
            while not self._lost.is_set() and self._heartbeat():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PING_INTERVAL_S):
                        await self._lost.wait()

    def send(self, message: ToEngine) -> None:
        """Sends without blocking or running a callback. If the send fails, the connection ends."""
        if self._sock is None:
            return
        if self._shared_sampling and isinstance(message, Submit):
            message = self._shared_sampling.shorten(message)
        if all(zmq_sockets.try_send(self._sock, encode(part)) for part in self._image_files.split(message)):
            self._read_soon()
        elif not self._lost.is_set():
            asyncio.get_running_loop().call_soon(self._disconnect, "the engine does not read its messages")

    async def fresh_stats(self) -> EngineStats | None:
        """Returns statistics that are newer than this call, or None if the engine is unreachable."""
        status = await self._request(self._ping)
        return status.stats if status else None

    async def flush(self) -> bool | None:
        """Asks the engine to empty its prefix cache. Returns whether it did, or None if it is unreachable."""
        status = await self._request(Flush)
        return status.flushed if status else None

    async def assign(self, role: WorkerRole | None, is_cordoned: bool | None) -> Status | None:
        """Changes the engine's role or cordon. Returns its reply, or None if it is unreachable."""
        return await self._request(lambda serial: Assign(serial, role, is_cordoned))

    async def drain(self) -> bool:
        """Tells the engine to drain if it is not draining yet, and returns whether it has finished."""
        if not self._is_draining:
            self.send(Drain())
        status = await self._request(self._ping)
        return bool(status and status.drained)

    def _reset_connection(self, boot_id: str) -> None:
        self._boot_id, self._stepping, self._unanswered_pings = boot_id, None, 0
        self._rate_window_start, self._events_read, self._shared_sampling = None, 0, None
        self._image_files = ImageFileSender()
        self._lost.clear()

    def _heartbeat(self) -> bool:
        """Pings the engine. If it has been silent for too long, ends the connection and returns False."""
        # Pings are counted, not seconds, so that a pause of this process is not blamed on the engine.
        if self._unanswered_pings * PING_INTERVAL_S >= self._silence_s:
            self._disconnect(f"the engine has been silent for {self._silence_s:g} s")
            return False
        self._unanswered_pings += 1
        self.send(self._ping())
        return True

    def _ping(self, serial: int = 0) -> Ping:
        events_read, self._events_read = self._events_read, 0
        return Ping(serial, events_read, self.watcher.watch() if self.watcher else 0, self.holds_drain())

    async def _request(self, make_message: Callable[[int], ToEngine]) -> Status | None:
        """Sends a message with a new serial, and waits for the `Status` that repeats the serial."""
        if self._sock is None:
            return None
        serial = next(self._serials)
        self._waiters[serial] = asyncio.get_running_loop().create_future()
        self.send(make_message(serial))
        try:
            return await self._waiters[serial]
        finally:
            del self._waiters[serial]

    @contextlib.contextmanager
    def _connected(self, address: Address, credentials: Credentials | None) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._sock = sock
        # Each connection has a new routing id, so the engine drops the requests of the previous one.
        routing_id = new_boot_id()
        sock.setsockopt(zmq.ROUTING_ID, routing_id.encode())
        monitor = sock.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED, f"inproc://monitor-{routing_id}"
        )
        try:
            loop.add_reader(sock.fileno(), self._read)
            loop.add_reader(monitor.fileno(), self._read_monitor, monitor, address)
            zmq_sockets.dial(sock, address, credentials)
            self._read_monitor(monitor, address)  # a ZMQ descriptor signals only after a read found nothing
            yield
        finally:
            self._sock = None
            loop.remove_reader(sock.fileno())
            loop.remove_reader(monitor.fileno())
            sock.disable_monitor()
            monitor.close(linger=0)
            sock.close(linger=_LINGER_MS)
            for waiter in self._waiters.values():
                if not waiter.done():
                    waiter.set_result(None)

    def _read_soon(self) -> None:
        """Schedules a read, since a ZMQ descriptor is edge-triggered and any call may consume the edge."""
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            asyncio.get_running_loop().call_soon(self._read)

    def _read(self) -> None:
        """Reads one message per event loop iteration, so its tokens are written before the next is read."""
        self._is_read_scheduled = False
        if self._receive():
            self._read_soon()

    def _receive(self) -> bool:
        if self._sock is None or self._lost.is_set():
            return False
        try:
            message = decode_from_engine(self._sock.recv(zmq.NOBLOCK))
        except zmq.Again:
            return False
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self._disconnect(f"the engine sent a message that cannot be read: {error}")
            return False
        self._on_message(message)
        return True

    def _on_message(self, message: FromEngine) -> None:
        self._unanswered_pings = 0
        if isinstance(message, Events):
            self._events_read += len(message.events)
            self._on_events(message.events)
        elif isinstance(message, Status):
            self._on_status(message)
        elif self.watcher:
            self.watcher.on_cache_news(message)

    def _on_status(self, status: Status) -> None:
        if status.boot_id != self._boot_id:
            self._disconnect(f"the engine has restarted (boot id {status.boot_id}, was {self._boot_id})")
            return
        waiter = self._waiters.get(status.serial)
        if waiter is not None and not waiter.done():
            waiter.set_result(status)
        self.status, self.stats = status, status.stats
        if status.keeps_shared_sampling and not self._shared_sampling:
            self._shared_sampling = SharedSamplingSender()
        if status.spans:
            self.on_spans(status.spans)
        self._record_throughput(status.stats.generation_tokens_total)
        was_draining, self._is_draining, self.duty = self._is_draining, status.draining, status.duty
        self._on_drain(status.draining)
        if status.draining and not was_draining and self.holds_drain():
            self.send(self._ping())  # an idle worker could stop before the next regular ping
        if status.stepping != self._stepping:
            self._stepping = status.stepping
            self._on_health(None if status.stepping else "the engine is stuck in a step")

    def _record_throughput(self, count: int) -> None:
        now = time.monotonic()
        then, before = self._rate_window_start = self._rate_window_start or (now, count)
        if now - then >= _RATE_WINDOW_S:
            self._rate_window_start = now, count
            self.tokens_per_s = max(0, count - before) / (now - then)  # `ResetStats` lowers the count
            self.last_busy_tokens_per_s = self.tokens_per_s or self.last_busy_tokens_per_s

    def _read_monitor(self, monitor: zmq.Socket[bytes], address: Address) -> None:
        for frames in zmq_sockets.waiting_frames(monitor):
            while self._receive():  # delivers what the engine sent before it disconnected
                pass
            if parse_monitor_message(frames)["event"] == zmq.EVENT_DISCONNECTED:
                self._disconnect("the engine closed its connection")
            else:
                self._disconnect(f"cannot connect to the engine at {address}")

    def _disconnect(self, problem: str) -> None:
        if not self._lost.is_set():
            self._lost.set()
            self._on_health(problem)
