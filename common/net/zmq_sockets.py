"""Binds, connects, reads and writes ZMQ sockets, with common size limits and CURVE authentication.

The token socket, the hand-off's control link and the link between ranks all use these functions.
"""

import secrets
import time
from collections.abc import Iterator

import zmq
from zmq.utils.monitor import recv_monitor_message

from ..auth.cluster_key import KEY_VARIABLE, ClusterKeys, Credentials
from ..auth.zmq_curve import secure_client, secure_server
from ..errors import SetupError
from .address import Address, PortRange, listen

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_QUEUED_MESSAGES = 65_536
_MAX_READS_PER_TURN = 1024  # a flood on one socket must not keep a loop from its other work
_HANDSHAKE_ROUNDS = 2  # a handshake with the right key can fail too, if the server is restarting


def set_limits(sock: zmq.Socket[bytes]) -> None:
    sock.setsockopt(zmq.LINGER, 0)
    sock.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    sock.setsockopt(zmq.SNDHWM, MAX_QUEUED_MESSAGES)


def dial(sock: zmq.Socket[bytes], address: Address, credentials: Credentials | None) -> None:
    """Connects without blocking. The host must be an IP address, so `resolve` a name first, off the loop."""
    set_limits(sock)
    if credentials is not None:
        secure_client(sock, credentials)
    sock.setsockopt(zmq.IPV6, ":" in address.host)
    sock.connect(f"tcp://{address}")


def connect(sock: zmq.Socket[bytes], address: Address, cluster_keys: ClusterKeys, timeout_s: float) -> None:
    """Connects to a `bind_router` socket whose public key is unknown, by trying each of our cluster keys.

    It blocks until a handshake succeeds, or raises `SetupError`. The host must be an IP address.
    """
    deadline = time.monotonic() + timeout_s
    candidates: list[Credentials | None] = [*cluster_keys.candidate_credentials()] or [None]
    for credentials in candidates * _HANDSHAKE_ROUNDS:
        accepted = _try_handshake(sock.context, address, credentials, deadline - time.monotonic())
        if accepted is None:
            raise SetupError(f"nothing has answered at {address} for {timeout_s:g} s")
        if accepted:
            dial(sock, address, credentials)
            return
    raise SetupError(
        f"{address} does not share this process's cluster key; give both the same {KEY_VARIABLE}"
    )


def _try_handshake(
    context: zmq.Context[zmq.Socket[bytes]],
    address: Address,
    credentials: Credentials | None,
    timeout_s: float,
) -> bool | None:
    """Returns whether the server accepts these credentials, or None if no server answered in time."""
    probe = context.socket(zmq.DEALER)
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with probe, probe.get_monitor_socket(events, f"inproc://probe-{secrets.token_hex(8)}") as monitor:
        try:
            dial(probe, address, credentials)
            if not monitor.poll(max(0, int(timeout_s * 1000))):
                return None
            return recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        finally:
            probe.disable_monitor()


def bind_router(
    host: str, ports: PortRange, flag: str, cluster_keys: ClusterKeys, options: dict[int, int] | None = None
) -> tuple[zmq.Socket[bytes], int]:
    """Binds a ROUTER socket with any further `options`, and returns it with its port.

    Sending to a peer that has gone raises.
    """
    listener = listen(host, ports, flag)
    listener.setblocking(False)
    bound = Address(*listener.getsockname()[:2])
    sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    set_limits(sock)
    if cluster_keys.keys:
        secure_server(sock, cluster_keys)
    for option, value in (options or {}).items():
        sock.setsockopt(option, value)
    sock.setsockopt(zmq.ROUTER_MANDATORY, 1)
    sock.setsockopt(zmq.ROUTER_HANDOVER, 1)
    sock.setsockopt(zmq.IPV6, ":" in bound.host)
    sock.setsockopt(zmq.USE_FD, listener.detach())
    sock.bind(f"tcp://{bound}")
    return sock, bound.port


def try_send(sock: zmq.Socket[bytes], *frames: bytes) -> bool:
    """Sends without blocking. Returns False if the peer has gone, or if its queue is full."""
    try:
        sock.send_multipart(frames, zmq.NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


def waiting_frames(sock: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    """Yields the frames of each message that has already arrived, up to `_MAX_READS_PER_TURN` of them."""
    for _ in range(_MAX_READS_PER_TURN):
        try:
            yield sock.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return
