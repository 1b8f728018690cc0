"""Wraps a NIXL agent with the UCX backend as a `TransferEngine`.

It calls NIXL's bindings directly, because NIXL's Python wrapper makes an idle agent spin on a core.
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

_TCP_LIMITS = BatchLimits(batch_bytes=4 * 2**20, batch_ranges=512, batches_in_flight=3)
_DEVICE_LIMITS = BatchLimits(batch_bytes=2**29, batch_ranges=4096, batches_in_flight=2)
# UCX is limited to these transports. Otherwise it would use shared memory within a host, whatever the path.
_UCX_TRANSPORTS = {"rdma": "ib,self", "nvlink": "cuda_ipc,tcp,self", "tcp": "tcp,self"}
_IDLE_WAKE_US = 100_000


def port_needs(options: TransportOptions, path: DataPath) -> ports.PortNeeds:
    """Returns the ports that NIXL will open, or raises `SetupError` for a host that it cannot use."""
    if path.kind == "rdma":
        return ports.PortNeeds("nixl", options.ports, resolve(options.host), 0, options.receives)
    _interface(options, path)
    return ports.PortNeeds("nixl", options.ports, path.ip, 1, options.receives)


def _interface(options: TransportOptions, path: DataPath) -> str:
    """Returns the network interface for UCX, or raises `SetupError` if the flags name another address.

    UCX listens on an interface's first address of one IP version, and tells peers to connect to that address.
    """
    known = interfaces()
    if path.ip not in known or not (is_wildcard(options.host) or resolve(options.host) == path.ip):
        raise SetupError(
            f"nixl advertises the address that it listens on, so --host ({options.host}) and "
            f"--advertise-host ({path.ip}) must be one of {', '.join(known)}; or use the tcp backend"
        )
    name = known[path.ip]
    first = next(ip for ip in known if known[ip] == name and (":" in ip) == (":" in path.ip))
    if first != path.ip:
        raise SetupError(f"nixl can listen on {name} only at {first}, not {path.ip}; use that as the host")
    return name


def _configure(options: TransportOptions, path: DataPath, on_gpu: bool) -> None:
    required: dict[str, str | None] = {
        "UCX_TLS": _UCX_TRANSPORTS[path.kind] + (",cuda_copy" if on_gpu else ""),
        "UCX_NET_DEVICES": ",".join(f"{nic.name}:{nic.port}" for nic in path.nics)
        or _interface(options, path),
        "UCX_TCP_AF_PRIO": "inet6" if ":" in path.ip else "inet",
        "UCX_TCP_CONN_NB": "y",  # otherwise an unreachable peer holds a lock that all peers share
    }
    if options.ports != ANY_PORT:
        required["UCX_TCP_PORT_RANGE"] = f"{options.ports.first}-{options.ports.last}"
    configure(required, {})


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turns NIXL's exceptions, which have no common base class, into `OSError`."""
    try:
        yield
    except Exception as error:
        raise OSError(f"nixl failed with {error}") from None


class Nixl:
    """One rank's NIXL agent, with the KV pool and a scratch buffer registered."""

    def __init__(self, pool: Tensor, options: TransportOptions, path: DataPath, cuda: int | None) -> None:
        _configure(options, path, pool.is_cuda)
        self.module = module = load("nixl", cuda)
        self._context = driver.current_context() if pool.is_cuda else None
        self._scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._num_sessions = Counter[str]()  # a closed session may still be writing when the next opens
        self._sessions_lock = threading.Lock()
        config = module.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _IDLE_WAKE_US
        config.syncMode = module.NIXL_THREAD_SYNC_RW
        try:
            with _as_os_errors():
                self.agent = module.nixlAgent(f"{options.name}-{secrets.token_hex(8)}", config)
                self.backends = [self.agent.createBackend("UCX", {})]
                for memory in (pool, self._scratch):
                    region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                    regions = module.nixlRegDList(self.memory_type(memory.device.index), [region])
                    self.agent.registerMem(regions, self.backends)
                details = self.agent.getLocalMD()
        except OSError as error:
            raise SetupError(
                f"nixl cannot register {pool.nbytes} bytes on {pool.device} for {path.kind}: {error}; "
                "its log above says why, and twostroke doctor checks the locked-memory limit and GPUDirect"
            ) from None
        addresses = pool.data_ptr(), self._scratch.data_ptr()
        self.metadata = EngineMetadata(path.kind, *addresses, pool.device.index, details, nics=path.nic_names)

    def memory_type(self, gpu: int | None) -> Any:
        return self.module.DRAM_SEG if gpu is None else self.module.VRAM_SEG

    def open_session(self, peer: EngineMetadata, host: str) -> Session:
        if self._context is not None:
            driver.use_context(self._context)
        with self._sessions_lock, _as_os_errors():
            name = self.agent.loadRemoteMD(peer.details).decode()
            self._num_sessions[name] += 1
        return _NixlSession(self, name, peer)

    def release_peer(self, name: str) -> None:
        """Drops the peer's metadata when its last session ends."""
        with self._sessions_lock:
            self._num_sessions[name] -= 1
            if not self._num_sessions[name]:
                del self._num_sessions[name]
                with suppress(self.module.nixlNotFoundError):  # NIXL drops a disconnected peer by itself
                    self.agent.invalidateRemoteMD(name)


class _NixlSession:
    """A `Session` with one remote agent."""

    def __init__(self, nixl: Nixl, name: str, remote: EngineMetadata) -> None:
        self.batch_limits = _TCP_LIMITS if remote.path == "tcp" else _DEVICE_LIMITS
        self._nixl = nixl
        self._name = name
        self._remote = remote
        self._handles: set[int] = set()

    def probe(self) -> Poll:
        local, remote, scratch = self._nixl.metadata, self._remote, [ByteRange(0, 0, SCRATCH_BYTES)]
        ours = self._descriptors(local.scratch_address, None, scratch, 0)
        theirs = self._descriptors(remote.scratch_address, None, scratch, 1)
        return self._post(self._nixl.module.NIXL_READ, ours, theirs)

    def start(self, batch: list[ByteRange]) -> Poll:
        local, remote = self._nixl.metadata, self._remote
        sources = self._descriptors(local.pool_address, local.gpu, batch, 0)
        targets = self._descriptors(remote.pool_address, remote.gpu, batch, 1)
        return self._post(self._nixl.module.NIXL_WRITE, sources, targets)

    def release(self) -> None:
        for handle in self._handles:
            with suppress(OSError), _as_os_errors():  # NIXL refuses while UCX still holds the request
                self._nixl.agent.releaseXferReq(handle)
        self._nixl.release_peer(self._name)

    def _descriptors(self, base: int, gpu: int | None, ranges: list[ByteRange], column: int) -> Any:
        """Builds NIXL's descriptor list for the sources (`column` 0) or targets (1) of `ranges`."""
        device = gpu or 0
        rows = [(base + each[column], each[2], device) for each in ranges]
        return self._nixl.module.nixlXferDList(self._nixl.memory_type(gpu), rows)

    def _post(self, operation: Any, local: Any, remote: Any) -> Poll:
        module, agent = self._nixl.module, self._nixl.agent
        with _as_os_errors():
            handle = agent.createXferReq(operation, local, remote, self._name, b"", self._nixl.backends)
            self._handles.add(handle)
            agent.postXferReq(handle, b"")

        def poll() -> bool:
            with _as_os_errors():
                status = agent.getXferStatus(handle)
                if status == module.NIXL_IN_PROG:
                    return False
                self._handles.remove(handle)
                agent.releaseXferReq(handle)
            if status != module.NIXL_SUCCESS:
                raise OSError(f"nixl failed with {status}")
            return True

        return poll
