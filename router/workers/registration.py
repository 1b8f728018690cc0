"""Implements the routes by which workers join and leave a router: `/register` and `/workers`.

It uses no HTTP library, so the router and `--mini-lb` share it. A worker with `--pdlb-url` repeats its
registration periodically, so that a restarted router learns of it again.
"""

import logging
import time
from dataclasses import dataclass
from typing import Annotated

import msgspec

from ...common.api.errors import ApiError
from ...common.api.http.json_decoding import decode_as
from ...common.auth.route_access import AccessPolicy
from ...common.auth.signed_http import Headers
from ...common.errors import SetupError
from ...common.net.http_client import Origin
from ...common.protocol.registration import REPEAT_S, BootstrapPort, Registration, WorkerRole
from .registry import Registry
from .worker import Worker

MAX_WORKERS = 1024  # counts addresses, each of which may have several replicas
MAX_JOIN_BYTES = 2**14
FORGET_AFTER_S = 20 * REPEAT_S
_INVALID_BODY = "the body does not describe a prefill or a decode worker"

log = logging.getLogger(__name__)

Reply = dict[str, str]


class NewWorker(msgspec.Struct, frozen=True):
    """The body of `POST /workers`."""

    url: str
    worker_type: WorkerRole
    bootstrap_port: BootstrapPort | None = None
    api_key: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")] | None = None


@dataclass
class _Announcement:
    """The latest registration from a worker that repeats it."""

    boot_id: str
    heard_at: float
    was_removed: bool = False  # an admin removed the worker, and its next repeat must not undo that


class Membership:
    """Adds and removes workers on request. Its methods raise `ApiError`."""

    def __init__(self, registry: Registry, access: AccessPolicy) -> None:
        self._registry = registry
        self._access = access
        self._announcements: dict[Origin, _Announcement] = {}

    async def join(self, path: str, headers: Headers, body: bytes, caller: str) -> tuple[Reply, int]:
        """Handles `POST /register` and `POST /workers`. Returns the response's body and status."""
        try:
            self._access.check_join(path, headers, body)
            self._remove_silent_workers()
            is_registration = path == "/register"
            worker = await (self._register(body) if is_registration else self._add(body))
        except (ApiError, SetupError) as error:
            log.warning("refused POST %s from %s: %s", path, caller, error)
            raise error if isinstance(error, ApiError) else ApiError(400, str(error)) from None
        reply = {"status": "accepted", "worker_id": worker.id, "url": str(worker.http)}
        return reply | {"location": f"/workers/{worker.id}"}, 200 if is_registration else 202

    def find(self, worker_id: str) -> Worker:
        """Returns the worker with this id or URL, or raises a 404."""
        for worker in self._registry.workers:
            if worker_id in (worker.id, worker.name):
                return worker
        raise ApiError(404, f"no worker has the id {worker_id[:100]!r}; GET /workers lists them")

    def remove(self, worker_id: str) -> Reply:
        """Handles `DELETE /workers/{id}`, which removes all replicas at that worker's address."""
        worker = self.find(worker_id)
        if announcement := self._announcements.get(worker.http):
            announcement.was_removed = True
        self._registry.remove(worker.http)
        return {"status": "accepted", "worker_id": worker.id}

    async def _add(self, body: bytes) -> Worker:
        given = decode_as(NewWorker, body, _INVALID_BODY)
        origin = Origin.parse(given.url, "`url`")
        worker = await self._admit(
            Worker(given.worker_type, origin, given.bootstrap_port, api_key=given.api_key)
        )
        if announcement := self._announcements.get(origin):
            announcement.was_removed = False
        return worker

    async def _register(self, body: bytes) -> Worker:
        given = decode_as(Registration, body, _INVALID_BODY)
        origin = Origin.parse(given.registry_url, "`registry_url`")
        worker = Worker(given.mode, origin, given.bootstrap_port)
        if given.boot_id is None:
            return await self._admit(worker)
        last = self._announcements.get(origin)
        if last and last.boot_id == given.boot_id and last.was_removed:
            last.heard_at = time.monotonic()
            raise ApiError(410, f"{worker} was removed; restart it, or add it with POST /workers")
        if self._registry.reads_bootstrap_ports:
            worker.given_bootstrap_port = None
        worker = await self._admit(worker)
        self._announcements[origin] = _Announcement(given.boot_id, time.monotonic())
        return worker

    async def _admit(self, worker: Worker) -> Worker:
        """Adds the worker unless it is already listed, and returns the listed one."""
        if worker.role == "decode" and worker.given_bootstrap_port:
            raise ApiError(400, "only a prefill worker has a `bootstrap_port`", "bootstrap_port")
        if not self._listed(worker):
            try:
                await self._registry.validate(worker)
            except SetupError as error:
                raise ApiError(400, f"{worker} is refused: {error}") from None
        if replicas := self._listed(worker):  # the list may have changed during the validation
            for replica in replicas:
                replica.is_leaving = False
                replica.api_key = worker.api_key or replica.api_key
            if len(replicas) == 1:
                replicas[0].given_bootstrap_port = (
                    worker.given_bootstrap_port or replicas[0].given_bootstrap_port
                )
            return replicas[0]
        if len({each.http for each in self._registry.workers} - {worker.http}) >= MAX_WORKERS:
            raise ApiError(409, f"the router has its limit of {MAX_WORKERS} workers; remove one first")
        self._registry.add(worker)
        return worker

    def _listed(self, worker: Worker) -> list[Worker]:
        replicas = self._registry.replicas_at(worker.http)
        return [each for each in replicas if each.role == worker.role or each.has_switched]

    def _remove_silent_workers(self) -> None:
        """Removes dead workers that have stopped registering.

        Otherwise each worker that restarts at a new address would leave its old address listed for ever.
        """
        for origin, announcement in list(self._announcements.items()):
            is_silent = time.monotonic() - announcement.heard_at > FORGET_AFTER_S
            if is_silent and all(each.problem for each in self._registry.replicas_at(origin)):
                del self._announcements[origin]
                self._registry.remove(origin)
