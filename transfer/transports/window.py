"""A pool's bytes as a socket can take them: CPU pages themselves, GPU pages through pinned memory."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..side_stream import SideStream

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


class Window:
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
