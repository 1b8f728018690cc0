"""Gives each request of a FastAPI app its lease on the budget for large bodies."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...auth.route_access import Guard
from ..errors import ApiError
from .body_budget import BodyBudget, BodyLease

_LEASE = "twostroke.body_lease"  # its key in a scope


def add_body_budget(app: FastAPI) -> None:
    """Call it before any route is added."""
    app.state.body_budget = BodyBudget()
    app.router.route_class = _Route


async def read_body(request: Request) -> bytes:
    """A large body then has the turn to be parsed, until its route returns a response or raises."""
    lease: BodyLease = request.scope[_LEASE]
    length = request.headers.get("content-length")
    body = await lease.read(request.stream(), int(length) if length else None)
    await lease.acquire_parse_lock()
    return body


class _Route(APIRoute):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        with BodyLease(scope["app"].state.body_budget) as scope[_LEASE]:
            await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_and_release(request: Request) -> Response:
            """A route returns its response before any token is generated."""
            try:
                return await handle(request)
            finally:
                request.scope[_LEASE].finish_parsing()

        return handle_and_release


class AuthMiddleware:
    """Looks at a request once. The app writes straight to the server, so a token costs nothing here."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._guard.check(scope["method"], scope["path"], Headers(scope=scope))
            except ApiError as error:
                app = refusal = error.response()
                if error.status == 401:
                    refusal.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)
