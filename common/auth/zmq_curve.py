"""ZMQ's CURVE mechanism, with a ZAP check that lets in only the holders of a cluster key."""

import atexit
import logging
import secrets
import threading
from dataclasses import dataclass

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from .cluster_key import Credentials, Trust

log = logging.getLogger(__name__)

# ZMQ asks one handler for all the sockets of a context, and names each socket by its domain.
_handler_lock = threading.Lock()
_handlers: dict[zmq.Context[zmq.Socket[bytes]], ThreadAuthenticator] = {}


@dataclass(frozen=True)
class _Clients:
    keys: frozenset[bytes]

    def callback(self, domain: str, key: bytes) -> bool:
        known = z85.decode(key) in self.keys
        if not known:
            log.warning("refused a connection that has no cluster key of this process")
        return known


def secure_server(sock: zmq.Socket[bytes], trust: Trust) -> None:
    """Call it before the socket is bound."""
    domain = secrets.token_hex(8)
    clients = _Clients(frozenset(guess.own.public for guess in trust.guesses()))
    _handler_of(sock.context).configure_curve_callback(domain, clients)
    sock.setsockopt(zmq.ZAP_DOMAIN, domain.encode())
    sock.setsockopt(zmq.CURVE_SERVER, 1)
    sock.setsockopt(zmq.CURVE_SECRETKEY, trust.server_pair.secret)


def secure_client(sock: zmq.Socket[bytes], credentials: Credentials) -> None:
    sock.setsockopt(zmq.CURVE_SERVERKEY, credentials.server_key)
    sock.setsockopt(zmq.CURVE_PUBLICKEY, credentials.own.public)
    sock.setsockopt(zmq.CURVE_SECRETKEY, credentials.own.secret)


def _handler_of(context: zmq.Context[zmq.Socket[bytes]]) -> ThreadAuthenticator:
    with _handler_lock:
        if context not in _handlers:
            handler = ThreadAuthenticator(context)
            handler.start()
            atexit.register(handler.stop)  # left to its finaliser, it would wait for a thread that is frozen
            _handlers[context] = handler
        return _handlers[context]
