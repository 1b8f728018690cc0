"""The tcp transport, which sends KV bytes over one persistent TCP connection for each pair of ranks.

After the handshake in `listener.py`, a write consists of a header (ticket, number of ranges), the ranges
(offset, size), and their bytes. The receiver answers with one byte, which says that the write landed, that
the ticket is revoked, or that a range is outside the ticket's pages.

A ticket is the random number of one reservation. Like an RDMA rkey, it permits writes into certain pages.
This is the only transport whose receiver copies the bytes itself, and so the only one that can revoke a
ticket.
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
from .interface import CLOSED, ByteRange, Channel, TransportOptions, require_in_bounds
from .listener import KvListener, connect_to_listener, receive_exactly
from .threaded import ThreadedChannel

CHUNK_BYTES = 4 * 2**20
_MAX_CHUNK_EXTENTS = 256  # a system call that moves only part of a chunk still walks all its extents

Chunk = list[tuple[int, int]]  # (offset, size) extents, for one system call or one staging copy


def split_into_chunks(extents: Iterable[tuple[int, int]]) -> Iterator[Chunk]:
    """Groups small extents and splits large ones, into chunks of at most `CHUNK_BYTES`."""
    chunk: Chunk = []
    free_bytes = CHUNK_BYTES
    for offset, size in extents:
        while size:
            part = min(size, free_bytes)
            chunk.append((offset, part))
            offset, size, free_bytes = offset + part, size - part, free_bytes - part
            if not free_bytes or len(chunk) == _MAX_CHUNK_EXTENTS:
                yield chunk
                chunk, free_bytes = [], CHUNK_BYTES
    if chunk:
        yield chunk


def _advance(buffers: list[memoryview], size: int) -> list[memoryview]:
    """Returns what remains of `buffers` after a system call has moved `size` bytes."""
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            return [buffer[size:], *buffers[index + 1 :]]
        size -= len(buffer)
    return []


class StagingBuffer:
    """Exposes one chunk of the pool at a time as host memory that a socket can use.

    A CPU pool is used in place. A GPU pool is copied through pinned memory on a side stream, so the copies
    overlap the engine's kernels. Only one thread may use an instance.
    """

    def __init__(self, pool: Tensor) -> None:
        self._pool = pool.view(-1).view(torch.uint8)
        self._stream = SideStream(pool.device)
        self._host = self._pool
        if pool.is_cuda:
            self._host = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
        self._bytes = self._host.numpy().data

    def read(self, chunk: Chunk) -> list[memoryview]:
        """Returns buffers that hold the chunk's bytes."""
        self._copy(chunk, to_device=False)
        return self.receive_buffers(chunk)

    def receive_buffers(self, chunk: Chunk) -> list[memoryview]:
        """Returns the buffers to receive a chunk into. Call `commit` once they are full."""
        if not self._pool.is_cuda:
            return [self._bytes[offset : offset + size] for offset, size in chunk]
        return [self._bytes[: sum(size for _, size in chunk)]]

    def commit(self, chunk: Chunk) -> None:
        """Copies a received chunk into a GPU pool. For a CPU pool it is already in place."""
        self._copy(chunk, to_device=True)

    def _copy(self, chunk: Chunk, to_device: bool) -> None:
        if not self._pool.is_cuda:
            return
        start = 0
        with self._stream.running():
            for offset, size in chunk:
                device, host = self._pool[offset : offset + size], self._host[start : start + size]
                target, source = (device, host) if to_device else (host, device)
                target.copy_(source, non_blocking=True)
                start += size


_PAIR = struct.Struct("<QQ")
_LANDED, _REVOKED, _OUTSIDE = b"Y", b"R", b"O"
_MAX_RANGES = 2**20
_SEND_CALL_TIMEOUT = struct.pack("ll", 0, 100_000)  # a timeval of 0.1 s: how long one `sendmsg` may block


def _send(sock: socket.socket, buffers: list[memoryview], timeout_s: float) -> None:
    """Sends all the buffers, and raises `TimeoutError` if no byte moves for `timeout_s`.

    The socket blocks in the kernel, so a chunk usually takes one call. That matters because each call has to
    take the GIL back from the engine.
    """
    progress_at = time.monotonic()
    while buffers:
        try:
            buffers, progress_at = _advance(buffers, sock.sendmsg(buffers)), time.monotonic()
        except BlockingIOError:
            if time.monotonic() - progress_at > timeout_s:
                raise TimeoutError(
                    f"timed out after {timeout_s:g} s in which the peer accepted no KV bytes"
                ) from None


class _TcpWriter:
    """The sender's end of one connection. It implements `BlockingWriter`."""

    def __init__(self, pool: Tensor, endpoint: Endpoint, stall_timeout_s: float) -> None:
        self._staging = StagingBuffer(pool)
        self._pool_bytes = pool.nbytes
        self._endpoint = endpoint
        self._timeout_s = stall_timeout_s
        self._sock: socket.socket | None = None
        self._interrupted = False

    def connect(self) -> None:
        if self._sock is None and not self._interrupted:
            self._sock = connect_to_listener(self._endpoint, self._timeout_s)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_CALL_TIMEOUT)
        if self._interrupted:
            raise OSError(CLOSED)

    def write(self, ticket: int, ranges: list[ByteRange]) -> bool:
        require_in_bounds(ranges, self._pool_bytes, self._endpoint.pool_bytes)
        try:
            answer = self._send_write(ticket, ranges)
        except ConnectionError:  # an idle connection may have been cut, and resending the bytes is safe
            self.connect()
            answer = self._send_write(ticket, ranges)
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

    def _send_write(self, ticket: int, ranges: list[ByteRange]) -> bytes:
        assert self._sock is not None
        header = _PAIR.pack(ticket, len(ranges)) + b"".join(_PAIR.pack(r.target, r.size) for r in ranges)
        try:
            self._sock.settimeout(None)
            _send(self._sock, [memoryview(header)], self._timeout_s)
            for chunk in split_into_chunks((source, size) for source, _, size in ranges):
                _send(self._sock, self._staging.read(chunk), self._timeout_s)
            self._sock.settimeout(self._timeout_s)
            return receive_exactly(self._sock, 1)
        except BaseException:
            self.disconnect()  # the receiver no longer knows where the next write starts
            raise


@dataclass
class _Permission:
    """The extents of the pool that writes with one ticket may fill."""

    extents: list[tuple[int, int]]
    is_valid: bool = True
    writing: threading.Lock = field(default_factory=threading.Lock)  # never held while waiting for the peer

    def covers(self, offset: int, size: int) -> bool:
        index = bisect_right(self.extents, offset, key=lambda extent: extent[0]) - 1
        return index >= 0 and offset + size <= sum(self.extents[index])


class _TcpReader:
    """The receiver's end of one connection, which copies each permitted write into the pool."""

    def __init__(self, sock: socket.socket, pool: Tensor, permissions: dict[int, _Permission]) -> None:
        self._sock = sock
        self._staging = StagingBuffer(pool)
        self._permissions = permissions
        self._discard = memoryview(bytearray(CHUNK_BYTES // 16))
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def run(self) -> None:
        while self._readable.poll() and self._sock.recv(1, socket.MSG_PEEK):
            self._sock.sendall(self._receive_write())

    def _receive_write(self) -> bytes:
        """Receives one write and returns the answer to it.

        A refused write is read to its end and discarded, so the connection stays usable.
        """
        ticket, count = _PAIR.unpack(receive_exactly(self._sock, _PAIR.size))
        if count > _MAX_RANGES:
            raise OSError(f"a write of {count} ranges exceeds the limit of {_MAX_RANGES}")
        extents = list(_PAIR.iter_unpack(receive_exactly(self._sock, count * _PAIR.size)))
        permission = self._permissions.get(ticket)
        outside = permission is not None and not all(permission.covers(*extent) for extent in extents)
        if permission is None or outside:
            permission = _Permission([], is_valid=False)
        for chunk in split_into_chunks(extents):
            self._receive_chunk(chunk, permission)
        return _OUTSIDE if outside else _LANDED if permission.is_valid else _REVOKED

    def _receive_chunk(self, chunk: Chunk, permission: _Permission) -> None:
        buffers, missing = self._staging.receive_buffers(chunk), sum(size for _, size in chunk)
        timeout_ms = (self._sock.gettimeout() or 0) * 1e3
        while missing:
            if not self._readable.poll(timeout_ms):  # waits without the lock, so the read below never blocks
                raise TimeoutError("the peer stalled in the middle of a write")
            with permission.writing:
                destination = buffers if permission.is_valid else [self._discard[:missing]]
                size = self._sock.recvmsg_into(destination)[0]
                if size == missing and permission.is_valid:
                    self._staging.commit(chunk)
            if not size:
                raise ConnectionError("the peer closed the KV connection in the middle of a write")
            buffers, missing = _advance(buffers, size), missing - size


class TcpTransport:
    """Implements `Transport` over TCP. It listens only once it accepts writes."""

    path = "tcp"

    def __init__(self, pool: Tensor, options: TransportOptions) -> None:
        self.endpoint = Endpoint(pool.nbytes)
        self.ports: tuple[int, ...] = ()
        self._pool = pool
        self._options = options
        self._permissions: dict[int, _Permission] = {}
        if options.receives:
            self.accept_writes()

    def accept_writes(self) -> None:
        if self.endpoint.address is None:
            listener = KvListener(
                self._options, lambda sock: _TcpReader(sock, self._pool, self._permissions).run()
            )
            self.endpoint = listener.endpoint(self._pool.nbytes, self._options.advertised_host)
            self.ports = (listener.port,)

    def open(self, endpoint: Endpoint) -> Channel:
        return ThreadedChannel(_TcpWriter(self._pool, endpoint, self._options.stall_timeout_s))

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        self._permissions[ticket] = _Permission(extents)

    def revoke(self, ticket: int) -> bool:
        if permission := self._permissions.pop(ticket, None):
            permission.is_valid = False
            with permission.writing:  # waits for the copy of at most one chunk
                pass
        return True
