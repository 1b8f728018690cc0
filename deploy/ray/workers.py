"""Runs the workers of `up --ray`: joins Ray, fills the pools, and handles the router's messages."""

import asyncio
import functools
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace

from ...common.auth.cluster_key import KEY_VARIABLE
from ...common.config.router import WorkerUrl
from ...common.errors import SetupError
from ...common.protocol.scaling import Answer, LinkEnd, Question, Sizes, open_link
from ..doctor.handoff_check import check_handoffs
from ..plan.profile import read_profile
from ..process.child import unless_one_exits
from ..process.environment import read_cluster_keys
from ..up.display import UpDisplay
from ..up.settings import UpSettings
from .autoscaler import Autoscaler
from .pools import RayPools
from .resources import worker_resources
from .session import POLL_S, PlacementGroups, connect, find_nodes
from .worker_run import WorkerRun
from .worker_slot import WorkerSlot

_DECIDE_EVERY_S = 1.0


class RayWorkers:
    """The Ray counterpart of `deploy/up/local_workers.py`, which `up`'s launcher drives the same way.

    The router reaches it through the socket `link`. Over that it reports the workers' state and its traffic,
    and forwards the requests of `twostroke scale`.
    """

    def __init__(self, settings: UpSettings, display: UpDisplay) -> None:
        self.urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        self.link: socket.socket | None
        self.link, ours = open_link()
        self._router = LinkEnd(ours)
        self._settings, self._display = settings, display
        self._pools: RayPools | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._is_up = False
        self._autoscaler: Autoscaler | None = None
        if path := settings.on_ray.profile:
            self._autoscaler = Autoscaler(read_profile(path), settings.on_ray, settings.num_schedulers)

    async def launch(self) -> None:
        """Joins Ray, and reserves resources for the initial workers, which then start in the background."""
        settings, display = _with_keys(self._settings), self._display
        assert settings.on_ray.ray
        display.step("ray", f"joining {settings.on_ray.ray}")
        await connect(settings.on_ray.ray)
        nodes = await find_nodes()
        groups = PlacementGroups(worker_resources(settings, nodes), settings.on_ray.placement_timeout_secs)
        display.step("ray", f"{len(nodes)} node(s); a worker takes {groups.resources}", done=True)
        new_run = functools.partial(WorkerRun, settings, groups, display)
        self._pools = RayPools(settings.on_ray, groups, new_run, self._spawn, self._log)
        await self._pools.resize(Sizes(*settings.pools))
        self._spawn(self._listen(self._pools))

    async def started(self) -> None:
        """Waits until all workers serve, and then checks that they can hand off KV to each other."""
        assert self._pools
        await unless_one_exits(self.exits, self._wait_for_all(lambda slot: slot.url))
        urls: dict[str, list[WorkerUrl]] = {"prefill": [], "decode": []}
        for slot in self._pools.slots:
            if slot.url:
                urls[slot.role].append(WorkerUrl(url=slot.url))
        await check_handoffs(urls, self._settings)

    async def joined(self) -> None:
        """Waits until the router has reported every worker."""
        await self._wait_for_all(lambda slot: slot.sighting)
        self._is_up = True

    @property
    def exits(self) -> list[asyncio.Future[str]]:
        return [self._crash]

    async def keep_alive(self) -> None:
        """Runs the autoscaler, if there is one, until a background task fails."""
        assert self._pools
        if self._autoscaler:
            self._spawn(self._autoscale(self._pools, self._autoscaler))
            self._spawn(self._simulate(self._autoscaler))
        await asyncio.shield(self._crash)

    async def drain(self) -> None:
        assert self._pools
        await self._pools.drain()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._pools:
            await self._pools.release()

    async def _wait_for_all(self, condition: Callable[[WorkerSlot], object]) -> None:
        assert self._pools
        while not all(map(condition, self._pools.slots)):
            if failed := next((slot for slot in self._pools.slots if slot.failure), None):
                raise SetupError(f"{failed.name} did not start: {failed.failure}")
            await asyncio.sleep(POLL_S)

    async def _listen(self, pools: RayPools) -> None:
        while True:
            question = await self._router.receive(Question)
            pools.on_sightings(question.seen)
            if self._autoscaler:
                self._autoscaler.observe(time.monotonic(), question.traffic, pools.sightings())
            self._spawn(self._answer(pools, question))

    async def _autoscale(self, pools: RayPools, autoscaler: Autoscaler) -> None:
        while True:
            await asyncio.sleep(_DECIDE_EVERY_S)
            if not pools.is_changing and (decision := autoscaler.decide(time.monotonic(), pools.sizes())):
                self._log(f"scaling to {decision}")
                try:
                    await pools.resize(Sizes(**decision.sizes))
                except SetupError as error:
                    self._log(f"the pools were not scaled: {error}")
                    autoscaler.on_placement_failed(time.monotonic())

    async def _simulate(self, autoscaler: Autoscaler) -> None:
        window_s = self._settings.on_ray.scale_window_secs
        await autoscaler.sizer.keep_corrected(lambda: autoscaler.load(time.monotonic()), window_s, self._log)

    async def _answer(self, pools: RayPools, question: Question) -> None:
        refusal = None
        if question.sizes:
            try:
                await pools.resize(question.sizes)
            except SetupError as error:
                refusal = f"the pools stay as they are: {error}"
        await self._router.send(Answer(question.id, pools.describe(), refusal))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """Starts a background task. If it raises, `up` ends with its exception."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()) and not self._crash.done():
                self._crash.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)

    def _log(self, line: str) -> None:
        if self._is_up:  # During start-up, a failure ends `up` with an error message instead.
            self._display.log("up", line)


def _with_keys(settings: UpSettings) -> UpSettings:
    """Generates the cluster key and the API key if the user gave none, since workers listen beyond loopback.

    The router inherits the cluster key. Its signature gives the router access to the worker routes that it
    needs.
    """
    if not read_cluster_keys().keys:
        if settings.allow_unauthenticated:
            return settings
        os.environ[KEY_VARIABLE] = secrets.token_hex(32)
    return replace(settings, api_key=settings.api_key or secrets.token_hex(32))
