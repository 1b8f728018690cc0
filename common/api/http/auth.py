"""Puts a `Guard` in front of an ASGI app."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...auth.route_access import Guard
from ..errors import ApiError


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
