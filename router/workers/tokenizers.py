"""Gives the router the tokenizer and chat template that each worker has loaded.

The router downloads them from the worker, because the files at the worker's path may have changed since that
worker started. Equal tokenizers are one object, so a pool of workers costs one download.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from weakref import WeakValueDictionary

from ...common.api.text.tokenizer import Tokenizer, load_tokenizer, restore_tokenizer
from ...common.errors import SetupError
from ...common.protocol.worker_info import WorkerInfo
from .worker import Worker

log = logging.getLogger(__name__)


class WorkerTokenizers:
    """A cache of tokenizers by digest. Its methods raise `SetupError` if one cannot be loaded."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._by_digest: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._by_folder_state: WeakValueDictionary[object, Tokenizer] = WeakValueDictionary()
        self._loading = asyncio.Lock()

    async def download(self, digest: str, fetch_snapshot: Callable[[], Awaitable[bytes]]) -> Tokenizer:
        """Returns the tokenizer with this digest, and fetches it only if the router does not have it."""
        if known := self._by_digest.get(digest):
            return known
        async with self._loading:
            if known := self._by_digest.get(digest):
                return known
            restored = await asyncio.to_thread(restore_tokenizer, await fetch_snapshot(), digest)
            return self._by_digest.setdefault(digest, restored)

    async def read(self, path: str) -> Tokenizer:
        """Returns the tokenizer at a path. A folder is read again whenever a file in it has changed."""
        async with self._loading:
            state = path, await asyncio.to_thread(_state_of_files, path)
            if (tokenizer := self._by_folder_state.get(state)) is None:
                loaded = await asyncio.to_thread(load_tokenizer, path)
                digest = await asyncio.to_thread(lambda: loaded.digest)
                tokenizer = self._by_folder_state[state] = self._by_digest.setdefault(digest, loaded)
            return tokenizer

    async def read_reported_path(self, worker: Worker, info: WorkerInfo) -> Tokenizer:
        """Reads the tokenizer of a worker of an older release, which does not send it.

        If the router cannot read that path, it takes the tokenizer of a worker with the same weights.
        """
        try:
            tokenizer = await self.read(info.tokenizer_path)
        except SetupError:
            peers = [
                each for each in self._workers if each.boot and each.info.fingerprint == info.fingerprint
            ]
            if not peers:
                raise
            tokenizer = peers[0].model.tokenizer
        log.warning(
            "%s is of an older release and does not send its tokenizer, so the router cannot check that "
            "the files at %r are still those that the worker loaded",
            worker,
            info.tokenizer_path,
        )
        return tokenizer


def _state_of_files(path: str) -> frozenset[tuple[str, int, int]]:
    """Returns the name, size and change time of each file in a folder. A hub model has no folder."""
    try:
        with os.scandir(path) as files:
            return frozenset((file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files)
    except OSError:
        return frozenset()
