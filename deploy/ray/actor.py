"""The Ray actor that runs one host of a worker. `worker_run.py` creates and calls it.

The worker's server is a child process of the actor, so it cannot outlive the actor.
"""

import asyncio
import contextlib
import os
from collections import deque

import ray

from ... import __version__
from ...common.auth.cluster_key import KEY_VARIABLE
from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT, listen
from ..process.child import STOP_TIMEOUT_S, Child
from ..process.parent import Fatal, Progress, Serving
from ..server.listener import bind_http, local_url
from .resources import Placement

_MAX_UNREAD_LINES = 10_000


class HostActor:
    """The Ray actor that runs a worker's server process on one host.

    Its methods return failures instead of raising them, since Ray would wrap exceptions in tracebacks.
    """

    def __init__(self) -> None:
        self._child: Child | None = None
        self._unread: deque[str | Progress] = deque(maxlen=_MAX_UNREAD_LINES)
        self._has_output = asyncio.Event()

    async def locate(self) -> Placement:
        """Reports the node and the GPUs that Ray has given this actor, and a free port there."""
        ip, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
        with listen(ip, ANY_PORT, "--dist-init-addr") as sock:
            port = sock.getsockname()[1]
        return Placement(ip, list(map(str, ray.get_gpu_ids())), node["Resources"]["CPU"], port, __version__)

    async def start(self, name: str, settings: WorkerSettings, key: str) -> tuple[str, int] | Fatal:
        """Starts the server, and returns its URL and its pid.

        The keys are passed to this call because Ray stores and displays an actor's constructor arguments and
        environment.
        """
        os.environ[KEY_VARIABLE] = key
        loop = asyncio.get_running_loop()

        def relay(item: str | Progress) -> None:
            self._unread.append(item)
            loop.call_soon_threadsafe(self._has_output.set)

        try:
            listener = bind_http(settings)
        except SetupError as error:
            return Fatal(str(error))
        with listener:
            self._child = child = Child(
                name,
                "server.main",
                settings,
                on_progress=lambda text: relay(Progress(text)),
                on_output=relay,
                sockets=[listener],
            )
            return local_url(settings, listener), child.pid

    async def output(self) -> list[str | Progress]:
        """Waits until the server has new log lines or progress reports, and returns them."""
        await self._has_output.wait()
        self._has_output.clear()
        return [self._unread.popleft() for _ in range(len(self._unread))]

    async def is_ready(self) -> bool:
        """Waits until the server's start-up has succeeded or failed, and returns whether it succeeded."""
        assert self._child
        with contextlib.suppress(SetupError):
            await self._child.ready(Serving)
            return True
        return False

    async def ended(self) -> tuple[str, bool]:
        """Waits until the server exits. Returns the cause, and whether the exit was requested."""
        assert self._child
        cause = await self._child.ended()
        return cause, self._child.status == 0

    async def drain(self) -> None:
        assert self._child
        await self._child.drain()

    async def stop(self) -> None:
        if self._child:
            await self._child.stop(STOP_TIMEOUT_S)
