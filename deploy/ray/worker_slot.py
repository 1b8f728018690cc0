"""One member of a pool on Ray. `pools.py` creates it, and it restarts its worker whenever that ends."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...common.errors import SetupError
from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import Member, Sighting
from ..process.signals import first_of
from ..up.supervisor import RestartBackoff

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

    from .worker_run import WorkerRun

_MAX_PROBLEM_CHARS = 600  # This keeps the list of all slots within one message to the router.


class WorkerSlot:
    """Keeps one worker running in one placement group until `leave` is called.

    Unlike the supervisor of local workers, it never gives up, because one bad node must not stop the whole
    cluster.
    """

    def __init__(
        self, name: str, role: WorkerRole, group: "PlacementGroup", log: Callable[[str], None]
    ) -> None:
        self.name, self.role, self.group, self._log = name, role, group, log
        self.url: str | None = None  # set while its worker serves
        self.sighting: Sighting | None = None
        self.failure: str | None = None  # why the latest start has failed, or cannot begin
        self.has_stopped = asyncio.Event()  # set once the slot has left and its group is free
        self._leaving = asyncio.Event()
        self._removed = asyncio.Event()
        self._worker_run: WorkerRun | None = None
        self._lacks_resources = False

    @property
    def is_leaving(self) -> bool:
        return self._leaving.is_set()

    @property
    def is_usable(self) -> bool:
        return self.sighting is not None and self.sighting.takes_requests

    def describe(self) -> Member:
        """Returns this slot's entry in `GET /pools`."""
        problem = self.failure or (self.sighting and self.sighting.problem) or None
        problem = problem and problem[:_MAX_PROBLEM_CHARS]
        if self.is_leaving:
            return Member(self.name, "draining", self.url, None)
        if self.sighting and not self.sighting.problem:
            return Member(self.name, "ready", self.url, None if self.is_usable else "it is cordoned")
        return Member(self.name, "failing" if self.failure else "starting", self.url, problem)

    def on_sighting(self, sighting: Sighting | None) -> None:
        """Records the router's latest view of the worker. None means that the router does not list it."""
        self.sighting = sighting
        if sighting and sighting.was_removed:
            self._removed.set()
        elif sighting:
            self.role = sighting.role  # The router may have switched the worker's role.

    def leave(self) -> None:
        self._leaving.set()

    async def run(self, new_run: Callable[[], "WorkerRun"], predecessor: "WorkerSlot | None") -> None:
        """Runs workers until the slot is told to leave, and then drains the last one.

        `predecessor` is a leaving slot in the same placement group, which must stop first.
        """
        try:
            if predecessor:
                await predecessor.has_stopped.wait()
            await first_of(self._keep_running(new_run), self._leaving.wait())
            if self._worker_run and self.url:
                await self._worker_run.drain()
        finally:
            await self._stop_worker()
            self.has_stopped.set()

    async def _keep_running(self, new_run: Callable[[], "WorkerRun"]) -> None:
        backoff = RestartBackoff()
        while not self.is_leaving:
            self._worker_run = worker_run = new_run()
            self._removed.clear()
            try:
                self.url = await worker_run.start(self.role, self._on_shortage)
                self.failure = None
                backoff.on_ready()
                cause, was_requested = await first_of(
                    worker_run.ended(), worker_run.frozen(self.url), self._drain_once_removed(worker_run)
                )
            except SetupError as error:
                cause, was_requested = str(error), False
                self.failure = cause
            pause_s = backoff.on_exit(was_requested=was_requested)
            self._log(f"{cause}; replacing it in {pause_s:g} s")
            await self._stop_worker()
            await asyncio.sleep(pause_s)

    async def _drain_once_removed(self, worker_run: "WorkerRun") -> tuple[str, bool]:
        await self._removed.wait()
        await worker_run.drain()
        return f"{self.name} was removed from the router", True

    def _on_shortage(self, shortage: str | None) -> None:
        """Records why Ray cannot place the worker, or with None that it now can. It logs a shortage once."""
        if shortage and not self._lacks_resources:
            self._log(f"{self.name} waits: {shortage}")
        if shortage or self._lacks_resources:
            self.failure = shortage
        self._lacks_resources = bool(shortage)

    async def _stop_worker(self) -> None:
        self.url = self.sighting = None
        if self._worker_run:
            await self._worker_run.stop()
            self._worker_run = None
