"""The entry point of `twostroke up`, which starts a router and its workers, supervises them, and stops them.

The workers are `LocalWorkers` on this machine or `RayWorkers` on a Ray cluster. The router is always a child
process here. Its port answers 503 until the workers have loaded and passed a test hand-off.
"""

import asyncio
import contextlib
import os
import socket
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
from .display import UpDisplay, ready_message
from .local_workers import LocalWorkers
from .probes import wait_until_ready
from .settings import UpSettings
from .supervisor import SupervisedServer


class Workers(Protocol):
    """The workers of a cluster. `LocalWorkers` runs them on this machine, and `RayWorkers` on Ray.

    After `launch`, the router learns of them either from `urls`, which is keyed by role, or over `link`.
    """

    urls: dict[str, list[WorkerUrl]]
    link: socket.socket | None

    async def launch(self) -> None:
        """Starts the workers, without waiting for them to load."""

    async def started(self) -> None:
        """Returns once all workers serve and have passed a test hand-off. Raises if one fails first."""

    async def joined(self) -> None:
        """Returns once the router, which starts serving after `started`, knows every worker."""

    @property
    def exits(self) -> list[asyncio.Future[str]]:
        """Futures that abort the start-up if they complete. Each result is the reason."""

    async def keep_alive(self) -> None:
        """Restarts workers that exit or freeze. It never returns, and raises if it gives up."""

    async def drain(self) -> None:
        """Lets every worker finish its open requests and exit."""

    async def stop(self) -> None:
        """Stops every worker at once."""


async def run_cluster(settings: UpSettings, listener: socket.socket, signals: Signals) -> None:
    """Runs the cluster until a signal stops it. `listener` is the router's HTTP socket, already bound."""
    url, display = local_url(settings, listener), UpDisplay(logs_json=settings.telemetry.log_format == "json")
    async with serving(still_loading, listener, settings, drain=True):
        await in_thread(lambda: _fetch_model(settings))
    workers, router = _create_workers(settings, display), None
    try:
        with display:
            async with serving(still_loading, listener, settings, drain=True):
                await workers.launch()
            # The router imports its libraries while the workers load, and serves once `release` is closed.
            release, start_socket = socket.socketpair()
            sockets = [start_socket, workers.link] if workers.link else [start_socket]
            router_settings = _router_settings(settings, workers.urls)
            router = SupervisedServer("router", router_settings, listener, "", display, sockets)
            display.step(router.name, "waiting for the workers")
            await unless_one_exits([router.first_exit], workers.started())
            release.close()
            exits = [*workers.exits, router.first_exit]
            await unless_one_exits(exits, router.child.ready(Serving))
            await unless_one_exits(exits, workers.joined())
            await unless_one_exits(exits, wait_until_ready(router.url, settings, is_router=True))
            display.step(router.name, router.ready_text, done=True)
        model = settings.served_model_name or settings.engine.model_path
        print(ready_message(url, model, needs_key=bool(settings.api_key)), flush=True)
        supervision = until_one_fails(workers.keep_alive(), router.keep_alive(settings.frozen_after_s))
        try:
            await signals.until_drain(supervision)
        except SetupError:  # A server keeps crashing, but the others can still finish their requests.
            await _drain(router, workers, display, settings.shutdown_grace_period_secs)
            raise
        await _drain(router, workers, display, settings.shutdown_grace_period_secs)
    finally:
        display.mute()
        await asyncio.gather(*(part.stop() for part in (workers, router) if part))


async def _drain(router: SupervisedServer, workers: Workers, display: UpDisplay, grace_s: float) -> None:
    """Drains the router and then the workers, within one grace period.

    The router goes first, because it may have to move a request to another worker.
    """
    display.mute(f"draining, for at most {grace_s:g} s")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(grace_s):
            await router.drain()
            await workers.drain()
    await router.stop()  # Its clients then learn of the shutdown, and not of lost workers.


def _create_workers(settings: UpSettings, display: UpDisplay) -> Workers:
    if settings.on_ray.ray is None:
        return LocalWorkers(settings, display)
    # Otherwise Ray treats SIGTERM as a crash, and prints a stack trace.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    try:
        from ..ray.workers import RayWorkers
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise SetupError("--ray needs the package ray; install twostroke with its extra `ray`") from None
    return RayWorkers(settings, display)


def _fetch_model(settings: UpSettings) -> None:
    """Downloads the model's configuration, so that a wrong name fails before any worker starts.

    The workers download the weights, once they know that the model fits.
    """
    engine = settings.engine
    if not os.path.isdir(engine.model_path):
        print(f"model: fetching {engine.model_path}", flush=True)
    disable_progress_bars()
    model_folder(engine.model_path, with_weights=False)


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
