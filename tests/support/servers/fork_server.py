"""Starts routers and workers as forks of a process that has already imported their modules.

Those imports take 1.5 CPU-seconds in a router and 4 in a worker, and the tests start hundreds of both. A
fork runs the real command line, in the namespaces and with the environment of its caller. `processes.start`
creates a `ForkedServer`, which runs this module as the fork server.

On a machine without a GPU, the workers' fork server has also imported the engine and torch, and a worker
forks its engines. An engine's other ranks are still new processes, so each rank has its own seed for `hash`.
"""

import contextlib
import functools
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

from twostroke.deploy.process.imports import importing

from ..system import namespaces

SUBCOMMANDS = ("router", "serve", "prefill", "decode")
_PRELOADED = (
    "twostroke.deploy.cli.main",
    "twostroke.deploy.server.main",
    "twostroke.common.api.worker.app",
    "twostroke.router.app",
    "twostroke.engine.loader.hub",
    "transformers.models.auto.tokenization_auto",
    "pydantic.v1",  # FastAPI imports it for the first route
)
_ENGINE = "twostroke.deploy.worker.main"
_HAS_GPU = Path("/dev/nvidiactl").exists()
_MAX_REQUEST_BYTES = 2**17


@functools.cache
def _fork_server(environment, with_engine):
    """Returns a fork server's process and its socket. The server exits when the socket closes.

    Each environment needs a server of its own, because libraries read variables when they are imported.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    engine = (
        [_ENGINE] if with_engine else []
    )  # `import_shortcuts` and `Server.engine_pid` look for this word.
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "support.servers.fork_server", str(theirs.fileno()), *engine],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=dict(environment),
            cwd=Path(__file__).parents[2],
        )
    return process, ours


class ForkedServer:
    """A running `twostroke ARGS`, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, args, log):
        self.args, self.returncode = args, None
        self._lock = threading.Lock()
        environment = frozenset(each for each in os.environ.items() if each[0] != "PYTEST_CURRENT_TEST")
        _, requests = _fork_server(environment, with_engine=args[0] != "router" and not _HAS_GPU)
        request = json.dumps([args, os.getcwd(), namespaces.current_paths()]).encode()
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(requests, [request], [log.fileno(), theirs.fileno()])
        self.pid = self._next_report()

    def _next_report(self):
        report = self._reports.recv(32)
        assert report, f"the fork server failed to run {self.args}; see the captured stderr"
        return int(report)

    def poll(self, timeout_s=0):
        if self.returncode is None:
            readable = select.poll()
            readable.register(self._reports, select.POLLIN)
            if readable.poll(None if timeout_s is None else timeout_s * 1000):
                with self._lock:
                    if self.returncode is None:
                        self.returncode = self._next_report()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._reports.close()


def _fork_for_each_request(requests):
    """Returns a request and its two file descriptors, but only in the child that is forked for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 2)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(request), *descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(report_fd):
    """Returns only in a new child. This process reports the child's pid and then its exit status."""
    if pid := os.fork():
        with contextlib.suppress(ConnectionError):
            os.write(report_fd, b"%d" % pid)
            os.write(report_fd, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(report_fd)


def _fork_engines():
    """Makes `subprocess.Popen` run an engine in the child that it has forked, in place of calling `exec`."""
    real_popen = subprocess.Popen

    def run_engine(command, kept_fds):
        try:
            subprocess.Popen = real_popen
            signal.set_wakeup_fd(-1)
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept_fds}:
                with contextlib.suppress(OSError):  # The listing's own descriptor is already closed.
                    os.close(descriptor)
            sys.orig_argv, sys.argv = command, command[command.index(_ENGINE) :]
            runpy.run_module(_ENGINE, run_name="__main__")
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    class Popen(real_popen):
        def __init__(self, args, *others, **options):
            if _ENGINE in args:
                run = functools.partial(run_engine, args, options["pass_fds"])
                options |= {"preexec_fn": run, "restore_signals": False}
            super().__init__(args, *others, **options)

    subprocess.Popen = Popen


def main():
    with importing():
        if _ENGINE in sys.argv:
            os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # as an engine does before its imports
            importlib.import_module("twostroke.deploy.worker.start_rank")
            importlib.import_module("twostroke.engine.vision.encoder")  # which saves each vision worker 2 s
            _fork_engines()
        importlib.import_module("twostroke.common.api.text.tokenizer").keep_torch_out()
        for name in _PRELOADED:
            importlib.import_module(name)
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        (args, folder, paths), log_fd, report_fd = _fork_for_each_request(requests)
    if list(map(os.readlink, paths)) != list(map(os.readlink, namespaces.current_paths())):
        namespaces.join(paths)
    os.chdir(folder)
    _fork_and_report(report_fd)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log_fd, stream.fileno())
    os.close(log_fd)
    sys.argv = ["twostroke", *args]
    sys.modules["twostroke.deploy.cli.main"].main()


if __name__ == "__main__":
    main()
