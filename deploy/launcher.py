"""`twostroke up`: starts a router and its workers on this machine, watches them, and stops them."""

import asyncio
import functools
import os
import socket
import sys
from dataclasses import fields

from huggingface_hub.utils.tqdm import disable_progress_bars

from ..common.errors import SetupError
from ..common.settings import EngineSettings, RouterSettings, ServerSettings, WorkerSettings, WorkerUrl
from ..engine.models.hub import model_folder
from .child import Child, unless_one_ends
from .cluster_plan import gpus_of, plan_workers
from .cores import usable_cores
from .http_server import serving, still_loading
from .lifetime import in_thread
from .listener import bind_http, local_url, loopback_of
from .readiness import wait_until_ready
from .reports import Gpu, GpusFound, Serving
from .up_display import UpDisplay, invitation
from .up_settings import UpSettings

_STOP_TIMEOUT_S = 5.0  # longer than a worker takes to force its own engine


async def run_cluster(settings: UpSettings, listener: socket.socket) -> None:
    url = local_url(settings, listener)
    async with serving(still_loading, listener, settings, drain=True):
        await in_thread(lambda: _fetch_model(settings.engine))
    cluster = _Cluster(UpDisplay())
    try:
        with cluster.display:
            await cluster.start(settings, listener, url)
        model = settings.served_model_name or settings.engine.model_path
        print(invitation(url, model, needs_key=bool(settings.api_key)), flush=True)
        await cluster.watch()
    finally:
        await cluster.stop()


class _Cluster:
    def __init__(self, display: UpDisplay) -> None:
        self.display = display
        self._children: list[Child] = []
        self._roles: dict[Child, str] = {}  # the servers that still run
        self._deaths: dict[asyncio.Task[str], Child] = {}

    async def start(self, settings: UpSettings, listener: socket.socket, url: str) -> None:
        gpus = [] if settings.engine.device == "cpu" else await self._probe_gpus()
        workers = plan_workers(settings, loopback_of(settings.host), gpus, usable_cores())
        urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        starts = []
        # Binding the workers' ports here lets the router start beside them, knowing their addresses.
        for name, worker in workers.items():
            worker_listener = bind_http(worker)
            worker_url = local_url(worker, worker_listener)
            urls[worker.disaggregation_mode].append(WorkerUrl(url=worker_url))
            child = self._start_server(name, worker.disaggregation_mode, worker, worker_listener)
            starts.append(
                (child, f"ready at {worker_url} ({_describe_share(worker, gpus)}, pid {child.pid})")
            )
        router = self._start_server("router", "router", _router_settings(settings, urls), listener)
        starts.append((router, "waiting for the workers"))

        async def started(child: Child, text: str) -> None:
            await child.ready(Serving)
            self.display.step(child.name, text, done=child is not router)

        async def all_started() -> None:
            await asyncio.gather(*(started(*start) for start in starts))

        await unless_one_ends(self._deaths, all_started())
        await unless_one_ends(self._deaths, wait_until_ready(url, settings, is_router=True))
        self.display.step("router", f"ready at {url} (pid {router.pid})", done=True)

    async def watch(self) -> None:
        """Returns only by raising, once a role has no process left."""
        while True:
            done, _ = await asyncio.wait(self._deaths, return_when=asyncio.FIRST_COMPLETED)
            death = done.pop()
            role = self._roles.pop(self._deaths.pop(death))
            left = list(self._roles.values()).count(role)
            if not left:
                raise SetupError(f"{death.result()}; the cluster cannot serve without it")
            self.display.log("up", f"{death.result()}; serving on with {left} {role} worker(s)")

    async def stop(self) -> None:
        self.display.mute()
        await asyncio.gather(*(child.stop(_STOP_TIMEOUT_S) for child in self._children))

    async def _probe_gpus(self) -> list[Gpu]:
        self.display.step("devices", "looking for GPUs")
        gpus = (await self._spawn("devices", "gpu_probe", None).ready(GpusFound)).gpus
        self.display.step("devices", ", ".join(gpu.name for gpu in gpus) or "no GPU found", done=True)
        return gpus

    def _start_server(self, name: str, role: str, settings: object, listener: socket.socket) -> Child:
        self.display.step(name, "starting")
        with listener:  # our copy would keep the port open after the child's death
            child = self._spawn(name, "server_process", settings, listener)
        self._roles[child] = role
        self._deaths[asyncio.create_task(child.ended())] = child
        return child

    def _spawn(
        self, name: str, module: str, settings: object, listener: socket.socket | None = None
    ) -> Child:
        child = Child(
            name,
            module,
            settings,
            on_progress=functools.partial(self.display.step, name),
            on_output=functools.partial(self.display.log, name),
            listener=listener,
        )
        self._children.append(child)
        return child


def _fetch_model(engine: EngineSettings) -> None:
    """Fills the hub's cache once for all workers, and finds a wrong name before any of them starts."""
    if not os.path.isdir(engine.model_path):
        print(f"model: fetching {engine.model_path}", flush=True)
    if not sys.stderr.isatty():
        disable_progress_bars()
    model_folder(engine.model_path, with_weights=engine.load_format != "dummy")


def _router_settings(settings: UpSettings, urls: dict[str, list[WorkerUrl]]) -> RouterSettings:
    return RouterSettings(
        **{each.name: getattr(settings, each.name) for each in fields(ServerSettings)},
        prefill=tuple(urls["prefill"]),
        decode=tuple(urls["decode"]),
        policy=settings.policy,
        health_check_timeout_secs=settings.health_check_timeout_secs,
    )


def _describe_share(worker: WorkerSettings, gpus: list[Gpu]) -> str:
    engine, gpu_ids = worker.engine, "+".join(map(str, gpus_of(worker, worker.engine.base_gpu_id)))
    place = f"GPU {gpu_ids}" if gpus else f"{engine.cpu_threads} CPU thread(s)"
    return f"{place}, {engine.mem_fraction_static:.0%} of memory, {worker.disaggregation_transfer_backend}"
