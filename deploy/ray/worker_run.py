"""One run of a worker on Ray, from its actors' creation to their end."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ... import __version__
from ...common.auth.cluster_key import KEY_VARIABLE
from ...common.errors import SetupError
from ...common.protocol.registration import WorkerRole
from ..process.child import STOP_TIMEOUT_S
from ..process.parent import Fatal, Progress
from ..process.signals import in_thread
from ..up.display import UpDisplay
from ..up.probes import until_frozen
from ..up.settings import UpSettings
from .actor import Host
from .resources import Place, plan_hosts
from .session import Groups

_LOOK_EVERY_S = 1.0
_RAY_TIMEOUT_S = 2.0

_HostActor: Any = ray.remote(Host)


class Life:
    """Its methods raise only `SetupError`, whatever becomes of the actors."""

    def __init__(
        self, settings: UpSettings, groups: Groups, display: UpDisplay, name: str, group: PlacementGroup
    ) -> None:
        self._settings, self._groups, self._display = settings, groups, display
        self._name, self._group = name, group
        self._actors: list[Any] = []
        self._has_started = False
        self._relays: list[asyncio.Task[None]] = []
        self._endings: list[asyncio.Task[tuple[str, bool]]] = []

    async def start(self, role: WorkerRole, on_shortage: Callable[[str | None], None]) -> str:
        """Waits for a place for as long as that takes, and then until the worker serves. Returns its URL."""
        self._display.step(self._name, "waiting for Ray")
        with self._as_loss():
            places = await self._place(on_shortage)
            hosts = plan_hosts(self._settings, self._groups.footprint, role, places)
            self._display.step(self._name, f"starting on {_describe(places)}")
            key, self._has_started = os.environ.get(KEY_VARIABLE, ""), True
            begun = await asyncio.gather(
                *(
                    actor.start.remote(self._name, host, key)
                    for actor, host in zip(self._actors, hosts, strict=True)
                )
            )
            for actor, place, outcome in zip(self._actors, places, begun, strict=True):
                if isinstance(outcome, Fatal):
                    raise SetupError(f"on {place.ip}: {outcome.message}")
                self._relays.append(asyncio.create_task(self._relay(actor)))
                self._endings.append(asyncio.create_task(self._ending(actor, place)))
        ready = asyncio.create_task(self._is_ready())
        try:
            await asyncio.wait([ready, *self._endings], return_when=asyncio.FIRST_COMPLETED)
            if not (ready.done() and ready.result()):
                raise SetupError((await self.ended())[0])
        finally:
            ready.cancel()
        url, pid = begun[0]
        self._display.step(self._name, f"ready at {url} ({_describe(places)}, pid {pid})", done=True)
        return str(url)

    async def ended(self) -> tuple[str, bool]:
        """Waits for any of its hosts to end. Returns why, and whether somebody had asked for it."""
        done, _ = await asyncio.wait(self._endings, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def frozen(self, url: str) -> tuple[str, bool]:
        """Like `ended`. It is asked from here, since its actor may have frozen with it."""
        return await until_frozen(self._name, url, self._settings.frozen_after_s), False

    async def drain(self) -> None:
        """For a worker that serves. Its own grace period bounds this, unless it is frozen."""
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_grace_period_secs + STOP_TIMEOUT_S):
                await self._actors[0].drain.remote()

    async def stop(self) -> None:
        """Leaves the group empty."""
        if self._has_started:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_TIMEOUT_S + _RAY_TIMEOUT_S):
                    await asyncio.gather(
                        *(each.stop.remote() for each in self._actors), return_exceptions=True
                    )
        for task in (*self._relays, *self._endings):
            task.cancel()
        actors, self._actors = self._actors, []
        with contextlib.suppress(RayError, TimeoutError):
            await asyncio.wait_for(in_thread(lambda: [ray.kill(actor) for actor in actors]), _RAY_TIMEOUT_S)

    async def _place(self, on_shortage: Callable[[str | None], None]) -> list[Place]:
        async def locate() -> list[Place]:
            return list(await asyncio.gather(*(actor.locate.remote() for actor in self._actors)))

        self._actors = await in_thread(self._create_actors)
        located = asyncio.create_task(locate())
        try:
            while not (await asyncio.wait([located], timeout=_LOOK_EVERY_S))[0]:
                on_shortage(await self._groups.shortage([self._group]))
        finally:
            located.cancel()
        on_shortage(None)
        places = located.result()
        for place in places:
            if place.version != __version__:
                raise SetupError(
                    f"the node {place.ip} has twostroke {place.version}, but this one {__version__}"
                )
        return places

    def _create_actors(self) -> list[Any]:
        bundle = self._groups.footprint.bundle
        return [
            _HostActor.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote()
            for index in range(self._groups.footprint.hosts)
        ]

    async def _is_ready(self) -> bool:
        with contextlib.suppress(RayError):
            return bool(await self._actors[0].is_ready.remote())
        return False

    async def _ending(self, actor: Any, place: Place) -> tuple[str, bool]:
        try:
            cause, was_asked = await actor.ended.remote()
        except RayError as error:
            cause, was_asked = self._loss(error), False
        return f"on {place.ip}: {cause}", was_asked

    async def _relay(self, actor: Any) -> None:
        with contextlib.suppress(RayError):
            while True:
                for item in await actor.output.remote():
                    if isinstance(item, Progress):
                        self._display.step(self._name, item.text)
                    else:
                        self._display.log(self._name, item)

    @contextlib.contextmanager
    def _as_loss(self) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            raise SetupError(self._loss(error)) from None

    def _loss(self, error: RayError) -> str:
        """Ray's last line has the cause, such as a dead node or a module that a node lacks."""
        if isinstance(error, ActorUnavailableError):
            return f"the actor of {self._name} is out of reach"
        return f"Ray has lost {self._name}: {str(error).strip().splitlines()[-1].strip()[:300]}"


def _describe(places: list[Place]) -> str:
    return " and ".join(
        f"GPU {'+'.join(place.gpu_ids)} of {place.ip}" if place.gpu_ids else place.ip for place in places
    )
