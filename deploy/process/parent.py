"""A child process's link to the `Child` that started it.

What a child process tells its parent while it starts: one JSON line a report, on a pipe.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading

import msgspec

from ...common.protocol.worker_info import WorkerInfo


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
    supports_pdmux: bool = False  # between two lanes; False too where nobody has asked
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


_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(number: int) -> None:
    """The kernel sends it, so it reaches a process that is stopped."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


class Parent:
    """Reads the settings, and then ties this process's life to the parent's.

    The parent holds the other end of stdin and writes nothing more, so its death is an end of file.
    It closes that end to stop us, too. Either way, this process sends itself `stop_signal`.
    """

    def __init__(self, report_fd: int, stop_signal: int = signal.SIGKILL) -> None:
        self._report_fd, self._stop_signal = report_fd, stop_signal
        self.settings_json = sys.stdin.buffer.readline()
        if not self.settings_json:
            sys.exit(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {stop_signal})  # Ray's processes pass on a blocked SIGINT
        threading.Thread(target=self._stop_when_orphaned, daemon=True).start()

    def report(self, report: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._report_fd, msgspec.json.encode(report) + b"\n")

    def _stop_when_orphaned(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), self._stop_signal)
