"""A child process's link to the `Child` that started it."""

import contextlib
import ctypes
import os
import signal
import sys
import threading

import msgspec

from .reports import Report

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
