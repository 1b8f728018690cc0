"""Tracks the decode workers that a prefill worker is paired with. The exporter owns one `DecodePeers`.

A decode worker introduces itself with `Hello`. If it is compatible and all its ranks answer, every rank here
opens transport channels to it. It is dropped when it disconnects, or is silent for
`--disaggregation-timeout`.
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

log = logging.getLogger(__name__)

MAX_PEERS = 1024
_DECAY = 0.8  # the weight that earlier writes keep in the bandwidth estimate, at each new write


class BandwidthEstimate:
    """A moving average of the bandwidth to one peer, over the time that it has writes in flight."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.writes = 0  # the number in flight
        self._clock = clock
        self._busy_since = 0.0
        self._bytes = self._seconds = 0.0

    def begin(self) -> None:
        """Records the start of a write."""
        if not self.writes:
            self._busy_since = self._clock()
        self.writes += 1

    def end(self, landed_bytes: int) -> float:
        """Records the end of a write, and returns the busy time that it adds."""
        now = self._clock()
        seconds, self._busy_since = now - self._busy_since, now
        self.writes -= 1
        if landed_bytes:
            self._bytes = _DECAY * self._bytes + landed_bytes
            self._seconds = _DECAY * self._seconds + seconds
        return seconds

    def seconds_for(self, size_bytes: int) -> float:
        """Estimates how long a write of this size takes. It returns 0 until a write has landed."""
        return size_bytes * self._seconds / self._bytes if self._bytes else 0.0


@dataclass(eq=False)
class DecodePeer:
    """One process of a decode worker that this worker is paired with."""

    number: int  # its number in the `RankCoordinator`
    ranks: int
    pool_pages: int
    tp_size: int
    exit_watch: PeerExitWatch
    rate: BandwidthEstimate
    heard_at: float
    rooms: list[Room] = field(default_factory=list)  # as its last `Hello` listed them


class DecodePeers:
    """The paired decode workers by boot id. A restarted worker is a new peer, and inherits nothing."""

    def __init__(
        self,
        identity: Identity,
        coordinator: RankCoordinator,
        client: ControlClient,
        send: Callable[[str, Body], bool],
        clock: Callable[[], float],
        timeout_s: float,
    ) -> None:
        self.send = send
        self.known: dict[str, DecodePeer] = {}
        self._identity = identity
        self._coordinator = coordinator
        self._client = client
        self._clock = clock
        self._timeout_s = timeout_s
        self._resolving: set[str] = set()
        self._lost: list[DecodePeer] = []  # dropped peers that may still have writes in flight

    def on_hello(self, boot_id: str, hello: Hello) -> bool:
        """Records a peer's heartbeat, or starts to pair with a new worker. Returns whether the worker is
        paired.
        """
        if peer := self.known.get(boot_id):
            peer.heard_at, peer.rooms = self._clock(), hello.rooms
            return True
        if boot_id in self._resolving:
            return False
        if reason := describe_mismatch(self._identity, hello.identity) or self._validate(hello):
            self._refuse(boot_id, reason)
            return False
        self._resolving.add(boot_id)
        self._client.resolve_targets(hello.targets, partial(self._on_resolved, boot_id, hello.stages))
        return False

    def send_heartbeats(self, has_request: Callable[[Room], bool]) -> list[str]:
        """Sends each peer a heartbeat. Drops and returns the peers that are disconnected or silent.

        A dropped peer keeps its channels until none of its writes is in flight, or its exit has fenced them.
        """
        for peer in list(self._lost):
            if not peer.rate.writes or peer.exit_watch.is_fenced():
                self._lost.remove(peer)
                self._coordinator.drop(peer.number, exited=peer.exit_watch.all_exited)
        lost = []
        for boot_id, peer in list(self.known.items()):
            is_connected = self.send(boot_id, Heartbeat([room for room in peer.rooms if has_request(room)]))
            if not is_connected or self._clock() - peer.heard_at > self._timeout_s:
                log.warning("lost the decode worker %r", boot_id)
                self._lost.append(self.known.pop(boot_id))
                self._coordinator.close(peer.number)
                lost.append(boot_id)
        return lost

    def _validate(self, hello: Hello) -> str | None:
        layout, ranks, stages = self._coordinator.layout, len(hello.targets), hello.stages
        if ranks % stages or stages > layout.layers:
            return f"a decode worker's {ranks} ranks cannot form {stages} stages of {layout.layers} layers"
        if not layout.divides_among(ranks // stages):
            return f"a decode worker's {ranks // stages} ranks cannot divide {layout.describe_heads()}"
        if len(self.known) + len(self._resolving) + len(self._lost) >= MAX_PEERS:
            return f"the prefill worker has reached its limit of {MAX_PEERS} peers"
        return None

    def _on_resolved(self, boot_id: str, stages: int, targets: list[Target] | NoRoute) -> None:
        self._resolving.remove(boot_id)
        if isinstance(targets, NoRoute):
            self._refuse(boot_id, f"the prefill worker cannot connect to the decode worker: {targets.reason}")
            return
        endpoints = [target.endpoint for target in targets]
        shapes = pool_shapes(self._coordinator.layout, len(targets), stages)
        sizes = [shape.layout.page_bytes for shape in shapes]
        self.known[boot_id] = DecodePeer(
            number=self._coordinator.open(endpoints, stages),
            ranks=len(targets),
            pool_pages=min(each.pool_bytes // size for each, size in zip(endpoints, sizes, strict=True)),
            tp_size=len(targets) // stages,
            exit_watch=PeerExitWatch([target.witness for target in targets], self._client, self._clock),
            rate=BandwidthEstimate(self._clock),
            heard_at=self._clock(),
        )
        log.info("paired with the decode worker %r", boot_id)
        self.send(boot_id, Heartbeat([]))  # the peer reserves nothing until it has a heartbeat

    def _refuse(self, boot_id: str, reason: str) -> None:
        log.warning("refused the decode worker %r: %r", boot_id, reason)
        self.send(boot_id, Refused(reason))
