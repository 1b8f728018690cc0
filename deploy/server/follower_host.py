"""The main process on each host of a multi-node worker except host 0.

It starts this host's ranks. Its HTTP port answers only health probes and scrapes, because host 0 serves the
API.
"""

import asyncio
import logging
import socket

from starlette.applications import Starlette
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
    """Runs until the ranks exit. After SIGTERM it waits for host 0, whose drain still needs these ranks."""
    ranks = Child("the engine", "worker.main", settings, on_progress=lambda text: log.info("%s", text))
    exited = asyncio.create_task(ranks.ended())

    async def fail_on_exit() -> None:
        raise SetupError(await asyncio.shield(exited))

    try:
        async with serving(still_loading, listener, settings, drain=True):
            await ranks.ready(Following)
        async with serving(_create_app(settings.engine.node_rank), listener, settings):
            log.info("listening at %s", local_url(settings, listener))
            await signals.until_drain(fail_on_exit())
            log.info("waiting for host 0 to end, for at most %g s", settings.shutdown_grace_period_secs)
            await asyncio.wait([exited], timeout=settings.shutdown_grace_period_secs)
    finally:
        await ranks.stop()


def _create_app(node_rank: int) -> Starlette:
    message = f"this is host {node_rank} of a worker; the one with --node-rank 0 takes the requests"
    error = {"error": {"message": message, "type": "server_error", "param": None, "code": 503}}

    return Starlette(
        routes=[
            Route("/health", Response(), methods=["GET"]),
            # Host 0 serves the worker's metrics. An empty reply keeps a scraper from marking this host down.
            Route("/metrics", Response(media_type="text/plain"), methods=["GET"]),
            Route("/{path:path}", JSONResponse(error, 503), methods=["GET", "POST"]),
        ]
    )
