"""The hand-off's control link over ZMQ. Both sides see only these small classes, which a test can replace."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
import zmq

from ..common.auth.allowed_peers import AllowedPeers
from ..common.auth.cluster_key import Trust
from ..common.net import zmq_sockets
from ..common.net.address import Address
from ..common.net.reactor import Reactor
from ..common.protocol.engine import encode
from .bootstrap import BootstrapClient, NoRoute, Route
from .protocol import Body, Envelope, Target, decode_envelope

log = logging.getLogger(__name__)


def _addressed_to(boot_id: str, sock: zmq.Socket[bytes]) -> Iterator[Envelope]:
    for frames in zmq_sockets.waiting_frames(sock):
        try:
            envelope = decode_envelope(frames[-1])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            log.warning("dropped a message on the control socket: %r", str(error)[:200])
        else:
            if envelope.receiver == boot_id:
                yield envelope


class ControlServer:
    """Prefill's end. A peer's routing id is the name that it sends under."""

    def __init__(self, sock: zmq.Socket[bytes], boot_id: str) -> None:
        self._sock = sock
        self._boot_id = boot_id

    def listen(self, reactor: Reactor, receive: Callable[[str, Body], None]) -> None:
        def read() -> None:
            for envelope in _addressed_to(self._boot_id, self._sock):
                receive(envelope.sender, envelope.body)

        reactor.watch(self._sock, read)

    def send(self, peer: str, body: Body) -> bool:
        """False if the peer's connection has closed."""
        return zmq_sockets.try_send(self._sock, peer.encode(), encode(Envelope(self._boot_id, peer, body)))


class ControlConnection:
    """Decode's end, to one life of one prefill worker."""

    def __init__(
        self, route: Route, boot_id: str, reactor: Reactor, trust: Trust, receive: Callable[[Body], None]
    ) -> None:
        self._boot_id, self._peer = boot_id, route.boot_id
        self._reactor = reactor
        self._receive = receive
        self._sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._sock.setsockopt(zmq.ROUTING_ID, boot_id.encode())
        credentials = trust.credentials_for(route.public_keys)
        with suppress(zmq.ZMQError):  # an address that cannot be dialled is a peer that stays silent
            zmq_sockets.dial(self._sock, Address(route.rank_ip, route.rank_port), credentials)
        reactor.watch(self._sock, self._read)

    def send(self, body: Body) -> None:
        zmq_sockets.try_send(self._sock, encode(Envelope(self._boot_id, self._peer, body)))

    def close(self) -> None:
        self._reactor.unwatch(self._sock)
        self._sock.close()

    def _read(self) -> None:
        for envelope in list(_addressed_to(self._boot_id, self._sock)):  # the receiver may close the socket
            if envelope.sender == self._peer:
                self._receive(envelope.body)


class ControlClient:
    """Finds and dials peers. Every callback runs on the reactor's thread."""

    def __init__(self, boot_id: str, reactor: Reactor, trust: Trust, allowed: AllowedPeers) -> None:
        self._boot_id = boot_id
        self._reactor = reactor
        self._trust = trust
        self._client = BootstrapClient(trust, allowed)
        self._numbers = itertools.count(1)

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        self._client.look_up(address, lambda found: self._reactor.post(lambda: done(found)))

    def resolve_targets(self, targets: list[Target], done: Callable[[list[Target] | NoRoute], None]) -> None:
        self._client.resolve_targets(targets, lambda found: self._reactor.post(lambda: done(found)))

    def has_exited(self, address: Address, boot_id: str, done: Callable[[bool], None]) -> None:
        self._client.has_exited(address, boot_id, lambda ended: self._reactor.post(lambda: done(ended)))

    def connect(self, route: Route, receive: Callable[[Body], None]) -> ControlConnection:
        """Takes a route from `look_up`, which has checked its addresses and its keys."""
        # One worker may be known by two addresses, so each link has a name of its own under our boot id.
        return ControlConnection(
            route, f"{self._boot_id}.{next(self._numbers)}", self._reactor, self._trust, receive
        )
