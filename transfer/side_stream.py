"""A CUDA stream for copies and checksums of KV pages, which must not queue behind the engine's steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """A high-priority CUDA stream. On the CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        # torch takes streams from a small pool for each priority, so a normal one could be the engine's.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the block on the stream, and waits for its work when the block ends. Any thread may use it."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)  # otherwise leaving the block creates a context on GPU 0
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
