"""The control link between rank 0 and the other ranks of an engine, and each rank's TP and PP position.

Rank 0 broadcasts its batches and its commands about KV pages on this link, and the other ranks send their
results back. Tensors go through `engine/distributed/` instead. Every rank receives rank 0's messages in the
order in which they were sent, across all topics. Only the reactor's thread may use the link.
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

FLUSH_DELAY_S = 0.1  # the time that a failing rank gives ZMQ to send its last messages
_GATHER = b"gather"


class Ranks:
    """This process's rank, and its connection to the other ranks of its engine.

    `Ranks()` is an engine of one rank, which has no connection. `rendezvous.py` builds it for an engine of
    several ranks.

    With DP attention a worker has several engines, one for each attention rank. `worker` is then a second
    link, among the ranks of all of them.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        sock: zmq.Socket[bytes] | None = None,
        ranks_by_id: Mapping[bytes, int] = {},  # on rank 0, the rank of each ZMQ routing id
        host: str = "127.0.0.1",
        rank0_host: str = "127.0.0.1",
    ) -> None:
        self.rank = rank
        self.size = size
        self.host = host  # the IP address at which the other ranks reach this one
        self.rank0_host = rank0_host  # the IP address of rank 0
        self.worker = self
        self._sock = sock
        self._ranks_by_id = ranks_by_id
        self._ids_by_rank = {rank: name for name, rank in ranks_by_id.items()}
        self._readers: dict[bytes, Callable[[bytes], None]] = {}

    def send(self, topic: bytes, message: object, to: int = 0) -> None:
        """Sends a message to rank 0. From rank 0 it goes to the rank `to`, or by default to all others."""
        if self._sock is None:
            return
        payload = encode(message)
        names = [self._ids_by_rank[to]] if to else self._ranks_by_id
        for envelope in [[name] for name in names] or [[]]:
            if not zmq_sockets.try_send(self._sock, *envelope, topic, payload):
                other = self._ranks_by_id[envelope[0]] if envelope else 0
                raise SetupError(f"rank {other} has ended, or has stopped reading its link")

    def listen(self, reactor: Reactor, topic: bytes, kind: Any, receive: Callable[[Any], None]) -> None:
        """Has the reactor decode each message of the topic as the type `kind`, and pass it to `receive`."""
        decode = msgspec.msgpack.Decoder(kind).decode
        self._readers[topic] = lambda payload: receive(decode(payload))
        if self._sock is not None:
            reactor.watch(self._sock, self._read)

    def gather(self, value: T, kind: Any) -> list[T]:
        """Returns all ranks' values in rank order, on every rank. It blocks, so use it only at start-up."""
        if self._sock is None:
            return [value]
        if self.rank:
            self.send(_GATHER, value)
            return msgspec.msgpack.decode(self._sock.recv_multipart()[-1], type=list[kind])
        values = {0: value}
        while len(values) < self.size:
            frames = self._sock.recv_multipart()
            if self._is_from_a_rank(frames):
                values[self._ranks_by_id[frames[0]]] = msgspec.msgpack.decode(frames[-1], type=kind)
        self.send(_GATHER, ordered := [values[rank] for rank in range(self.size)])
        return ordered

    def agree(self, values: Mapping[str, object]) -> None:
        """Checks that the ranks agree. Raises on every rank if one's value for a name is not rank 0's."""
        first, *others = self.gather({name: str(value) for name, value in values.items()}, dict[str, str])
        for rank, theirs in enumerate(others, 1):
            if found := [
                f"{name} is {value} on rank 0 and {theirs[name]} on rank {rank}"
                for name, value in first.items()
                if theirs.get(name, value) != value
            ]:
                time.sleep(FLUSH_DELAY_S)  # so that the other ranks get the values, and raise too
                raise SetupError("the ranks do not match: " + "; ".join(found))

    def _read(self) -> None:
        assert self._sock is not None
        for frames in zmq_sockets.waiting_frames(self._sock):
            if self._is_from_a_rank(frames):
                self._readers[frames[-2]](frames[-1])

    def _is_from_a_rank(self, frames: list[bytes]) -> bool:
        assert self._sock is not None
        if self.rank or frames[0] in self._ranks_by_id:
            return True
        log.warning("dropped a message on the ranks' socket: all %d ranks have joined", self.size)
        zmq_sockets.try_send(self._sock, frames[0], f"all {self.size} ranks have joined already".encode())
        return False


class RankPosition(NamedTuple):
    """A rank's position in the pipeline-parallel (PP) and tensor-parallel (TP) layout of its engine.

    PP stages take the layers in order, and the TP ranks of a stage shard its matrices and heads. An engine's
    ranks are numbered from the last stage backwards. So rank 0, which schedules, also has the logits, and a
    step that has ended there has passed through every stage.
    """

    stage: int = 0  # the PP rank
    stages: int = 1  # the PP size
    rank: int = 0  # the TP rank within the stage
    ranks: int = 1  # the TP size

    @classmethod
    def of(cls, worker_rank: int, worker_ranks: int, stages: int) -> "RankPosition":
        """Returns the position of `worker_rank` among the `worker_ranks` ranks of an engine."""
        ranks = worker_ranks // stages
        return cls(stages - 1 - worker_rank // ranks, stages, worker_rank % ranks, ranks)

    @property
    def worker_rank(self) -> int:
        """The rank's number within the whole engine, which is `Ranks.rank`."""
        return (self.stages - 1 - self.stage) * self.ranks + self.rank
