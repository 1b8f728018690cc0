"""Runs one rank's copy commands on background threads, so that the engine never waits for a copy."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from ...common.net.reactor import Post
from ..runner.torch_threads import use_threads
from .commands import NUM_READERS, NUM_WRITERS, CopyCommand, CopyResult, OnCopied
from .host_pool import copy_rows
from .storage.base import StorageIo


class Stream(Protocol):
    """A CUDA stream beside the model's, or its stand-in on the CPU."""

    def running(self) -> AbstractContextManager[None]:
        """Runs a block's device work on the stream, and waits for that work when the block is left."""


class CopyWorker:
    """Moves pages between the KV pool `kv`, the host pool `host`, and storage if `new_storage_io` is set."""

    def __init__(
        self,
        kv: Tensor,
        host: Tensor,
        new_stream: Callable[[], Stream],
        new_storage_io: Callable[[], StorageIo] | None,
        post: Post,
    ) -> None:
        self._kv = kv.view(torch.uint8)
        self._host = host
        self._post = post
        self._streams = {"offload": new_stream(), "load": new_stream()}  # PCIe carries both ways at once
        sizes = {"offload": 1, "load": 1, "read": NUM_READERS, "write": NUM_WRITERS}
        self._threads = {kind: ThreadPoolExecutor(n, kind, use_threads, (1,)) for kind, n in sizes.items()}
        self._threads["remove"] = self._threads["write"]
        self._idle_ios: SimpleQueue[StorageIo] = SimpleQueue()  # one for each storage thread
        if new_storage_io:
            for _ in range(NUM_READERS + NUM_WRITERS):
                self._idle_ios.put(new_storage_io())

    def start(self, command: CopyCommand, on_copied: OnCopied) -> None:
        """Starts the command on a background thread. The event loop calls `on_copied` when it has ended.

        A storage failure is reported in the result. A failed device copy raises in the event loop.
        """
        work = self._copy if command.kind in self._streams else self._use_storage
        future = self._threads[command.kind].submit(work, command)
        future.add_done_callback(lambda _: self._post(lambda: on_copied(future.result())))

    def _copy(self, command: CopyCommand) -> CopyResult:
        with self._streams[command.kind].running():
            if command.kind == "load":
                copy_rows(self._host, command.slots, self._kv, command.pages)
            else:
                copy_rows(self._kv, command.pages, self._host, command.slots)
        return CopyResult(len(command.pages))

    def _use_storage(self, command: CopyCommand) -> CopyResult:
        io = self._idle_ios.get()
        try:
            if command.kind == "remove":
                return io.remove(command.hashes)
            return (io.read if command.kind == "read" else io.write)(command.hashes, command.slots)
        except Exception as error:  # A bad reply can make a client raise anything, and the engine must go on.
            return CopyResult(0, str(error) or type(error).__name__)
        finally:
            self._idle_ios.put(io)
