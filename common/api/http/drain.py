"""Lets a server refuse new requests, wait for the open ones, and end those that are left."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from ..errors import ApiError

DRAINING = "draining"  # the `status` of /health from then on
_POLL_S = 0.02


async def _nothing_to_drain() -> bool:
    return True


class Drainer:
    """`drain_backend` is called again and again during a drain, and says whether the backend is done."""

    def __init__(self, drain_backend: Callable[[], Awaitable[bool]] = _nothing_to_drain) -> None:
        self.is_draining = False
        self.open_requests = 0  # of those that came before it closed, so that probes cannot prolong a drain
        self._drain_backend = drain_backend
        self._abort_callbacks: set[Callable[[ApiError], None]] = set()
        self._is_aborted = False

    @contextlib.contextmanager
    def track_request(self) -> Iterator[bool]:
        """Spans an HTTP request, and gives whether it came in time."""
        is_before_drain = not self.is_draining
        self.open_requests += is_before_drain
        try:
            yield is_before_drain
        finally:
            self.open_requests -= is_before_drain

    @contextlib.contextmanager
    def on_abort(self, end: Callable[[ApiError], None]) -> Iterator[None]:
        """If the server stops before the block is left, `end` is to answer the request with that error."""
        if self._is_aborted:
            end(_shutdown_error())
        self._abort_callbacks.add(end)
        try:
            yield
        finally:
            self._abort_callbacks.remove(end)

    def check(self) -> None:
        if self.is_draining:
            raise draining_error()

    def health(self) -> dict[str, str]:
        return {"status": DRAINING if self.is_draining else "ok"}

    async def drain(self) -> None:
        self.is_draining = True
        while True:
            had_open = self.open_requests  # which may reach the backend after it has answered
            if await self._drain_backend() and not had_open:
                return
            await asyncio.sleep(_POLL_S)

    async def abort_requests(self) -> None:
        """Returns when the errors are written, which a client that does not read can put off for long."""
        self.is_draining = self._is_aborted = True
        for end in list(self._abort_callbacks):
            end(_shutdown_error())
        while self.open_requests:
            await asyncio.sleep(_POLL_S)


def draining_error() -> ApiError:
    return ApiError(503, "the server is draining, and takes no new requests")


def _shutdown_error() -> ApiError:
    return ApiError(503, "the server has stopped before the answer was complete; send the request again")
