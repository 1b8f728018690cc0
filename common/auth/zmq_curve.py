"""Encrypts ZMQ sockets with CURVE, and uses a ZAP handler to admit only clients that have a cluster key."""

import atexit
import logging
import secrets
import threading
from dataclasses import dataclass

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from .cluster_key import ClusterKeys, Credentials

log = logging.getLogger(__name__)

# ZMQ has one ZAP handler for each context, and identifies a socket to it by the socket's ZAP domain.
_handler_lock = threading.Lock()
_handlers: dict[zmq.Context[zmq.Socket[bytes]], ThreadAuthenticator] = {}


@dataclass(frozen=True)
class _Clients:
    """The client keys that one socket accepts. pyzmq calls `callback` for each handshake."""

    keys: frozenset[bytes]

    def callback(self, domain: str, key: bytes) -> bool:
        known = z85.decode(key) in self.keys
        if not known:
            log.warning("refused a connection that has no cluster key of this process")
        return known


def secure_server(sock: zmq.Socket[bytes], cluster_keys: ClusterKeys) -> None:
    """Makes the socket a CURVE server. Call it before the socket is bound."""
    domain = secrets.token_hex(8)
    clients = _Clients(frozenset(candidate.own.public for candidate in cluster_keys.candidate_credentials()))
    _handler_of(sock.context).configure_curve_callback(domain, clients)
    sock.setsockopt(zmq.ZAP_DOMAIN, domain.encode())
    sock.setsockopt(zmq.CURVE_SERVER, 1)
    sock.setsockopt(zmq.CURVE_SECRETKEY, cluster_keys.server_pair.secret)


def secure_client(sock: zmq.Socket[bytes], credentials: Credentials) -> None:
    """Makes the socket a CURVE client. Call it before the socket connects."""
    sock.setsockopt(zmq.CURVE_SERVERKEY, credentials.server_key)
    sock.setsockopt(zmq.CURVE_PUBLICKEY, credentials.own.public)
    sock.setsockopt(zmq.CURVE_SECRETKEY, credentials.own.secret)


def _handler_of(context: zmq.Context[zmq.Socket[bytes]]) -> ThreadAuthenticator:
    with _handler_lock:
        if context not in _handlers:
            handler = ThreadAuthenticator(context)
            handler.start()
            atexit.register(handler.stop)  # its finaliser would run too late, and wait for a frozen thread
            _handlers[context] = handler
        return _handlers[context]
