"""The errors that the API returns to clients. Their JSON has both OpenAI's shape and SGLang's."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import TypeVar

import msgspec
from starlette.responses import Response

RETRY_AFTER_S = 1

T = TypeVar("T")


class ApiError(Exception):
    """An error with an HTTP status. `param` names the request field at fault, if there is one."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> bytes:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return msgspec.json.encode({"error": error, "object": "error", **error})

    def response(self) -> Response:
        return Response(self.body(), self.status, headers_for(self.status), "application/json")


def headers_for(status: int) -> dict[str, str]:
    """Returns the headers of an error response.

    A 503 closes the connection, so that a load balancer can send the client's retry to another server.
    """
    headers = {"retry-after": str(RETRY_AFTER_S)} if status in (429, 503) else {}
    return headers | ({"connection": "close"} if status == 503 else {})


def client_disconnected() -> ApiError:
    return ApiError(499, "the client disconnected")


def internal_error(error: Exception) -> ApiError:
    return ApiError(500, f"internal error ({type(error).__name__}); see the server's log")


async def first_success(checks: Iterable[Coroutine[None, None, T]]) -> T:
    """Runs the checks concurrently, and returns the first result. If all fail, it raises a 503."""
    tasks, causes = [asyncio.create_task(check) for check in checks], []
    try:
        for task in asyncio.as_completed(tasks):
            try:
                return await task
            except ApiError as error:
                causes.append(str(error))
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    raise ApiError(503, "; ".join(causes))
