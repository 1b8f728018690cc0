"""The state that all parts of one simulation share: the clock, the random generator and the workers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from msgspec.msgpack import Decoder

from ...common.protocol.engine import encode
from ...transfer.protocol import Body
from .timeline import Timeline

if TYPE_CHECKING:
    from .network import Node
    from .worker import SimulatedWorker

PORT = 1  # Every listener uses this port, since each simulated host has one worker.

_decode_body = Decoder[Body](Body).decode


class World(Timeline):
    """A cluster whose network loses nothing, and delivers each message after one microsecond."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.random = Random(seed)
        self.workers_by_host: dict[str, SimulatedWorker] = {}  # the latest worker that each host started
        self.workers_by_boot_id: dict[str, SimulatedWorker] = {}  # includes workers that have been replaced

    def new_boot_id(self, host: str) -> str:
        return f"{host}#{len(self.workers_by_boot_id)}"

    def message_delay_s(self) -> float:
        """Returns the one-way latency of the next message."""
        return 1e-6

    def send_control(
        self, source: "Node", target: "Node", body: Body, receive: Callable[[Body], None]
    ) -> None:
        """Delivers a control message of the hand-off, after encoding and decoding it as a socket would."""
        body = _decode_body(encode(body))
        for delay_s in self.control_delays_s(source, target, body):
            target.later(delay_s, partial(receive, body))

    def control_delays_s(self, source: "Node", target: "Node", body: Body) -> list[float]:
        """Returns one delay for each copy of a control message that arrives."""
        return [self.message_delay_s()]


@contextmanager
def logs_silenced() -> Iterator[None]:
    """Suppresses log records up to WARNING, which would describe simulated workers as if they were real."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
