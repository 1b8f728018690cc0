"""KV bytes through the Mooncake Transfer Engine, peer to peer."""

import secrets
import threading
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from ....common.errors import SetupError
from ....common.net.address import ANY_PORT, Address, Port
from ..cuda_ipc import driver
from ..interface import Options
from . import ports
from .base import SCRATCH_BYTES, Card, Link
from .imports import configure, load
from .mooncake_links import LANES, DeviceLink, TcpLink
from .route import Route

_PROTOCOLS = {"rdma": "rdma", "nvlink": "nvlink_intra", "tcp": "tcp"}
_REFUSED_PORTS = range(32_768, 61_000)
_DAY_S = "86400"


class _Details(msgspec.Struct, frozen=True):
    port: Port
    data_port: Port | None  # over TCP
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
    def __init__(self, pool: Tensor, options: Options, route: Route, cuda: int | None) -> None:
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
        self.card = Card(route.path, *addresses, pool.device.index, details, nics=route.nic_names)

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
