"""Runs the workers of `up` as child processes on this machine. `placement.py` decides their devices."""

import asyncio
import functools
import socket
from collections import Counter
from dataclasses import replace

from ...common.config.router import WorkerUrl
from ...common.config.server import WorkerSettings
from ...common.errors import MODEL_DOES_NOT_FIT, SetupError
from ..doctor.handoff_check import check_handoffs
from ..process.child import probe_gpus, unless_one_exits
from ..process.environment import usable_cores
from ..process.parent import Gpu, Serving
from ..process.signals import until_one_fails
from ..server.listener import bind_http, local_url, loopback_of
from ..server.replicas import within_free_ram
from .display import UpDisplay
from .placement import gpus_of, pdmux_candidate_gpu, plan_workers
from .settings import UpSettings
from .supervisor import SupervisedServer


class LocalWorkers:
    """Implements `launcher.Workers` with one `SupervisedServer` for each worker."""

    def __init__(self, settings: UpSettings, display: UpDisplay) -> None:
        self.urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        self.link: socket.socket | None = None
        self._settings, self._display = settings, display
        self._servers: list[SupervisedServer] = []
        self._gpus: list[Gpu] = []
        self._plan: dict[str, WorkerSettings] = {}
        self._listeners: dict[str, socket.socket] = {}

    async def launch(self) -> None:
        settings = self._settings
        self._gpus = [] if settings.engine.device == "cpu" else await self._probe_gpus()
        settings = settings if self._gpus else within_free_ram(settings)
        self._plan = plan_workers(settings, loopback_of(settings.host), self._gpus, usable_cores())
        # The ports are bound here, so the router knows the workers' addresses and can start at the same time.
        for name, worker in self._plan.items():
            self._listeners[name] = bind_http(worker)
            self._start(name, worker)
            url = local_url(worker, self._listeners[name])
            self.urls.setdefault(worker.disaggregation_mode, []).append(WorkerUrl(url=url))

    async def started(self) -> None:
        """Waits for the workers and tests a hand-off, restarting them with TCP if the default backend fails.

        A driver can report peer access that does not work. A backend that the user named is never replaced.
        """
        await self._wait_until_serving()
        try:
            await check_handoffs(self.urls, self._settings)
        except SetupError as error:
            backends = {worker.disaggregation_transfer_backend for worker in self._plan.values()}
            if self._settings.disaggregation_transfer_backend or backends == {"tcp"}:
                raise
            self._display.log("up", f"{error}; starting the workers again, with the tcp backend")
            await self.stop()
            self._servers.clear()
            for name, worker in self._plan.items():
                self._start(name, replace(worker, disaggregation_transfer_backend="tcp"))
            await self._wait_until_serving()
            await check_handoffs(self.urls, self._settings)

    async def joined(self) -> None:
        """Returns at once, because the router got every worker's URL when it started."""

    @property
    def exits(self) -> list[asyncio.Future[str]]:
        return [server.first_exit for server in self._servers]

    async def keep_alive(self) -> None:
        await until_one_fails(*(server.keep_alive(self._settings.frozen_after_s) for server in self._servers))

    async def drain(self) -> None:
        await asyncio.gather(*(server.drain() for server in self._servers))

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self._servers))

    def _start(self, name: str, worker: WorkerSettings) -> None:
        note = f"{_describe_resources(worker, self._gpus)}, "
        self._servers.append(SupervisedServer(name, worker, self._listeners[name], note, self._display))

    async def _wait_until_serving(self) -> None:
        async def serving(server: SupervisedServer) -> None:
            await server.child.ready(Serving)
            self._display.step(server.name, server.ready_text, done=True)

        try:
            await unless_one_exits(self.exits, until_one_fails(*map(serving, self._servers)))
        except SetupError as error:
            sharing = max(Counter(worker.engine.base_gpu_id for worker in self._plan.values()).values())
            if MODEL_DOES_NOT_FIT not in str(error) or sharing == 1:
                raise
            raise SetupError(
                f"{error}. These figures are for one worker, and `up` divides --mem-fraction-static among "
                f"{sharing} workers on this device; `twostroke serve` runs a single worker"
            ) from None

    async def _probe_gpus(self) -> list[Gpu]:
        self._display.step("devices", "looking for GPUs")
        log = functools.partial(self._display.log, "devices")
        gpus = (await probe_gpus(log, pdmux_candidate_gpu(self._settings))).gpus
        self._display.step("devices", ", ".join(gpu.name for gpu in gpus) or "no GPU found", done=True)
        return gpus


def _describe_resources(worker: WorkerSettings, gpus: list[Gpu]) -> str:
    engine, gpu_ids = worker.engine, "+".join(map(str, gpus_of(worker, worker.engine.base_gpu_id)))
    devices = f"GPU {gpu_ids}" if gpus else f"{engine.cpu_threads} CPU thread(s)"
    transport = worker.disaggregation_transfer_backend or "both phases"
    return f"{devices}, {engine.mem_fraction_static:.0%} of memory, {transport}"
