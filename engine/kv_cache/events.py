"""Publishes KV cache events: which pages have entered and left the prefix cache.

Routers subscribe through their pings, and build the index for cache-aware routing from the events. Messages
are numbered, so a router notices when it has missed one, and subscribes again under a new id.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from ...common.page_hashes import indexed_hashes, page_keys
from ...common.protocol.engine import CacheNews
from .page_pool import PagePool

INTERVAL_S = 0.05  # a busy engine sends the changes of several steps together
PAGES_PER_MESSAGE = 2048  # a router handles this many without a noticeable pause


@dataclass
class KvEventPublisher:
    """Sends a pool's changes to its subscribers. `send` may call `unsubscribe`, if a client has gone."""

    pool: PagePool
    send: Callable[[bytes, CacheNews], None]
    clock: Callable[[], float]
    # For each client, the id of its subscription and the serial numbers of its messages.
    subscribers: dict[bytes, tuple[int, Iterator[int]]] = field(default_factory=dict)
    _due_at: float = 0.0

    def on_ping(self, client: bytes, subscription: int) -> None:
        """Handles the subscription id in a client's ping, where 0 means that it wants no events.

        A new subscription gets the whole cache. An existing one gets an empty message, whose serial number
        reveals a lost one.
        """
        if not subscription:
            self.unsubscribe(client)
        elif client in self.subscribers and self.subscribers[client][0] == subscription:
            self._send_events([client], [], [])
        else:
            self.subscribers[client] = subscription, count()
            self.pool.changes = self.pool.changes or {}
            self._send_events([client], self.pool.cached_hashes(), [])

    def unsubscribe(self, client: bytes) -> None:
        if self.subscribers.pop(client, None) and not self.subscribers:
            self.pool.changes = None

    def publish(self, is_busy: bool) -> None:
        """Sends the changes if they are due. An idle engine is about to sleep, so it sends them at once."""
        changes = self.pool.changes
        if changes and not (is_busy and self.clock() < self._due_at):
            self.pool.changes, self._due_at = {}, self.clock() + INTERVAL_S
            added = [name for name, is_cached in changes.items() if is_cached]
            removed = [name for name, is_cached in changes.items() if not is_cached]
            self._send_events(list(self.subscribers), added, removed)

    def _send_events(self, clients: list[bytes], added: Sequence[bytes], removed: Sequence[bytes]) -> None:
        added, removed = indexed_hashes(added), indexed_hashes(removed)
        for start in range(0, max(1, len(added), len(removed)), PAGES_PER_MESSAGE):
            keys = [page_keys(hashes[start : start + PAGES_PER_MESSAGE]) for hashes in (added, removed)]
            for client in filter(self.subscribers.__contains__, clients):
                subscription, serials = self.subscribers[client]
                self.send(client, CacheNews(subscription, next(serials), *keys))
