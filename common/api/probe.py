"""Finds out whether a backend really makes tokens."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from ..protocol.engine import Sampling, Submit, TokenEvent
from .backend import Backend, ServedModel
from .errors import ApiError

_LOOK_INTERVAL_S = 1.0


class Probe:
    """Runs a request for one token. Where that has to queue, progress on other requests is as good.

    `progress` is a count of tokens that grows only if the whole way works. `model` gives the model to
    try, where the backend has several.
    """

    def __init__(
        self,
        backend: Backend,
        progress: Callable[[], Awaitable[int]],
        timeout_s: float,
        model: Callable[[], ServedModel | None] = lambda: None,
    ) -> None:
        self._model = model
        self._backend = backend
        self._progress = progress
        self._timeout_s = timeout_s
        self._run: asyncio.Task[str | None] | None = None

    async def check(self) -> None:
        """Raises a 503. Callers need no key, so all that ask at the same time share one request."""
        if self._run is None or self._run.done():
            self._run = asyncio.create_task(self._problem())
        if problem := await asyncio.shield(self._run):
            raise ApiError(503, problem)

    async def _problem(self) -> str | None:
        request = Submit(f"probe-{secrets.token_hex(8)}", [0], Sampling(max_new_tokens=1), is_probe=True)
        events: asyncio.Queue[TokenEvent] = asyncio.Queue()
        try:
            async with asyncio.timeout(self._timeout_s):
                before = await self._progress()
                try:
                    self._backend.submit(request, events.put_nowait, self._model())
                except ApiError as error:
                    if error.status != 429:
                        raise
                while True:
                    try:
                        failure = (await asyncio.wait_for(events.get(), _LOOK_INTERVAL_S)).failure
                    except TimeoutError:
                        if await self._progress() > before:
                            return None
                    else:
                        if failure is None or failure.status != 429:
                            return failure.message if failure else None
        except TimeoutError:
            return f"no token came within --health-generate-timeout {self._timeout_s:g}"
        except ApiError as error:
            return str(error)
        finally:
            self._backend.cancel(request.request_id)
