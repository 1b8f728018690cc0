"""Stand-ins for the hand-off's sockets: the bootstrap server, the control server and the control client."""

import itertools
from collections.abc import Callable
from functools import partial

from ...common.net.address import Address
from ...common.net.reactor import Reactor
from ...transfer.bootstrap import LOOKUP_TIMEOUT_S, NoRoute, Route
from ...transfer.control import ControlClient, ControlConnection, ControlServer
from ...transfer.protocol import Body, Target, Witness
from .timeline import Process
from .world import PORT, World

REFUSED = NoRoute("connection refused", refused=True)


class Node(Process, ControlServer):
    """One run of a worker's process, as the hand-off sees it. It implements `HandoffSockets`."""

    control_port = PORT

    def __init__(self, world: World, host: str, boot_id: str) -> None:
        super().__init__(world)
        self.world = world
        self.host = host
        self.boot_id = boot_id
        self.witness = Witness(Address(host, PORT), boot_id)  # All ranks share this liveness endpoint.
        self.bootstrap_port: int | None = None
        self.route: Route | None = None
        self.connections: dict[str, SimulatedConnection] = {}  # from decode workers, by routing id

    def __str__(self) -> str:
        return self.boot_id

    def create_control_client(self, reactor: Reactor) -> ControlClient:
        return SimulatedControlClient(self)

    def open_control_server(self) -> ControlServer:
        self.bootstrap_port = PORT
        return self

    def serve_route(self, route: Route) -> None:
        self.route = route

    def listen(self, reactor: Reactor, receive: Callable[[str, Body], None]) -> None:
        self.on_control_message = receive

    def send(self, peer: str, body: Body) -> bool:
        if connection := self.connections.get(peer):
            self.world.send_control(self, connection.client, body, connection.on_reply)
        return connection is not None


class SimulatedConnection(ControlConnection):
    """A decode worker's control connection to one run of a prefill worker."""

    def __init__(self, name: str, client: Node, server: Node, receive: Callable[[Body], None]) -> None:
        self.client = client
        self.server = server
        self._name = name
        self._receive = receive
        server.connections[name] = self

    def send(self, body: Body) -> None:
        receive = partial(self.server.on_control_message, self._name)
        self.client.world.send_control(self.client, self.server, body, receive)

    def close(self) -> None:
        del self.server.connections[self._name]

    def on_reply(self, body: Body) -> None:
        if self._name in self.server.connections:
            self._receive(body)


class SimulatedControlClient(ControlClient):
    """Answers a worker's bootstrap look-ups and liveness checks after one round trip."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._numbers = itertools.count(1)

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        def on_reply(found: Node | NoRoute) -> None:
            done((found.route or REFUSED) if isinstance(found, Node) else found)

        self._request(address, on_reply, LOOKUP_TIMEOUT_S)

    def resolve_targets(self, targets: list[Target], done: Callable[[list[Target] | NoRoute], None]) -> None:
        def on_reply(found: Node | NoRoute) -> None:
            is_there = isinstance(found, Node) and found.witness == targets[0].witness
            done(targets if is_there else NoRoute("one of its ranks does not answer"))

        self._request(targets[0].witness.address, on_reply, LOOKUP_TIMEOUT_S / 2)

    def has_exited(self, address: Address, boot_id: str, done: Callable[[bool], None]) -> None:
        def on_reply(found: Node | NoRoute) -> None:
            done(found.boot_id != boot_id if isinstance(found, Node) else found.refused)

        self._request(address, on_reply, LOOKUP_TIMEOUT_S)

    def connect(self, route: Route, receive: Callable[[Body], None]) -> ControlConnection:
        name = f"{self._node.boot_id}.{next(self._numbers)}"
        return SimulatedConnection(
            name, self._node, self._node.world.workers_by_boot_id[route.boot_id], receive
        )

    def _request(self, address: Address, done: Callable[[Node | NoRoute], None], timeout_s: float) -> None:
        """Makes one HTTP request, and gives `done` the node that answered. Here it never times out."""
        world = self._node.world
        self._node.later(2 * world.message_delay_s(), partial(done, world.workers_by_host[address.host]))
