"""The decode workers that a prefill worker hears from.

How fast pages have lately moved to one peer.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..transfer.bootstrap import NoRoute
from ..transfer.control import ControlClient
from ..transfer.peer_exit import PeerExitWatch
from ..transfer.protocol import Body, Heartbeat, Hello, Identity, Refused, Room, Target, describe_mismatch
from ..transfer.rank_coordinator import RankCoordinator
from ..transfer.reshard import pool_shapes

_KEPT = 0.8  # of what earlier writes showed, at each new one


class LinkRate:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.writes = 0  # under way
        self._clock = clock
        self._busy_since = 0.0
        self._bytes = self._seconds = 0.0

    def begin(self) -> None:
        if not self.writes:
            self._busy_since = self._clock()
        self.writes += 1

    def end(self, landed_bytes: int) -> float:
        """Returns the time that this write adds to the link's busy time."""
        now = self._clock()
        seconds, self._busy_since = now - self._busy_since, now
        self.writes -= 1
        if landed_bytes:
            self._bytes = _KEPT * self._bytes + landed_bytes
            self._seconds = _KEPT * self._seconds + seconds
        return seconds

    def seconds_for(self, size_bytes: int) -> float:
        """0 until something has been measured."""
        return size_bytes * self._seconds / self._bytes if self._bytes else 0.0


log = logging.getLogger(__name__)

MAX_PEERS = 1024


@dataclass(eq=False)
class DecodePeer:
    number: int  # as the shards know it
    ranks: int
    pool_pages: int
    page_bytes: int  # in all its ranks together
    end: PeerExitWatch
    rate: LinkRate
    heard_at: float
    rooms: list[Room] = field(default_factory=list)  # as its last `Hello` listed them


class DecodePeers:
    """By boot id, so a restarted worker is a new peer and nothing of its last life is used."""

    def __init__(
        self,
        identity: Identity,
        shards: RankCoordinator,
        dialer: ControlClient,
        send: Callable[[str, Body], bool],
        clock: Callable[[], float],
        timeout_s: float,
    ) -> None:
        self.send = send
        self.known: dict[str, DecodePeer] = {}
        self._identity = identity
        self._shards = shards
        self._dialer = dialer
        self._clock = clock
        self._timeout_s = timeout_s
        self._resolving: set[str] = set()
        self._lost: list[DecodePeer] = []  # until their writes have settled

    def hear(self, boot_id: str, hello: Hello) -> bool:
        """False for a worker that is no peer, or not yet."""
        if peer := self.known.get(boot_id):
            peer.heard_at, peer.rooms = self._clock(), hello.rooms
            return True
        if boot_id in self._resolving:
            return False
        if reason := describe_mismatch(self._identity, hello.identity) or self._objection(hello):
            self._refuse(boot_id, reason)
            return False
        self._resolving.add(boot_id)
        self._dialer.resolve_targets(hello.targets, partial(self._pair, boot_id, hello.stages))
        return False

    def beat(self, has_request: Callable[[Room], bool]) -> list[str]:
        """Sends each peer a heartbeat. Drops, and returns, those that have gone or fallen silent."""
        for peer in list(self._lost):
            if not peer.rate.writes or peer.end.is_fence():
                self._lost.remove(peer)
                self._shards.drop(peer.number, ended=peer.end.all_ended)
        lost = []
        for boot_id, peer in list(self.known.items()):
            reached = self.send(boot_id, Heartbeat([room for room in peer.rooms if has_request(room)]))
            if not reached or self._clock() - peer.heard_at > self._timeout_s:
                log.warning("lost the decode worker %r", boot_id)
                self._lost.append(self.known.pop(boot_id))
                self._shards.close(peer.number)
                lost.append(boot_id)
        return lost

    def _objection(self, hello: Hello) -> str | None:
        layout, ranks, stages = self._shards.layout, len(hello.targets), hello.stages
        if ranks % stages or stages > layout.layers:
            return f"a decode worker's {ranks} ranks cannot form {stages} stages of {layout.layers} layers"
        if not layout.divides_among(ranks // stages):
            return f"a decode worker's {ranks // stages} ranks cannot divide {layout.kv_heads} KV heads"
        if len(self.known) + len(self._resolving) + len(self._lost) >= MAX_PEERS:
            return f"the prefill worker has its limit of {MAX_PEERS} peers"
        return None

    def _pair(self, boot_id: str, stages: int, targets: list[Target] | NoRoute) -> None:
        self._resolving.remove(boot_id)
        if isinstance(targets, NoRoute):
            self._refuse(boot_id, f"the prefill worker cannot dial the decode worker: {targets.reason}")
            return
        endpoints = [target.endpoint for target in targets]
        sizes = [shape.layout.page_bytes for shape in pool_shapes(self._shards.layout, len(targets), stages)]
        self.known[boot_id] = DecodePeer(
            number=self._shards.open(endpoints, stages),
            ranks=len(targets),
            pool_pages=min(each.pool_bytes // size for each, size in zip(endpoints, sizes, strict=True)),
            page_bytes=sum(sizes),
            end=PeerExitWatch([target.witness for target in targets], self._dialer, self._clock),
            rate=LinkRate(self._clock),
            heard_at=self._clock(),
        )
        log.info("paired with the decode worker %r", boot_id)
        self.send(boot_id, Heartbeat([]))  # it reserves nothing until it has heard from us

    def _refuse(self, boot_id: str, reason: str) -> None:
        log.warning("refused the decode worker %r: %r", boot_id, reason)
        self.send(boot_id, Refused(reason))
