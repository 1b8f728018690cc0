"""Runs an ASGI app with uvicorn on an already bound socket, without uvicorn's loop or signal handlers."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...common.config.server import ServerSettings
from ...common.errors import SetupError
from ...common.net.http_connections import HttpListener
from ...common.net.tls import server_context

_SHUTDOWN_TIMEOUT_S = 1
# The share of file descriptors for clients. The rest are for workers, engines and child processes.
_DESCRIPTOR_SHARE = 3 / 4


@contextlib.asynccontextmanager
async def serving(
    app: Callable[..., Any], listener: socket.socket, settings: ServerSettings, *, drain: bool = False
) -> AsyncIterator[Callable[[], int]]:
    """Serves `app` until the block exits, and then aborts open connections unless `drain` is set.

    It yields a function that counts the unsent response bytes, which an abort would lose. The listener stays
    open, so that another app can take it over without any connection being refused.
    """
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="on",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        access_log=logging.getLogger(__name__).isEnabledFor(logging.DEBUG),
        timeout_keep_alive=settings.keep_alive_timeout,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = lifespan = config.lifespan_class(config)

    def create_protocol(on_response_complete: Callable[[], None]) -> asyncio.Protocol:
        protocol = _UvicornProtocol(config, server.server_state, lifespan.state)
        protocol.after_response = on_response_complete
        return protocol

    http = HttpListener(
        listener,
        create_protocol,
        descriptor_share=_DESCRIPTOR_SHARE,
        keep_alive_s=settings.keep_alive_timeout,
        tls=server_context(settings),
    )
    try:
        await server.startup(sockets=[])
    except SystemExit:
        raise SetupError("the HTTP server did not start; its log says why") from None
    try:
        http.start()
        yield http.unsent_bytes
    finally:
        http.stop()
        if not drain:
            http.abort_connections()
        await server.shutdown()
        http.abort_connections()  # This closes any that were still in their TLS handshake.


class _UvicornProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, extended to tell `HttpListener` when each response is complete."""

    after_response: Callable[[], None]

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.after_response()


async def still_loading(scope: dict[str, Any], receive: Callable[..., Any], send: Callable[..., Any]) -> None:
    """An ASGI app that answers every request with 503, so that probes of a starting server do not hang."""
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    error = {"message": "the server is still loading", "type": "server_error", "param": None, "code": 503}
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1"), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})
