"""The cuda-ipc transport: the prefill rank maps the decode rank's KV pool, and copies GPU to GPU into it."""

import struct

import numpy as np
import torch
from torch import Tensor

from ....common.errors import SetupError
from ...protocol import Endpoint
from ..interface import ByteRange, Channel, TransportOptions, require_in_bounds
from ..threaded import ThreadedChannel
from . import driver
from .copy_kernel import ALIGNMENT_BYTES, copy_ranges

# `Endpoint.details`: the allocation's IPC handle, the pool's offset in it, and the GPU's PCI address.
_DETAILS = struct.Struct(f"<{driver.HANDLE_BYTES}sQ32p")


class CudaIpcTransport:
    """Implements `Transport` for two workers on one host.

    The receiver cannot take a mapping back, so it cannot revoke a ticket. The only fences are a message from
    the sender and the exit of the sender's process.
    """

    path = "cuda-ipc"
    ports: tuple[int, ...] = ()

    def __init__(self, pool: Tensor, options: TransportOptions) -> None:
        self.endpoint = Endpoint(pool.nbytes)
        self._pool = pool
        copy_ranges(np.zeros((1, 3), np.int64), pool.device)  # compiles the kernel before the first write
        if options.receives:
            self.accept_writes()

    def accept_writes(self) -> None:
        if self.endpoint.details:
            return
        pool = self._pool
        try:
            details = _DETAILS.pack(*driver.share(pool.data_ptr()), _gpu_of(pool))
        except OSError as error:
            raise SetupError(
                f"cuda-ipc cannot share the KV pool ({error}); if PYTORCH_CUDA_ALLOC_CONF turns on "
                "expandable_segments, turn that off, or else use the tcp backend"
            ) from None
        self.endpoint = Endpoint(pool.nbytes, details=details)

    def open(self, endpoint: Endpoint) -> Channel:
        return ThreadedChannel(_IpcWriter(self._pool, endpoint))

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """Does nothing, because the sender has mapped the whole pool."""

    def revoke(self, ticket: int) -> bool:
        return False


def _gpu_of(pool: Tensor) -> bytes:
    return driver.pci_address(pool.device.index).encode()


class _IpcWriter:
    """Copies into one peer's mapped pool on a stream of its own. It implements `BlockingWriter`."""

    def __init__(self, pool: Tensor, endpoint: Endpoint) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._stream = torch.cuda.Stream(pool.device, priority=-1)  # type: ignore[no-untyped-call]
        self._context = driver.current_context()
        self._base: int | None = None
        self._offset, self._shares_gpu = 0, False

    def connect(self) -> None:
        if self._base is None:
            if len(self._endpoint.details) != _DETAILS.size:
                raise OSError("the peer gave no CUDA IPC handle")
            handle, self._offset, gpu = _DETAILS.unpack(self._endpoint.details)
            driver.use_context(self._context)
            torch.cuda.set_stream(self._stream)  # for this thread only
            self._shares_gpu = gpu == _gpu_of(self._pool)
            try:
                self._base = driver.map_shared(handle)
            except OSError as error:
                raise OSError(f"cuda-ipc needs both workers on one host, with linked GPUs: {error}") from None

    def write(self, ticket: int, ranges: list[ByteRange]) -> bool:
        assert self._base is not None
        source_base, target_base = self._pool.data_ptr(), self._base + self._offset
        require_in_bounds(ranges, self._pool.nbytes, self._endpoint.pool_bytes)
        table = np.array(ranges, np.int64).reshape(-1, 3) + np.array([source_base, target_base, 0])
        try:
            if ranges and self._shares_gpu and not (table % ALIGNMENT_BYTES).any():
                copy_ranges(table, self._pool.device)
            else:  # between two GPUs the copy engines do the work, and need no SM
                for source, target, size in table.tolist():
                    driver.copy(target, source, size, self._stream.cuda_stream)
        finally:
            self._stream.synchronize()
        return True

    def interrupt(self) -> None:
        """Does nothing, because a copy on the device finishes within milliseconds."""

    def disconnect(self) -> None:
        """Unmaps the peer's pool. While it is mapped, it occupies GPU memory even after the peer exits."""
        if self._base is not None:
            driver.unmap_shared(self._base)
            self._base = None
