"""A decode worker's link to one life of one prefill worker."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..common.net.address import Address, reachable_host
from ..transfer.bootstrap import NoRoute, Route
from ..transfer.control import ControlClient, ControlConnection
from ..transfer.peer_exit import PeerExitWatch
from ..transfer.protocol import Body, Hello, Identity, Refused, Room, Target, describe_mismatch

log = logging.getLogger(__name__)

_SUSPICIOUS_SILENCE_S = 1.2  # two missed heartbeats


@dataclass(frozen=True)
class LocalWorker:
    """What all links of a worker share."""

    identity: Identity
    targets: list[Target]
    stages: int
    dialer: ControlClient
    clock: Callable[[], float]


class PrefillPeer:
    """`ended` is called once, when the peer cannot be paired with or its process is known to have ended."""

    def __init__(
        self,
        bootstrap: Address,
        local: LocalWorker,
        receive: Callable[["PrefillPeer", Body], None],
        ended: Callable[["PrefillPeer", str], None],
    ) -> None:
        self.bootstrap = bootstrap
        self.up = False  # the peer has answered, so it knows us and can take reservations
        self.heard_at = local.clock()
        self._local = local
        self._receive = receive
        self._ended = ended
        self._targets = local.targets
        self._route: Route | None = None
        self._connection: ControlConnection | None = None
        self._other_ranks: PeerExitWatch | None = None  # once rank 0 has ended
        self._asking = self._closed = False
        local.dialer.look_up(bootstrap, self._found)

    @property
    def is_silent(self) -> bool:
        return self._local.clock() - self.heard_at > _SUSPICIOUS_SILENCE_S

    @property
    def all_ranks_ended(self) -> bool:
        return self._other_ranks is not None and self._other_ranks.all_ended

    def is_to_another_life(self, boot_id: str | None) -> bool:
        return boot_id is not None and self._route is not None and self._route.boot_id != boot_id

    def is_fenced(self) -> bool:
        return self._other_ranks is not None and self._other_ranks.is_fence()

    def send(self, body: Body) -> None:
        if self._connection is not None:
            self._connection.send(body)

    def beat(self, rooms: list[Room]) -> None:
        self.send(Hello(self._local.identity, self._targets, rooms, self._local.stages))
        if self.is_silent:
            self.ask_if_ended()  # silence proves nothing, but the bootstrap port can

    def ask_if_ended(self) -> None:
        if self._route is not None and not self._asking:
            self._asking = True
            self._local.dialer.has_exited(self.bootstrap, self._route.boot_id, self._learn)

    def close(self) -> None:
        self.up, self._closed = False, True
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _found(self, found: Route | NoRoute) -> None:
        if self._closed:
            return
        if isinstance(found, NoRoute):
            self._end(f"cannot reach the bootstrap server at {self.bootstrap}: {found.reason}")
        elif reason := describe_mismatch(found.identity, self._local.identity):
            self._end(reason)
        else:
            self._connect(found)

    def _connect(self, route: Route) -> None:
        def as_seen(address: Address) -> Address:
            return Address(reachable_host(address.host, route.seen_host), address.port)

        self._route, self._targets = route, [target.with_addresses(as_seen) for target in self._targets]
        self._connection = self._local.dialer.connect(route, self._hear)
        self.beat([])

    def _learn(self, has_ended: bool) -> None:
        self._asking = False
        if has_ended and not self._closed:
            assert self._route is not None
            self._other_ranks = PeerExitWatch(self._route.witnesses, self._local.dialer, self._local.clock)
            self._end(f"the prefill worker at {self.bootstrap} has ended")

    def _hear(self, body: Body) -> None:
        if not isinstance(body, Refused):
            self.up, self.heard_at = True, self._local.clock()
            self._receive(self, body)
        elif not self.up and not self._closed:  # a link that has been up may still have to bring a fence
            self._end(body.reason)

    def _end(self, reason: str) -> None:
        log.warning("%r", reason)
        self.close()
        self._ended(self, reason)
