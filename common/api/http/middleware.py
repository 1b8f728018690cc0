"""Connects FastAPI to the checks that every request passes: authentication, draining and the body budget.

The checks themselves use no HTTP library, because `--mini-lb` applies them too, under aiohttp.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...auth.route_access import AccessPolicy
from ..errors import ApiError, client_disconnected
from .body_budget import BodyLease
from .request_id import REQUEST_ID_HEADER, choose_request_id, request_id_headers
from .response import SERVER_SEND

# These are keys in a request's ASGI scope.
ARRIVED_BEFORE_DRAIN = "twostroke.arrived_before_drain"
REQUEST_ID = "twostroke.request_id"
_BODY_LEASE = "twostroke.body_lease"


class DrainableApp(FastAPI):
    """A FastAPI app that reports each request to `state.drainer`, and adds its id to the response's headers.

    It also records the HTTP server's own `send`, through which tokens are written.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        scope[SERVER_SEND] = send
        scope[REQUEST_ID] = choose_request_id(dict(scope["headers"]).get(REQUEST_ID_HEADER.encode(), b""))
        id_headers = Headers(request_id_headers(scope["path"], scope[REQUEST_ID])).raw

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *id_headers]}
            return send(message)

        with self.state.drainer.track_request() as scope[ARRIVED_BEFORE_DRAIN]:
            await super().__call__(scope, receive, send_with_id)


class AuthMiddleware:
    """Refuses a request that `AccessPolicy` forbids. It wraps no `send`, so it adds no cost per token."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._access.check(scope["method"], scope["path"], Headers(scope=scope))
            except ApiError as error:
                app = refusal = error.response(scope["path"])
                if error.status == 401:
                    refusal.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)


class BudgetedRoute(APIRoute):
    """A route that gives each request a lease on the app's `state.body_budget`."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        with BodyLease(scope["app"].state.body_budget) as scope[_BODY_LEASE]:
            await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Returns the route's handler.

        An endpoint that takes only the `Request` and returns a `Response` is called directly, which saves the
        time of FastAPI's dependency injection.
        """
        is_plain = inspect.get_annotations(self.endpoint) == {"request": Request, "return": Response}
        is_plain = is_plain and inspect.iscoroutinefunction(self.endpoint)
        handle = self.endpoint if is_plain else super().get_route_handler()

        async def handle_and_release(request: Request) -> Response:
            try:
                return await handle(request)
            finally:  # a route returns after tokenising, before any token is generated
                request.scope[_BODY_LEASE].finish_parsing()

        return handle_and_release


def body_lease(request: Request) -> BodyLease:
    """Returns the request's lease on the body budget."""
    lease: BodyLease = request.scope[_BODY_LEASE]
    return lease


async def read_body(request: Request) -> bytes:
    """Reads a body within the budget. A large body then holds the parse lock until its route returns."""
    lease, length = body_lease(request), request.headers.get("content-length")
    try:
        body = await lease.read(request.stream(), int(length) if length else None)
    except ClientDisconnect:
        raise client_disconnected() from None
    await lease.acquire_parse_lock()
    return body
