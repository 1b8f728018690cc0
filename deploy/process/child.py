"""Starts a Twostroke module as a child process, reads its reports, and stops it.

`parent.py` is the other end, which runs in the child.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import IO, Any, TypeVar

import msgspec

from ...common.errors import SetupError
from .parent import Fatal, GpusFound, Progress, Report
from .signals import DRAIN_SIGNAL, in_thread

STOP_TIMEOUT_S = 5.0  # This is longer than a server needs to abort its requests and stop its engine.

R = TypeVar("R", bound=Report)
T = TypeVar("T")

_decode_report = msgspec.json.Decoder[Report](Report).decode


class Child:
    """A process that runs `python -m twostroke.deploy.MODULE [NAME SOCKET_FD...] REPORT_FD`.

    It gets its settings as JSON on stdin. The callbacks run on other threads. Without `on_output`, the child
    inherits this process's stdout and stderr.
    """

    def __init__(
        self,
        name: str,
        module: str,
        settings: object,
        *,
        on_progress: Callable[[str], None] = lambda _: None,
        on_output: Callable[[str], None] | None = None,
        sockets: Sequence[socket.socket] = (),
    ) -> None:
        self.name = name
        self._on_progress = on_progress
        read_fd, write_fd = os.pipe()
        fds = [*(each.fileno() for each in sockets), write_fd]
        # `-m` puts the working directory on the path, where a checkout could shadow the package that we run.
        safe_path = [] if os.getcwd() in sys.path else ["-P"]
        command = [sys.executable, *safe_path, "-m", f"twostroke.deploy.{module}"]
        self._process = subprocess.Popen(
            [*command, *([name] if sockets else []), *map(str, fds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if on_output else None,
            stderr=subprocess.STDOUT if on_output else None,
            pass_fds=fds,
            start_new_session=True,  # Ctrl-C then reaches only the parent, which stops its children.
        )
        os.close(write_fd)
        self._reports = os.fdopen(read_fd, "rb")
        self._start_outcome = in_thread(self._read_outcome)
        self._exited = in_thread(lambda: self._wait(on_output))
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(settings) + b"\n")
            self._process.stdin.flush()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """The exit status, or None while the process runs."""
        return self._process.returncode

    async def ready(self, expected: type[R]) -> R:
        """Returns the report that completes the child's start-up.

        Raises `SetupError` if the child fails first.
        """
        report = await asyncio.shield(self._start_outcome)
        if isinstance(report, expected):
            return report
        raise SetupError(await self.ended())

    async def ended(self) -> str:
        """Waits until the child reports a fatal error or exits, and returns the reason as a message."""
        if isinstance(report := await asyncio.shield(self._start_outcome), Fatal):
            return report.message
        status = await asyncio.shield(self._exited)
        if isinstance(report := await in_thread(self._read_outcome), Fatal):
            return f"{self.name} stopped: {report.message}"
        if status < 0:
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"

    async def drain(self) -> None:
        """Tells a server to finish its open requests, and returns once it has exited."""
        self._process.send_signal(DRAIN_SIGNAL)
        await asyncio.shield(self._exited)

    async def stop(self, timeout_s: float = 0.0) -> None:
        """Closes the child's stdin, which tells it to stop, kills it after the timeout, and reaps it."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        await asyncio.wait([self._exited], timeout=timeout_s)
        self._process.kill()
        await asyncio.shield(self._exited)

    def _read_outcome(self) -> Report | None:
        """Forwards progress reports, and returns the first other report, or None if the pipe closes."""
        for line in self._reports:
            report = _decode_report(line)
            if not isinstance(report, Progress):
                return report
            self._on_progress(report.text)
        return None

    def _wait(self, on_output: Callable[[str], None] | None) -> int:
        if on_output and self._process.stdout:
            relay = threading.Thread(target=_relay, args=(self._process.stdout, on_output), daemon=True)
            relay.start()
            self._process.wait()
            relay.join(1.0)  # This relays the last lines. A grandchild may keep the pipe open for longer.
        return self._process.wait()


async def probe_gpus(
    on_output: Callable[[str], None] | None = None, pdmux_gpu: int | None = None
) -> GpusFound:
    """Lists the GPUs in a child process, so that this process needs no torch and no CUDA context."""
    probe = Child("the GPU probe", "process.gpu_probe", pdmux_gpu, on_output=on_output)
    try:
        return await probe.ready(GpusFound)
    finally:
        await probe.stop()


async def unless_one_exits(exits: Collection[asyncio.Future[str]], work: Coroutine[None, None, T]) -> T:
    """Awaits `work`, but cancels it and raises `SetupError` if one of `exits` completes first."""
    task = asyncio.create_task(work)
    try:
        awaited: list[asyncio.Future[Any]] = [task, *exits]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise SetupError(next(each.result() for each in exits if each.done()))
        return task.result()
    finally:
        task.cancel()


def _relay(output: IO[bytes], on_output: Callable[[str], None]) -> None:
    for line in output:
        # The pipe must be drained even when our own output has gone, or the child would block on it.
        with contextlib.suppress(OSError):
            on_output(line.decode(errors="replace").rstrip())
