"""The ranks of one worker, and the link between rank 0 and the others.

Each rank gets what rank 0 sends in the order that it was sent, whatever the topic. Everything here belongs
to the thread of the process's reactor.

Where a rank stands among the pipeline stages of its worker.
"""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import zmq

from ..errors import SetupError
from ..net import zmq_sockets
from ..net.reactor import Reactor
from ..protocol.engine import encode

log = logging.getLogger(__name__)

T = TypeVar("T")

LAST_WORDS_S = 0.1
_GATHER = b"gather"


class Ranks:
    """Without arguments, a worker of one rank. `rank_meeting.py` makes the others."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        sock: zmq.Socket[bytes] | None = None,
        names: Mapping[bytes, int] = {},  # on rank 0: the other ranks by their routing ids
        host: str = "127.0.0.1",
        first_host: str = "127.0.0.1",
    ) -> None:
        self.rank = rank
        self.size = size
        self.host = host  # the IP address at which the other ranks reach this one
        self.first_host = first_host  # rank 0's
        self._sock = sock
        self._names = names
        self._readers: dict[bytes, Callable[[bytes], None]] = {}

    def send(self, topic: bytes, message: object) -> None:
        """From rank 0 to all others, or from another to rank 0."""
        if self._sock is None:
            return
        payload = encode(message)
        for envelope in [[name] for name in self._names] or [[]]:
            if not zmq_sockets.try_send(self._sock, *envelope, topic, payload):
                other = self._names[envelope[0]] if envelope else 0
                raise SetupError(f"rank {other} has ended, or has stopped reading its link")

    def listen(self, reactor: Reactor, topic: bytes, kind: Any, receive: Callable[[Any], None]) -> None:
        decode = msgspec.msgpack.Decoder(kind).decode
        self._readers[topic] = lambda payload: receive(decode(payload))
        if self._sock is not None:
            reactor.watch(self._sock, self._read)

    def gather(self, value: T, kind: Any) -> list[T]:
        """Every rank's value, by rank, on every rank. It waits, so it is for start-up alone."""
        if self._sock is None:
            return [value]
        if self.rank:
            self.send(_GATHER, value)
            return msgspec.msgpack.decode(self._sock.recv_multipart()[-1], type=list[kind])
        values = {0: value}
        while len(values) < self.size:
            frames = self._sock.recv_multipart()
            if self._is_from_a_rank(frames):
                values[self._names[frames[0]]] = msgspec.msgpack.decode(frames[-1], type=kind)
        self.send(_GATHER, ordered := [values[rank] for rank in range(self.size)])
        return ordered

    def agree(self, values: Mapping[str, object]) -> None:
        """Raises on every rank if two of them give one name different values."""
        first, *others = self.gather({name: str(value) for name, value in values.items()}, dict[str, str])
        for rank, theirs in enumerate(others, 1):
            if found := [
                f"{name} is {value} on rank 0 and {theirs[name]} on rank {rank}"
                for name, value in first.items()
                if theirs.get(name, value) != value
            ]:
                time.sleep(LAST_WORDS_S)  # or the values might never leave this process
                raise SetupError("the ranks do not match: " + "; ".join(found))

    def _read(self) -> None:
        assert self._sock is not None
        for frames in zmq_sockets.waiting_frames(self._sock):
            if self._is_from_a_rank(frames):
                self._readers[frames[-2]](frames[-1])

    def _is_from_a_rank(self, frames: list[bytes]) -> bool:
        assert self._sock is not None
        if self.rank or frames[0] in self._names:
            return True
        log.warning("dropped a message on the ranks' socket: all %d ranks have joined", self.size)
        zmq_sockets.try_send(self._sock, frames[0], f"all {self.size} ranks have joined already".encode())
        return False


class Place(NamedTuple):
    """Stages take the layers in order, and the ranks of each divide its matrices and heads.

    A worker's ranks count from the last stage back. So rank 0, which schedules, also has the logits, and a
    step that has ended there has passed every stage.
    """

    stage: int = 0
    stages: int = 1
    rank: int = 0  # within the stage
    ranks: int = 1

    @classmethod
    def of(cls, worker_rank: int, worker_ranks: int, stages: int) -> "Place":
        ranks = worker_ranks // stages
        return cls(stages - 1 - worker_rank // ranks, stages, worker_rank % ranks, ranks)

    @property
    def worker_rank(self) -> int:
        return (self.stages - 1 - self.stage) * self.ranks + self.rank
