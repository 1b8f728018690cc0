"""KV bytes through the Mooncake Transfer Engine, peer to peer.

Writing to one peer with Mooncake, whose calls return a status and log the reason.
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

LANES = 4  # TCP connections to a peer
_WARM_UP_S = 0.5


class _Link:
    def __init__(self, engine: Any, session: str, ours: EngineMetadata, theirs: EngineMetadata) -> None:
        self._engine = engine
        self._session = session
        self._ours = ours
        self._theirs = theirs

    def release(self) -> None:
        """Mooncake has no call that lets go of a peer."""

    def _read_scratch(self) -> Poll:
        descriptor = [self._ours.scratch_address], [self._theirs.scratch_address], [SCRATCH_BYTES]
        return self._poll(self._engine.batch_transfer_async_read(self._session, *descriptor))

    def _poll(self, handle: int) -> Poll:
        """For one descriptor: Mooncake's poll looks only at the first of a batch."""
        if not handle:
            raise self._failure()

        def poll() -> bool:
            status: int = self._engine.transfer_check_status(handle)  # frees the handle once it has ended
            if status < 0:
                raise self._failure()
            return status == 1

        return poll

    def _failure(self) -> OSError:
        return OSError(f"mooncake's transfer with {self._session} failed; its own log lines say why")


class DeviceLink(_Link):
    """A NIC or a GPU needs no help from the peer's process, so the call that spins on a batch ends soon."""

    pace = BatchLimits(batch_bytes=2**29, batch_ranges=512, batches_in_flight=1)

    def probe(self) -> Poll:
        return (lambda: True) if self._ours.path == "nvlink" else self._read_scratch()  # it is host memory

    def start(self, batch: list[ByteRange]) -> Poll:
        sources = [self._ours.pool_address + source for source, _, _ in batch]
        targets = [self._theirs.pool_address + target for _, target, _ in batch]
        if self._engine.batch_transfer_sync_write(self._session, sources, targets, [r.size for r in batch]):
            raise self._failure()
        return lambda: True


class TcpLink(_Link):
    """A stopped peer can hold a write for ever, so each descriptor goes alone, and is polled.

    No more are in flight than there are connections. One that waited in Mooncake's queue for a connection
    could be sent to the peer's next life.
    """

    def __init__(
        self, engine: Any, session: str, ours: EngineMetadata, theirs: EngineMetadata, data_address: Address
    ) -> None:
        super().__init__(engine, session, ours, theirs)
        self._data_address = data_address
        self.pace = BatchLimits(batch_bytes=2 * 2**20, batch_ranges=1, batches_in_flight=1)

    def probe(self) -> Poll:
        waits = self._connect()
        return lambda: next(waits, True)

    def start(self, batch: list[ByteRange]) -> Poll:
        ((source, target, size),) = batch
        source, target = self._ours.pool_address + source, self._theirs.pool_address + target
        return self._poll(self._engine.transfer_submit_write(self._session, source, target, size))

    def _connect(self) -> Iterator[bool]:
        # Each connection that is left from an earlier life at this port fails once, before a new one is made.
        for spare in range(LANES + 1, -1, -1):
            try:
                yield from self._read_at_once(1)
                break
            except OSError:
                if not spare:
                    raise
        # Mooncake adds a connection only when work waits for one.
        deadline = time.monotonic() + _WARM_UP_S
        while (lanes := ports.connections_to(self._data_address)) < LANES and time.monotonic() < deadline:
            yield from self._read_at_once(4 * LANES)
        self.pace = self.pace._replace(batches_in_flight=max(1, min(lanes, LANES)))

    def _read_at_once(self, count: int) -> Iterator[bool]:
        for poll in [self._read_scratch() for _ in range(count)]:
            while not poll():
                yield False


_PROTOCOLS = {"rdma": "rdma", "nvlink": "nvlink_intra", "tcp": "tcp"}
_REFUSED_PORTS = range(32_768, 61_000)
_DAY_S = "86400"


class _Details(msgspec.Struct, frozen=True):
    port: Port
    data_port: Port | None  # over TCP
    life: Annotated[bytes, msgspec.Meta(max_length=16)]


def port_needs(options: TransportOptions, route: DataPath) -> ports.PortNeeds:
    first, last = options.ports.first, options.ports.last
    if options.ports != ANY_PORT and (first < 1024 or first in _REFUSED_PORTS or last in _REFUSED_PORTS):
        raise SetupError(
            "mooncake takes only ports from 1024 to 32767 and from 61000 up; "
            f"change {ports.FLAG} {options.ports}"
        )
    wildcard = "::" if ":" in route.ip else "0.0.0.0"
    return ports.PortNeeds(
        "mooncake", options.ports, wildcard, 2 if route.path == "tcp" else 1, options.receives
    )


def _configure(options: TransportOptions, route: DataPath) -> None:
    def switch(on: bool) -> str | None:
        return "1" if on else None

    required = {
        # The protocol that `initialize` is given does not choose the transport, and these do.
        "MC_FORCE_TCP": switch(route.path == "tcp"),
        "MC_FORCE_HCA": switch(route.path == "rdma"),
        "MC_INTRANODE_NVLINK": switch(route.path == "nvlink"),
        "MC_USE_IPV6": switch(":" in route.ip),
        "MC_TCP_LANES_PER_PEER": str(LANES),
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_PROTO": None,  # the older framing says done before the bytes have landed
        # Either would point an old life's writes at the new one.
        "MC_DISABLE_METACACHE": None,
        "MC_TE_METADATA_REFRESH_INTERVAL_SECONDS": None,
    }
    if options.ports != ANY_PORT:
        required |= {"MC_MIN_RPC_PORT": str(options.ports.first), "MC_MAX_RPC_PORT": str(options.ports.last)}
    defaults = {
        "MC_LOG_LEVEL": "WARNING",
        # Once Mooncake has given up on a write, nobody learns when it lands. We keep our own deadline.
        "MC_TCP_STATUS_TIMEOUT_SEC": _DAY_S,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": _DAY_S,
        "WITH_NVIDIA_PEERMEM": str(int(Path("/sys/module/nvidia_peermem").exists())),  # or else DMA-BUF
    }
    if route.nics:
        defaults["MC_IB_PORT"] = str(route.nics[0].port)
    configure(required, defaults)


class Mooncake:
    def __init__(self, pool: Tensor, options: TransportOptions, route: DataPath, cuda: int | None) -> None:
        _configure(options, route)
        self._ip = route.ip
        self._context = driver.current_context() if pool.is_cuda else None
        self._scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._lives = defaultdict[Address, dict[bytes, int]](dict)
        self._naming = threading.Lock()
        before = ports.listening()
        self._engine = load("mooncake", cuda).TransferEngine()
        nics = ",".join(route.nic_names)
        if self._engine.initialize(route.ip, "P2PHANDSHAKE", _PROTOCOLS[route.path], nics):
            raise SetupError(
                f"mooncake cannot start over {route.path} at {nics or route.ip}; its log above says why"
            )
        for memory in (pool,) if route.path == "nvlink" else (pool, self._scratch):
            if self._engine.register_memory(memory.data_ptr(), memory.nbytes):
                raise SetupError(
                    f"mooncake cannot register {memory.nbytes} bytes on {memory.device} for {route.path}; "
                    "twostroke doctor checks the locked-memory limit and GPUDirect"
                )
        port = self._engine.get_rpc_port()
        data_port = min(ports.listening() - before - {port}, default=None)
        details = msgspec.msgpack.encode(_Details(port, data_port, secrets.token_bytes(16)))
        addresses = pool.data_ptr(), self._scratch.data_ptr()
        self.card = EngineMetadata(route.path, *addresses, pool.device.index, details, nics=route.nic_names)

    def link(self, peer: EngineMetadata, host: str) -> Session:
        if (":" in host) != (":" in self._ip):
            raise OSError(
                f"mooncake speaks one IP version at a time, but prefill is at {self._ip} and decode at {host}"
            )
        try:
            details = msgspec.msgpack.decode(peer.details, type=_Details)
        except msgspec.DecodeError as error:
            raise OSError(f"the peer is no mooncake engine: {error}") from None
        if self._context is not None:
            driver.use_context(self._context)
        session = self._session(Address(host, details.port), details.life)
        # The first transfer asks for the peer's record under a lock that all peers share. This takes none.
        if self._engine.send_probe(session):
            raise OSError(f"mooncake cannot reach {session}")
        if peer.path != "tcp":
            return DeviceLink(self._engine, session, self.card, peer)
        if details.data_port is None:
            raise OSError("the peer's mooncake has no data port")
        return TcpLink(self._engine, session, self.card, peer, Address(host, details.data_port))

    def _session(self, address: Address, life: bytes) -> str:
        """Mooncake keeps a peer's data port and keys for ever, under its address as we spell it.

        So each life at one address gets a spelling of its own, with one more zero before the port.
        """
        with self._naming:
            lives = self._lives[address]
            zeros = lives.setdefault(life, len(lives))
        host, _, port = str(address).rpartition(":")
        return f"{host}:{'0' * zeros}{port}"
