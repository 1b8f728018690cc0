"""What a child process tells its parent while it starts: one JSON line a report, on a pipe."""

import msgspec

from ...common.protocol.engine import WorkerInfo


class Progress(msgspec.Struct, tag=True):
    text: str


class EngineReady(msgspec.Struct, tag=True):
    info: WorkerInfo


class Following(msgspec.Struct, tag=True):
    """The ranks of a host other than the first are ready."""


class Serving(msgspec.Struct, tag=True):
    """A worker or a router answers on its HTTP port."""


class Gpu(msgspec.Struct, frozen=True):
    name: str
    free_bytes: int
    total_bytes: int
    pci_address: str = ""
    divides_well: bool = False  # between two lanes; False too where nobody has asked
    problem: str | None = None  # why torch cannot run kernels on this GPU, and what to install
    # The GPUs whose memory a process on this GPU cannot map through CUDA IPC. This GPU may be among them.
    unreachable_by_ipc: tuple[int, ...] = ()
    kernels: str = ""  # which kernels a 16-bit model runs on, and why
    has_tuned_kernels: bool = True


class GpusFound(msgspec.Struct, tag=True):
    gpus: list[Gpu]
    cuda: int | None = None  # the major version that torch was built for, if there is a GPU


class Simulated(msgspec.Struct, tag=True):
    """The pools that a load needs."""

    prefill: int
    decode: int


class Fatal(msgspec.Struct, tag=True):
    """A `SetupError`. The child then exits with a non-zero status, and prints nothing itself."""

    message: str


Report = Progress | EngineReady | Following | Serving | GpusFound | Simulated | Fatal
