"""KV bytes over one lasting TCP connection a pair.

After the greeting, a write is a header (ticket, number of ranges), the ranges (offset, size), and their
bytes. The receiver answers with one byte: they all landed, the ticket is revoked, or a range is outside
the ticket's pages.
"""

import logging
import socket
import struct
import threading
import time
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from ...common.address import Address, listen
from ..messages import Endpoint
from .interface import Channel, Options, Range
from .threaded import ThreadedChannel
from .window import PIECE_BYTES, Window, pieces

log = logging.getLogger(__name__)

_GREETING = b"twostroke-kv-1\r\n"
_PAIR = struct.Struct("<QQ")
_LANDED, _REVOKED, _OUTSIDE = b"Y", b"R", b"O"
_MAX_RANGES = 2**20
_MAX_CONNECTIONS = 1024


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise ConnectionError("the peer closed the KV connection")
        data += part
    return bytes(data)


def _send(sock: socket.socket, data: memoryview) -> None:
    """Unlike `sendall`, times out only when nothing moves."""
    while data:
        data = data[sock.send(data) :]


class _TcpWriter:
    def __init__(self, pool: Tensor, address: Address | None, stall_timeout_s: float) -> None:
        self._window = Window(pool)
        self._address = address
        self._timeout_s = stall_timeout_s
        self._sock: socket.socket | None = None
        self._interrupted = False

    def connect(self) -> None:
        if self._sock is not None:
            return
        if self._address is None or self._interrupted:
            raise OSError("there is no KV address to dial")
        try:
            self._sock = socket.create_connection((self._address.host, self._address.port), self._timeout_s)
            _tune(self._sock)
            self._sock.sendall(_GREETING)
        except OSError as error:
            self.disconnect()
            raise OSError(f"cannot reach the KV port {self._address}: {error}") from None

    def write(self, ticket: int, ranges: list[Range]) -> bool:
        try:
            answer = self._exchange(ticket, ranges)
        except ConnectionError:  # it may have been cut while it was idle; the same bytes twice do no harm
            self.connect()
            answer = self._exchange(ticket, ranges)
        if answer not in (_LANDED, _REVOKED):
            raise OSError("the write is outside the pages that the peer reserved")
        return answer == _LANDED

    def interrupt(self) -> None:
        self._interrupted = True
        if sock := self._sock:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def disconnect(self) -> None:
        if sock := self._sock:
            self._sock = None
            sock.close()

    def _exchange(self, ticket: int, ranges: list[Range]) -> bytes:
        assert self._sock is not None
        header = _PAIR.pack(ticket, len(ranges)) + b"".join(_PAIR.pack(r.target, r.size) for r in ranges)
        try:
            _send(self._sock, memoryview(header))
            for source, _, size in ranges:
                for piece in pieces(source, size):
                    _send(self._sock, self._window.read(*piece))
            return _receive(self._sock, 1)
        except BaseException:
            self.disconnect()  # the stream has lost its place
            raise


@dataclass
class _Grant:
    extents: list[tuple[int, int]]
    open: bool = True
    writing: threading.Lock = field(default_factory=threading.Lock)  # never held while waiting for the peer

    def covers(self, offset: int, size: int) -> bool:
        index = bisect_right(self.extents, offset, key=lambda extent: extent[0]) - 1
        return index >= 0 and offset + size <= sum(self.extents[index])


class TcpTransport:
    path = "tcp"

    def __init__(self, pool: Tensor, options: Options) -> None:
        self.endpoint = Endpoint(pool.nbytes)
        self._pool = pool
        self._timeout_s = options.stall_timeout_s
        self._grants: dict[int, _Grant] = {}
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        if options.receives:
            listener = listen(options.host, options.ports, "--disaggregation-transfer-port")
            self.endpoint = Endpoint(pool.nbytes, Address(options.advertised_host, listener.getsockname()[1]))
            threading.Thread(target=self._accept, args=(listener,), name="kv-listener", daemon=True).start()

    def open(self, endpoint: Endpoint) -> Channel:
        return ThreadedChannel(_TcpWriter(self._pool, endpoint.address, self._timeout_s))

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        self._grants[ticket] = _Grant(extents)

    def revoke(self, ticket: int) -> bool:
        if grant := self._grants.pop(ticket, None):
            grant.open = False
            with grant.writing:  # at most one piece's copy
                pass
        return True

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0 and self._free_connections.acquire():
            try:
                sock, _ = listener.accept()
            except OSError as error:  # out of descriptors, say
                log.warning("cannot accept a KV connection: %s", error)
                self._free_connections.release()
                time.sleep(1)
            else:
                threading.Thread(target=self._serve, args=(sock,), name="kv-reader", daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        try:
            _tune(sock)
            sock.settimeout(self._timeout_s)
            if _receive(sock, len(_GREETING)) != _GREETING:
                raise OSError("it did not start with our greeting")
            window, discard = Window(self._pool), memoryview(bytearray(PIECE_BYTES // 16))
            while True:
                sock.settimeout(None)
                if not sock.recv(1, socket.MSG_PEEK):
                    return
                sock.settimeout(self._timeout_s)
                sock.sendall(self._take_write(sock, window, discard))
        except OSError as error:
            log.warning("closed a KV connection: %s", error)
        finally:
            sock.close()
            self._free_connections.release()

    def _take_write(self, sock: socket.socket, window: Window, discard: memoryview) -> bytes:
        """A refused write is still read to its end, so that the writes behind it go on."""
        ticket, count = _PAIR.unpack(_receive(sock, _PAIR.size))
        if count > _MAX_RANGES:
            raise OSError(f"a write of {count} ranges is beyond the limit of {_MAX_RANGES}")
        ranges = list(_PAIR.iter_unpack(_receive(sock, count * _PAIR.size)))
        grant = self._grants.get(ticket)
        outside = grant is not None and not all(grant.covers(*extent) for extent in ranges)
        if grant is None or outside:
            grant = _Grant([], open=False)
        for extent in ranges:
            for offset, size in pieces(*extent):
                landing, filled = window.landing(offset, size), 0
                while filled < size:
                    if not sock.recv(1, socket.MSG_PEEK):  # waits, so that the read below never does
                        raise ConnectionError("the peer closed it in the middle of a write")
                    with grant.writing:
                        filled += sock.recv_into(landing[filled:] if grant.open else discard[: size - filled])
                        if filled == size and grant.open:
                            window.landed(offset, size)
        return _OUTSIDE if outside else _LANDED if grant.open else _REVOKED
