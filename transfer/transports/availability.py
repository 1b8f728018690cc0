"""Which backends this host can run. It does not import torch."""

from typing import NamedTuple, get_args

from ...common.config.server import Backend
from ...common.errors import SetupError
from .rdma import imports
from .rdma.nics import usable_nics


class BackendStatus(NamedTuple):
    backend: Backend
    problem: str | None  # why it is not usable, and what to install
    rdma: bool  # it is usable, and would use a NIC


def probe_backends(cuda: int | None) -> list[BackendStatus]:
    """`cuda` is the major version of CUDA that torch was built for, or None without a GPU."""
    found = []
    for backend in get_args(Backend):
        try:
            require_usable(backend, cuda)
        except SetupError as error:
            found.append(BackendStatus(backend, str(error), False))
        else:
            found.append(
                BackendStatus(backend, None, backend in ("mooncake", "nixl") and bool(usable_nics()))
            )
    return found


def require_usable(backend: Backend, cuda: int | None) -> None:
    if backend == "cuda-ipc" and cuda is None:
        raise SetupError("the cuda-ipc backend needs a GPU, and this worker runs on the CPU; use tcp")
    if backend == "mooncake" or backend == "nixl":
        imports.require_loadable(backend, cuda)


def default_backend() -> Backend:
    if usable_nics():
        for library in ("mooncake", "nixl"):
            if imports.is_installed(library):
                return library
    return "tcp"
