"""The routes that switch a worker's role and cordon it. Each raises `ApiError`.

The engine keeps both, and tells all its routers. This one hears of its own orders as the others do.
"""

import asyncio
import copy

import msgspec

from ...common.api.errors import ApiError
from ...common.protocol.engine import WorkerRole
from .connections import Cluster
from .worker import Worker


class NewRole(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    role: WorkerRole


class RoleAssigner:
    """An order is for all the replicas at a worker's address."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turn = asyncio.Lock()  # or two orders could each count on the worker that the other takes away

    async def switch(self, worker: Worker, body: bytes) -> dict[str, object]:
        try:
            role = msgspec.json.decode(body, type=NewRole).role
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            message = f'the body must be {{"role": "prefill"}} or {{"role": "decode"}}: {error}'
            raise ApiError(400, message, "role") from None
        return await self._assign(worker, role, None)

    async def cordon(self, worker: Worker, is_cordoned: bool) -> dict[str, object]:
        return await self._assign(worker, None, is_cordoned)

    async def _assign(
        self, worker: Worker, role: WorkerRole | None, is_cordoned: bool | None
    ) -> dict[str, object]:
        cluster = self._cluster
        if cluster.settings.unsplit:
            raise ApiError(
                409,
                f"{worker.name} does both phases, so it has no role and takes no cordon; "
                "for those, start `up` with --prefill and --decode",
            )
        async with self._turn:
            replicas = cluster.replicas_at(worker.http) or [worker]  # one that has left has a problem
            if lost := next((each for each in replicas if each.problem), None):
                raise ApiError(503, f"{lost} cannot be told: {lost.problem}")
            self._check_service(replicas, role, is_cordoned)
            before = {each: (each.role, None) if role else (None, each.is_cordoned) for each in replicas}
            errors = await asyncio.gather(*(self._tell(each, role, is_cordoned) for each in replicas))
            if error := next(filter(None, errors), None):
                # Going back cannot be refused, since a replica keeps the side that it had.
                await asyncio.gather(*(self._tell(each, *before[each]) for each in replicas))
                raise error
        return {"workers": [each.describe() for each in replicas], "degraded": self._degradation()}

    async def _tell(
        self, worker: Worker, role: WorkerRole | None, is_cordoned: bool | None
    ) -> ApiError | None:
        if (status := await self._cluster.assign(worker, role, is_cordoned)) is None:
            return ApiError(503, f"{worker} has not answered; GET /workers shows what it has done")
        return ApiError(409, f"{worker} refuses: {status.refusal}") if status.refusal else None

    def _check_service(
        self, replicas: list[Worker], role: WorkerRole | None, is_cordoned: bool | None
    ) -> None:
        """An order must not leave the worker's model with nothing that can serve it."""
        changed = {each: copy.copy(each) for each in replicas}
        for each in changed.values():
            each.role = role or each.role
            each.is_cordoned = each.is_cordoned if is_cordoned is None else is_cordoned
        placer = self._cluster.dispatcher.placer
        group = placer.group_of(replicas[0])
        before = placer.names.workers_of(group)
        after = [changed.get(each, each) for each in before]
        if not placer.outage(group, before) and (cause := placer.outage(group, after)):
            raise ApiError(409, f"{replicas[0]} is needed as it is; add another first. Otherwise {cause}")

    def _degradation(self) -> str | None:
        try:
            return self._cluster.dispatcher.placer.degradation()
        except ApiError as error:
            return str(error)
