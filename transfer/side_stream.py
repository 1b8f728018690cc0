"""A CUDA stream for work on KV pages that must not wait for the engine's steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    def __init__(self, device: torch.device) -> None:
        # torch deals streams from a small pool for each priority, so one of the usual could be the engine's.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    @contextmanager
    def running(self) -> Iterator[None]:
        """On any thread. The block's work is done when it has been left. On the CPU it adds nothing."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)  # or leaving the block would make a context on GPU 0
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
