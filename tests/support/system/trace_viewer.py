"""Runs otel-tui in tmux and reads its screen, to test our traces against an independent OTLP receiver.

otel-tui embeds the OpenTelemetry Collector's receiver. Start it inside a private network namespace.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..servers.processes import START_TIMEOUT_S, wait_until

PROGRAM = Path(sys.prefix) / "tools" / "otel-tui" / "bin" / "otel-tui"
HOST, GRPC_PORT = "127.0.0.1", 4317
_SPAN_ROW = re.compile(r"^[│║]│( *└)?[▼ ](\S.*?) [\d.]+[mnµ]?s *│", re.MULTILINE)


class Viewer:
    """Reads the screen of an otel-tui that has received exactly one trace."""

    endpoint = f"{HOST}:{GRPC_PORT}"

    def __init__(self, tmux):
        self._tmux = tmux

    def services(self):
        return set(re.findall(r"^║ +(twostroke-\w+) ", self._screen_with("Traces (t)"), re.MULTILINE))

    def tree(self, count):
        """Waits for `count` spans, and returns the depth and name of each, in the order on the screen."""

        def drawn():
            self._tmux("send-keys", "Enter")
            rows = _SPAN_ROW.findall(self._screen_with("Trace Timeline", "Logs (l)"))
            self._tmux("send-keys", "Escape")
            self._screen_with("Traces (t)")
            return len(rows) >= count and [(len(indent), name) for indent, name in rows]

        wait_until(self.services, what="a span")
        self._tmux("send-keys", "Down")  # not sooner: on an empty table, this key hangs the viewer
        return wait_until(drawn, what=f"{count} spans")

    def _screen_with(self, *texts):
        def shown():
            screen = self._tmux("capture-pane", "-p")
            return screen if all(text in screen for text in texts) else time.sleep(0.1)

        return wait_until(shown, what=f"{texts} on the screen")


@contextlib.contextmanager
def trace_viewer():
    assert PROGRAM.exists(), f"`make tools` installs {PROGRAM}"
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too long for a socket
        command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]

        def tmux(*words):
            return subprocess.run(
                [*command, *words], check=True, capture_output=True, encoding="utf-8"
            ).stdout

        def listens():
            with socket.socket() as sock:
                return sock.connect_ex((HOST, GRPC_PORT)) == 0

        program = "env", "LC_ALL=C.UTF-8", PROGRAM, "--host", HOST, "--disable-internal-metrics"
        pid = tmux("new-session", "-d", "-P", "-F", "#{pane_pid}", "-x", "160", "-y", "80", *program)
        try:
            wait_until(listens, START_TIMEOUT_S)
            yield Viewer(tmux)
        finally:
            os.kill(int(pid), signal.SIGKILL)  # it would outlive tmux's SIGHUP, and tmux ends with it
