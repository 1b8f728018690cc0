"""Tells the clients that watch the prefix cache which pages it gains and loses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...common.page_hashes import of_first_group, page_keys
from ...common.protocol.engine import CacheNews
from .page_pool import PagePool

INTERVAL_S = 0.05  # a busy engine gathers the changes of several steps
PAGES_A_MESSAGE = 2048  # which a router takes in without a pause


@dataclass
class _Watcher:
    watch: int
    serial: int = 0


class CacheFeed:
    """`send` may call `forget`."""

    def __init__(
        self, pool: PagePool, send: Callable[[bytes, CacheNews], None], clock: Callable[[], float]
    ) -> None:
        self.watchers: dict[bytes, _Watcher] = {}
        self._pool = pool
        self._send = send
        self._clock = clock
        self._due_at = 0.0

    def take_ping(self, client: bytes, watch: int) -> None:
        """A watch that goes on gets news too, however empty, so that a missed message shows."""
        if not watch:
            self.forget(client)
        elif client in self.watchers and self.watchers[client].watch == watch:
            self._tell([client], [], [])
        else:
            self.watchers[client] = _Watcher(watch)
            self._pool.changes = self._pool.changes or {}
            self._tell([client], self._pool.cached_hashes(), [])

    def forget(self, client: bytes) -> None:
        if self.watchers.pop(client, None) and not self.watchers:
            self._pool.changes = None

    def publish(self, is_busy: bool) -> None:
        """An engine that is not busy is about to sleep, so its news does not wait."""
        changes = self._pool.changes
        if changes and not (is_busy and self._clock() < self._due_at):
            self._pool.changes, self._due_at = {}, self._clock() + INTERVAL_S
            gained = [page_hash for page_hash, is_cached in changes.items() if is_cached]
            lost = [page_hash for page_hash, is_cached in changes.items() if not is_cached]
            self._tell(list(self.watchers), gained, lost)

    def _tell(self, clients: list[bytes], gained: Sequence[bytes], lost: Sequence[bytes]) -> None:
        gained, lost = of_first_group(gained), of_first_group(lost)
        for start in range(0, max(1, len(gained), len(lost)), PAGES_A_MESSAGE):
            keys = [page_keys(hashes[start : start + PAGES_A_MESSAGE]) for hashes in (gained, lost)]
            for client in clients:
                if watcher := self.watchers.get(client):
                    self._send(client, CacheNews(watcher.watch, watcher.serial, *keys))
                    watcher.serial += 1
