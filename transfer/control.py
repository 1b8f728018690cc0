"""Carries the hand-off's control messages over ZMQ. The decode worker connects to the prefill worker.

The exporter and the importer use only these small classes, so tests and the simulator can replace them.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
import zmq

from ..common.auth.allowed_peers import AllowedPeers
from ..common.auth.cluster_key import ClusterKeys
from ..common.net import zmq_sockets
from ..common.net.address import Address
from ..common.net.reactor import Reactor
from ..common.protocol.engine import encode
from .bootstrap import BootstrapClient, Route
from .protocol import Body, Envelope, decode_envelope

log = logging.getLogger(__name__)


def _read_envelopes(boot_id: str, sock: zmq.Socket[bytes]) -> Iterator[Envelope]:
    """Yields the valid messages that have arrived for this boot id, and drops the others."""
    for frames in zmq_sockets.waiting_frames(sock):
        try:
            envelope = decode_envelope(frames[-1])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            log.warning("dropped a message on the control socket: %r", str(error)[:200])
        else:
            if envelope.receiver == boot_id:
                yield envelope


class ControlServer:
    """The prefill worker's control socket. A peer's ZMQ routing id is the name in its envelopes."""

    def __init__(self, sock: zmq.Socket[bytes], boot_id: str) -> None:
        self._sock = sock
        self._boot_id = boot_id

    def listen(self, reactor: Reactor, receive: Callable[[str, Body], None]) -> None:
        def read() -> None:
            for envelope in _read_envelopes(self._boot_id, self._sock):
                receive(envelope.sender, envelope.body)

        reactor.watch(self._sock, read)

    def send(self, peer: str, body: Body) -> bool:
        """Sends a message without blocking. Returns False if the peer's connection has closed."""
        return zmq_sockets.try_send(self._sock, peer.encode(), encode(Envelope(self._boot_id, peer, body)))


class ControlConnection:
    """A decode worker's control connection to one process of one prefill worker."""

    def __init__(
        self,
        route: Route,
        boot_id: str,
        reactor: Reactor,
        cluster_keys: ClusterKeys,
        receive: Callable[[Body], None],
    ) -> None:
        self._boot_id, self._peer = boot_id, route.boot_id
        self._reactor = reactor
        self._receive = receive
        self._sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._sock.setsockopt(zmq.ROUTING_ID, boot_id.encode())
        credentials = cluster_keys.credentials_for(route.public_keys)
        with suppress(zmq.ZMQError):  # an unusable address behaves like a silent peer
            zmq_sockets.dial(self._sock, Address(route.rank_ip, route.rank_port), credentials)
        reactor.watch(self._sock, self._read)

    def send(self, body: Body) -> None:
        zmq_sockets.try_send(self._sock, encode(Envelope(self._boot_id, self._peer, body)))

    def close(self) -> None:
        self._reactor.unwatch(self._sock)
        self._sock.close()

    def _read(self) -> None:
        for envelope in list(_read_envelopes(self._boot_id, self._sock)):  # `receive` may close the socket
            if envelope.sender == self._peer:
                self._receive(envelope.body)


class ControlClient(BootstrapClient):
    """Looks peers up and connects to them. Every callback runs on the reactor's thread."""

    def __init__(
        self, boot_id: str, reactor: Reactor, cluster_keys: ClusterKeys, allowed: AllowedPeers
    ) -> None:
        super().__init__(cluster_keys, allowed, reactor.post)
        self._boot_id = boot_id
        self._reactor = reactor
        self._numbers = itertools.count(1)

    def connect(self, route: Route, receive: Callable[[Body], None]) -> ControlConnection:
        """Connects to a route from `look_up`, which has checked its addresses and its keys."""
        # A prefill worker may be known by two addresses, so each connection gets a name of its own.
        name = f"{self._boot_id}.{next(self._numbers)}"
        return ControlConnection(route, name, self._reactor, self._cluster_keys, receive)
