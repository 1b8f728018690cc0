"""`twostroke up`: starts a router and its workers on this machine, keeps them alive, and stops them."""

import asyncio
import contextlib
import functools
import os
import socket
import sys
from dataclasses import fields

from huggingface_hub.utils.tqdm import disable_progress_bars

from ..common.errors import SetupError
from ..common.settings import EngineSettings, RouterSettings, ServerSettings, WorkerSettings, WorkerUrl
from ..engine.models.hub import model_folder
from .child import probe_gpus, unless_one_ends
from .cluster_plan import gpus_of, plan_workers
from .cores import usable_cores
from .http_server import serving, still_loading
from .lifetime import Signals, in_thread
from .listener import bind_http, local_url, loopback_of
from .readiness import wait_until_ready
from .reports import Gpu, Serving
from .supervised import Supervised
from .up_display import UpDisplay, invitation
from .up_settings import FOR_THE_ROUTER, UpSettings


async def run_cluster(settings: UpSettings, listener: socket.socket, signals: Signals) -> None:
    url = local_url(settings, listener)
    async with serving(still_loading, listener, settings, drain=True):
        await in_thread(lambda: _fetch_model(settings.engine))
    cluster = _Cluster(UpDisplay(logs_json=settings.telemetry.log_format == "json"))
    try:
        with cluster.display:
            await cluster.start(settings, listener)
        model = settings.served_model_name or settings.engine.model_path
        print(invitation(url, model, needs_key=bool(settings.api_key)), flush=True)
        try:
            await signals.until_drain(cluster.keep_alive())
        except SetupError:
            await cluster.drain(settings.shutdown_grace_period_secs)
            raise
        await cluster.drain(settings.shutdown_grace_period_secs)
    finally:
        await cluster.stop()


class _Cluster:
    def __init__(self, display: UpDisplay) -> None:
        self.display = display
        self._servers: list[Supervised] = []  # the router is the last
        self._endings: list[asyncio.Task[str]] = []  # of their first lives

    async def start(self, settings: UpSettings, listener: socket.socket) -> None:
        gpus = [] if settings.engine.device == "cpu" else await self._probe_gpus()
        urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        # Binding the workers' ports here lets the router start beside them, knowing their addresses.
        for name, worker in plan_workers(settings, loopback_of(settings.host), gpus, usable_cores()).items():
            server = self._add(name, worker, bind_http(worker), f"{_describe_share(worker, gpus)}, ")
            urls[worker.disaggregation_mode].append(WorkerUrl(url=server.url))
        router = self._add("router", _router_settings(settings, urls), listener, "")

        async def started(server: Supervised) -> None:
            await server.child.ready(Serving)
            if server is router:
                self.display.step(server.name, "waiting for the workers")
            else:
                self.display.step(server.name, server.whereabouts, done=True)

        async def all_started() -> None:
            await asyncio.gather(*map(started, self._servers))

        await unless_one_ends(self._endings, all_started())
        await unless_one_ends(self._endings, wait_until_ready(router.url, settings, is_router=True))
        self.display.step(router.name, router.whereabouts, done=True)

    async def keep_alive(self) -> None:
        """Returns only by raising, when it gives up on a server."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for server, ending in zip(self._servers, self._endings, strict=True):
                    tasks.create_task(server.keep_alive(ending))
        except* SetupError as errors:
            raise errors.exceptions[0] from None

    async def drain(self, grace_s: float) -> None:
        """The router first, since it may have to move a request. All share the one grace period."""
        self.display.log("up", f"draining, for at most {grace_s:g} s")
        self.display.mute()
        *workers, router = self._servers
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await router.drain()
                await asyncio.gather(*(worker.drain() for worker in workers))
        await router.stop()  # so that its clients hear why, and not of lost workers

    async def stop(self) -> None:
        self.display.mute()
        await asyncio.gather(*(server.stop() for server in self._servers))

    async def _probe_gpus(self) -> list[Gpu]:
        self.display.step("devices", "looking for GPUs")
        gpus = (await probe_gpus(functools.partial(self.display.log, "devices"))).gpus
        self.display.step("devices", ", ".join(gpu.name for gpu in gpus) or "no GPU found", done=True)
        return gpus

    def _add(self, name: str, settings: ServerSettings, listener: socket.socket, note: str) -> Supervised:
        self._servers.append(server := Supervised(name, settings, listener, note, self.display))
        self._endings.append(asyncio.create_task(server.child.ended()))
        return server


def _fetch_model(engine: EngineSettings) -> None:
    """Fills the hub's cache once for all workers, and finds a wrong name before any of them starts."""
    if not os.path.isdir(engine.model_path):
        print(f"model: fetching {engine.model_path}", flush=True)
    if not sys.stderr.isatty():
        disable_progress_bars()
    model_folder(engine.model_path, with_weights=engine.load_format != "dummy")


def _router_settings(settings: UpSettings, urls: dict[str, list[WorkerUrl]]) -> RouterSettings:
    names = [*(each.name for each in fields(ServerSettings)), *FOR_THE_ROUTER]
    return RouterSettings(
        **{name: getattr(settings, name) for name in names},
        prefill=tuple(urls["prefill"]),
        decode=tuple(urls["decode"]),
    )


def _describe_share(worker: WorkerSettings, gpus: list[Gpu]) -> str:
    engine, gpu_ids = worker.engine, "+".join(map(str, gpus_of(worker, worker.engine.base_gpu_id)))
    place = f"GPU {gpu_ids}" if gpus else f"{engine.cpu_threads} CPU thread(s)"
    return f"{place}, {engine.mem_fraction_static:.0%} of memory, {worker.disaggregation_transfer_backend}"
