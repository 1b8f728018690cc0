"""Runs the aiohttp app of `router --mini-lb` on a socket that is already bound."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from ..common.settings import ServerSettings
from ..common.tls import server_context

_UNWIND_S = 0.1


@contextlib.asynccontextmanager
async def serving_proxy(
    app: web.Application, listener: socket.socket, settings: ServerSettings
) -> AsyncIterator[Callable[[], int]]:
    """Answers requests until the block is left, and then cuts those still open. Gives what `serving` does."""
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        keepalive_timeout=settings.keep_alive_timeout,
        shutdown_timeout=_UNWIND_S,
        auto_decompress=False,
    )
    await runner.setup()

    def unsent_bytes() -> int:
        assert runner.server
        return sum(
            each.transport.get_write_buffer_size() for each in runner.server.connections if each.transport
        )

    try:
        await web.SockSite(runner, listener, ssl_context=server_context(settings), backlog=2048).start()
        yield unsent_bytes
    finally:
        await runner.cleanup()
