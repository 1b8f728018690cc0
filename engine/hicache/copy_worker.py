"""Carries out one rank's orders on threads of its own, so that none of them keeps the engine waiting."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from ...common.net.reactor import Post
from ..runner.torch_threads import use_threads
from .commands import READERS, WRITERS, CopyCommand, Result
from .host_pool import copy_rows
from .storage.base import StorageIo


class Stream(Protocol):
    def running(self) -> AbstractContextManager[None]:
        """The block's work on the device is done when it has been left."""


class CopyWorker:
    def __init__(
        self,
        kv: Tensor,
        host: Tensor,
        new_stream: Callable[[], Stream],
        new_shelf: Callable[[], StorageIo] | None,
        post: Post,
    ) -> None:
        self._kv = kv.view(torch.uint8)
        self._host = host
        self._post = post
        self._streams = {"offload": new_stream(), "load": new_stream()}  # the link carries both at once
        self._threads = {
            kind: ThreadPoolExecutor(count, f"tiers {kind}", use_threads, (1,))
            for kind, count in {"offload": 1, "load": 1, "read": READERS, "write": WRITERS}.items()
        }
        self._threads["remove"] = self._threads["write"]
        self._shelves: SimpleQueue[StorageIo] = SimpleQueue()
        if new_shelf:
            for _ in range(READERS + WRITERS):
                self._shelves.put(new_shelf())

    def start(self, order: CopyCommand, done: Callable[[Result], None]) -> None:
        """A copy that fails is the device's fault, and so is raised in the loop."""
        work = self._copy if order.kind in self._streams else self._use_store
        future = self._threads[order.kind].submit(work, order)
        future.add_done_callback(lambda _: self._post(lambda: done(future.result())))

    def _copy(self, order: CopyCommand) -> Result:
        with self._streams[order.kind].running():
            if order.kind == "load":
                copy_rows(self._host, order.slots, self._kv, order.pages)
            else:
                copy_rows(self._kv, order.pages, self._host, order.slots)
        return Result(len(order.pages))

    def _use_store(self, order: CopyCommand) -> Result:
        shelf = self._shelves.get()
        try:
            if order.kind == "remove":
                return shelf.remove(order.hashes)
            return (shelf.read if order.kind == "read" else shelf.write)(order.hashes, order.slots)
        except Exception as error:  # whatever a store's answer makes of its client, the engine goes on
            return Result(0, str(error) or type(error).__name__)
        finally:
            self._shelves.put(shelf)
