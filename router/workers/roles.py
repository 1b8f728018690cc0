"""Implements the routes that switch a worker between prefill and decode, and that cordon it.

The engine itself stores its role and its cordon, and reports them to all its routers. So this router learns
the result of its own order as the other routers do, from the engine's `Status`.
"""

import asyncio
import copy

import msgspec

from ...common.api.errors import ApiError
from ...common.api.http.json_decoding import decode_as
from ...common.protocol.engine import WorkerRole
from .connections import Cluster
from .worker import Worker


class NewRole(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /workers/{id}/role`."""

    role: WorkerRole


class RoleAssigner:
    """Switches a worker's role or cordons it, by sending an `Assign` message to each of its replicas.

    If any replica refuses, the change is undone on all of them. The methods raise `ApiError`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Without the lock, two concurrent changes could each rely on the worker that the other takes away.
        self._lock = asyncio.Lock()

    async def switch(self, worker: Worker, body: bytes) -> dict[str, object]:
        order = decode_as(NewRole, body, 'the body must be {"role": "prefill"} or {"role": "decode"}', "role")
        return await self._assign(worker, order.role, None)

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
        async with self._lock:
            # A worker that has just left has no replicas, and its own `problem` causes the 503 below.
            replicas = cluster.replicas_at(worker.http) or [worker]
            if lost := next((each for each in replicas if each.problem), None):
                raise ApiError(503, f"{lost} cannot be told: {lost.problem}")
            self._check_model_stays_served(replicas, role, is_cordoned)
            before = {each: (each.role, None) if role else (None, each.is_cordoned) for each in replicas}
            errors = await asyncio.gather(*(self._send_order(each, role, is_cordoned) for each in replicas))
            if error := next(filter(None, errors), None):
                # Undoing an order cannot be refused, because a replica stays able to play its former role.
                await asyncio.gather(*(self._send_order(each, *before[each]) for each in replicas))
                raise error
        return {"workers": [each.describe() for each in replicas], "degraded": self._degradation()}

    async def _send_order(
        self, worker: Worker, role: WorkerRole | None, is_cordoned: bool | None
    ) -> ApiError | None:
        if (status := await self._cluster.assign(worker, role, is_cordoned)) is None:
            return ApiError(503, f"{worker} has not answered; GET /workers shows what it has done")
        return ApiError(409, f"{worker} refuses: {status.refusal}") if status.refusal else None

    def _check_model_stays_served(
        self, replicas: list[Worker], role: WorkerRole | None, is_cordoned: bool | None
    ) -> None:
        """Raises a 409 if the order would leave the worker's model with nothing that can serve it."""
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
