"""Keeps the prefill pool and the decode pool on Ray, and resizes them for `scale` and the autoscaler."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING

from ...common.errors import SetupError
from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import ROLES, Pool, Pools, Sighting, Sizes
from .settings import RaySettings
from .worker_slot import WorkerSlot

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

    from .session import PlacementGroups
    from .worker_run import WorkerRun


class RayPools:
    """Holds one `WorkerSlot` for each worker, and reserves and releases their placement groups."""

    def __init__(
        self,
        settings: RaySettings,
        groups: "PlacementGroups",
        new_run: Callable[[str, "PlacementGroup"], "WorkerRun"],
        spawn: Callable[[Coroutine[None, None, None]], object],
        log: Callable[[str], None],
    ) -> None:
        """The owner of `spawn` must cancel the spawned tasks at shutdown, which stops the workers at once."""
        self.slots: list[WorkerSlot] = []  # oldest first
        self._settings, self._groups, self._new_run = settings, groups, new_run
        self._spawn, self._log = spawn, log
        self._numbers = {role: itertools.count() for role in ROLES}
        self._changing = asyncio.Lock()
        self._is_draining = False

    def staying(self, role: WorkerRole) -> list[WorkerSlot]:
        """Returns the slots of this role that are not draining."""
        return [slot for slot in self.slots if slot.role == role and not slot.is_leaving]

    @property
    def is_changing(self) -> bool:
        return self._changing.locked()

    def sizes(self) -> dict[WorkerRole, int]:
        return {role: len(self.staying(role)) for role in ROLES}

    def sightings(self) -> dict[WorkerRole, list[Sighting | None]]:
        return {role: [slot.sighting for slot in self.staying(role)] for role in ROLES}

    def describe(self) -> Pools:
        def pool(role: WorkerRole) -> Pool:
            members = [slot.describe() for slot in self.slots if slot.role == role]
            return Pool(len(self.staying(role)), *self._settings.bounds(role), members)

        return Pools(*map(pool, ROLES))

    def on_sightings(self, seen: Mapping[str, Sighting]) -> None:
        """Gives each slot the router's latest view of its worker. `seen` is keyed by URL."""
        for slot in self.slots:
            slot.on_sighting(seen.get(slot.url or ""))

    async def resize(self, sizes: Sizes) -> None:
        """Changes the pool sizes, and returns once Ray has reserved resources for the new workers.

        If it raises `SetupError`, nothing has changed. A new worker takes over the placement group of one
        that leaves, so even a full cluster can change its ratio of prefill to decode workers.
        """
        wanted = {role: size for role in ROLES if (size := getattr(sizes, role)) is not None}
        for role, size in wanted.items():
            self._settings.check_size(role, size)
        async with self._changing:
            if self._is_draining:
                raise SetupError("`up` is stopping")
            new_roles: list[WorkerRole] = []
            leaving: list[WorkerSlot] = []
            for role, size in wanted.items():
                slots = sorted(self.staying(role), key=_keep_priority, reverse=True)
                new_roles += [role] * (size - len(slots))
                leaving += slots[size:]
            spare = [*(slot for slot in self._last_in_each_group() if slot.is_leaving), *leaving]
            groups = await self._groups.reserve(max(0, len(new_roles) - len(spare)))
            for slot in leaving:
                self._log(f"draining {slot.name}")
                slot.leave()
            for role in new_roles:
                predecessor = spare.pop(0) if spare else None
                name = f"{role}-{next(self._numbers[role])}"
                self.slots.append(
                    slot := WorkerSlot(
                        name, role, predecessor.group if predecessor else groups.pop(), self._log
                    )
                )
                self._spawn(self._run(slot, predecessor))

    async def drain(self) -> None:
        """Drains all workers, and refuses any later resize."""
        async with self._changing:
            self._is_draining = True
            for slot in self.slots:
                slot.leave()
        await asyncio.gather(*(slot.has_stopped.wait() for slot in self.slots))

    async def release(self) -> None:
        """Releases all placement groups. It is called after the slots' tasks have been cancelled."""
        await self._groups.release([slot.group for slot in self._last_in_each_group()])

    def _last_in_each_group(self) -> list[WorkerSlot]:
        """Returns the newest slot of each placement group. Only that slot may release the group."""
        return list({id(slot.group): slot for slot in self.slots}.values())

    async def _run(self, slot: WorkerSlot, predecessor: WorkerSlot | None) -> None:
        await slot.run(lambda: self._new_run(slot.name, slot.group), predecessor)
        async with self._changing:  # A resize in progress may be about to reuse this group.
            if slot in self._last_in_each_group():
                await self._groups.release([slot.group])
            self.slots.remove(slot)


def _keep_priority(slot: WorkerSlot) -> tuple[bool, bool, int]:
    """Returns the key by which a shrinking pool chooses workers to remove, the lowest first.

    A tie removes the newest worker, whose prefix cache is coldest.
    """
    return slot.is_usable, not slot.failure, slot.sighting.load if slot.sighting else 0
