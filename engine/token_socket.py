"""The engine's end of the token socket, the ZMQ ROUTER socket that API servers and routers connect to.

Requests come in, and each client gets one message of token events for each step. `EngineLoop` owns it.
"""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import zmq

from ..common.net import zmq_sockets
from ..common.protocol.engine import Events, FromEngine, ToEngine, decode_to_engine, encode

log = logging.getLogger(__name__)

# A client that leaves more than this unread loses its requests. Up to twice as much is queued, so that the
# client can still be told.
MAX_UNREAD_BYTES = 128 * 2**20
_MAX_PART_BYTES = zmq_sockets.MAX_MESSAGE_BYTES - 1024  # encryption adds a little
_BYTES_BETWEEN_TRACKERS = 2**20


@dataclass
class _Backlog:
    """Estimates the bytes that one client has not read.

    ZMQ limits its queues by messages and not by bytes. So about one message in each MiB is tracked, and when
    ZMQ has released that one, it has released all earlier ones too.
    """

    sent_bytes: int = 0
    released_bytes: int = 0
    tracked_bytes: int = -_BYTES_BETWEEN_TRACKERS
    trackers: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)

    def unread_bytes(self) -> int:
        while self.trackers and self.trackers[0][0].done:
            self.released_bytes = self.trackers.popleft()[1]
        return self.sent_bytes - self.released_bytes


class TokenSocket:
    """Decodes and encodes the token socket's messages, and detects clients that have stopped reading."""

    def __init__(self, sock: zmq.Socket[bytes], max_unread_bytes: int = MAX_UNREAD_BYTES) -> None:
        self.sock = sock
        self._max_unread_bytes = max_unread_bytes
        self._backlogs: dict[bytes, _Backlog] = {}

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        """Yields each valid message that has arrived, with its client's routing id."""
        for client, *frames in zmq_sockets.waiting_frames(self.sock):
            try:
                message = decode_to_engine(frames[0])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.warning("dropped a message on the token socket: %r", str(error)[:200])
            else:
                yield client, message

    def send(self, client: bytes, message: FromEngine) -> bool:
        """Sends without blocking. Returns False if the client has gone, or has stopped reading."""
        backlog = self._backlogs.get(client) or self._backlogs.setdefault(client, _Backlog())
        for part in _encode_parts(message):
            if backlog.unread_bytes() > 2 * self._max_unread_bytes or not self._send(client, part, backlog):
                return False
        return backlog.unread_bytes() <= self._max_unread_bytes

    def tick(self) -> None:
        """Forgets the backlogs that have no tracked message left."""
        for client, backlog in list(self._backlogs.items()):
            backlog.unread_bytes()
            if not backlog.trackers:
                del self._backlogs[client]

    def _send(self, client: bytes, part: bytes, backlog: _Backlog) -> bool:
        total = backlog.sent_bytes + len(part)
        if total - backlog.tracked_bytes < _BYTES_BETWEEN_TRACKERS:
            sent = zmq_sockets.try_send(self.sock, client, part)
        else:
            frame = zmq.Frame(part, track=True, copy=False)
            if sent := zmq_sockets.try_send(self.sock, client, frame):  # type: ignore[arg-type]
                backlog.trackers.append((frame.tracker, total))
                backlog.tracked_bytes = total
        if sent:
            backlog.sent_bytes = total
        return sent


def _encode_parts(message: FromEngine) -> list[bytes]:
    """Encodes a message, and splits `Events` that exceed the size limit.

    One event always fits, because `MAX_PROMPT_LOGPROBS` values take at most 15 MiB.
    """
    encoded = encode(message)
    if len(encoded) <= _MAX_PART_BYTES or not isinstance(message, Events):
        return [encoded]
    half = len(message.events) // 2
    return _encode_parts(Events(message.events[:half])) + _encode_parts(Events(message.events[half:]))
