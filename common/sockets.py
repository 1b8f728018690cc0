"""ZMQ sockets with the limits that every link of ours has."""

from collections.abc import Iterator

import zmq

from .address import Address, PortRange, listen

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_QUEUED_MESSAGES = 65_536
_MAX_READS_PER_TURN = 1024  # a flood on one socket must not keep a loop from its other work


def set_limits(sock: zmq.Socket[bytes]) -> None:
    sock.setsockopt(zmq.LINGER, 0)
    sock.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    sock.setsockopt(zmq.SNDHWM, MAX_QUEUED_MESSAGES)


def connect(sock: zmq.Socket[bytes], address: Address) -> None:
    """Dials an IP address. Resolve a name first, away from any loop, with `address.resolve`."""
    set_limits(sock)
    sock.setsockopt(zmq.IPV6, ":" in address.host)
    sock.connect(f"tcp://{address}")


def bind_router(host: str, ports: PortRange, flag: str) -> tuple[zmq.Socket[bytes], int]:
    """A ROUTER socket and its port. Sending to a peer that has gone raises, instead of dropping."""
    listener = listen(host, ports, flag)
    listener.setblocking(False)
    bound = Address(*listener.getsockname()[:2])
    sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    set_limits(sock)
    sock.setsockopt(zmq.ROUTER_MANDATORY, 1)
    sock.setsockopt(zmq.ROUTER_HANDOVER, 1)
    sock.setsockopt(zmq.IPV6, ":" in bound.host)
    sock.setsockopt(zmq.USE_FD, listener.detach())
    sock.bind(f"tcp://{bound}")
    return sock, bound.port


def try_send(sock: zmq.Socket[bytes], *frames: bytes) -> bool:
    """Never blocks. False means that the peer has gone, or has left a full queue unread."""
    try:
        sock.send_multipart(frames, zmq.NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


def waiting_frames(sock: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    """The messages that have already arrived."""
    for _ in range(_MAX_READS_PER_TURN):
        try:
            yield sock.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return
