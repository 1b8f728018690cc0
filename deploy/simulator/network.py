"""The hand-off's control links and bootstrap servers. A message may be late, repeated or lost."""

import itertools
from collections.abc import Callable
from functools import partial

from msgspec.msgpack import Decoder

from ...common.net.address import Address
from ...common.protocol.engine import encode
from ...transfer.bootstrap import LOOKUP_TIMEOUT_S, NoRoute, Route
from ...transfer.control import ControlClient, ControlConnection
from ...transfer.protocol import Body, Heartbeat, Hello, Target
from .timeline import Process
from .world import World

_RESEND_S = 0.25  # of a question that finds its way blocked
_REFUSED = NoRoute("connection refused", refused=True)
_decode_body = Decoder[Body](Body).decode


class Node(Process):
    """One life of a worker, as the network sees it."""

    route: Route | None = None  # these two once it has been a prefill worker
    receive: Callable[[str, Body], None]

    def __init__(self, world: World, host: str, boot_id: str) -> None:
        super().__init__(world)
        self.world = world
        self.host = host
        self.boot_id = boot_id
        self.connections: dict[str, _Connection] = {}  # that decode workers have dialled, by name

    def __str__(self) -> str:
        return self.boot_id

    def send(self, peer: str, body: Body) -> bool:
        connection = self.connections.get(peer)
        if connection is None or not connection.node.is_alive:
            return False
        _carry(self, connection.node, body, connection.hear)
        return True


def _carry(source: Node, target: Node, body: Body, receive: Callable[[Body], None]) -> None:
    world, body = source.world, _decode_body(encode(body))
    delays = [world.about(world.scenario.message_s)]
    if world.spells:
        hosts = source.host, target.host
        if world.strikes("hand-off link cut", *hosts) or world.strikes("messages dropped", *hosts):
            delays.clear()
        elif world.strikes("messages delayed", *hosts):
            delays[0] += world.outage_s()
        if delays and world.strikes("messages repeated", *hosts):
            delays.append(world.random.choice([world.about(delays[0]), world.outage_s()]))
        if not isinstance(body, Hello | Heartbeat):  # which never end, and so are not waited for
            world.disturb(max(delays, default=0))
    if world.trace:
        world.note(source, f"to {target}, after {[round(delay, 4) for delay in delays]}:", body)
    for delay_s in delays:
        target.later(delay_s, partial(receive, body))


class _Connection(ControlConnection):
    def __init__(self, name: str, node: Node, server: Node, receive: Callable[[Body], None]) -> None:
        self.node = node
        self._name = name
        self.server = server
        self._receive = receive
        server.connections[name] = self

    def send(self, body: Body) -> None:
        _carry(self.node, self.server, body, partial(self.server.receive, self._name))

    def close(self) -> None:
        del self.server.connections[self._name]

    def hear(self, body: Body) -> None:
        if self._name in self.server.connections:
            self._receive(body)


def reaches_the_living(connection: ControlConnection | None) -> bool:
    return isinstance(connection, _Connection) and connection.server.is_alive


class SimulatedDialer(ControlClient):
    def __init__(self, node: Node, at_host: Callable[[str], Node], by_boot_id: Callable[[str], Node]) -> None:
        self._node = node
        self._at_host = at_host
        self._by_boot_id = by_boot_id
        self._numbers = itertools.count(1)

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        self._ask(
            address, lambda found: done((found.route or _REFUSED) if isinstance(found, Node) else found)
        )

    def resolve_targets(self, targets: list[Target], done: Callable[[list[Target] | NoRoute], None]) -> None:
        witness = targets[0].witness

        def judge(found: Node | NoRoute) -> None:
            is_there = isinstance(found, Node) and found.boot_id == witness.boot_id
            done(targets if is_there else NoRoute("one of its ranks does not answer"))

        self._ask(witness.address, judge, LOOKUP_TIMEOUT_S / 2)

    def has_exited(self, address: Address, boot_id: str, done: Callable[[bool], None]) -> None:
        self._ask(
            address,
            lambda found: done(found.boot_id != boot_id if isinstance(found, Node) else found.refused),
        )

    def connect(self, route: Route, receive: Callable[[Body], None]) -> ControlConnection:
        name = f"{self._node.boot_id}.{next(self._numbers)}"
        return _Connection(name, self._node, self._by_boot_id(route.boot_id), receive)

    def _ask(
        self, address: Address, done: Callable[[Node | NoRoute], None], timeout_s: float = LOOKUP_TIMEOUT_S
    ) -> None:
        world, server = self._node.world, self._at_host(address.host)
        found: Node | NoRoute = server if server.is_alive else _REFUSED
        if timeout_s <= 0:
            found = NoRoute("it did not answer in time")
        elif server.is_frozen or world.strikes("hand-off link cut", self._node.host, server.host):
            self._node.later(_RESEND_S, partial(self._ask, address, done, timeout_s - _RESEND_S))
            return
        self._node.later(world.about(2 * world.scenario.message_s), partial(done, found))
