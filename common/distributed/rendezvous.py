"""How a worker's ranks find each other, and how each learns that another has gone.

ZMQ's own thread answers the heartbeats, so a rank that is busy stays, and one that is frozen does not.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from ..auth.cluster_key import Trust
from ..errors import SetupError
from ..net import zmq_sockets
from ..net.address import Address
from ..protocol.engine import encode
from .ranks import LAST_WORDS_S, Ranks

log = logging.getLogger(__name__)

JOIN_TIMEOUT_S = 600.0
SILENCE_S = 8.0
_HEARTBEAT_S = 1.0

Lost = Callable[[str], None]  # is told why, on another thread, and must end the process


class _Join(msgspec.Struct, frozen=True):
    """Rank 0 answers with a refusal's reason, or with an empty frame once all have joined."""

    rank: int
    size: int


def await_ranks(sock: zmq.Socket[bytes], address: Address, size: int, lost: Lost) -> Ranks:
    """For rank 0, on the socket that it has bound at `address`."""
    monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    joined: dict[int, tuple[bytes, int]] = {}  # routing id and rank, by the connection's descriptor
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    while missing := sorted(set(range(1, size)) - {rank for _, rank in joined.values()}):
        if time.monotonic() > deadline:
            raise SetupError(
                f"ranks {missing} have not joined at {address} within {JOIN_TIMEOUT_S:g} s; "
                "start every host with the same --dist-init-addr, and a --node-rank of its own"
            )
        frames = sock.recv_multipart(copy=False) if sock.poll(100) else None
        while monitor.poll(0):  # first, as the next connection may get the same descriptor
            joined.pop(next(_closed_connections(monitor)), None)
        if frames is None:
            continue
        try:
            rank = _admit(frames[-1].bytes, size, [rank for _, rank in joined.values()])
            joined[int(frames[-1].get(zmq.SRCFD))] = frames[0].bytes, rank
        except SetupError as error:
            log.warning("refused a rank: %s", error)
            zmq_sockets.try_send(sock, frames[0].bytes, str(error).encode())

    def watch() -> None:
        _, rank = joined[next(fd for fd in _closed_connections(monitor) if fd in joined)]
        give_up(rank, lost)

    threading.Thread(target=watch, name="ranks", daemon=True).start()
    for name, rank in joined.values():
        if not zmq_sockets.try_send(sock, name, b""):
            raise SetupError(_why(rank))
    return Ranks(0, size, sock, dict(joined.values()), address.host, address.host)


def join_ranks(address: Address, rank: int, size: int, trust: Trust, lost: Lost) -> Ranks:
    """For every other rank. `address` has an IP address."""
    sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    sock.setsockopt(zmq.ROUTING_ID, secrets.token_hex(8).encode())
    sock.setsockopt(zmq.HEARTBEAT_IVL, int(_HEARTBEAT_S * 1000))
    for option in (zmq.HEARTBEAT_TIMEOUT, zmq.HEARTBEAT_TTL):  # at this end, and at the other
        sock.setsockopt(option, int(SILENCE_S * 1000))
    monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    try:
        zmq_sockets.connect(sock, address, trust, JOIN_TIMEOUT_S)
    except SetupError as error:
        raise SetupError(f"rank {rank} cannot join rank 0: {error}") from None

    def watch() -> None:
        next(_closed_connections(monitor))
        give_up(0, lost)

    threading.Thread(target=watch, name="ranks", daemon=True).start()
    sock.send(encode(_Join(rank, size)))
    if refusal := sock.recv():
        raise SetupError(f"rank 0 at {address} refused this host: {refusal[:500].decode(errors='replace')}")
    return Ranks(rank, size, sock, {}, _own_host_towards(address), address.host)


def _admit(payload: bytes, size: int, present: list[int]) -> int:
    try:
        join = msgspec.msgpack.decode(payload, type=_Join)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SetupError("its first message was not a rank's") from None
    if join.size != size or not 0 < join.rank < size:
        raise SetupError(f"--tp-size times --pp-size is {size} on rank 0 and {join.size} on rank {join.rank}")
    if join.rank in present:
        raise SetupError(f"rank {join.rank} has joined already; check --nnodes and --node-rank")
    return join.rank


def _closed_connections(monitor: zmq.Socket[bytes]) -> Iterator[int]:
    while True:
        yield int(recv_monitor_message(monitor)["value"])


def give_up(rank: int, lost: Lost) -> None:
    time.sleep(3 * LAST_WORDS_S)  # this process may be about to give a better reason
    lost(_why(rank))


def _why(rank: int) -> str:
    return f"rank {rank} has ended, or has been silent for {SILENCE_S:g} s"


def _own_host_towards(address: Address) -> str:
    """Connecting a datagram socket sends nothing, and picks the route."""
    with socket.socket(
        socket.AF_INET6 if ":" in address.host else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((address.host, address.port))
        return str(probe.getsockname()[0])
