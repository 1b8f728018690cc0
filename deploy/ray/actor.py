"""The actor that runs one host of a worker, as a `Child`, which therefore cannot outlive it."""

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
from .resources import Place

_UNREAD_LINES = 10_000


class Host:
    """Its methods return their failures, since Ray would wrap an exception in a traceback."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._unread: deque[str | Progress] = deque(maxlen=_UNREAD_LINES)
        self._news = asyncio.Event()

    async def locate(self) -> Place:
        ip, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
        with listen(ip, ANY_PORT, "--dist-init-addr") as sock:
            port = sock.getsockname()[1]
        return Place(ip, list(map(str, ray.get_gpu_ids())), node["Resources"]["CPU"], port, __version__)

    async def start(self, name: str, settings: WorkerSettings, key: str) -> tuple[str, int] | Fatal:
        """Returns the URL and the pid.

        Keys come by this call: Ray stores and shows an actor's own arguments and its environment.
        """
        os.environ[KEY_VARIABLE] = key
        loop = asyncio.get_running_loop()

        def tell(item: str | Progress) -> None:
            self._unread.append(item)
            loop.call_soon_threadsafe(self._news.set)

        try:
            listener = bind_http(settings)
        except SetupError as error:
            return Fatal(str(error))
        with listener:
            self._child = child = Child(
                name,
                "server.main",
                settings,
                on_progress=lambda text: tell(Progress(text)),
                on_output=tell,
                sockets=[listener],
            )
            return local_url(settings, listener), child.pid

    async def output(self) -> list[str | Progress]:
        """Waits for some."""
        await self._news.wait()
        self._news.clear()
        return [self._unread.popleft() for _ in range(len(self._unread))]

    async def is_ready(self) -> bool:
        """Waits for the start-up to end, one way or the other."""
        assert self._child
        with contextlib.suppress(SetupError):
            await self._child.ready(Serving)
            return True
        return False

    async def ended(self) -> tuple[str, bool]:
        """Waits for the end. Returns why, and whether somebody had asked for it."""
        assert self._child
        cause = await self._child.ended()
        return cause, self._child.status == 0

    async def drain(self) -> None:
        assert self._child
        await self._child.drain()

    async def stop(self) -> None:
        if self._child:
            await self._child.stop(STOP_TIMEOUT_S)
