"""The KV port: a TCP listener that authenticates senders, and the client that connects to it.

The tcp transport sends KV bytes over these connections, and the Mooncake and NIXL transports use them for
metadata and liveness checks. A client must present the secret in the receiver's `Endpoint`. Each process
draws a new secret, so a client that is accepted also knows that the receiver has not restarted.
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


def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Reads `size` bytes, or raises `ConnectionError` if the peer closes the connection first."""
    data = bytearray()
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise ConnectionError("the peer closed the KV connection")
        data += part
    return bytes(data)


def connect_to_listener(endpoint: Endpoint, timeout_s: float) -> socket.socket:
    """Connects to a peer's `KvListener` and authenticates. Raises `OSError` on any failure."""
    address = endpoint.address
    if address is None or len(endpoint.details) != _SECRET_BYTES:
        raise OSError("the peer gave no KV address and secret")
    try:
        sock = socket.create_connection((address.host, address.port), timeout_s)
    except OSError as error:
        raise OSError(f"cannot reach the KV port {address}: {error}") from None
    try:
        _set_socket_options(sock)
        sock.sendall(_GREETING + endpoint.details)
        if sock.recv(1) != _WELCOME:
            raise OSError("another process has that port, or the worker has restarted")
    except OSError as error:
        sock.close()
        raise OSError(f"the KV port {address} rejected the connection: {error}") from None
    return sock


def _set_socket_options(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


class KvListener:
    """Listens on a receiver's KV port, and runs `serve` on a new thread for each authenticated sender."""

    def __init__(self, options: TransportOptions, serve: Callable[[socket.socket], None]) -> None:
        self._serve = serve
        self._timeout_s = options.stall_timeout_s
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._listener = listen(options.host, options.ports, FLAG)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="kv-listener", daemon=True).start()

    def endpoint(self, pool_bytes: int, host: str) -> Endpoint:
        """Returns the address and the secret that a sender needs."""
        return Endpoint(pool_bytes, Address(host, self.port), self._secret)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0 and self._free_connections.acquire():
            try:
                sock, _ = self._listener.accept()
            except OSError as error:  # for example, the process is out of file descriptors
                log.warning("cannot accept a KV connection: %s", error)
                self._free_connections.release()
                time.sleep(1)
            else:
                threading.Thread(target=self._run, args=(sock,), name="kv-reader", daemon=True).start()

    def _run(self, sock: socket.socket) -> None:
        try:
            _set_socket_options(sock)
            self._authenticate(sock)
            self._serve(sock)
        except OSError as error:
            log.warning("closed a KV connection: %s", error)
        finally:
            sock.close()
            self._free_connections.release()

    def _authenticate(self, sock: socket.socket) -> None:
        """Checks the greeting and the secret.

        One deadline covers both, so a client that trickles bytes cannot hold a connection slot.
        """
        expected, given = _GREETING + self._secret, b""
        deadline = time.monotonic() + self._timeout_s
        while len(given) < len(expected) and _GREETING.startswith(given[: len(_GREETING)]):
            sock.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (part := sock.recv(len(expected) - len(given))):
                break
            given += part
        if not hmac.compare_digest(given, expected):
            raise OSError("the client did not send the greeting and this worker's secret")
        sock.settimeout(self._timeout_s)
        sock.sendall(_WELCOME)
