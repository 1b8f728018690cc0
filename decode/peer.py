"""A decode worker's connection to one process of one prefill worker. The importer has one for each peer."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..common.net.address import Address, reachable_host
from ..transfer.bootstrap import NoRoute, Route
from ..transfer.control import ControlClient, ControlConnection
from ..transfer.peer_exit import PeerExitWatch
from ..transfer.protocol import Body, Hello, Identity, Refused, Room, Target, describe_mismatch

log = logging.getLogger(__name__)

_SILENT_AFTER_S = 1.2  # two missed heartbeats


@dataclass(frozen=True)
class LocalWorker:
    """What this decode worker tells every prefill worker in `Hello`, and how it reaches them."""

    identity: Identity
    targets: list[Target]
    stages: int
    client: ControlClient
    clock: Callable[[], float]


class PrefillPeer:
    """Looks a prefill worker up at its bootstrap server, connects to it, and detects its exit.

    It calls `on_lost` once, with the reason, if it cannot pair with the worker or the worker has exited. A
    restarted worker gets a new `PrefillPeer`.
    """

    def __init__(
        self,
        bootstrap: Address,
        local: LocalWorker,
        receive: Callable[["PrefillPeer", Body], None],
        on_lost: Callable[["PrefillPeer", str], None],
    ) -> None:
        self.bootstrap = bootstrap
        self.is_paired = False  # True once the peer has answered, and so accepts reservations
        self.heard_at = local.clock()
        self._local = local
        self._receive = receive
        self._on_lost = on_lost
        self._targets = local.targets
        self._route: Route | None = None
        self._connection: ControlConnection | None = None
        self._other_ranks: PeerExitWatch | None = None  # set once rank 0 has exited
        self._is_checking = self._closed = False
        local.client.look_up(bootstrap, self._on_route)

    @property
    def is_silent(self) -> bool:
        return self._local.clock() - self.heard_at > _SILENT_AFTER_S

    @property
    def all_ranks_exited(self) -> bool:
        return self._other_ranks is not None and self._other_ranks.all_exited

    def has_other_boot_id(self, boot_id: str | None) -> bool:
        """Whether `boot_id` is given, and differs from that of the connected process."""
        return boot_id is not None and self._route is not None and self._route.boot_id != boot_id

    def is_fenced(self) -> bool:
        """Whether all the peer's ranks exited long enough ago that none of its writes can land."""
        return self._other_ranks is not None and self._other_ranks.is_fenced()

    def send(self, body: Body) -> None:
        if self._connection is not None:
            self._connection.send(body)

    def send_hello(self, rooms: list[Room]) -> None:
        """Sends this worker's heartbeat, with the rooms that wait for the peer."""
        self.send(Hello(self._local.identity, self._targets, rooms, self._local.stages))
        if self.is_silent:
            self.check_if_exited()  # silence is no fence, but the bootstrap port can prove an exit

    def check_if_exited(self) -> None:
        """Asks the peer's bootstrap port in the background, unless such a check is running."""
        if self._route is not None and not self._is_checking:
            self._is_checking = True
            self._local.client.has_exited(self.bootstrap, self._route.boot_id, self._on_exit_checked)

    def close(self) -> None:
        self.is_paired, self._closed = False, True
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _on_route(self, found: Route | NoRoute) -> None:
        if self._closed:
            return
        if isinstance(found, NoRoute):
            self._give_up(f"cannot reach the bootstrap server at {self.bootstrap}: {found.reason}")
        elif reason := describe_mismatch(found.identity, self._local.identity):
            self._give_up(reason)
        else:
            self._connect(found)

    def _connect(self, route: Route) -> None:
        """Connects to the control socket. It replaces wildcard hosts by the address that the peer sees."""

        def as_seen(address: Address) -> Address:
            return Address(reachable_host(address.host, route.seen_host), address.port)

        self._route, self._targets = route, [target.with_addresses(as_seen) for target in self._targets]
        self._connection = self._local.client.connect(route, self._on_message)
        self.send_hello([])

    def _on_exit_checked(self, has_exited: bool) -> None:
        self._is_checking = False
        if has_exited and not self._closed:
            assert self._route is not None
            self._other_ranks = PeerExitWatch(self._route.witnesses, self._local.client, self._local.clock)
            self._give_up(f"the prefill worker at {self.bootstrap} has ended")

    def _on_message(self, body: Body) -> None:
        if not isinstance(body, Refused):
            self.is_paired, self.heard_at = True, self._local.clock()
            self._receive(self, body)
        elif not self.is_paired and not self._closed:  # a paired peer may still send a fence
            self._give_up(body.reason)

    def _give_up(self, reason: str) -> None:
        log.warning("%r", reason)
        self.close()
        self._on_lost(self, reason)
