"""Builds the router's HTTP app: the shared API over a cluster, and the routes that list and manage workers.

`deploy/server/main.py` calls `create_router_app`. The `Cluster` holds the connections to the workers, and its
`Dispatcher` is the API's backend.
"""

import asyncio
import contextlib
import socket
from collections.abc import Iterable

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client.core import Metric
from starlette.requests import ClientDisconnect

from .. import __version__
from ..common.api.app import create_app, json_response
from ..common.api.backend import internal_states
from ..common.api.errors import ApiError
from ..common.api.http.body import openapi_body
from ..common.api.http.drain import Drainer
from ..common.api.http.middleware import AuthMiddleware
from ..common.api.status_routes import add_status_routes, flush_all
from ..common.api.timeouts import with_timeouts
from ..common.auth.cluster_key import ClusterKeys
from ..common.auth.route_access import AccessPolicy
from ..common.config.base import public_values
from ..common.config.router import RouterSettings
from ..common.observability.metrics import model_metric
from ..common.protocol.registration import Registration
from .model_probes import ModelProbes
from .status.collector import StatusCollector
from .status.page import PAGE, PAGE_HEADERS
from .workers.connections import Cluster
from .workers.kubernetes import with_discovery
from .workers.ray import PoolLink, add_pool_routes
from .workers.registration import MAX_JOIN_BYTES, Membership, NewWorker
from .workers.registry import flush_reply
from .workers.roles import NewRole, RoleAssigner

_NEW_WORKER = {"url": "http://127.0.0.1:30002", "worker_type": "decode"}
_REGISTRATION = {"registry_url": "http://127.0.0.1:30002", "mode": "decode"}


def create_router_app(
    settings: RouterSettings, cluster_keys: ClusterKeys, link: socket.socket | None = None
) -> FastAPI:
    """Creates the app. Raises `SetupError` for an invalid worker URL. `link` is the socket to `up --ray`."""
    cluster, access = Cluster(settings, cluster_keys), AccessPolicy(settings, cluster_keys)
    dispatcher, run_cluster = cluster.dispatcher, with_discovery(cluster)
    placer = dispatcher.placer
    pools = PoolLink(cluster, link) if link else None

    async def metrics() -> Iterable[Metric]:
        can_serve = dict.fromkeys(placer.names.explicit_names(), False)
        with contextlib.suppress(ApiError):
            can_serve |= {model.name: True for model in placer.models()}
        return [*cluster.metrics(), *([model_metric(can_serve)] if can_serve else [])]

    drainer = Drainer()

    def degradation(name: str | None = None) -> str | None:
        drainer.check()
        return placer.degradation_of(placer.names.resolve(name)) if name else placer.degradation()

    status_collector = StatusCollector(
        cluster.workers,
        cluster.request_log,
        degradation,
        dispatcher.failover.retries.total,
        cluster.stats_of,
        unsplit=settings.unsplit,
    )

    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(status_collector.run())
            await (pools.run() if pools else run_cluster())

    backend = with_timeouts(pools.backend if pools else dispatcher, settings)
    app = create_app(backend, drainer, cluster.request_log, settings, run, metrics, degradation)
    app.add_middleware(AuthMiddleware, access=access)
    add_status_routes(app, dispatcher, cluster.engines, ModelProbes(cluster).check)
    _add_worker_routes(app, cluster, Membership(cluster, access))
    add_pool_routes(app, pools, _read_small_body)

    @app.get("/health")
    async def health() -> Response:
        """Returns 200 as long as the router runs, whatever the state of its workers."""
        return json_response(drainer.health())

    @app.get("/status", response_class=HTMLResponse)
    async def status_page() -> Response:
        """Shows a live page of pools, queues, prefix cache hits, KV transfers and latency."""
        return Response(PAGE, headers=PAGE_HEADERS)

    @app.get("/status.json")
    async def status() -> Response:
        """Returns the data of the status page."""
        return json_response(status_collector.report())

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        """Returns the router's settings, and the `WorkerInfo` of each reachable worker."""
        body = public_values(settings) | {"version": __version__, "workers_count": len(cluster.workers)}
        for role in ("prefill", "decode"):
            body[role] = [
                msgspec.to_builtins(engine.current_info)
                | {"url": engine.name, "internal_states": internal_states([engine])}
                for engine in cluster.engines(role)
            ]
        return json_response(body | {"internal_states": internal_states(cluster.engines("decode"))})

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    async def flush_cache(request: Request) -> Response:
        """Empties every worker's prefix cache."""
        unreachable = {worker.name: worker.problem for worker in cluster.workers}
        return json_response(*flush_reply(unreachable | await flush_all(request, cluster.engines())))

    return app


def _add_worker_routes(app: FastAPI, cluster: Cluster, membership: Membership) -> None:
    roles = RoleAssigner(cluster)

    @app.get("/workers")
    async def workers() -> Response:
        return json_response(cluster.listing())

    @app.post("/workers", status_code=202, openapi_extra=openapi_body(NewWorker, _NEW_WORKER))
    @app.post("/register", openapi_extra=openapi_body(Registration, _REGISTRATION))
    async def add_worker(request: Request) -> Response:
        body, caller = await _read_small_body(request), request.client.host if request.client else "nowhere"
        return json_response(*await membership.join(request.scope["path"], request.headers, body, caller))

    @app.get("/workers/{worker_id:path}")
    async def one_worker(worker_id: str) -> Response:
        return json_response(membership.find(worker_id).describe())

    @app.delete("/workers/{worker_id:path}", status_code=202)
    async def remove_worker(worker_id: str) -> Response:
        """Removes a worker. It gets no new requests, and stays listed until its last request has ended."""
        return json_response(membership.remove(worker_id), 202)

    @app.post("/workers/{worker_id:path}/role", openapi_extra=openapi_body(NewRole, {"role": "decode"}))
    async def switch_role(worker_id: str, request: Request) -> Response:
        """Switches a worker's role. It gets new requests in the new role, and finishes its running ones."""
        body = await _read_small_body(request)
        return json_response(await roles.switch(membership.find(worker_id), body))

    @app.post("/workers/{worker_id:path}/cordon")
    async def cordon(worker_id: str) -> Response:
        """Cordons a worker. It gets no new requests from any router, and finishes its running ones."""
        return json_response(await roles.cordon(membership.find(worker_id), True))

    @app.post("/workers/{worker_id:path}/uncordon")
    async def uncordon(worker_id: str) -> Response:
        return json_response(await roles.cordon(membership.find(worker_id), False))


async def _read_small_body(request: Request) -> bytes:
    body = b""
    with contextlib.suppress(ClientDisconnect):  # half a body is refused like any other invalid one
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_JOIN_BYTES:
                raise ApiError(413, f"the body is larger than the limit of {MAX_JOIN_BYTES} bytes")
    return body
