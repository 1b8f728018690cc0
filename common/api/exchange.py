"""Carries one job to the backend and its answer to the client, for as long as the client stays."""

import asyncio

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..messages import Failure, Submit, TokenEvent
from ..metrics import ApiMetrics
from .answer import Answer
from .backend import Backend
from .errors import ApiError
from .jobs import Job
from .replies import DONE, Reply, event

CLIENT_LEFT = Failure(499, "the client disconnected")

_MAX_WRITE_BYTES = 64 * 2**10  # events are made only as fast as the client reads them
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """Sends no headers before the first token, so that a refusal has its status even when streaming."""

    def __init__(
        self, backend: Backend, metrics: ApiMetrics, job: Job, reply: type[Reply], arrived_at: float
    ) -> None:
        super().__init__()
        self._backend = backend
        self._metrics = metrics
        self._job = job
        self._answer = Answer(job, arrived_at)
        self._reply = reply(job, self._answer)
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, answer = self._job, self._answer
        self._backend.submit(Submit(job.request_id, job.prompt, job.sampling), self._take)
        self._metrics.in_flight.inc()
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            await self._news.wait()
            if job.stream and answer.tokens:
                await self._stream(send, watcher)
            elif answer.finish:
                whole = self._reply.whole(answer.finish)
                await Response(whole, media_type="application/json")(scope, receive, send)
            else:
                await self._error().response()(scope, receive, send)
        finally:
            watcher.cancel()
            self._backend.cancel(job.request_id)
            self._record(scope["path"])

    def _take(self, token_event: TokenEvent) -> None:
        """Runs as events arrive, so that a stop string frees the engine however slowly the client reads."""
        self._answer.add(token_event)
        if self._answer.ended:
            self._backend.cancel(self._job.request_id)
            self._news.set()
        elif self._job.stream:
            self._news.set()

    async def _watch_client(self, receive: Receive) -> None:
        """Returns when the client has left."""
        while (await receive())["type"] != "http.disconnect":
            pass
        if not self._answer.ended:
            self._take(TokenEvent(self._job.request_id, 0, 0, None, failure=CLIENT_LEFT))

    async def _stream(self, send: Send, watcher: asyncio.Task[None]) -> None:
        answer, written = self._answer, 0
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not watcher.done():
            events = b""
            while written < len(answer.tokens) and len(events) < _MAX_WRITE_BYTES:
                last = written == len(answer.tokens) - 1
                events += self._reply.token_events(written, answer.finish if last else None)
                written += 1
            caught_up = written == len(answer.tokens)
            if caught_up and answer.ended:
                ending = DONE if answer.finish else event(self._error().body()) + DONE
                await send({"type": "http.response.body", "body": events + ending})
                return
            self._news.clear()
            await send({"type": "http.response.body", "body": events, "more_body": True})
            # A send that finds room does not yield, and a backlog must not keep other streams waiting.
            await (self._news.wait() if caught_up else asyncio.sleep(0))

    def _error(self) -> ApiError:
        assert self._answer.failure
        return ApiError(self._answer.failure.status, self._answer.failure.message)

    def _record(self, route: str) -> None:
        answer, metrics = self._answer, self._metrics
        metrics.in_flight.dec()
        metrics.requests.labels(route, 200 if answer.finish else (answer.failure or CLIENT_LEFT).status).inc()
        if answer.tokens:
            metrics.first_token_s.observe(answer.first_token_s)
        if answer.finish:
            metrics.latency_s.observe(answer.latency_s)
            if gaps := len(answer.tokens) - 1:
                metrics.token_gap_s.observe((answer.latency_s - answer.first_token_s) / gaps)
