"""The errors that the API returns to clients.

Their JSON has Anthropic's shape on the paths of the Messages API, and both OpenAI's and SGLang's elsewhere.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import TypeVar

import msgspec
from starlette.responses import Response

RETRY_AFTER_S = 1
MESSAGES_PATH = "/v1/messages"

# Any other status has the type `invalid_request_error` below 500, and `api_error` from 500 on.
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}

T = TypeVar("T")


class ApiError(Exception):
    """An error with an HTTP status. `param` names the request field at fault, if there is one.

    The JSON's `code` is the status, as in SGLang, unless `code` gives a name that OpenAI's clients look for.
    """

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self._code = code or status

    @property
    def openai_type(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        return "invalid_request_error" if self.status < 500 else "server_error"

    @property
    def anthropic_message(self) -> str:
        """The message on the Messages API. A subclass rewords it if clients look for Anthropic's wording."""
        return str(self)

    def body(self, path: str = "") -> bytes:
        """Returns the error's JSON, in the shape of the API that the request's `path` belongs to."""
        if is_messages_path(path):
            kind = "invalid_request_error" if self.status < 500 else "api_error"
            details = {
                "type": _ANTHROPIC_ERROR_TYPES.get(self.status, kind),
                "message": self.anthropic_message,
            }
            return msgspec.json.encode({"type": "error", "error": details})
        error = {"message": str(self), "type": self.openai_type, "param": self.param, "code": self._code}
        return msgspec.json.encode({"error": error, "object": "error", **error})

    def response(self, path: str) -> Response:
        return Response(self.body(path), self.status, headers_for(self.status), "application/json")


class PromptTooLongError(ApiError):
    """A prompt that leaves no room for an answer. Unless `is_exact`, `num_tokens` is a lower bound."""

    def __init__(
        self, message: str, param: str, num_tokens: int, context_length: int, is_exact: bool
    ) -> None:
        super().__init__(400, message, param)
        self._sizes = f"{num_tokens} tokens > {context_length - 1} maximum"
        self._is_exact = is_exact

    @property
    def anthropic_message(self) -> str:
        """Claude Code and other agents compact their conversation when they see these words."""
        return f"prompt is too long: {self._sizes}" + ("" if self._is_exact else " (counting stopped there)")


def is_messages_path(path: str) -> bool:
    """Returns whether a path belongs to Anthropic's Messages API, whether or not a route serves it."""
    return path == MESSAGES_PATH or path.startswith(f"{MESSAGES_PATH}/")


def headers_for(status: int) -> dict[str, str]:
    """Returns the headers of an error response.

    A 503 closes the connection, so that a load balancer can send the client's retry to another server.
    A 500 says so too, because uvicorn closes the connection after an unhandled exception.
    """
    headers = {"retry-after": str(RETRY_AFTER_S)} if status in (429, 503) else {}
    return headers | ({"connection": "close"} if status in (500, 503) else {})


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
