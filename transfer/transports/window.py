"""A pool's bytes as a socket can take them: CPU pages themselves, GPU pages through pinned memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

PIECE_BYTES = 4 * 2**20


def pieces(offset: int, size: int) -> Iterator[tuple[int, int]]:
    for start in range(offset, offset + size, PIECE_BYTES):
        yield start, min(PIECE_BYTES, offset + size - start)


class Window:
    """For one thread, and one piece at a time. Its copies run beside the engine's kernels."""

    def __init__(self, pool: Tensor) -> None:
        self._pool = pool.view(-1).view(torch.uint8)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None  # type: ignore[no-untyped-call]
        self._host = (
            torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True) if pool.is_cuda else self._pool
        )
        self._bytes = self._host.numpy().data

    def read(self, offset: int, size: int) -> memoryview:
        self._copy(self._host[:size], self._pool[offset : offset + size])
        return self.landing(offset, size)

    def landing(self, offset: int, size: int) -> memoryview:
        """Where to receive a piece. `landed` then puts it in the pool, if it is not there already."""
        return self._bytes[offset : offset + size] if self._stream is None else self._bytes[:size]

    def landed(self, offset: int, size: int) -> None:
        self._copy(self._pool[offset : offset + size], self._host[:size])

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                target.copy_(source, non_blocking=True)
            self._stream.synchronize()
