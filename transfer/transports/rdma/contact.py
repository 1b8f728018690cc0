"""The connection to a receiver's gate that lasts beside a library's own.

Neither library knows one life of a peer from the next, and Mooncake reconnects by itself. This connection
ends with the life that it was made to, so no write starts without a recent answer over it.
"""

import select
import socket
import struct
import time

import msgspec

from ...protocol import Endpoint
from ..listener import dial, receive
from .base import Card

_SIZE = struct.Struct("<I")
_MAX_CARD_BYTES = 2**20
_FRESH_S = 1.0  # no worker can end and be back within this time


def serve_contact(sock: socket.socket, card: Card) -> None:
    encoded = msgspec.msgpack.encode(card)
    sock.sendall(_SIZE.pack(len(encoded)) + encoded)
    sock.settimeout(None)
    while ping := sock.recv(1):
        sock.sendall(ping)


class Contact:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._address = endpoint.address
        self._asked_at = time.monotonic()
        self._sock = dial(endpoint, timeout_s)
        self._ended = select.poll()
        self._ended.register(self._sock, select.POLLIN)
        try:
            (size,) = _SIZE.unpack(receive(self._sock, _SIZE.size))
            if size > _MAX_CARD_BYTES:
                raise OSError(f"{size} bytes are beyond the limit of {_MAX_CARD_BYTES}")
            self.card = msgspec.msgpack.decode(receive(self._sock, size), type=Card)
        except (OSError, msgspec.DecodeError) as error:
            self.close()
            raise OSError(f"the KV port {self._address} did not describe its pool: {error}") from None

    def has_ended(self) -> bool:
        return bool(self._ended.poll(0))

    def confirm(self) -> None:
        """Raises unless the same life of the peer was there a moment ago."""
        if (now := time.monotonic()) - self._asked_at < _FRESH_S:
            return
        try:
            self._sock.sendall(b"?")
            receive(self._sock, 1)
        except OSError as error:
            raise OSError(f"the KV port {self._address} does not answer: {error}") from None
        self._asked_at = now

    def close(self) -> None:
        self._sock.close()
