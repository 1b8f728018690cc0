"""A listener that serves only the peers that got our `Endpoint`, and how they dial it.

The endpoint holds a secret of this life of the process. So who gets in also knows whom it has reached.
"""

import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable

from ...common.net.address import Address, listen
from ..protocol import Endpoint
from .interface import TransportOptions
from .rdma.ports import FLAG

log = logging.getLogger(__name__)

_GREETING = b"twostroke-kv-2\r\n"
_SECRET_BYTES = 16
_WELCOME = b"W"
_MAX_CONNECTIONS = 1024


def receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise ConnectionError("the peer closed the KV connection")
        data += part
    return bytes(data)


def dial(endpoint: Endpoint, timeout_s: float) -> socket.socket:
    address = endpoint.address
    if address is None or len(endpoint.details) != _SECRET_BYTES:
        raise OSError("the peer gave no KV address and secret")
    try:
        sock = socket.create_connection((address.host, address.port), timeout_s)
    except OSError as error:
        raise OSError(f"cannot reach the KV port {address}: {error}") from None
    try:
        _tune(sock)
        sock.sendall(_GREETING + endpoint.details)
        if sock.recv(1) != _WELCOME:
            raise OSError("another process has that port, or the worker has restarted")
    except OSError as error:
        sock.close()
        raise OSError(f"the KV port {address} did not let us in: {error}") from None
    return sock


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


class KvListener:
    """Runs `serve` on a thread of its own for each peer."""

    def __init__(self, options: TransportOptions, serve: Callable[[socket.socket], None]) -> None:
        self._serve = serve
        self._timeout_s = options.stall_timeout_s
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._listener = listen(options.host, options.ports, FLAG)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="kv-listener", daemon=True).start()

    def endpoint(self, pool_bytes: int, host: str) -> Endpoint:
        return Endpoint(pool_bytes, Address(host, self.port), self._secret)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0 and self._free_connections.acquire():
            try:
                sock, _ = self._listener.accept()
            except OSError as error:  # out of descriptors, say
                log.warning("cannot accept a KV connection: %s", error)
                self._free_connections.release()
                time.sleep(1)
            else:
                threading.Thread(target=self._run, args=(sock,), name="kv-reader", daemon=True).start()

    def _run(self, sock: socket.socket) -> None:
        try:
            _tune(sock)
            self._admit(sock)
            self._serve(sock)
        except OSError as error:
            log.warning("closed a KV connection: %s", error)
        finally:
            sock.close()
            self._free_connections.release()

    def _admit(self, sock: socket.socket) -> None:
        """One deadline covers the whole greeting, so that a trickle of bytes cannot keep a place."""
        expected, given = _GREETING + self._secret, b""
        deadline = time.monotonic() + self._timeout_s
        while len(given) < len(expected) and _GREETING.startswith(given[: len(_GREETING)]):
            sock.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (part := sock.recv(len(expected) - len(given))):
                break
            given += part
        if not hmac.compare_digest(given, expected):
            raise OSError("it did not start with our greeting and this worker's secret")
        sock.settimeout(self._timeout_s)
        sock.sendall(_WELCOME)
