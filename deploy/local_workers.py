"""The workers of `up` on this machine."""

import asyncio
import functools
import socket

from ..common.settings import WorkerSettings, WorkerUrl
from .child import probe_gpus
from .cluster_plan import gpu_for_lanes, gpus_of, plan_workers
from .cores import usable_cores
from .lifetime import until_one_fails
from .listener import bind_http, loopback_of
from .reports import Gpu, Serving
from .supervised import Supervised
from .up_display import UpDisplay
from .up_settings import UpSettings


class LocalWorkers:
    def __init__(self, settings: UpSettings, display: UpDisplay) -> None:
        self.urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        self.link: socket.socket | None = None
        self._settings, self._display = settings, display
        self._servers: list[Supervised] = []

    async def launch(self) -> None:
        settings = self._settings
        gpus = [] if settings.engine.device == "cpu" else await self._probe_gpus()
        # Binding the workers' ports here lets the router start beside them, knowing their addresses.
        for name, worker in plan_workers(settings, loopback_of(settings.host), gpus, usable_cores()).items():
            note = f"{_describe_share(worker, gpus)}, "
            self._servers.append(server := Supervised(name, worker, bind_http(worker), note, self._display))
            self.urls.setdefault(worker.disaggregation_mode, []).append(WorkerUrl(url=server.url))

    async def started(self) -> None:
        async def started(server: Supervised) -> None:
            await server.child.ready(Serving)
            self._display.step(server.name, server.whereabouts, done=True)

        await until_one_fails(*map(started, self._servers))

    @property
    def endings(self) -> list[asyncio.Future[str]]:
        return [server.first_ending for server in self._servers]

    async def keep_alive(self) -> None:
        await until_one_fails(*(server.keep_alive(self._settings.frozen_after_s) for server in self._servers))

    async def drain(self) -> None:
        await asyncio.gather(*(server.drain() for server in self._servers))

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self._servers))

    async def _probe_gpus(self) -> list[Gpu]:
        self._display.step("devices", "looking for GPUs")
        log = functools.partial(self._display.log, "devices")
        gpus = (await probe_gpus(log, gpu_for_lanes(self._settings))).gpus
        self._display.step("devices", ", ".join(gpu.name for gpu in gpus) or "no GPU found", done=True)
        return gpus


def _describe_share(worker: WorkerSettings, gpus: list[Gpu]) -> str:
    engine, gpu_ids = worker.engine, "+".join(map(str, gpus_of(worker, worker.engine.base_gpu_id)))
    place = f"GPU {gpu_ids}" if gpus else f"{engine.cpu_threads} CPU thread(s)"
    between = worker.disaggregation_transfer_backend or "both phases"
    return f"{place}, {engine.mem_fraction_static:.0%} of memory, {between}"
