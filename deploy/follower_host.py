"""A host of a worker other than the first. It runs ranks, and its HTTP port answers only probes."""

import logging
import socket
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..common.errors import SetupError
from ..common.settings import WorkerSettings
from .child import Child
from .http_server import serving, still_loading
from .listener import local_url
from .reports import Following

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 2.0


async def run_follower_host(settings: WorkerSettings, listener: socket.socket) -> None:
    ranks = Child("the engine", "engine_process", settings, on_progress=lambda text: log.info("%s", text))
    try:
        async with serving(still_loading, listener, settings, drain=True):
            await ranks.ready(Following)
        async with serving(_create_app(settings.engine.node_rank), listener, settings):
            log.info("listening at %s", local_url(settings, listener))
            raise SetupError(await ranks.ended())
    finally:
        await ranks.stop(_STOP_TIMEOUT_S)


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
