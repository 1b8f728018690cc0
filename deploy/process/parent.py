"""The child's end of the link to the process that started it. `child.py` is the parent's end.

The child reads its settings from stdin, and writes each report to a pipe as one line of JSON.
"""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from ...common.protocol.worker_info import WorkerInfo


class Progress(msgspec.Struct, tag=True):
    """A step of start-up, to be shown to the user."""

    text: str


class EngineReady(msgspec.Struct, tag=True):
    """An engine has loaded, and accepts requests on its token socket."""

    infos: list[WorkerInfo]  # with DP attention, one for each attention rank


class Following(msgspec.Struct, tag=True):
    """The ranks on a host other than host 0 are ready."""


class Serving(msgspec.Struct, tag=True):
    """A worker or a router answers on its HTTP port."""


class Gpu(msgspec.Struct, frozen=True):
    """What the GPU probe found out about one GPU."""

    name: str
    free_bytes: int
    total_bytes: int
    pci_address: str = ""
    supports_pdmux: bool = False  # This is also False if pdmux was not tested.
    problem: str | None = None  # why torch cannot run kernels on this GPU, and what to install
    # The GPUs whose memory a process on this GPU cannot map through CUDA IPC. This GPU may be among them.
    unreachable_by_ipc: tuple[int, ...] = ()
    kernels: str = ""  # which kernels a 16-bit model uses on this GPU, and why
    has_tuned_kernels: bool = True


class GpusFound(msgspec.Struct, tag=True):
    """The result of the GPU probe."""

    gpus: list[Gpu]
    cuda: int | None = None  # the major CUDA version of this build of torch, if there is a GPU


class Simulated(msgspec.Struct, tag=True):
    """The result of the autoscaler's simulation: the pool sizes that a load needs."""

    prefill: int
    decode: int


class MoeSizes(msgspec.Struct, frozen=True, tag=True):
    """The model probe's result: the sizes of an MoE model on one GPU of a worker without DP attention."""

    expert_bytes: int  # of the routed experts
    dense_bytes: int  # of the other weights that a step reads
    num_layers: int  # that have experts
    num_experts: int
    top_k: int
    token_bytes: int  # of one token's hidden state
    kv_share: float  # the part of each KV page that the GPU holds


class Fatal(msgspec.Struct, tag=True):
    """The message of a `SetupError`. The child then exits with a non-zero status, and prints nothing."""

    message: str


Report = Progress | EngineReady | Following | Serving | GpusFound | Simulated | MoeSizes | Fatal


class Parent:
    """A child process's connection to the parent that started it.

    It reads the settings from stdin, and then stops this process when the parent dies or asks it to.

    The parent holds the other end of stdin and writes nothing more. So end-of-file means that the parent has
    died or has closed the pipe on purpose. In both cases this process sends itself `stop_signal`.
    """

    def __init__(self, report_fd: int, stop_signal: int = signal.SIGKILL) -> None:
        self._report_fd, self._stop_signal = report_fd, stop_signal
        self.settings_json = sys.stdin.buffer.readline()
        if not self.settings_json:
            sys.exit(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {stop_signal})  # Under Ray, SIGINT starts out blocked.
        threading.Thread(target=self._stop_when_orphaned, daemon=True).start()

    def report(self, report: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._report_fd, msgspec.json.encode(report) + b"\n")

    def _stop_when_orphaned(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), self._stop_signal)
