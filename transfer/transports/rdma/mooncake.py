"""Wraps the Mooncake Transfer Engine as a `TransferEngine`, in peer-to-peer mode without a metadata server.

Mooncake's calls return only a status, and write the reason for a failure to its own log.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from ....common.errors import SetupError
from ....common.net.address import ANY_PORT, Address, Port
from ..cuda_ipc import driver
from ..interface import ByteRange, TransportOptions
from . import ports
from .base import SCRATCH_BYTES, BatchLimits, EngineMetadata, Poll, Session
from .data_path import DataPath
from .imports import configure, load

CONNECTIONS = 4  # to each peer, over TCP
_WARM_UP_S = 0.5


class _Session:
    """The part of a `Session` that all of Mooncake's data paths share. `name` is its name for the peer."""

    def __init__(self, engine: Any, name: str, local: EngineMetadata, remote: EngineMetadata) -> None:
        self._engine = engine
        self._name = name
        self._local = local
        self._remote = remote

    def release(self) -> None:
        """Does nothing, because Mooncake has no call that releases a peer."""

    def _read_scratch(self) -> Poll:
        descriptor = [self._local.scratch_address], [self._remote.scratch_address], [SCRATCH_BYTES]
        return self._poll(self._engine.batch_transfer_async_read(self._name, *descriptor))

    def _poll(self, handle: int) -> Poll:
        """Returns the `Poll` of a transfer with one descriptor. Mooncake polls only the first of a batch."""
        if not handle:
            raise self._failure()

        def poll() -> bool:
            status: int = self._engine.transfer_check_status(handle)  # frees the handle once it has ended
            if status < 0:
                raise self._failure()
            return status == 1

        return poll

    def _failure(self) -> OSError:
        return OSError(f"mooncake's transfer with {self._name} failed; its own log lines say why")


class _DeviceSession(_Session):
    """A session over RDMA or NVLink, which writes each batch with one synchronous call.

    That call spins, but it ends soon, because a NIC or a GPU needs no help from the peer's process.
    """

    batch_limits = BatchLimits(batch_bytes=2**29, batch_ranges=512, batches_in_flight=1)

    def probe(self) -> Poll:
        # The scratch buffer is in host memory, which NVLink cannot read.
        return (lambda: True) if self._local.path == "nvlink" else self._read_scratch()

    def start(self, batch: list[ByteRange]) -> Poll:
        sources = [self._local.pool_address + source for source, _, _ in batch]
        targets = [self._remote.pool_address + target for _, target, _ in batch]
        if self._engine.batch_transfer_sync_write(self._name, sources, targets, [r.size for r in batch]):
            raise self._failure()
        return lambda: True


class _TcpSession(_Session):
    """A session over Mooncake's TCP transport, which submits and polls one range at a time.

    A synchronous call could block for ever on a stopped peer. No more ranges are in flight than there are
    connections, because a range that waited in Mooncake's queue could be sent to a restarted peer.
    """

    def __init__(
        self, engine: Any, name: str, local: EngineMetadata, remote: EngineMetadata, data_address: Address
    ) -> None:
        super().__init__(engine, name, local, remote)
        self._address = data_address
        self.batch_limits = BatchLimits(batch_bytes=2 * 2**20, batch_ranges=1, batches_in_flight=1)

    def probe(self) -> Poll:
        waits = self._connect()
        return lambda: next(waits, True)

    def start(self, batch: list[ByteRange]) -> Poll:
        ((source, target, size),) = batch
        source, target = self._local.pool_address + source, self._remote.pool_address + target
        return self._poll(self._engine.transfer_submit_write(self._name, source, target, size))

    def _connect(self) -> Iterator[bool]:
        # Each pooled connection to an earlier process on this port fails once, before Mooncake replaces it.
        for retries_left in range(CONNECTIONS + 1, -1, -1):
            try:
                yield from self._read_concurrently(1)
                break
            except OSError:
                if not retries_left:
                    raise
        # Mooncake adds a connection only while work is queued, so queue reads until all of them exist.
        deadline = time.monotonic() + _WARM_UP_S
        while (count := ports.connections_to(self._address)) < CONNECTIONS and time.monotonic() < deadline:
            yield from self._read_concurrently(4 * CONNECTIONS)
        self.batch_limits = self.batch_limits._replace(batches_in_flight=max(1, min(count, CONNECTIONS)))

    def _read_concurrently(self, count: int) -> Iterator[bool]:
        for poll in [self._read_scratch() for _ in range(count)]:
            while not poll():
                yield False


_PROTOCOLS = {"rdma": "rdma", "nvlink": "nvlink_intra", "tcp": "tcp"}
_REFUSED_PORTS = range(32_768, 61_000)
_DAY_S = "86400"


class _Details(msgspec.Struct, frozen=True):
    """Mooncake's part of `EngineMetadata`."""

    port: Port
    data_port: Port | None  # None unless the data path is TCP
    life: Annotated[bytes, msgspec.Meta(max_length=16)]  # a random id of the process


def port_needs(options: TransportOptions, path: DataPath) -> ports.PortNeeds:
    """Returns the ports that Mooncake will open, or raises `SetupError` for a range that it refuses."""
    first, last = options.ports.first, options.ports.last
    if options.ports != ANY_PORT and (first < 1024 or first in _REFUSED_PORTS or last in _REFUSED_PORTS):
        raise SetupError(
            "mooncake takes only ports from 1024 to 32767 and from 61000 up; "
            f"change {ports.FLAG} {options.ports}"
        )
    wildcard = "::" if ":" in path.ip else "0.0.0.0"
    count = 2 if path.kind == "tcp" else 1  # the handshake port, and over TCP a data port
    return ports.PortNeeds("mooncake", options.ports, wildcard, count, options.receives)


def _configure(options: TransportOptions, path: DataPath) -> None:
    def switch(on: bool) -> str | None:
        return "1" if on else None

    required = {
        # These variables choose Mooncake's transport. The protocol argument of `initialize` does not.
        "MC_FORCE_TCP": switch(path.kind == "tcp"),
        "MC_FORCE_HCA": switch(path.kind == "rdma"),
        "MC_INTRANODE_NVLINK": switch(path.kind == "nvlink"),
        "MC_USE_IPV6": switch(":" in path.ip),
        "MC_TCP_LANES_PER_PEER": str(CONNECTIONS),
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_PROTO": None,  # the older framing reports success before the bytes have landed
        # Either variable would redirect writes for an exited process to its successor.
        "MC_DISABLE_METACACHE": None,
        "MC_TE_METADATA_REFRESH_INTERVAL_SECONDS": None,
    }
    if options.ports != ANY_PORT:
        required |= {"MC_MIN_RPC_PORT": str(options.ports.first), "MC_MAX_RPC_PORT": str(options.ports.last)}
    defaults = {
        "MC_LOG_LEVEL": "WARNING",
        # If Mooncake timed a write out, nobody would learn when it lands. `RdmaChannel` has the time-out.
        "MC_TCP_STATUS_TIMEOUT_SEC": _DAY_S,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": _DAY_S,
        "WITH_NVIDIA_PEERMEM": str(int(Path("/sys/module/nvidia_peermem").exists())),  # 0 means DMA-BUF
    }
    if path.nics:
        defaults["MC_IB_PORT"] = str(path.nics[0].port)
    configure(required, defaults)


class Mooncake:
    """One rank's Mooncake engine, with the KV pool and a scratch buffer registered."""

    def __init__(self, pool: Tensor, options: TransportOptions, path: DataPath, cuda: int | None) -> None:
        _configure(options, path)
        self._ip = path.ip
        self._context = driver.current_context() if pool.is_cuda else None
        self._scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._zeros_by_process = defaultdict[Address, dict[bytes, int]](dict)
        self._naming_lock = threading.Lock()
        before = ports.listening_ports()
        self._engine = load("mooncake", cuda).TransferEngine()
        nics = ",".join(path.nic_names)
        if self._engine.initialize(path.ip, "P2PHANDSHAKE", _PROTOCOLS[path.kind], nics):
            raise SetupError(f"mooncake cannot start over {path.kind} at {nics or path.ip}; its log says why")
        for memory in (pool,) if path.kind == "nvlink" else (pool, self._scratch):
            if self._engine.register_memory(memory.data_ptr(), memory.nbytes):
                raise SetupError(
                    f"mooncake cannot register {memory.nbytes} bytes on {memory.device} for {path.kind}; "
                    "twostroke doctor checks the locked-memory limit and GPUDirect"
                )
        port = self._engine.get_rpc_port()
        data_port = min(ports.listening_ports() - before - {port}, default=None)
        details = msgspec.msgpack.encode(_Details(port, data_port, secrets.token_bytes(16)))
        addresses = pool.data_ptr(), self._scratch.data_ptr()
        self.metadata = EngineMetadata(path.kind, *addresses, pool.device.index, details, nics=path.nic_names)

    def open_session(self, peer: EngineMetadata, host: str) -> Session:
        if (":" in host) != (":" in self._ip):
            raise OSError(
                f"mooncake uses one IP version at a time, but prefill is at {self._ip} and decode at {host}"
            )
        try:
            details = msgspec.msgpack.decode(peer.details, type=_Details)
        except msgspec.DecodeError as error:
            raise OSError(f"the peer's metadata is not that of a mooncake engine: {error}") from None
        if self._context is not None:
            driver.use_context(self._context)
        session = self._session_name(Address(host, details.port), details.life)
        # A first transfer fetches the peer's metadata under a lock that all peers share. A probe takes none.
        if self._engine.send_probe(session):
            raise OSError(f"mooncake cannot reach {session}")
        if peer.path != "tcp":
            return _DeviceSession(self._engine, session, self.metadata, peer)
        if details.data_port is None:
            raise OSError("the peer's mooncake has no data port")
        return _TcpSession(self._engine, session, self.metadata, peer, Address(host, details.data_port))

    def _session_name(self, address: Address, process_id: bytes) -> str:
        """Returns the name by which Mooncake knows one process of a peer.

        Mooncake caches a peer's data port and keys for ever, under the address string that it is given. So
        each new process at an address gets one more zero before the port: `host:9000`, then `host:09000`.
        """
        with self._naming_lock:
            known = self._zeros_by_process[address]
            zeros = known.setdefault(process_id, len(known))
        host, _, port = str(address).rpartition(":")
        return f"{host}:{'0' * zeros}{port}"
