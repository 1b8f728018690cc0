"""Starts and stops the servers that a benchmark measures."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import psutil

TWOSTROKE = (sys.executable, "-m", "twostroke")
# Router flags. With `SPLIT` every prompt is handed off. `STRICT` also keeps retries from hiding a failure.
SPLIT = ("--local-prefill-tokens", "0")
STRICT = (*SPLIT, "--disable-retries", "--disable-single-role-fallback")
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process


@contextmanager
def serving(*command: str, ready_path: str = "/readiness") -> Iterator[Server]:
    """Runs the command with a free `--port`, waits until the server is ready, and terminates
    it at the end.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid))
        finally:
            process.terminate()


def rerun_in_private_network(*arguments: str) -> NoReturn:
    """Restarts this script with `--inside` and these arguments, in a network namespace with only loopback."""
    script = 'mount -t sysfs sysfs /sys && ip link set lo up && exec "$@" --inside'  # UCX reads sysfs
    command = sys.executable, *sys.orig_argv[1:], *arguments
    os.execvp("unshare", ["unshare", "--net", "--mount", "sh", "-c", script, "sh", *command])


def _is_ready(url: str) -> bool:
    """Returns whether the server is ready. A degraded router is not, because it would skip the hand-off."""
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return b'"degraded"' not in response.read()
    except OSError:
        return False
