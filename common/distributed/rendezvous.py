"""Connects the ranks of an engine at start-up, and detects afterwards that one of them has died.

Rank 0 listens at `--dist-init-addr`, and the other ranks connect to it. `deploy/worker/ranks.py` calls both
sides. ZMQ's I/O thread answers the heartbeats, so a rank that is merely busy stays connected, and a frozen
process is dropped after `SILENCE_S`.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from ..auth.cluster_key import ClusterKeys
from ..errors import SetupError
from ..net import zmq_sockets
from ..net.address import Address, PortRange, local_ip_towards
from ..protocol.engine import encode
from .ranks import FLUSH_DELAY_S, Ranks

log = logging.getLogger(__name__)

JOIN_TIMEOUT_S = 600.0
SILENCE_S = 8.0
_HEARTBEAT_S = 1.0

# Called with the reason, on a background thread, when another rank is lost. It must end the process.
OnRankLost = Callable[[str], None]


class _Join(msgspec.Struct, frozen=True):
    """A rank's first message. Rank 0 replies with why it refuses, or with an empty frame once all are in."""

    rank: int
    size: int


def listen_for_ranks(host: str, ports: PortRange, cluster_keys: ClusterKeys) -> tuple[zmq.Socket[bytes], int]:
    """Binds rank 0's socket, and returns it with its port."""
    return zmq_sockets.bind_router(host, ports, "--dist-init-addr", cluster_keys, _heartbeat_options())


def _heartbeat_options() -> dict[int, int]:
    """Returns the socket options for both ends, each of which sends its own heartbeats.

    A heartbeat's TTL would not do for the other end, because any later message cancels its timer for good.
    """
    return {zmq.HEARTBEAT_IVL: int(_HEARTBEAT_S * 1000), zmq.HEARTBEAT_TIMEOUT: int(SILENCE_S * 1000)}


def await_ranks(sock: zmq.Socket[bytes], address: Address, size: int, on_lost: OnRankLost) -> Ranks:
    """Runs on rank 0, and blocks until all other ranks have joined. `sock` is from `listen_for_ranks`."""
    monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    joined: dict[int, tuple[bytes, int]] = {}  # the routing id and rank of each connection's descriptor
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    while missing := sorted(set(range(1, size)) - {rank for _, rank in joined.values()}):
        if time.monotonic() > deadline:
            raise SetupError(
                f"ranks {missing} have not joined at {address} within {JOIN_TIMEOUT_S:g} s; "
                "start every host with the same --dist-init-addr, and a --node-rank of its own"
            )
        frames = sock.recv_multipart(copy=False) if sock.poll(100) else None
        while monitor.poll(0):  # comes first, because a new connection may reuse the descriptor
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
        report_lost_rank(rank, on_lost)

    threading.Thread(target=watch, name="ranks", daemon=True).start()
    for name, rank in joined.values():
        if not zmq_sockets.try_send(sock, name, b""):
            raise SetupError(_lost_rank_message(rank))
    return Ranks(0, size, sock, dict(joined.values()), address.host, address.host)


def join_ranks(
    address: Address, rank: int, size: int, cluster_keys: ClusterKeys, on_lost: OnRankLost
) -> Ranks:
    """Runs on every other rank, and blocks until all have joined. `address.host` must be an IP address."""
    sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    sock.setsockopt(zmq.ROUTING_ID, secrets.token_hex(8).encode())
    for option, value in _heartbeat_options().items():
        sock.setsockopt(option, value)
    monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    try:
        zmq_sockets.connect(sock, address, cluster_keys, JOIN_TIMEOUT_S)
    except SetupError as error:
        raise SetupError(f"rank {rank} cannot join rank 0: {error}") from None

    def watch() -> None:
        next(_closed_connections(monitor))
        report_lost_rank(0, on_lost)

    threading.Thread(target=watch, name="ranks", daemon=True).start()
    sock.send(encode(_Join(rank, size)))
    if refusal := sock.recv():
        raise SetupError(f"rank 0 at {address} refused this host: {refusal[:500].decode(errors='replace')}")
    return Ranks(rank, size, sock, {}, local_ip_towards(address), address.host)


def _admit(payload: bytes, size: int, present: list[int]) -> int:
    """Returns the rank that a `_Join` names. Raises `SetupError` if that rank cannot join."""
    try:
        join = msgspec.msgpack.decode(payload, type=_Join)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SetupError("its first message was not a request to join") from None
    if join.size != size or not 0 < join.rank < size:
        raise SetupError(f"--tp-size times --pp-size is {size} on rank 0 and {join.size} on rank {join.rank}")
    if join.rank in present:
        raise SetupError(f"rank {join.rank} has joined already; check --nnodes and --node-rank")
    return join.rank


def _closed_connections(monitor: zmq.Socket[bytes]) -> Iterator[int]:
    while True:
        yield int(recv_monitor_message(monitor)["value"])


def report_lost_rank(rank: int, on_lost: OnRankLost) -> None:
    """Reports that a rank is lost, after a delay in which this process may fail with a better error."""
    time.sleep(3 * FLUSH_DELAY_S)
    on_lost(_lost_rank_message(rank))


def _lost_rank_message(rank: int) -> str:
    return f"rank {rank} has ended, or has been silent for {SILENCE_S:g} s"
