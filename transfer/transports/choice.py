"""Which transport a worker uses, and how it starts."""

from torch import Tensor

from ...common.errors import SetupError
from ...common.settings import Backend
from .cuda_ipc import CudaIpcTransport
from .interface import Options, Transport
from .tcp import TcpTransport


def default_backend() -> Backend:
    return "tcp"


def check_backend(backend: Backend, on_gpu: bool, options: Options) -> None:
    """Raises what can be known before the model loads."""
    if backend == "cuda-ipc" and not on_gpu:
        raise SetupError("the cuda-ipc backend needs a GPU, and this worker runs on the CPU; use tcp")


def start_transport(backend: Backend, pool: Tensor, options: Options) -> Transport:
    return CudaIpcTransport(pool, options) if backend == "cuda-ipc" else TcpTransport(pool, options)
