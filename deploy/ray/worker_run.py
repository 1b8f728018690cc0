"""One run of a worker on Ray, from the creation of its actors to their end. A `WorkerSlot` owns it."""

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
from .actor import HostActor
from .resources import Placement, settings_for_hosts
from .session import PlacementGroups

_SHORTAGE_POLL_S = 1.0
_RAY_TIMEOUT_S = 2.0

_RemoteHostActor: Any = ray.remote(HostActor)


class WorkerRun:
    """Starts, watches and stops one worker, through one `HostActor` on each of its hosts.

    Its methods raise only `SetupError`, even if an actor dies.
    """

    def __init__(
        self,
        settings: UpSettings,
        groups: PlacementGroups,
        display: UpDisplay,
        name: str,
        group: PlacementGroup,
    ) -> None:
        self._settings, self._groups, self._display = settings, groups, display
        self._name, self._group = name, group
        self._actors: list[Any] = []
        self._has_started = False
        self._relays: list[asyncio.Task[None]] = []
        self._endings: list[asyncio.Task[tuple[str, bool]]] = []

    async def start(self, role: WorkerRole, on_shortage: Callable[[str | None], None]) -> str:
        """Starts the worker, and returns its URL once it serves.

        It waits without a time limit for Ray to place the actors, and tells `on_shortage` what is lacking
        meanwhile.
        """
        self._display.step(self._name, "waiting for Ray")
        with self._ray_errors_as_setup_errors():
            placements = await self._wait_for_placement(on_shortage)
            hosts = settings_for_hosts(self._settings, self._groups.resources, role, placements)
            self._display.step(self._name, f"starting on {_describe(placements)}")
            key, self._has_started = os.environ.get(KEY_VARIABLE, ""), True
            begun = await asyncio.gather(
                *(
                    actor.start.remote(self._name, host, key)
                    for actor, host in zip(self._actors, hosts, strict=True)
                )
            )
            for actor, placement, outcome in zip(self._actors, placements, begun, strict=True):
                if isinstance(outcome, Fatal):
                    raise SetupError(f"on {placement.ip}: {outcome.message}")
                self._relays.append(asyncio.create_task(self._relay(actor)))
                self._endings.append(asyncio.create_task(self._ending(actor, placement)))
        ready = asyncio.create_task(self._is_ready())
        try:
            await asyncio.wait([ready, *self._endings], return_when=asyncio.FIRST_COMPLETED)
            if not (ready.done() and ready.result()):
                raise SetupError((await self.ended())[0])
        finally:
            ready.cancel()
        url, pid = begun[0]
        self._display.step(self._name, f"ready at {url} ({_describe(placements)}, pid {pid})", done=True)
        return str(url)

    async def ended(self) -> tuple[str, bool]:
        """Waits until any host exits. Returns the cause, and whether the exit was requested."""
        done, _ = await asyncio.wait(self._endings, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def frozen(self, url: str) -> tuple[str, bool]:
        """Waits until the worker stops answering, and returns the same values as `ended`.

        `up` probes the worker itself, because the worker's actor may hang too.
        """
        return await until_frozen(self._name, url, self._settings.frozen_after_s), False

    async def drain(self) -> None:
        """Drains a worker that is serving. The time-out here matters only if the worker is frozen."""
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_grace_period_secs + STOP_TIMEOUT_S):
                await self._actors[0].drain.remote()

    async def stop(self) -> None:
        """Stops the servers and kills the actors, so that the placement group is free for another run."""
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

    async def _wait_for_placement(self, on_shortage: Callable[[str | None], None]) -> list[Placement]:
        async def locate() -> list[Placement]:
            return list(await asyncio.gather(*(actor.locate.remote() for actor in self._actors)))

        self._actors = await in_thread(self._create_actors)
        located = asyncio.create_task(locate())
        try:
            while not (await asyncio.wait([located], timeout=_SHORTAGE_POLL_S))[0]:
                on_shortage(await self._groups.shortage([self._group]))
        finally:
            located.cancel()
        on_shortage(None)
        placements = located.result()
        for placement in placements:
            if placement.version != __version__:
                raise SetupError(
                    f"the node {placement.ip} has twostroke {placement.version}, but `up` has {__version__}; "
                    "install the same version on every node"
                )
        return placements

    def _create_actors(self) -> list[Any]:
        bundle = self._groups.resources.bundle
        return [
            _RemoteHostActor.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote()
            for index in range(self._groups.resources.hosts)
        ]

    async def _is_ready(self) -> bool:
        with contextlib.suppress(RayError):
            return bool(await self._actors[0].is_ready.remote())
        return False

    async def _ending(self, actor: Any, placement: Placement) -> tuple[str, bool]:
        try:
            cause, was_requested = await actor.ended.remote()
        except RayError as error:
            cause, was_requested = self._describe_loss(error), False
        return f"on {placement.ip}: {cause}", was_requested

    async def _relay(self, actor: Any) -> None:
        """Shows the host's log lines and progress in the output of `up`."""
        with contextlib.suppress(RayError):
            while True:
                for item in await actor.output.remote():
                    if isinstance(item, Progress):
                        self._display.step(self._name, item.text)
                    else:
                        self._display.log(self._name, item)

    @contextlib.contextmanager
    def _ray_errors_as_setup_errors(self) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            raise SetupError(self._describe_loss(error)) from None

    def _describe_loss(self, error: RayError) -> str:
        """Keeps the last line of Ray's error, which has the cause, such as a dead node."""
        if isinstance(error, ActorUnavailableError):
            return f"the actor of {self._name} is unreachable"
        return f"Ray has lost {self._name}: {str(error).strip().splitlines()[-1].strip()[:300]}"


def _describe(placements: list[Placement]) -> str:
    return " and ".join(
        f"GPU {'+'.join(placement.gpu_ids)} of {placement.ip}" if placement.gpu_ids else placement.ip
        for placement in placements
    )
