"""A decode worker's link to one life of one prefill worker."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from ..common.address import Address, reachable_host
from ..transfer.bootstrap import NoRoute, Route
from ..transfer.control import Connection, Dialer
from ..transfer.messages import Body, Endpoint, Hello, Identity, Room, misfit

log = logging.getLogger(__name__)

_SUSPICIOUS_SILENCE_S = 1.2  # two missed heartbeats


@dataclass(frozen=True)
class Local:
    """What all links of a worker share."""

    identity: Identity
    endpoint: Endpoint
    dialer: Dialer
    clock: Callable[[], float]


class Link:
    """`ended` is called once, when the peer cannot be paired with or its process is known to have ended."""

    def __init__(
        self,
        bootstrap: Address,
        local: Local,
        receive: Callable[["Link", Body], None],
        ended: Callable[["Link", str], None],
    ) -> None:
        self.bootstrap = bootstrap
        self.up = False  # the peer has answered, so it knows us and can take reservations
        self.heard_at = local.clock()
        self.ended_at: float | None = None
        self._local = local
        self._receive = receive
        self._ended = ended
        self._endpoint = local.endpoint
        self._peer_boot_id: str | None = None
        self._connection: Connection | None = None
        self._looking_up = False
        self._look_up()

    @property
    def is_silent(self) -> bool:
        return self._local.clock() - self.heard_at > _SUSPICIOUS_SILENCE_S

    def send(self, body: Body) -> None:
        if self._connection is not None:
            self._connection.send(body)

    def beat(self, rooms: list[Room]) -> None:
        self.send(Hello(self._local.identity, self._endpoint, rooms))
        if self.is_silent:
            self._look_up()  # silence proves nothing, but the bootstrap port can

    def close(self) -> None:
        self.up, self.ended_at = False, self._local.clock()
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _look_up(self) -> None:
        if not self._looking_up:
            self._looking_up = True
            self._local.dialer.look_up(self.bootstrap, self._found)

    def _found(self, found: Route | NoRoute) -> None:
        self._looking_up = False
        if self.ended_at is not None:
            return
        if self._peer_boot_id is None:
            if isinstance(found, NoRoute):
                self._end(f"cannot reach the bootstrap server at {self.bootstrap}: {found.reason}")
            elif reason := misfit(found.identity, self._local.identity):
                self._end(reason)
            else:
                self._connect(found)
        elif found.refused if isinstance(found, NoRoute) else found.boot_id != self._peer_boot_id:
            self._end(f"the prefill worker at {self.bootstrap} has ended")

    def _connect(self, route: Route) -> None:
        if (address := self._endpoint.address) is not None:
            address = Address(reachable_host(address.host, route.seen_host), address.port)
            self._endpoint = msgspec.structs.replace(self._endpoint, address=address)
        self._peer_boot_id = route.boot_id
        self._connection = self._local.dialer.connect(route, self._hear)
        self.beat([])

    def _hear(self, body: Body) -> None:
        self.up, self.heard_at = True, self._local.clock()
        self._receive(self, body)

    def _end(self, reason: str) -> None:
        log.warning("%r", reason)
        self.close()
        self._ended(self, reason)
