"""KV bytes over one lasting TCP connection a pair.

Past the gate, a write is a header (ticket, number of ranges), the ranges (offset, size), and their
bytes. The receiver answers with one byte: they all landed, the ticket is revoked, or a range is outside
the ticket's pages.

A pool's bytes as a socket can take them: CPU pages themselves, GPU pages through pinned memory.
"""

import select
import socket
import struct
import threading
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..protocol import Endpoint
from ..side_stream import SideStream
from .interface import CLOSED, ByteRange, Channel, TransportOptions, require_inside
from .listener import KvListener, dial, receive
from .threaded import ThreadedChannel

PIECE_BYTES = 4 * 2**20
_PIECE_EXTENTS = 256  # a system call that moves part of a piece still pays for all its extents

Piece = list[tuple[int, int]]  # offsets and sizes, which one system call or one staging copy can take


def pieces(extents: Iterable[tuple[int, int]]) -> Iterator[Piece]:
    piece: Piece = []
    room = PIECE_BYTES
    for offset, size in extents:
        while size:
            part = min(size, room)
            piece.append((offset, part))
            offset, size, room = offset + part, size - part, room - part
            if not room or len(piece) == _PIECE_EXTENTS:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece


def skip(buffers: list[memoryview], size: int) -> list[memoryview]:
    """What is left after a system call has moved `size` bytes."""
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            return [buffer[size:], *buffers[index + 1 :]]
        size -= len(buffer)
    return []


class StagingBuffer:
    """For one thread, and one piece at a time. Its copies run beside the engine's kernels."""

    def __init__(self, pool: Tensor) -> None:
        self._pool = pool.view(-1).view(torch.uint8)
        self._stream = SideStream(pool.device)
        self._host = (
            torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True) if pool.is_cuda else self._pool
        )
        self._bytes = self._host.numpy().data

    def read(self, piece: Piece) -> list[memoryview]:
        self._stage(piece, inwards=False)
        return self.landing(piece)

    def landing(self, piece: Piece) -> list[memoryview]:
        """Where to receive a piece. `landed` then puts it in the pool, if it is not there already."""
        if not self._pool.is_cuda:
            return [self._bytes[offset : offset + size] for offset, size in piece]
        return [self._bytes[: sum(size for _, size in piece)]]

    def landed(self, piece: Piece) -> None:
        self._stage(piece, inwards=True)

    def _stage(self, piece: Piece, inwards: bool) -> None:
        if not self._pool.is_cuda:
            return
        start = 0
        with self._stream.running():
            for offset, size in piece:
                device, host = self._pool[offset : offset + size], self._host[start : start + size]
                target, source = (device, host) if inwards else (host, device)
                target.copy_(source, non_blocking=True)
                start += size


_PAIR = struct.Struct("<QQ")
_LANDED, _REVOKED, _OUTSIDE = b"Y", b"R", b"O"
_MAX_RANGES = 2**20
_SEND_SLICE = struct.pack("ll", 0, 100_000)  # a timeval: how long one call may wait


def _send(sock: socket.socket, buffers: list[memoryview], timeout_s: float) -> None:
    """Times out only when nothing moves.

    The kernel does the waiting, so a piece takes one call: each call has to win the GIL back from the engine.
    """
    moved_at = time.monotonic()
    while buffers:
        try:
            buffers, moved_at = skip(buffers, sock.sendmsg(buffers)), time.monotonic()
        except BlockingIOError:
            if time.monotonic() - moved_at > timeout_s:
                raise TimeoutError("timed out") from None


class _TcpWriter:
    def __init__(self, pool: Tensor, endpoint: Endpoint, stall_timeout_s: float) -> None:
        self._window = StagingBuffer(pool)
        self._pool_bytes = pool.nbytes
        self._endpoint = endpoint
        self._timeout_s = stall_timeout_s
        self._sock: socket.socket | None = None
        self._interrupted = False

    def connect(self) -> None:
        if self._sock is None and not self._interrupted:
            self._sock = dial(self._endpoint, self._timeout_s)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_SLICE)
        if self._interrupted:
            raise OSError(CLOSED)

    def write(self, ticket: int, ranges: list[ByteRange]) -> bool:
        require_inside(ranges, self._pool_bytes, self._endpoint.pool_bytes)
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

    def _exchange(self, ticket: int, ranges: list[ByteRange]) -> bytes:
        assert self._sock is not None
        header = _PAIR.pack(ticket, len(ranges)) + b"".join(_PAIR.pack(r.target, r.size) for r in ranges)
        try:
            self._sock.settimeout(None)
            _send(self._sock, [memoryview(header)], self._timeout_s)
            for piece in pieces((source, size) for source, _, size in ranges):
                _send(self._sock, self._window.read(piece), self._timeout_s)
            self._sock.settimeout(self._timeout_s)
            return receive(self._sock, 1)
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


class _TcpReader:
    def __init__(self, sock: socket.socket, pool: Tensor, grants: dict[int, _Grant]) -> None:
        self._sock = sock
        self._window = StagingBuffer(pool)
        self._grants = grants
        self._discard = memoryview(bytearray(PIECE_BYTES // 16))
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def run(self) -> None:
        while self._readable.poll() and self._sock.recv(1, socket.MSG_PEEK):
            self._sock.sendall(self._take_write())

    def _take_write(self) -> bytes:
        """A refused write is still read to its end, so that the writes behind it go on."""
        ticket, count = _PAIR.unpack(receive(self._sock, _PAIR.size))
        if count > _MAX_RANGES:
            raise OSError(f"a write of {count} ranges is beyond the limit of {_MAX_RANGES}")
        extents = list(_PAIR.iter_unpack(receive(self._sock, count * _PAIR.size)))
        grant = self._grants.get(ticket)
        outside = grant is not None and not all(grant.covers(*extent) for extent in extents)
        if grant is None or outside:
            grant = _Grant([], open=False)
        for piece in pieces(extents):
            self._take_piece(piece, grant)
        return _OUTSIDE if outside else _LANDED if grant.open else _REVOKED

    def _take_piece(self, piece: Piece, grant: _Grant) -> None:
        buffers, missing = self._window.landing(piece), sum(size for _, size in piece)
        timeout_ms = (self._sock.gettimeout() or 0) * 1e3
        while missing:
            if not self._readable.poll(timeout_ms):  # waits, so that the read below never does
                raise TimeoutError("the peer stalled in the middle of a write")
            with grant.writing:
                size = self._sock.recvmsg_into(buffers if grant.open else [self._discard[:missing]])[0]
                if size == missing and grant.open:
                    self._window.landed(piece)
            if not size:
                raise ConnectionError("the peer closed it in the middle of a write")
            buffers, missing = skip(buffers, size), missing - size


class TcpTransport:
    path = "tcp"

    def __init__(self, pool: Tensor, options: TransportOptions) -> None:
        self.endpoint = Endpoint(pool.nbytes)
        self.ports: tuple[int, ...] = ()
        self._pool = pool
        self._options = options
        self._grants: dict[int, _Grant] = {}
        if options.receives:
            self.accept_writes()

    def accept_writes(self) -> None:
        if self.endpoint.address is None:
            gate = KvListener(self._options, lambda sock: _TcpReader(sock, self._pool, self._grants).run())
            self.endpoint = gate.endpoint(self._pool.nbytes, self._options.advertised_host)
            self.ports = (gate.port,)

    def open(self, endpoint: Endpoint) -> Channel:
        return ThreadedChannel(_TcpWriter(self._pool, endpoint, self._options.stall_timeout_s))

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        self._grants[ticket] = _Grant(extents)

    def revoke(self, ticket: int) -> bool:
        if grant := self._grants.pop(ticket, None):
            grant.open = False
            with grant.writing:  # at most one piece's copy
                pass
        return True
