"""The decode workers that a prefill worker hears from, each with its channel for pages."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ..transfer.messages import Body, Endpoint, Heartbeat, Hello, Identity, Room, misfit
from ..transfer.transports.interface import Channel

log = logging.getLogger(__name__)

MAX_PEERS = 1024


@dataclass
class Peer:
    channel: Channel
    pool_bytes: int
    heard_at: float
    rooms: list[Room] = field(default_factory=list)  # as its last `Hello` listed them


class Peers:
    """By boot id, so a restarted worker is a new peer and nothing of its last life is used."""

    def __init__(
        self,
        identity: Identity,
        open_channel: Callable[[Endpoint], Channel],
        send: Callable[[str, Body], bool],
        clock: Callable[[], float],
        timeout_s: float,
    ) -> None:
        self.send = send
        self.known: dict[str, Peer] = {}
        self._identity = identity
        self._open_channel = open_channel
        self._clock = clock
        self._timeout_s = timeout_s

    def hear(self, boot_id: str, hello: Hello) -> bool:
        """False for a worker that cannot be a peer. Decode checks the fit first, and tells its clients."""
        if boot_id not in self.known:
            if reason := misfit(self._identity, hello.identity) or (
                len(self.known) >= MAX_PEERS and "too many"
            ):
                log.warning("refused the decode worker %r: %r", boot_id, reason)
                return False
            self.known[boot_id] = Peer(self._open_channel(hello.endpoint), hello.endpoint.pool_bytes, 0.0)
            log.info("paired with the decode worker %r", boot_id)
            self.send(boot_id, Heartbeat([]))  # it reserves nothing until it has heard from us
        peer = self.known[boot_id]
        peer.heard_at, peer.rooms = self._clock(), hello.rooms
        return True

    def beat(self, has_request: Callable[[Room], bool]) -> list[str]:
        """Sends each peer a heartbeat. Drops, and returns, those that have gone or fallen silent."""
        lost = []
        for boot_id, peer in list(self.known.items()):
            reached = self.send(boot_id, Heartbeat([room for room in peer.rooms if has_request(room)]))
            if not reached or self._clock() - peer.heard_at > self._timeout_s:
                log.warning("lost the decode worker %r", boot_id)
                self.known.pop(boot_id).channel.close()
                lost.append(boot_id)
        return lost
