"""Shuts an HTTP server down gracefully: refuses new requests, waits for open ones, and aborts the rest.

`deploy/server/drain.py` calls `drain` on SIGTERM, and `abort_requests` when the grace period is over.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from ..errors import ApiError

DRAINING = "draining"  # the `status` that /health reports during a drain
_POLL_S = 0.02


async def _nothing_to_drain() -> bool:
    return True


class Drainer:
    """Shuts a server down gracefully, by tracking its open requests and waiting for them to end.

    During a drain, `drain_backend` is polled until it returns True.
    """

    def __init__(self, drain_backend: Callable[[], Awaitable[bool]] = _nothing_to_drain) -> None:
        self.is_draining = False
        self.open_requests = 0  # only those from before the drain, so that health probes cannot prolong it
        self._drain_backend = drain_backend
        self._abort_callbacks: set[Callable[[ApiError], None]] = set()
        self._is_aborted = False

    @contextlib.contextmanager
    def track_request(self) -> Iterator[bool]:
        """Counts an HTTP request as open for the block. Yields whether it arrived before the drain began."""
        is_before_drain = not self.is_draining
        self.open_requests += is_before_drain
        try:
            yield is_before_drain
        finally:
            self.open_requests -= is_before_drain

    @contextlib.contextmanager
    def on_abort(self, abort: Callable[[ApiError], None]) -> Iterator[None]:
        """Calls `abort` with a 503 if the server has to stop during the block."""
        if self._is_aborted:
            abort(_shutdown_error())
        self._abort_callbacks.add(abort)
        try:
            yield
        finally:
            self._abort_callbacks.remove(abort)

    def check(self) -> None:
        """Raises a 503 if the server is draining."""
        if self.is_draining:
            raise draining_error()

    def health(self) -> dict[str, str]:
        return {"status": DRAINING if self.is_draining else "ok"}

    async def drain(self) -> None:
        """Refuses new requests from now on, and returns when the open ones and the backend are done."""
        self.is_draining = True
        while True:
            # These may reach the backend after it reports that it is done.
            had_open_requests = self.open_requests
            if await self._drain_backend() and not had_open_requests:
                return
            await asyncio.sleep(_POLL_S)

    async def abort_requests(self) -> None:
        """Fails every open request, and waits until the errors are written. A slow client can delay that."""
        self.is_draining = self._is_aborted = True
        for abort in list(self._abort_callbacks):
            abort(_shutdown_error())
        while self.open_requests:
            await asyncio.sleep(_POLL_S)


def draining_error() -> ApiError:
    return ApiError(503, "the server is draining, and takes no new requests")


def _shutdown_error() -> ApiError:
    return ApiError(503, "the server has stopped before the answer was complete; send the request again")
