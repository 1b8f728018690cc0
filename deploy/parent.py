"""A child process's link to the `Child` that started it."""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from .reports import Report


class Parent:
    """Reads the settings, and then ties this process's life to the parent's.

    The parent holds the other end of stdin and writes nothing more, so its death is an end of file.
    """

    def __init__(self, report_fd: int) -> None:
        self._report_fd = report_fd
        self.settings_json = sys.stdin.buffer.readline()
        if not self.settings_json:
            sys.exit(1)
        threading.Thread(target=self._stop_when_orphaned, daemon=True).start()

    def report(self, report: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._report_fd, msgspec.json.encode(report) + b"\n")

    @staticmethod
    def _stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)
