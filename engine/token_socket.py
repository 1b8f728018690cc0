"""The engine's end of the token socket: requests in, one message of events a step and client out."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import zmq

from ..common.net import zmq_sockets
from ..common.protocol.engine import Events, FromEngine, ToEngine, decode_to_engine, encode

log = logging.getLogger(__name__)

# A client that leaves more than this unread loses its requests. Up to twice as much, it is still told so.
MAX_UNREAD_BYTES = 128 * 2**20
_MAX_PART_BYTES = zmq_sockets.MAX_MESSAGE_BYTES - 1024  # encryption adds a little
_BYTES_BETWEEN_MARKS = 2**20


@dataclass
class _Backlog:
    """ZMQ counts messages, not bytes. It says when it has let go of a marked one, and so of all before it."""

    sent_bytes: int = 0
    gone_bytes: int = 0
    marked_bytes: int = -_BYTES_BETWEEN_MARKS
    marks: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)

    def unread_bytes(self) -> int:
        while self.marks and self.marks[0][0].done:
            self.gone_bytes = self.marks.popleft()[1]
        return self.sent_bytes - self.gone_bytes


class TokenSocket:
    def __init__(self, sock: zmq.Socket[bytes], max_unread_bytes: int = MAX_UNREAD_BYTES) -> None:
        self.sock = sock
        self._max_unread_bytes = max_unread_bytes
        self._backlogs: dict[bytes, _Backlog] = {}

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        """The valid messages that have arrived, each with its client."""
        for client, *frames in zmq_sockets.waiting_frames(self.sock):
            try:
                message = decode_to_engine(frames[0])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.warning("dropped a message on the token socket: %r", str(error)[:200])
            else:
                yield client, message

    def send(self, client: bytes, message: FromEngine) -> bool:
        """False if the client has gone, or has stopped reading."""
        backlog = self._backlogs.get(client) or self._backlogs.setdefault(client, _Backlog())
        for part in _parts(message):
            if backlog.unread_bytes() > 2 * self._max_unread_bytes or not self._send(client, part, backlog):
                return False
        return backlog.unread_bytes() <= self._max_unread_bytes

    def tick(self) -> None:
        """Forgets the clients that have read what was marked, or have gone."""
        for client, backlog in list(self._backlogs.items()):
            backlog.unread_bytes()
            if not backlog.marks:
                del self._backlogs[client]

    def _send(self, client: bytes, part: bytes, backlog: _Backlog) -> bool:
        total = backlog.sent_bytes + len(part)
        if total - backlog.marked_bytes < _BYTES_BETWEEN_MARKS:
            sent = zmq_sockets.try_send(self.sock, client, part)
        else:
            frame = zmq.Frame(part, track=True, copy=False)
            if sent := zmq_sockets.try_send(self.sock, client, frame):  # type: ignore[arg-type]
                backlog.marks.append((frame.tracker, total))
                backlog.marked_bytes = total
        if sent:
            backlog.sent_bytes = total
        return sent


def _parts(message: FromEngine) -> list[bytes]:
    """One event always fits, because `MAX_PROMPT_LOGPROBS` values take 15 MiB at most."""
    encoded = encode(message)
    if len(encoded) <= _MAX_PART_BYTES or not isinstance(message, Events):
        return [encoded]
    half = len(message.events) // 2
    return _parts(Events(message.events[:half])) + _parts(Events(message.events[half:]))
