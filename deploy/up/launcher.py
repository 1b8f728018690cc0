"""`twostroke up`: starts a router and its workers, keeps them alive, and stops them."""

import asyncio
import contextlib
import os
import socket
import sys
from dataclasses import fields
from typing import Protocol

from huggingface_hub.utils.tqdm import disable_progress_bars

from ...common.config.router import RouterSettings, WorkerUrl
from ...common.errors import SetupError
from ...engine.loader.hub import model_folder
from ..process.child import unless_one_exits
from ..process.parent import Serving
from ..process.signals import Signals, in_thread, until_one_fails
from ..server.http import serving, still_loading
from ..server.listener import local_url
from .display import UpDisplay, invitation
from .local_workers import LocalWorkers
from .probes import wait_until_ready
from .settings import UpSettings
from .supervisor import SupervisedServer


class Workers(Protocol):
    """On this machine, or on Ray. After `launch`, the router learns of them from `urls` or over `link`."""

    urls: dict[str, list[WorkerUrl]]
    link: socket.socket | None

    async def launch(self) -> None: ...

    async def started(self) -> None:
        """Returns once all serve and have passed a test hand-off. Raises if one fails or ends before that."""

    async def joined(self) -> None:
        """Returns once the router, which starts serving after `started`, has heard of all."""

    @property
    def exits(self) -> list[asyncio.Future[str]]:
        """What ends the start-up after `started`, and why."""

    async def keep_alive(self) -> None:
        """Returns only by raising, when it gives up."""

    async def drain(self) -> None: ...

    async def stop(self) -> None: ...


async def run_cluster(settings: UpSettings, listener: socket.socket, signals: Signals) -> None:
    url, display = local_url(settings, listener), UpDisplay(logs_json=settings.telemetry.log_format == "json")
    async with serving(still_loading, listener, settings, drain=True):
        await in_thread(lambda: _fetch_model(settings))
    cluster = _Cluster(_workers(settings, display), display)
    try:
        with display:
            await cluster.start(settings, listener)
        model = settings.served_model_name or settings.engine.model_path
        print(invitation(url, model, needs_key=bool(settings.api_key)), flush=True)
        try:
            await signals.until_drain(cluster.keep_alive(settings.frozen_after_s))
        except SetupError:
            await cluster.drain(settings.shutdown_grace_period_secs)
            raise
        await cluster.drain(settings.shutdown_grace_period_secs)
    finally:
        await cluster.stop()


class _Cluster:
    def __init__(self, workers: Workers, display: UpDisplay) -> None:
        self._workers, self._display = workers, display
        self._router: SupervisedServer | None = None
        self._router_hold: socket.socket  # kept here, so that it stays open while a failed start is undone

    async def start(self, settings: UpSettings, listener: socket.socket) -> None:
        workers, display = self._workers, self._display
        async with serving(still_loading, listener, settings, drain=True):
            await workers.launch()
        # The router loads its libraries beside the workers, and serves once our end of this pair is closed.
        self._router_hold, start_socket = socket.socketpair()
        sockets = [start_socket, workers.link] if workers.link else [start_socket]
        router_settings = _router_settings(settings, workers.urls)
        self._router = router = SupervisedServer("router", router_settings, listener, "", display, sockets)
        display.step(router.name, "waiting for the workers")
        await unless_one_exits([router.first_exit], workers.started())
        self._router_hold.close()
        exits = [*workers.exits, router.first_exit]
        await unless_one_exits(exits, router.child.ready(Serving))
        await unless_one_exits(exits, workers.joined())
        await unless_one_exits(exits, wait_until_ready(router.url, settings, is_router=True))
        display.step(router.name, router.whereabouts, done=True)

    async def keep_alive(self, frozen_after_s: float) -> None:
        """Returns only by raising, when it gives up on a server."""
        assert self._router
        await until_one_fails(self._workers.keep_alive(), self._router.keep_alive(frozen_after_s))

    async def drain(self, grace_s: float) -> None:
        """The router first, since it may have to move a request. All share the one grace period."""
        assert self._router
        self._display.mute(f"draining, for at most {grace_s:g} s")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self._router.drain()
                await self._workers.drain()
        await self._router.stop()  # so that its clients hear why, and not of lost workers

    async def stop(self) -> None:
        self._display.mute()
        await asyncio.gather(*(part.stop() for part in (self._workers, self._router) if part))


def _workers(settings: UpSettings, display: UpDisplay) -> Workers:
    if settings.on_ray.ray is None:
        return LocalWorkers(settings, display)
    # Ray would take a SIGTERM for a crash, and print its stack.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    try:
        from ..ray.workers import RayWorkers
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise SetupError("--ray needs the package ray; install twostroke with its extra `ray`") from None
    return RayWorkers(settings, display)


def _fetch_model(settings: UpSettings) -> None:
    """Finds a wrong name before any worker starts, and fills the hub's cache for those on this machine."""
    engine = settings.engine
    if not os.path.isdir(engine.model_path):
        print(f"model: fetching {engine.model_path}", flush=True)
    if not sys.stderr.isatty():
        disable_progress_bars()
    model_folder(engine.model_path, with_weights=engine.load_format != "dummy" and not settings.on_ray.ray)


def _router_settings(settings: UpSettings, urls: dict[str, list[WorkerUrl]]) -> RouterSettings:
    """Returns the router's settings. It inherits each flag of `up` that it also has."""
    shared = {each.name for each in fields(RouterSettings)} & {each.name for each in fields(settings)}
    # The router learns the tokenizer from the workers, and its `prefill` and `decode` are URLs, not counts.
    names = shared - {"tokenizer_path", "prefill", "decode"}
    return RouterSettings(
        **{name: getattr(settings, name) for name in names},
        prefill=tuple(urls["prefill"]),
        decode=tuple(urls.get("null") or urls["decode"]),
        unsplit="null" in urls,
        frozen_after_s=settings.frozen_after_s,
    )
