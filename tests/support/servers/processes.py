"""Runs `twostroke` commands as a user would, and talks to the servers that they start."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from .fork_server import SUBCOMMANDS, ForkedServer

COMMAND = (sys.executable, "-m", "twostroke")
START_TIMEOUT_S = 240.0
_SERVER_READY = re.compile(r"\] (?:ready|listening) at (https?://\S+)\n")
_CLUSTER_READY = re.compile(r"^Serving .* at (https?://\S+)\n", re.MULTILINE)


def wait_until(condition, timeout_s=60.0, what=None):
    """Polls the condition, and returns its first true value.

    The time-out starts after the first call, which may itself wait for a server to start.
    """
    deadline = None
    while not (value := condition()):
        deadline = deadline or time.monotonic() + timeout_s
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what or condition.__qualname__}")
        time.sleep(0.02)
    return value


def is_alive(process):
    """Whether the process runs. A zombie counts as dead, since a container may have no init to reap it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def open_request(url, body=None, timeout_s=120.0):
    """Sends a GET, or a POST of `body` as JSON, and yields the response. Leaving the block disconnects."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=timeout_s)) as connection:
        if body is None:
            connection.request("GET", f"{parts.path}?{parts.query}" if parts.query else parts.path)
        else:
            connection.request("POST", parts.path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def status_of(url, timeout_s=120.0):
    """Returns the status of a GET, or None if the connection fails."""
    try:
        with open_request(url, timeout_s=timeout_s) as response:
            return response.status
    except ConnectionError:
        return None


def readiness_of(url):
    """Returns a server's readiness: `ready`, `degraded`, or None if it is not ready."""
    with contextlib.suppress(ConnectionError), open_request(f"{url}/readiness") as response:
        return json.load(response)["status"] if response.status == 200 else None
    return None


def get_json(url):
    with open_request(url) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def post_json(url, body, timeout_s=120.0):
    """Returns the status and the decoded answer."""
    with open_request(url, body, timeout_s) as response:
        return response.status, json.load(response)


def stream_events(response):
    """Yields the decoded server-sent events of a response from `open_request`, up to `[DONE]`."""
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


def read_samples(url, name):
    """Returns a metric's samples from a server's `/metrics`, keyed by the text of their labels."""
    with open_request(f"{url}/metrics") as response:
        text = response.read().decode()
    samples = re.findall(rf"^{re.escape(name)}(?:{{(.*)}})? (\S+)$", text, re.MULTILINE)
    return {labels: float(value) for labels, value in samples}


def read_metric(url, name):
    """Returns the sum of a metric's samples."""
    samples = read_samples(url, name)
    assert samples, f"{url} has no metric {name}"
    return sum(samples.values())


class Server:
    """A running command. The constructor does not wait, so that servers load in parallel; `url` does."""

    def __init__(self, args, log_path, command, env, cwd):
        self.args, self.log_path = args, log_path
        with log_path.open("wb") as log:
            if args[0] in SUBCOMMANDS and not (command or env or cwd):
                self.process = ForkedServer(args, log)
            else:
                self.process = subprocess.Popen(
                    [*(command or COMMAND), *args],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | (env or {}),
                    cwd=cwd,
                )
        self.pid = self.process.pid
        self._seen = set()
        self._url = None

    @property
    def log(self):
        """Everything written to stdout and stderr so far."""
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern, timeout_s=START_TIMEOUT_S):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"{self.args} exited with {self.process.returncode}:\n{self.log}"
            return match

        return wait_until(found, timeout_s, f"{pattern} in the log of {self.args}")

    @property
    def url(self):
        if self._url is None:
            self._url = self.wait_for_log(_CLUSTER_READY if self.args[0] == "up" else _SERVER_READY)[1]
            self.descendants()
        return self._url

    def wait_ready(self):
        """Waits for `/readiness`, which on a router needs a pair of workers. Returns the server."""
        wait_until(lambda: self.readiness == "ready", START_TIMEOUT_S, f"{self.args}")
        return self

    @property
    def readiness(self):
        return readiness_of(self.url)

    def descendants(self):
        """Returns every descendant process seen so far, including those that have ended or were orphaned."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.pid).children(recursive=True))
        return list(self._seen)

    @property
    def engine_pid(self):
        """The pid of the engine, once it has called `exec`.

        A SIGSTOP before that would freeze its parent too.
        """

        def engines():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.pid).children()
                return [each for each in children if "twostroke.deploy.worker.main" in each.cmdline()]

        return wait_until(engines, what="an engine process")[0].pid

    def metric(self, name):
        return read_metric(self.url, name)

    def post(self, path, body, timeout_s=120.0):
        return post_json(self.url + path, body, timeout_s)

    def wait_exit(self, timeout_s=30.0):
        """Returns the exit status once the process and all that it started have ended."""
        descendants = self.descendants()
        status = self.process.wait(timeout_s)
        wait_until(lambda: not any(map(is_alive, descendants)), timeout_s, f"the children of {self.args}")
        return status

    def kill(self):
        """Ends the process and all that it started, without warning."""
        descendants = self.descendants()
        self.process.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait_exit()


@contextlib.contextmanager
def start(*args, command=None, env=None, cwd=None):
    """Runs `twostroke ARGS`, on a free port unless ARGS name one. `env` adds to the environment.

    A router or a worker is forked from a process that has done its imports, unless `command`, `env` or `cwd`
    is given. A test of start-up itself passes `command=COMMAND`.

    The server's log is printed at the end, where pytest shows it beside a failure.
    """
    args = [str(arg) for arg in args]
    if "--port" not in args:
        args += ["--port", "0"]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(args, Path(folder) / "log", command, env, cwd)
        try:
            yield server
        finally:
            server.kill()
            print(f"--- twostroke {' '.join(args)}\n{server.log}", file=sys.stderr)


def run(*args, command=COMMAND, env=None, timeout_s=START_TIMEOUT_S):
    """Runs a command that is expected to end by itself, and captures its output."""
    return subprocess.run(
        [*command, *map(str, args)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout_s,
    )
