"""One worker's place in a pool, which is filled again whenever that worker ends."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...common.errors import SetupError
from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import Member, Sighting
from ..process.signals import first_of
from ..up.supervisor import Deaths

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

    from .worker_run import Life

_MAX_PROBLEM_CHARS = 600  # so that all seats fit in one message to the router


class Seat:
    """Unlike a server on one machine, it is never given up on: a bad node must not stop a fleet."""

    def __init__(
        self, name: str, role: WorkerRole, group: "PlacementGroup", log: Callable[[str], None]
    ) -> None:
        self.name, self.role, self.group, self._log = name, role, group, log
        self.url: str | None = None  # while its worker serves
        self.sighting: Sighting | None = None
        self.failure: str | None = None  # why the latest start has failed, or cannot begin
        self.is_empty = asyncio.Event()  # for good
        self._leaving = asyncio.Event()
        self._removed = asyncio.Event()
        self._life: Life | None = None
        self._lacks_room = False

    @property
    def is_leaving(self) -> bool:
        return self._leaving.is_set()

    @property
    def is_usable(self) -> bool:
        return self.sighting is not None and self.sighting.takes_requests

    def describe(self) -> Member:
        problem = self.failure or (self.sighting and self.sighting.problem) or None
        problem = problem and problem[:_MAX_PROBLEM_CHARS]
        if self.is_leaving:
            return Member(self.name, "draining", self.url, None)
        if self.sighting and not self.sighting.problem:
            return Member(self.name, "ready", self.url, None if self.is_usable else "it is cordoned")
        return Member(self.name, "failing" if self.failure else "starting", self.url, problem)

    def take_sighting(self, sighting: Sighting | None) -> None:
        self.sighting = sighting
        if sighting and sighting.was_removed:
            self._removed.set()
        elif sighting:
            self.role = sighting.role  # the router may have switched it

    def leave(self) -> None:
        self._leaving.set()

    async def run(self, new_life: Callable[[], "Life"], after: "Seat | None") -> None:
        """Until it has left. `after` has the same group, and is leaving."""
        try:
            if after:
                await after.is_empty.wait()
            await first_of(self._keep_filled(new_life), self._leaving.wait())
            if self._life and self.url:
                await self._life.drain()
        finally:
            await self._vacate()
            self.is_empty.set()

    async def _keep_filled(self, new_life: Callable[[], "Life"]) -> None:
        deaths = Deaths()
        while not self.is_leaving:
            self._life = life = new_life()
            self._removed.clear()
            try:
                self.url = await life.start(self.role, self._take_shortage)
                self.failure = None
                deaths.note_ready()
                cause, was_asked = await first_of(
                    life.ended(), life.frozen(self.url), self._drain_once_removed(life)
                )
            except SetupError as error:
                cause, was_asked = str(error), False
                self.failure = cause
            pause_s = deaths.note_end(was_asked=was_asked)
            self._log(f"{cause}; replacing it in {pause_s:g} s")
            await self._vacate()
            await asyncio.sleep(pause_s)

    async def _drain_once_removed(self, life: "Life") -> tuple[str, bool]:
        await self._removed.wait()
        await life.drain()
        return f"{self.name} was removed from the router", True

    def _take_shortage(self, shortage: str | None) -> None:
        if shortage and not self._lacks_room:
            self._log(f"{self.name} waits: {shortage}")
        if shortage or self._lacks_room:
            self.failure = shortage
        self._lacks_room = bool(shortage)

    async def _vacate(self) -> None:
        self.url = self.sighting = None
        if self._life:
            await self._life.stop()
            self._life = None
