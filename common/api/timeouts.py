"""A backend whose requests fail when they take longer than the settings allow."""

import asyncio
from collections.abc import Collection, Sequence

from ..config.server import ServerSettings
from ..protocol.engine import Failure, Refuse, Submit, TokenEvent
from .backend import Backend, Listener, ServedModel
from .worker.backend import OpenRequest


def with_timeouts(backend: Backend, settings: ServerSettings) -> Backend:
    first_token_s, latency_s = settings.first_token_timeout_secs, settings.request_timeout_secs
    return _TimeoutBackend(backend, first_token_s, latency_s) if first_token_s or latency_s else backend


class _TimedRequest(OpenRequest):
    __slots__ = ("has_begun", "timers")

    def __init__(self, request: Submit, listener: Listener) -> None:
        super().__init__(request, listener)
        self.has_begun = False
        self.timers: list[asyncio.TimerHandle] = []


class _TimeoutBackend:
    def __init__(self, backend: Backend, first_token_s: float | None, latency_s: float | None) -> None:
        self.role = backend.role
        self._backend = backend
        self._first_token_s, self._total_timeout_s = first_token_s, latency_s
        self._requests: dict[str, _TimedRequest] = {}

    def models(self) -> list[ServedModel]:
        return self._backend.models()

    def model(self, name: str | None = None) -> ServedModel:
        return self._backend.model(name)

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        return self._backend.choose_model(name, chosen, adapters)

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        self._backend.announce_batch(requests, model)

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        self._backend.submit(request, self._take, model)
        timed = self._requests[request.request_id] = _TimedRequest(request, listener)
        call_later = asyncio.get_running_loop().call_later
        spent_s = request.batch_age_s or 0.0  # the limits are for a batch as a whole
        if self._first_token_s:
            left_s = self._first_token_s - spent_s
            timed.timers.append(call_later(left_s, self._end_unless_begun, request.request_id))
        if self._total_timeout_s:
            cause = f"the request took longer than --request-timeout-secs {self._total_timeout_s:g}"
            timed.timers.append(
                call_later(self._total_timeout_s - spent_s, self._end, request.request_id, cause)
            )

    def refuse(self, refusal: Refuse) -> None:
        self._backend.refuse(refusal)

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        self._backend.cancel(request_id, sample)
        if timed := self._requests.get(request_id):
            if timed.ends_with(sample):
                self._forget(request_id)
            else:
                timed.samples.discard(sample)

    def _take(self, event: TokenEvent) -> None:
        timed = self._requests[event.request_id]
        timed.has_begun = timed.note(event)
        if not timed.samples:
            self._forget(event.request_id)
        timed.listener(event)

    def _end_unless_begun(self, request_id: str) -> None:
        if not self._requests[request_id].has_begun:
            self._end(request_id, f"no token came within --first-token-timeout-secs {self._first_token_s:g}")

    def _end(self, request_id: str, cause: str) -> None:
        listener = self._requests[request_id].listener
        self.cancel(request_id)
        listener(TokenEvent(request_id, 0, 0, None, failure=Failure(504, cause)))

    def _forget(self, request_id: str) -> None:
        for timer in self._requests.pop(request_id).timers:
            timer.cancel()
