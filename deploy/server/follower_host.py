"""A host of a worker other than the first. It runs ranks, and its HTTP port answers only probes."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ..process.child import Child
from ..process.parent import Following
from ..process.signals import Signals
from .http import serving, still_loading
from .listener import local_url

log = logging.getLogger(__name__)


async def run_follower_host(settings: WorkerSettings, listener: socket.socket, signals: Signals) -> None:
    ranks = Child("the engine", "worker.main", settings, on_progress=lambda text: log.info("%s", text))
    ending = asyncio.create_task(ranks.ended())

    async def watch() -> None:
        raise SetupError(await asyncio.shield(ending))

    try:
        async with serving(still_loading, listener, settings, drain=True):
            await ranks.ready(Following)
        async with serving(_create_app(settings.engine.node_rank), listener, settings):
            log.info("listening at %s", local_url(settings, listener))
            await signals.until_drain(watch())
            log.info("waiting for host 0 to end, for at most %g s", settings.shutdown_grace_period_secs)
            await asyncio.wait([ending], timeout=settings.shutdown_grace_period_secs)
    finally:
        await ranks.stop()


def _create_app(node_rank: int) -> Starlette:
    message = f"this is host {node_rank} of a worker; the one with --node-rank 0 takes the requests"
    error = {"error": {"message": message, "type": "server_error", "param": None, "code": 503}}

    def always(response: Response) -> Callable[[Request], Awaitable[Response]]:
        async def answer(_: Request) -> Response:
            return response

        return answer

    return Starlette(
        routes=[
            Route("/health", always(Response())),
            Route("/metrics", always(Response(media_type="text/plain"))),  # host 0 has the worker's
            Route("/{path:path}", always(JSONResponse(error, 503)), methods=["GET", "POST"]),
        ]
    )
