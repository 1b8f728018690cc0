"""Lets one large request at a time be parsed and tokenised, which can take 300 times its size in memory.

The others wait on the event loop, so they keep no thread from a small request.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

LARGE_BODY_BYTES = 2**17


def take_large_bodies_in_turn(app: FastAPI) -> None:
    """Call it before any route is added."""
    app.state.large_body_turn = asyncio.Lock()
    app.router.route_class = _Route


async def wait_for_turn(request: Request, body_bytes: int) -> None:
    """The turn ends when the route returns its response, which is before any token is generated."""
    if body_bytes > LARGE_BODY_BYTES:
        await request.state.held.enter_async_context(request.app.state.large_body_turn)


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_and_release(request: Request) -> Response:
            request.state.held = held = AsyncExitStack()
            try:
                return await handle(request)
            finally:
                await held.aclose()

        return handle_and_release
