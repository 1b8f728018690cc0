"""KV bytes through the Mooncake Transfer Engine, peer to peer."""

import secrets
import threading
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from ...common.address import ANY_PORT, Address, Port
from ...common.errors import SetupError
from . import cuda_driver, ports
from .interface import Options, Range
from .libraries import configure, load
from .link import SCRATCH_BYTES, Card, Link, Pace, Poll
from .route import Route

# Over TCP a stopped peer can hold a write for ever. Mooncake's wait for a batch spins, and its poll looks at
# a batch's first descriptor only, so there each descriptor goes alone. With no more in flight than it has
# connections, none waits in its queue, from where it could be sent to the peer's next life.
_LANES = 4
_TCP_PACE = Pace(batch_bytes=2 * 2**20, batch_ranges=1, batches_in_flight=_LANES)
# A NIC or a GPU needs no help from the peer's process, so a batch ends soon, in one way or the other.
_DEVICE_PACE = Pace(batch_bytes=2**29, batch_ranges=512, batches_in_flight=1)
_PROTOCOLS = {"rdma": "rdma", "nvlink": "nvlink_intra", "tcp": "tcp"}
_REFUSED_PORTS = range(32_768, 61_000)
_DAY_S = "86400"


class _Details(msgspec.Struct, frozen=True):
    port: Port
    life: Annotated[bytes, msgspec.Meta(max_length=16)]


def port_needs(options: Options, route: Route) -> ports.PortNeeds:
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


def _configure(options: Options, route: Route) -> None:
    def switch(on: bool) -> str | None:
        return "1" if on else None

    required = {
        # The protocol that `initialize` is given does not choose the transport, and these do.
        "MC_FORCE_TCP": switch(route.path == "tcp"),
        "MC_FORCE_HCA": switch(route.path == "rdma"),
        "MC_INTRANODE_NVLINK": switch(route.path == "nvlink"),
        "MC_USE_IPV6": switch(":" in route.ip),
        "MC_TCP_LANES_PER_PEER": str(_LANES),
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
    def __init__(self, pool: Tensor, options: Options, route: Route, cuda: int | None) -> None:
        _configure(options, route)
        self.pace = _TCP_PACE if route.path == "tcp" else _DEVICE_PACE
        self._ip = route.ip
        self._context = cuda_driver.current_context() if pool.is_cuda else None
        self._scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._lives = defaultdict[Address, dict[bytes, int]](dict)
        self._naming = threading.Lock()
        self._engine = load("mooncake", cuda).TransferEngine()
        nics = ",".join(nic.name for nic in route.nics)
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
        details = msgspec.msgpack.encode(_Details(self._engine.get_rpc_port(), secrets.token_bytes(16)))
        self.card = Card(route.path, pool.data_ptr(), self._scratch.data_ptr(), pool.device.index, details)

    def link(self, peer: Card, host: str) -> Link:
        if (":" in host) != (":" in self._ip):
            raise OSError(
                f"mooncake speaks one IP version at a time, but prefill is at {self._ip} and decode at {host}"
            )
        try:
            details = msgspec.msgpack.decode(peer.details, type=_Details)
        except msgspec.DecodeError as error:
            raise OSError(f"the peer is no mooncake engine: {error}") from None
        if self._context is not None:
            cuda_driver.use_context(self._context)
        session = self._session(Address(host, details.port), details.life)
        return _MooncakeLink(self._engine, session, self.card, peer)

    def _session(self, address: Address, life: bytes) -> str:
        """Mooncake keeps a peer's data port and keys for ever, under its address as we spell it.

        So each life at one address gets a spelling of its own, with one more zero before the port.
        """
        with self._naming:
            lives = self._lives[address]
            zeros = lives.setdefault(life, len(lives))
        host, _, port = str(address).rpartition(":")
        return f"{host}:{'0' * zeros}{port}"


class _MooncakeLink:
    def __init__(self, engine: Any, session: str, ours: Card, theirs: Card) -> None:
        self._engine = engine
        self._session = session
        self._ours = ours
        self._theirs = theirs

    def probe(self) -> Poll:
        # The first write asks for the peer's record under a lock that all peers share. This takes none.
        if self._engine.send_probe(self._session):
            raise OSError(f"mooncake cannot reach {self._session}")
        if self._ours.path == "nvlink":  # which cannot write host memory
            return lambda: True
        trial = self._ours.scratch_address, self._theirs.scratch_address, SCRATCH_BYTES
        # Each connection that is left from an earlier life at this port fails once, before a new one is made.
        attempt, spare = self._submit(*trial), _LANES + 1

        def poll() -> bool:
            nonlocal attempt, spare
            try:
                return attempt()
            except OSError:
                if not spare:
                    raise
                attempt, spare = self._submit(*trial), spare - 1
                return False

        return poll

    def start(self, batch: list[Range]) -> Poll:
        sources = [self._ours.pool_address + source for source, _, _ in batch]
        targets = [self._theirs.pool_address + target for _, target, _ in batch]
        sizes = [size for _, _, size in batch]
        if self._ours.path == "tcp":
            return self._submit(*sources, *targets, *sizes)
        if self._engine.batch_transfer_sync_write(self._session, sources, targets, sizes):
            raise self._failure()
        return lambda: True

    def release(self) -> None:
        """Mooncake has no call that lets go of a peer."""

    def _submit(self, *descriptor: int) -> Poll:
        if not (handle := self._engine.transfer_submit_write(self._session, *descriptor)):
            raise self._failure()

        def poll() -> bool:
            status: int = self._engine.transfer_check_status(handle)  # frees the handle once it has ended
            if status < 0:
                raise self._failure()
            return status == 1

        return poll

    def _failure(self) -> OSError:
        return OSError(f"mooncake failed to write to {self._session}; its own log lines say why")
