"""Runs uvicorn on a socket that is already bound, inside a loop and signal handlers that are ours."""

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

_UNWIND_S = 1
_DESCRIPTOR_SHARE = 3 / 4  # the rest is for links to workers and engines, and for child processes


@contextlib.asynccontextmanager
async def serving(
    app: Callable[..., Any], listener: socket.socket, settings: ServerSettings, *, drain: bool = False
) -> AsyncIterator[Callable[[], int]]:
    """Answers requests until the block is left, and then cuts those still open, unless told to `drain`.

    Gives a count of the bytes that wait to be sent, which a cut would lose.
    The listener stays open, so that another app can take over without a connection being refused.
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
        timeout_graceful_shutdown=_UNWIND_S,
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
        http.abort_connections()  # those that were still in their TLS handshake


class _UvicornProtocol(HttpToolsProtocol):
    after_response: Callable[[], None]

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.after_response()


async def still_loading(scope: dict[str, Any], receive: Callable[..., Any], send: Callable[..., Any]) -> None:
    """An ASGI app that answers everything with a 503, so that a probe of a starting server does not hang."""
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    error = {"message": "the server is still loading", "type": "server_error", "param": None, "code": 503}
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1"), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})
