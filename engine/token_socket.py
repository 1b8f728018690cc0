"""The engine's end of the token socket: requests in, one message of events a step and client out."""

import logging
from collections.abc import Iterator

import msgspec
import zmq

from ..common import sockets
from ..common.messages import FromEngine, ToEngine, decode_to_engine, encode

log = logging.getLogger(__name__)


class TokenSocket:
    def __init__(self, sock: zmq.Socket[bytes]) -> None:
        self.sock = sock

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        """The valid messages that have arrived, each with its client."""
        for client, *frames in sockets.waiting_frames(self.sock):
            try:
                message = decode_to_engine(frames[0])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.warning("dropped a message on the token socket: %r", str(error)[:200])
            else:
                yield client, message

    def send(self, client: bytes, message: FromEngine) -> bool:
        """False if the client has gone, or has stopped reading."""
        return sockets.try_send(self.sock, client, encode(message))
