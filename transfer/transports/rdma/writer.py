"""One peer's writes through a library, a few batches at a time. Its calls block, and its waits sleep.

The connection to a receiver's gate that lasts beside a library's own.

Neither library knows one life of a peer from the next, and Mooncake reconnects by itself. This connection
ends with the life that it was made to, so no write starts without a recent answer over it.
"""

import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol
from weakref import WeakValueDictionary

import msgspec

from ...protocol import Endpoint
from ..interface import ByteRange
from ..listener import dial, receive
from . import ports
from .base import RAIL_ADVICE, EngineMetadata, Poll, Session, TransferEngine

_SIZE = struct.Struct("<I")
_MAX_CARD_BYTES = 2**20
_FRESH_S = 1.0  # no worker can end and be back within this time


def serve_contact(sock: socket.socket, card: EngineMetadata) -> None:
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
            self.card = msgspec.msgpack.decode(receive(self._sock, size), type=EngineMetadata)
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


# A wait sleeps for a share of the time that it has lasted, so it adds little delay and is cheap in a stall.
_SLEEP_SHARE, _MIN_SLEEP_S, _MAX_SLEEP_S = 1 / 16, 5e-6, 0.02
_SLOW_S = 0.1
# A peer may be known by two names. Its channels take turns, or together they would outrun the library's pace.
_turns: WeakValueDictionary[Endpoint, threading.Lock] = WeakValueDictionary()


class Progress(Protocol):
    """A write as its writer sees it."""

    ranges: list[ByteRange]
    error: str | None  # once it is set, nothing more is started

    def advance(self) -> None: ...

    def fail(self, error: str) -> None: ...


class RdmaWriter:
    def __init__(self, library: TransferEngine, endpoint: Endpoint, timeout_s: float) -> None:
        self._library = library
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._turn = _turns.setdefault(endpoint, threading.Lock())
        self._contact: Contact | None = None
        self._link: Session | None = None
        self._probe_failed = False  # in the last attempt to connect
        self.abandoned = False  # set by another thread, to end every wait
        self.stall = ""  # what it means if the present wait does not end

    def connect(self) -> None:
        """When this fails, neither pool has been touched."""
        # A write may time out just after a probe has, and must then still report why the probe failed.
        if not self._probe_failed:
            self.stall = f"the KV port {self._endpoint.address} does not answer"
        self._probe_failed = False
        if self._contact is not None and self._contact.has_ended():
            self.disconnect()
        try:
            if self._contact is None:
                with self._turn:
                    self._meet()
            assert self._contact is not None
            self._contact.confirm()
        except BaseException:
            self.disconnect()
            raise

    def write(self, progress: Progress) -> bool:
        """Returns whether all that it started is known to have landed."""
        with self._turn:
            return self._write(progress)

    def _write(self, progress: Progress) -> bool:
        assert self._contact is not None and self._link is not None
        pace, flying = self._link.pace, deque[Poll]()
        certain = sound = True
        nics = self._describe_nics()
        self.stall = f"no KV bytes reach {self._endpoint.address}{nics}"

        def fail_uncertain(error: OSError) -> None:
            nonlocal certain
            certain = False
            progress.fail(f"{self.stall} ({error})" if nics else str(error))

        def land_oldest() -> None:
            try:
                self._wait(flying.popleft(), lambda: self.abandoned)
                progress.advance()
            except OSError as error:
                fail_uncertain(error)

        for batch in pace.batches(progress.ranges):
            if len(flying) == pace.batches_in_flight:
                land_oldest()
            try:
                if progress.error is None:
                    self._contact.confirm()
            except OSError as error:
                sound = False
                progress.fail(str(error))
            if progress.error is not None:
                break
            try:
                flying.append(self._link.start(batch))
            except OSError as error:
                fail_uncertain(error)
        while flying:
            land_oldest()
        if not (certain and sound):
            self.disconnect()
        return certain

    def disconnect(self) -> None:
        contact, link, self._contact, self._link = self._contact, self._link, None, None
        if contact is not None:
            contact.close()
        if link is not None:
            link.release()

    def _meet(self) -> None:
        self._contact = Contact(self._endpoint, self._timeout_s)
        ours, theirs, address = self._library.card, self._contact.card, self._endpoint.address
        assert address is not None
        if ours.path != theirs.path:
            raise OSError(
                f"prefill moves KV pages over {ours.path}, and decode at {address} over {theirs.path}; give "
                "both an RDMA NIC or neither, and a loopback host to both or neither, or use the tcp backend"
            )
        no_trial = f"{address} answers, but a trial transfer over {ours.path} does not work"
        blame_ports = f"{no_trial}; check that the transfer ports of both workers are open"
        # Over RDMA, only Mooncake's handshake in `link` needs a TCP port. Everything else needs the NICs.
        blame_path = no_trial + self._describe_nics() if ours.path == "rdma" else blame_ports
        deadline = time.monotonic() + self._timeout_s
        try:
            self.stall = blame_ports if theirs.ports else blame_path
            self._link = self._library.link(theirs, address.host)
            self.stall = blame_path
            self._wait(self._link.probe(), lambda: self.abandoned or time.monotonic() > deadline)
        except OSError as error:
            self._probe_failed = True
            raise OSError(f"{self.stall} ({error})") from None
        self._mark_connections()

    def _describe_nics(self) -> str:
        """The end of an error message, which names the NICs of both sides. It is empty without RDMA."""
        assert self._contact is not None
        ours, theirs = self._library.card, self._contact.card
        if ours.path != "rdma":
            return ""
        source, target = (",".join(card.nics) or "(not reported)" for card in (ours, theirs))
        return f" from prefill's NIC {source} to decode's NIC {target}; {RAIL_ADVICE}"

    def _mark_connections(self) -> None:
        assert self._contact is not None and self._endpoint.address is not None
        if self._contact.card.path == "tcp":
            ports.end_with_process(self._endpoint.address.host, self._contact.card.ports)

    def _wait(self, poll: Poll, give_up: Callable[[], bool]) -> None:
        start, slow_s = time.monotonic(), _SLOW_S
        while not poll():
            if give_up():
                raise TimeoutError("timed out")
            if time.monotonic() - start > slow_s:  # the library may have dialled again by itself
                self._mark_connections()
                slow_s *= 2
            time.sleep(min(max((time.monotonic() - start) * _SLEEP_SHARE, _MIN_SLEEP_S), _MAX_SLEEP_S))
