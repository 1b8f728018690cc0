"""Enforces `--first-token-timeout-secs` and `--request-timeout-secs`, on routers and on workers alike."""

import asyncio

from ..config.server import ServerSettings
from ..protocol.engine import Failure, Submit, TokenEvent
from .backend import Backend, BackendWrapper, Listener, OpenRequest, ServedModel


def with_timeouts(backend: Backend, settings: ServerSettings) -> Backend:
    """Wraps the backend so that a request which exceeds a time limit fails with a 504."""
    first_token_s, total_s = settings.first_token_timeout_secs, settings.request_timeout_secs
    return _TimeoutBackend(backend, first_token_s, total_s) if first_token_s or total_s else backend


class _TimedRequest(OpenRequest):
    __slots__ = ("has_output", "timers")

    def __init__(self, request: Submit, listener: Listener) -> None:
        super().__init__(request, listener)
        self.has_output = False
        self.timers: list[asyncio.TimerHandle] = []


class _TimeoutBackend(BackendWrapper):
    """Runs a timer for each limit of each request, and cancels the request when one expires."""

    def __init__(self, backend: Backend, first_token_s: float | None, total_s: float | None) -> None:
        super().__init__(backend)
        self._first_token_s, self._total_s = first_token_s, total_s
        self._requests: dict[str, _TimedRequest] = {}

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        self._backend.submit(request, self._on_event, model)
        timed = self._requests[request.request_id] = _TimedRequest(request, listener)
        call_later = asyncio.get_running_loop().call_later
        spent_s = request.batch_age_s or 0.0  # the limits cover a batch as a whole
        if self._first_token_s:
            left_s = self._first_token_s - spent_s
            timed.timers.append(call_later(left_s, self._on_first_token_timeout, request.request_id))
        if self._total_s:
            cause = f"the request took longer than --request-timeout-secs {self._total_s:g}"
            timed.timers.append(call_later(self._total_s - spent_s, self._fail, request.request_id, cause))

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        self._backend.cancel(request_id, sample)
        if timed := self._requests.get(request_id):
            if timed.ends_with(sample):
                self._forget(request_id)
            else:
                timed.samples.discard(sample)

    def _on_event(self, event: TokenEvent) -> None:
        timed = self._requests[event.request_id]
        timed.has_output = timed.on_event(event)
        if not timed.samples:
            self._forget(event.request_id)
        timed.listener(event)

    def _on_first_token_timeout(self, request_id: str) -> None:
        if not self._requests[request_id].has_output:
            self._fail(request_id, f"no token came within --first-token-timeout-secs {self._first_token_s:g}")

    def _fail(self, request_id: str, cause: str) -> None:
        listener = self._requests[request_id].listener
        self.cancel(request_id)
        listener(TokenEvent(request_id, 0, 0, None, failure=Failure(504, cause)))

    def _forget(self, request_id: str) -> None:
        for timer in self._requests.pop(request_id).timers:
            timer.cancel()
