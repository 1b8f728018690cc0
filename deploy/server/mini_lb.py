"""Runs the aiohttp app of `router --mini-lb` on a socket that is already bound."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from ...common.config.server import ServerSettings
from ...common.net.http_connections import HttpListener, aiohttp_protocol_factory
from ...common.net.tls import server_context

_SHUTDOWN_TIMEOUT_S = 0.1
_DESCRIPTOR_SHARE = 0.3  # Each client connection needs two more, to a prefill and a decode worker.


@contextlib.asynccontextmanager
async def serving_proxy(
    app: web.Application, listener: socket.socket, settings: ServerSettings
) -> AsyncIterator[Callable[[], int]]:
    """Serves `app` until the block exits, like `http.serving`, and then aborts open connections."""
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
    await runner.setup()
    http = HttpListener(
        listener,
        aiohttp_protocol_factory(runner, keepalive_timeout=settings.keep_alive_timeout),
        descriptor_share=_DESCRIPTOR_SHARE,
        keep_alive_s=settings.keep_alive_timeout,
        tls=server_context(settings),
    )
    try:
        http.start()
        yield http.unsent_bytes
    finally:
        http.stop()
        await runner.cleanup()
        http.abort_connections()
