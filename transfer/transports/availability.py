"""Finds out which transfer backends this host can run, for start-up and for `twostroke doctor`.

This module does not import torch. Its `cuda` arguments are the major CUDA version that torch was built for,
or None for a worker on the CPU.
"""

from typing import NamedTuple, get_args

from ...common.config.server import Backend
from ...common.errors import SetupError
from .rdma import imports
from .rdma.nics import usable_nics


class BackendStatus(NamedTuple):
    """Whether one transfer backend can run on this host."""

    backend: Backend
    problem: str | None  # why the backend is not usable, and what to install
    rdma: bool  # whether the backend is usable and would use an RDMA NIC


def probe_backends(cuda: int | None) -> list[BackendStatus]:
    """Returns the status of every backend. It imports Mooncake and NIXL in child processes."""
    return [_probe(backend, cuda) for backend in get_args(Backend)]


def _probe(backend: Backend, cuda: int | None) -> BackendStatus:
    try:
        require_usable(backend, cuda)
    except SetupError as error:
        return BackendStatus(backend, str(error), False)
    return BackendStatus(backend, None, backend in ("mooncake", "nixl") and bool(usable_nics()))


def require_usable(backend: Backend, cuda: int | None) -> None:
    """Raises a `SetupError` that says what is missing, unless the backend can run here."""
    if backend == "cuda-ipc" and cuda is None:
        raise SetupError("the cuda-ipc backend needs a GPU, and this worker runs on the CPU; use tcp")
    if backend == "mooncake" or backend == "nixl":
        imports.require_loadable(backend, cuda)


def default_backend() -> Backend:
    """Returns Mooncake or NIXL if one is installed and the host has an RDMA NIC, and otherwise tcp."""
    if usable_nics():
        for backend in ("mooncake", "nixl"):
            if imports.is_installed(backend):
                return backend
    return "tcp"
