"""The two pools on Ray: which seats there are, and how their numbers change."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING

from ...common.errors import SetupError
from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import ROLES, Pool, Pools, Sighting, Sizes
from .settings import RaySettings
from .worker_slot import Seat

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

    from .session import Groups
    from .worker_run import Life


class RayPools:
    def __init__(
        self,
        settings: RaySettings,
        groups: "Groups",
        new_life: Callable[[str, "PlacementGroup"], "Life"],
        spawn: Callable[[Coroutine[None, None, None]], object],
        log: Callable[[str], None],
    ) -> None:
        """Whoever gives `spawn` cancels its tasks in the end, which stops the workers at once."""
        self.seats: list[Seat] = []  # oldest first
        self._settings, self._groups, self._new_life = settings, groups, new_life
        self._spawn, self._log = spawn, log
        self._numbers = {role: itertools.count() for role in ROLES}
        self._changing = asyncio.Lock()
        self._is_draining = False

    def staying(self, role: WorkerRole) -> list[Seat]:
        return [seat for seat in self.seats if seat.role == role and not seat.is_leaving]

    @property
    def is_changing(self) -> bool:
        return self._changing.locked()

    def sizes(self) -> dict[WorkerRole, int]:
        return {role: len(self.staying(role)) for role in ROLES}

    def sightings(self) -> dict[WorkerRole, list[Sighting | None]]:
        return {role: [seat.sighting for seat in self.staying(role)] for role in ROLES}

    def describe(self) -> Pools:
        def pool(role: WorkerRole) -> Pool:
            members = [seat.describe() for seat in self.seats if seat.role == role]
            return Pool(len(self.staying(role)), *self._settings.bounds(role), members)

        return Pools(*map(pool, ROLES))

    def take_sightings(self, seen: Mapping[str, Sighting]) -> None:
        for seat in self.seats:
            seat.take_sighting(seen.get(seat.url or ""))

    async def resize(self, sizes: Sizes) -> None:
        """Returns once the new workers have room. After a `SetupError`, nothing has changed.

        A new worker takes over the group of one that leaves, so a full cluster can change its split.
        """
        wanted = {role: size for role in ROLES if (size := getattr(sizes, role)) is not None}
        for role, size in wanted.items():
            self._settings.check_size(role, size)
        async with self._changing:
            if self._is_draining:
                raise SetupError("`up` is stopping")
            coming: list[WorkerRole] = []
            going: list[Seat] = []
            for role, size in wanted.items():
                seats = sorted(self.staying(role), key=_worth, reverse=True)
                coming += [role] * (size - len(seats))
                going += seats[size:]
            spare = [*(seat for seat in self._last_in_each_group() if seat.is_leaving), *going]
            groups = await self._groups.reserve(max(0, len(coming) - len(spare)))
            for seat in going:
                self._log(f"draining {seat.name}")
                seat.leave()
            for role in coming:
                after = spare.pop(0) if spare else None
                name = f"{role}-{next(self._numbers[role])}"
                self.seats.append(seat := Seat(name, role, after.group if after else groups.pop(), self._log))
                self._spawn(self._run(seat, after))

    async def drain(self) -> None:
        async with self._changing:
            self._is_draining = True
            for seat in self.seats:
                seat.leave()
        await asyncio.gather(*(seat.is_empty.wait() for seat in self.seats))

    async def release(self) -> None:
        """For when the tasks have been cancelled."""
        await self._groups.release([seat.group for seat in self._last_in_each_group()])

    def _last_in_each_group(self) -> list[Seat]:
        return list({id(seat.group): seat for seat in self.seats}.values())

    async def _run(self, seat: Seat, after: Seat | None) -> None:
        await seat.run(lambda: self._new_life(seat.name, seat.group), after)
        async with self._changing:  # a change that is under way may count on this group
            if seat in self._last_in_each_group():
                await self._groups.release([seat.group])
            self.seats.remove(seat)


def _worth(seat: Seat) -> tuple[bool, bool, int]:
    """The least goes first, and among equals the newest, whose cache is the coldest."""
    return seat.is_usable, not seat.failure, seat.sighting.load if seat.sighting else 0
