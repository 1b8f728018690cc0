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
    # With a draft head, pages that differ only in their next token share a key. See `with_next_token`.
    shares_keys: bool = False
    # For each client, the id of its subscription and the serial numbers of its messages.
    subscribers: dict[bytes, tuple[int, Iterator[int]]] = field(default_factory=dict)
    _due_at: float = 0.0
    _pages_by_key: dict[bytes, set[bytes]] = field(default_factory=dict)  # only if `shares_keys` is set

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
            self.pool.changes, self._pages_by_key = None, {}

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
        if self.shares_keys:
            added, removed = self._one_for_each_key(added, removed)
        for start in range(0, max(1, len(added), len(removed)), PAGES_PER_MESSAGE):
            keys = [page_keys(hashes[start : start + PAGES_PER_MESSAGE]) for hashes in (added, removed)]
            for client in filter(self.subscribers.__contains__, clients):
                subscription, serials = self.subscribers[client]
                self.send(client, CacheNews(subscription, next(serials), *keys))

    def _one_for_each_key(
        self, added: Sequence[bytes], removed: Sequence[bytes]
    ) -> tuple[list[bytes], list[bytes]]:
        """Keeps one added page of each key, and only the removals that leave no page with their key."""
        pages, new, gone = self._pages_by_key, {}, []
        for page_hash in added:
            pages.setdefault(key := page_keys([page_hash]), set()).add(page_hash)
            new[key] = page_hash
        for page_hash in removed:
            if (sharers := pages.get(key := page_keys([page_hash]))) is not None:
                sharers.discard(page_hash)
                if not sharers:
                    del pages[key]
                    gone.append(page_hash)
        return list(new.values()), gone
