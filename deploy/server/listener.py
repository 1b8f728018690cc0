"""Binds a server's HTTP socket.

This happens before anything slow, so that a port in use is reported at once.
"""

import socket

from ...common.auth.cluster_key import KEY_VARIABLE
from ...common.config.server import ServerSettings
from ...common.errors import SetupError
from ...common.net.address import Address, is_loopback, is_wildcard, listen, resolve
from ...common.net.tls import client_context, server_context
from ..process.environment import read_cluster_keys


def bind_http(settings: ServerSettings) -> socket.socket:
    """Returns the listening socket. Beyond loopback it needs a cluster key or `--allow-unauthenticated`."""
    if not (read_cluster_keys().keys or settings.allow_unauthenticated or is_loopback(settings.host)):
        raise SetupError(
            f"--host {settings.host} is open to other machines, and whoever reaches a port can use it; "
            f"set {KEY_VARIABLE}, or add --allow-unauthenticated if the network is trusted"
        )
    server_context(settings), client_context(settings.ssl_ca_certs)  # A bad TLS file fails early.
    listener = listen(settings.host, settings.port, "--port")
    # Accepted connections inherit this. Without it, each token would wait for the ACK of the previous one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def loopback_of(host: str) -> str:
    """Returns the loopback address of the host's address family."""
    return "::1" if ":" in resolve(host) else "127.0.0.1"


def local_host(host: str) -> str:
    """Returns the address at which this machine reaches a listener that is bound to `host`."""
    return loopback_of(host) if is_wildcard(host) else host


def local_url(settings: ServerSettings, listener: socket.socket) -> str:
    return f"{settings.scheme}://{Address(local_host(settings.host), listener.getsockname()[1])}"
