"""Starts a server for the length of a measurement."""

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
# A router's flags: every prompt is handed off, and with `STRICT` no retry hides a hand-off that failed.
SPLIT = ("--local-prefill-tokens", "0")
STRICT = (*SPLIT, "--disable-retries", "--disable-single-role-fallback")
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process


@contextmanager
def serving(*command: str, ready_path: str = "/readiness") -> Iterator[Server]:
    """Adds `--port` to the command, and waits until the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid))
        finally:
            process.terminate()


def rerun_in_private_network(*arguments: str) -> NoReturn:
    """Starts this script again with `--inside` and these arguments, where there is only loopback."""
    script = 'mount -t sysfs sysfs /sys && ip link set lo up && exec "$@" --inside'  # UCX reads sysfs
    command = sys.executable, *sys.orig_argv[1:], *arguments
    os.execvp("unshare", ["unshare", "--net", "--mount", "sh", "-c", script, "sh", *command])


def _answers(url: str) -> bool:
    """A router that is degraded serves without a hand-off, which is not what is to be measured."""
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return b'"degraded"' not in response.read()
    except OSError:
        return False
