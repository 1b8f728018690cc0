"""KV bytes through a NIXL agent and UCX.

It calls NIXL's bindings, as the Python wrapper around them makes an idle agent spin on a core.
"""

import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ....common.errors import SetupError
from ....common.net.address import ANY_PORT, is_wildcard, resolve
from ..cuda_ipc import driver
from ..interface import ByteRange, TransportOptions
from . import ports
from .base import SCRATCH_BYTES, BatchLimits, EngineMetadata, Poll, Session
from .data_path import DataPath, interfaces
from .imports import configure, load

_TCP_PACE = BatchLimits(batch_bytes=4 * 2**20, batch_ranges=512, batches_in_flight=3)
_DEVICE_PACE = BatchLimits(batch_bytes=2**29, batch_ranges=4096, batches_in_flight=2)
# UCX may use nothing else, or it would copy through shared memory on one host, whatever `path` says.
_UCX_TRANSPORTS = {"rdma": "ib,self", "nvlink": "cuda_ipc,tcp,self", "tcp": "tcp,self"}
_IDLE_WAKE_US = 100_000


def port_needs(options: TransportOptions, route: DataPath) -> ports.PortNeeds:
    if route.path == "rdma":
        return ports.PortNeeds("nixl", options.ports, resolve(options.host), 0, options.receives)
    _interface(options, route)
    return ports.PortNeeds("nixl", options.ports, route.ip, 1, options.receives)


def _interface(options: TransportOptions, route: DataPath) -> str:
    """UCX listens on an interface's first address of one IP version, and tells peers to dial that."""
    known = interfaces()
    if route.ip not in known or not (is_wildcard(options.host) or resolve(options.host) == route.ip):
        raise SetupError(
            f"nixl over {route.path} is dialled where it listens, so --host ({options.host}) and "
            f"--advertise-host ({route.ip}) must be one of {', '.join(known)}; or use the tcp backend"
        )
    name = known[route.ip]
    first = next(ip for ip in known if known[ip] == name and (":" in ip) == (":" in route.ip))
    if first != route.ip:
        raise SetupError(f"nixl can listen on {name} only at {first}, not {route.ip}; use that as the host")
    return name


def _configure(options: TransportOptions, route: DataPath, on_gpu: bool) -> None:
    required: dict[str, str | None] = {
        "UCX_TLS": _UCX_TRANSPORTS[route.path] + (",cuda_copy" if on_gpu else ""),
        "UCX_NET_DEVICES": ",".join(f"{nic.name}:{nic.port}" for nic in route.nics)
        or _interface(options, route),
        "UCX_TCP_AF_PRIO": "inet6" if ":" in route.ip else "inet",
        "UCX_TCP_CONN_NB": "y",  # or one unreachable peer holds the lock that all peers share
    }
    if options.ports != ANY_PORT:
        required["UCX_TCP_PORT_RANGE"] = f"{options.ports.first}-{options.ports.last}"
    configure(required, {})


@contextmanager
def _failures() -> Iterator[None]:
    """NIXL's exceptions share no base of their own."""
    try:
        yield
    except Exception as error:
        raise OSError(f"nixl failed with {error}") from None


class Nixl:
    def __init__(self, pool: Tensor, options: TransportOptions, route: DataPath, cuda: int | None) -> None:
        _configure(options, route, pool.is_cuda)
        self.module = module = load("nixl", cuda)
        self._context = driver.current_context() if pool.is_cuda else None
        self._scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._users = Counter[str]()  # a closed link may still be writing when the next is opened
        self._counting = threading.Lock()
        config = module.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _IDLE_WAKE_US
        config.syncMode = module.NIXL_THREAD_SYNC_RW
        try:
            with _failures():
                self.agent = module.nixlAgent(f"{options.name}-{secrets.token_hex(8)}", config)
                self.backends = [self.agent.createBackend("UCX", {})]
                for memory in (pool, self._scratch):
                    region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                    regions = module.nixlRegDList(self.kind(memory.device.index), [region])
                    self.agent.registerMem(regions, self.backends)
                details = self.agent.getLocalMD()
        except OSError as error:
            raise SetupError(
                f"cannot open {pool.nbytes} bytes on {pool.device} to {route.path}: {error}; its log above "
                "says why, and twostroke doctor checks the locked-memory limit and GPUDirect"
            ) from None
        addresses = pool.data_ptr(), self._scratch.data_ptr()
        self.card = EngineMetadata(route.path, *addresses, pool.device.index, details, nics=route.nic_names)

    def kind(self, gpu: int | None) -> Any:
        return self.module.DRAM_SEG if gpu is None else self.module.VRAM_SEG

    def link(self, peer: EngineMetadata, host: str) -> Session:
        if self._context is not None:
            driver.use_context(self._context)
        with self._counting, _failures():
            name = self.agent.loadRemoteMD(peer.details).decode()
            self._users[name] += 1
        return _NixlLink(self, name, peer)

    def let_go(self, name: str) -> None:
        with self._counting:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                with suppress(self.module.nixlNotFoundError):  # NIXL drops a disconnected peer by itself
                    self.agent.invalidateRemoteMD(name)


class _NixlLink:
    def __init__(self, nixl: Nixl, name: str, theirs: EngineMetadata) -> None:
        self.pace = _TCP_PACE if theirs.path == "tcp" else _DEVICE_PACE
        self._nixl = nixl
        self._name = name
        self._theirs = theirs
        self._handles: set[int] = set()

    def probe(self) -> Poll:
        ours, theirs, scratch = self._nixl.card, self._theirs, [ByteRange(0, 0, SCRATCH_BYTES)]
        return self._post(
            self._nixl.module.NIXL_READ,
            self._describe(ours.scratch_address, None, scratch, 0),
            self._describe(theirs.scratch_address, None, scratch, 1),
        )

    def start(self, batch: list[ByteRange]) -> Poll:
        ours, theirs = self._nixl.card, self._theirs
        return self._post(
            self._nixl.module.NIXL_WRITE,
            self._describe(ours.pool_address, ours.gpu, batch, 0),
            self._describe(theirs.pool_address, theirs.gpu, batch, 1),
        )

    def release(self) -> None:
        for handle in self._handles:
            with suppress(OSError), _failures():  # it refuses while UCX still holds the request
                self._nixl.agent.releaseXferReq(handle)
        self._nixl.let_go(self._name)

    def _describe(self, base: int, gpu: int | None, ranges: list[ByteRange], side: int) -> Any:
        """Side 0 is the source, and 1 the target."""
        device = gpu or 0
        rows = [(base + each[side], each[2], device) for each in ranges]
        return self._nixl.module.nixlXferDList(self._nixl.kind(gpu), rows)

    def _post(self, operation: Any, ours: Any, theirs: Any) -> Poll:
        module, agent = self._nixl.module, self._nixl.agent
        with _failures():
            handle = agent.createXferReq(operation, ours, theirs, self._name, b"", self._nixl.backends)
            self._handles.add(handle)
            agent.postXferReq(handle, b"")

        def poll() -> bool:
            with _failures():
                status = agent.getXferStatus(handle)
                if status == module.NIXL_IN_PROG:
                    return False
                self._handles.remove(handle)
                agent.releaseXferReq(handle)
            if status != module.NIXL_SUCCESS:
                raise OSError(f"nixl failed with {status}")
            return True

        return poll
