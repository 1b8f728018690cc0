"""Writes to one peer through Mooncake or NIXL, a few batches at a time. `RdmaChannel` calls it on its thread.

Neither library notices that a peer has restarted, and Mooncake reconnects by itself, so a stale write could
land in a new process's pool. The writer therefore also holds a `LivenessConnection` to the peer's
`KvListener`. That connection ends with the peer's process, and no batch starts without a recent answer on it.
"""

import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

import msgspec

from ...protocol import Endpoint
from ..interface import ByteRange, WriteCallback, WriteResult
from ..listener import connect_to_listener, receive_exactly
from . import ports
from .base import RAIL_ADVICE, EngineMetadata, Poll, Session, TransferEngine

_SIZE = struct.Struct("<I")
_MAX_METADATA_BYTES = 2**20
_LIVENESS_VALID_S = 1.0  # no worker can exit and restart within this time


def serve_liveness(sock: socket.socket, metadata: EngineMetadata) -> None:
    """Serves a `LivenessConnection` on the receiver: sends the metadata, and then echoes pings."""
    encoded = msgspec.msgpack.encode(metadata)
    sock.sendall(_SIZE.pack(len(encoded)) + encoded)
    sock.settimeout(None)
    while ping := sock.recv(1):
        sock.sendall(ping)


class LivenessConnection:
    """A sender's TCP connection to a receiver, which fetches its metadata and then pings it."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._address = endpoint.address
        self._asked_at = time.monotonic()
        self._sock = connect_to_listener(endpoint, timeout_s)
        self._poller = select.poll()
        self._poller.register(self._sock, select.POLLIN)
        try:
            (size,) = _SIZE.unpack(receive_exactly(self._sock, _SIZE.size))
            if size > _MAX_METADATA_BYTES:
                raise OSError(f"{size} bytes exceed the limit of {_MAX_METADATA_BYTES}")
            self.metadata = msgspec.msgpack.decode(receive_exactly(self._sock, size), type=EngineMetadata)
        except (OSError, msgspec.DecodeError) as error:
            self.close()
            raise OSError(f"the KV port {self._address} did not describe its pool: {error}") from None

    def is_closed(self) -> bool:
        return bool(self._poller.poll(0))

    def confirm(self) -> None:
        """Raises `OSError` unless the peer's process has answered within `_LIVENESS_VALID_S`."""
        if (now := time.monotonic()) - self._asked_at < _LIVENESS_VALID_S:
            return
        try:
            self._sock.sendall(b"?")
            receive_exactly(self._sock, 1)
        except OSError as error:
            raise OSError(f"the KV port {self._address} does not answer: {error}") from None
        self._asked_at = now

    def close(self) -> None:
        self._sock.close()


# A poll loop sleeps for a share of the time that it has waited. That adds little latency to a fast transfer,
# and uses little CPU in a stall.
_SLEEP_SHARE, _MIN_SLEEP_S, _MAX_SLEEP_S = 1 / 16, 5e-6, 0.02
_SLOW_S = 0.1
# A peer with two host names has two channels. They share a lock, or together they would exceed `BatchLimits`.
_peer_locks: WeakValueDictionary[Endpoint, threading.Lock] = WeakValueDictionary()


class PendingWrite:
    """One write and its callback. It reports at most one unsettled failure, and then one settled result."""

    def __init__(self, ranges: list[ByteRange], report: WriteCallback) -> None:
        self.ranges = ranges
        self.error: str | None = None
        self.progress_at = time.monotonic()
        self._report = report
        self._settled = False
        self._reporting = threading.RLock()

    def record_progress(self) -> None:
        self.progress_at = time.monotonic()

    def fail(self, error: str) -> None:
        """Reports a failure while bytes may still land. The writer then starts no more batches."""
        with self._reporting:
            if self.error is None and not self._settled:
                self.error = error
                self._report(WriteResult(error, settled=False))

    def settle(self, error: str | None = None) -> None:
        """Reports the final result, which keeps the error of an earlier failure."""
        with self._reporting:
            if not self._settled:
                self._settled, self.error = True, self.error or error
                self._report(WriteResult(self.error))


class RdmaWriter:
    """Connects to one peer and writes batches to it. Its calls block."""

    def __init__(self, engine: TransferEngine, endpoint: Endpoint, timeout_s: float) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._peer_lock = _peer_locks.setdefault(endpoint, threading.Lock())
        self._liveness: LivenessConnection | None = None
        self._session: Session | None = None
        self._probe_failed = False  # in the last attempt to connect
        self.peer_exited = False  # another thread sets it, to end every wait
        self.stall_reason = ""  # the error to report if the current wait times out

    def connect(self) -> None:
        """Connects and probes if necessary, and checks that the peer is alive. It touches neither pool."""
        # A write may time out just after a probe has, and must then still report why the probe failed.
        if not self._probe_failed:
            self.stall_reason = f"the KV port {self._endpoint.address} does not answer"
        self._probe_failed = False
        if self._liveness is not None and self._liveness.is_closed():
            self.disconnect()
        try:
            if self._liveness is None:
                with self._peer_lock:
                    self._open_session()
            assert self._liveness is not None
            self._liveness.confirm()
        except BaseException:
            self.disconnect()
            raise

    def write(self, write: PendingWrite) -> bool:
        """Runs a write. Returns True if every batch that it started has landed, so the write can settle."""
        with self._peer_lock:
            return self._write(write)

    def _write(self, write: PendingWrite) -> bool:
        assert self._liveness is not None and self._session is not None
        batch_limits, in_flight = self._session.batch_limits, deque[Poll]()
        can_settle = is_peer_alive = True
        nics = self._describe_nics()
        self.stall_reason = f"no KV bytes reach {self._endpoint.address}{nics}"

        def fail_unsettled(error: OSError) -> None:
            nonlocal can_settle
            can_settle = False
            write.fail(f"{self.stall_reason} ({error})" if nics else str(error))

        def wait_for_oldest() -> None:
            try:
                self._wait(in_flight.popleft(), lambda: self.peer_exited)
                write.record_progress()
            except OSError as error:
                fail_unsettled(error)

        for batch in batch_limits.batches(write.ranges):
            if len(in_flight) == batch_limits.batches_in_flight:
                wait_for_oldest()
            try:
                if write.error is None:
                    self._liveness.confirm()
            except OSError as error:
                is_peer_alive = False
                write.fail(str(error))
            if write.error is not None:
                break
            try:
                in_flight.append(self._session.start(batch))
            except OSError as error:
                fail_unsettled(error)
        while in_flight:
            wait_for_oldest()
        if not (can_settle and is_peer_alive):
            self.disconnect()
        return can_settle

    def disconnect(self) -> None:
        liveness, session, self._liveness, self._session = self._liveness, self._session, None, None
        if liveness is not None:
            liveness.close()
        if session is not None:
            session.release()

    def _open_session(self) -> None:
        self._liveness = LivenessConnection(self._endpoint, self._timeout_s)
        local, remote, address = self._engine.metadata, self._liveness.metadata, self._endpoint.address
        assert address is not None
        if local.path != remote.path:
            raise OSError(
                f"prefill moves KV pages over {local.path}, and decode at {address} over {remote.path}; give "
                "both an RDMA NIC or neither, and a loopback host to both or neither, or use the tcp backend"
            )
        no_probe = f"{address} answers, but a test transfer over {local.path} does not work"
        ports_reason = f"{no_probe}; check that the transfer ports of both workers are open"
        # Over RDMA, only Mooncake's handshake in `open_session` needs a TCP port. The rest needs the NICs.
        path_reason = no_probe + self._describe_nics() if local.path == "rdma" else ports_reason
        deadline = time.monotonic() + self._timeout_s
        try:
            self.stall_reason = ports_reason if remote.ports else path_reason
            self._session = self._engine.open_session(remote, address.host)
            self.stall_reason = path_reason
            self._wait(self._session.probe(), lambda: self.peer_exited or time.monotonic() > deadline)
        except OSError as error:
            self._probe_failed = True
            raise OSError(f"{self.stall_reason} ({error})") from None
        self._drop_unsent_on_exit()

    def _describe_nics(self) -> str:
        """Returns the end of an error message, which names both workers' NICs. It is empty without RDMA."""
        assert self._liveness is not None
        local, remote = self._engine.metadata, self._liveness.metadata
        if local.path != "rdma":
            return ""
        source, target = (",".join(metadata.nics) or "(not reported)" for metadata in (local, remote))
        return f" from prefill's NIC {source} to decode's NIC {target}; {RAIL_ADVICE}"

    def _drop_unsent_on_exit(self) -> None:
        assert self._liveness is not None and self._endpoint.address is not None
        if self._liveness.metadata.path == "tcp":
            ports.drop_unsent_on_exit(self._endpoint.address.host, self._liveness.metadata.ports)

    def _wait(self, poll: Poll, give_up: Callable[[], bool]) -> None:
        start, slow_s = time.monotonic(), _SLOW_S
        while not poll():
            if give_up():
                raise TimeoutError("timed out while waiting for the transfer to finish")
            if time.monotonic() - start > slow_s:  # the library may have reconnected by itself
                self._drop_unsent_on_exit()
                slow_s *= 2
            time.sleep(min(max((time.monotonic() - start) * _SLEEP_SHARE, _MIN_SLEEP_S), _MAX_SLEEP_S))
