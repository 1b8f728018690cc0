"""The router's end of its socket to `twostroke up --ray`, which starts and stops workers on Ray.

The router polls `up` four times a second. Each question carries the traffic and the workers' loads for the
autoscaler, and each answer lists the current workers. `POST /pools` adds new pool sizes to a question.
"""

import asyncio
import contextlib
import socket
import uuid
from collections.abc import Awaitable, Callable
from statistics import fmean

from fastapi import FastAPI, Request, Response

from ...common.api.app import json_response
from ...common.api.backend import Backend, BackendWrapper, Listener, ServedModel
from ...common.api.errors import ApiError
from ...common.api.http.body import openapi_body
from ...common.api.http.json_decoding import decode_as
from ...common.net.http_client import Origin
from ...common.protocol.engine import EngineStats, Submit, TokenEvent
from ...common.protocol.scaling import (
    NOT_ON_RAY,
    ROLES,
    Answer,
    LinkEnd,
    Pools,
    Question,
    Sighting,
    Sizes,
    Traffic,
)
from .connections import Cluster
from .worker import Worker


class TrafficMeter(BackendWrapper):
    """A backend that counts requests and tokens for the autoscaler."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._traffic = Traffic()

    def pop_traffic(self) -> Traffic:
        """Returns the counts since the last call."""
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        output_tokens = 0

        def count(event: TokenEvent) -> None:
            nonlocal output_tokens
            if event.token is not None:
                output_tokens += 1
                self._traffic.output_tokens += 1
                self._traffic.longest_output = max(self._traffic.longest_output, output_tokens)
            if not (event.position or event.sample or event.failure):
                self._traffic.begun += 1
                self._traffic.cached_tokens += event.cached_tokens
            listener(event)

        self._traffic.requests += 1
        self._traffic.prompt_tokens += len(request.prompt)
        self._backend.submit(request, count, model)


ASK_EVERY_S = 0.25
MAX_OPEN_QUESTIONS = 32
_SIZES = {"prefill": 1, "decode": 2}


class PoolLink:
    """Keeps the cluster's workers equal to those that `up` runs on Ray."""

    def __init__(self, cluster: Cluster, sock: socket.socket) -> None:
        self.backend = TrafficMeter(cluster.dispatcher)
        self._cluster, self._link = cluster, LinkEnd(sock)
        self._waiting: dict[str, asyncio.Future[Answer]] = {}
        self._ray_workers: dict[str, Worker] = {}  # by URL; other workers may have registered by themselves

    async def run(self) -> None:
        """Runs the link and the cluster, which must be running before a worker is added to it."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cluster.run())
            tasks.create_task(self._keep_asking())
            with contextlib.suppress(ConnectionError):  # `up` has exited, and this process is about to
                while True:
                    answer = await self._link.receive(Answer)
                    # An answer without a waiter is for an earlier router process, or for a client that has
                    # left.
                    if (waiter := self._waiting.get(answer.id)) and not waiter.done():
                        self._sync_workers(answer.pools)
                        waiter.set_result(answer)

    async def ask(self, sizes: Sizes | None = None) -> Pools:
        """Returns the state of the pools, after requesting new `sizes` if those are given."""
        if len(self._waiting) >= MAX_OPEN_QUESTIONS:
            raise ApiError(
                429, f"{MAX_OPEN_QUESTIONS} requests to /pools are already waiting; try again later"
            )
        return await self._ask(sizes)

    async def _ask(self, sizes: Sizes | None) -> Pools:
        seen = {url: self._sighting(worker) for url, worker in self._ray_workers.items()}
        question = Question(uuid.uuid4().hex, seen, self.backend.pop_traffic(), sizes)
        self._waiting[question.id] = waiter = asyncio.get_running_loop().create_future()
        try:
            await self._link.send(question)
            answer: Answer = await waiter
        except ConnectionError:
            raise ApiError(503, "`up` has ended") from None
        finally:
            del self._waiting[question.id]
        if answer.refusal:
            raise ApiError(409, answer.refusal)
        return answer.pools

    async def _keep_asking(self) -> None:
        while True:
            with contextlib.suppress(ApiError):
                # This poll ignores `MAX_OPEN_QUESTIONS`, so clients cannot delay a worker's replacement.
                await self._ask(None)
            await asyncio.sleep(ASK_EVERY_S)

    def _sync_workers(self, pools: Pools) -> None:
        roles = {member.url: role for role in ROLES for member in pools.of(role).workers if member.url}
        for url in self._ray_workers.keys() - roles.keys():
            self._cluster.remove(self._ray_workers.pop(url).http)
        for url, role in roles.items():
            if url not in self._ray_workers:
                self._ray_workers[url] = worker = Worker(role, Origin.parse(url, "`up`"))
                self._cluster.add(worker)

    def _sighting(self, worker: Worker) -> Sighting:
        replicas = self._cluster.replicas_at(worker.http)
        if not replicas:
            return Sighting(worker.role, 0, "it was removed", was_removed=True)
        problem = next(filter(None, (replica.problem for replica in replicas)), None)
        figures = [self._cluster.stats_of(replica) or EngineStats() for replica in replicas]
        return Sighting(
            replicas[0].role,
            sum(replica.load for replica in replicas),
            problem,
            is_cordoned=all(replica.is_cordoned for replica in replicas),
            queued_prompt_tokens=fmean(each.queued_prompt_tokens for each in figures),
            kv_usage=fmean(each.kv_usage for each in figures),
        )


def add_pool_routes(
    app: FastAPI, link: PoolLink | None, read_body: Callable[[Request], Awaitable[bytes]]
) -> None:
    """Adds `/pools`, which answers 409 unless the router was started by `up --ray`."""

    def require_link() -> PoolLink:
        if link is None:
            raise ApiError(409, NOT_ON_RAY)
        return link

    @app.get("/pools", include_in_schema=bool(link))
    async def pools() -> Response:
        return json_response(await require_link().ask())

    @app.post(
        "/pools", status_code=202, include_in_schema=bool(link), openapi_extra=openapi_body(Sizes, _SIZES)
    )
    async def resize(request: Request) -> Response:
        """Resizes the pools.

        It answers once Ray has reserved resources for the new workers, which then start.
        """
        problem = "the body does not give the sizes of `prefill` or `decode`"
        sizes = decode_as(Sizes, await read_body(request), problem)
        return json_response(await require_link().ask(sizes), 202)
