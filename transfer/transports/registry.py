"""Checks and starts the transport of a transfer backend. `deploy/worker/` calls it on every rank."""

import logging
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from ...common.config.server import Backend
from ...common.errors import SetupError
from ...common.net.address import listen
from .availability import require_usable
from .cuda_ipc import driver
from .interface import Transport, TransportOptions
from .rdma import mooncake, nics, nixl, ports
from .rdma.data_path import choose_data_path
from .rdma.transport import RdmaTransport
from .tcp import TcpTransport

log = logging.getLogger(__name__)

_PORT_NEEDS = {"mooncake": mooncake.port_needs, "nixl": nixl.port_needs}


def check_backend(backend: Backend, on_gpu: bool, options: TransportOptions) -> None:
    """Raises `SetupError` for a missing package, a bad NIC or a busy port, before the model loads."""
    require_usable(backend, _cuda_version(on_gpu))
    if backend in _PORT_NEEDS:
        flag = options.ib_device
        found = nics.usable_nics() if flag is None else nics.named_nics(flag, on_gpu)
        _PORT_NEEDS[backend](options, choose_data_path(options, on_gpu, found)).check()
        return
    _refuse_rdma_flags(backend, options)
    if backend == "tcp" and options.receives:
        listen(options.host, options.ports, ports.FLAG).close()


def start_transport(backend: Backend, pool: Tensor, options: TransportOptions) -> Transport:
    """Starts the backend's transport over `pool`, which is this rank's KV cache tensor."""
    if backend in _PORT_NEEDS:
        return _start_rdma_transport(backend, pool, options)
    _refuse_rdma_flags(backend, options)
    if backend == "cuda-ipc":
        from .cuda_ipc.transport import CudaIpcTransport  # a CPU build of torch comes without Triton

        transport: Transport = CudaIpcTransport(pool, options)
    else:
        transport = TcpTransport(pool, options)
    log.info("KV pages move over %s", transport.path)
    return transport


def _start_rdma_transport(name: Backend, pool: Tensor, options: TransportOptions) -> Transport:
    """Starts Mooncake or NIXL, over RDMA if the host has a NIC and otherwise over NVLink or TCP."""
    path = choose_data_path(options, pool.is_cuda, nics.choose_nics(options.ib_device, _gpu_of(pool)))
    _PORT_NEEDS[name](options, path).wait()
    engine_class = mooncake.Mooncake if name == "mooncake" else nixl.Nixl
    start = partial(engine_class, pool, options, path, _cuda_version(pool.is_cuda))
    with torch.cuda.device(pool.device) if pool.is_cuda else nullcontext():
        transport = RdmaTransport(start, pool, options, path)
    where = ", ".join(path.nic_names) or path.ip
    tcp_ports = list(transport.ports)
    log.info("KV pages move over %s, with %s at %s (TCP ports %s)", path.kind, name, where, tcp_ports)
    log.warning(
        "%s takes no credentials%s: whoever reaches its ports or its RDMA fabric can read and write the KV "
        "pool, so isolate that network",
        name,
        " and listens on every interface" if name == "mooncake" else "",
    )
    return transport


def _refuse_rdma_flags(backend: Backend, options: TransportOptions) -> None:
    if options.require_rdma or options.ib_device is not None:
        flag = "--require-rdma" if options.require_rdma else nics.FLAG
        missing = "" if nics.usable_nics() else ", and this host has no usable RDMA NIC"
        raise SetupError(
            f"{flag} is set, but the {backend} backend never uses RDMA{missing}; drop the flag, or install "
            "mooncake or nixl and choose it with --disaggregation-transfer-backend"
        )


def _cuda_version(on_gpu: bool) -> int | None:
    return int((torch.version.cuda or "0").partition(".")[0]) if on_gpu else None


def _gpu_of(pool: Tensor) -> nics.Gpu | None:
    number = pool.device.index
    return nics.Gpu(number, driver.pci_address(number)) if pool.is_cuda else None
