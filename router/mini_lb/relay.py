"""The proxy's main path: posts one request to a prefill and a decode worker, and relays the decode response.

The prefill worker's response is read only for errors and prompt logprobs. A request whose worker is lost or
draining is retried on another pair, but only while nothing has been sent to the client.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
import msgspec
from aiohttp import web

from ...common.api.errors import ApiError
from ...common.api.http.drain import Drainer
from ...common.api.http.response import MAX_BUFFERED_BYTES
from ...common.errors import SetupError
from ...common.net.http_client import read_at_most
from ...common.protocol.registration import WorkerRole
from ..workers.worker import Worker
from . import bodies
from .api_formats import ApiFormat
from .client_io import (
    ClientDisconnectedError,
    json_stream_response,
    read_start,
    relay_large_reply,
    write_to_client,
)
from .pool import Pool, WorkerLostError

MAX_REPLY_BYTES = 2**28  # limits a response or an event that the proxy has to read whole
_PREFILL_GRACE_S = 1.0  # time for prefill's response to end after decode's, so its connection can be reused
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


_PrefillCall = asyncio.Task[bodies.PromptLogprobs]


class Relay:
    """Proxies one generation request to its workers, and relays the response to the client.

    It sends no headers before the first event, so an early error has its status.
    """

    def __init__(
        self,
        pool: Pool,
        request: web.Request,
        fields: bodies.Fields,
        trace_headers: dict[str, str],
        api: ApiFormat,
    ) -> None:
        self.status = 499  # the outcome for the request log; a stream's HTTP status is 200 even if it fails
        self._pool, self._request, self._fields, self._api = pool, request, fields, api
        self._headers = request.headers.copy()
        self._headers.update(trace_headers)
        self._model = bodies.model_in(fields)
        self._scope = pool.names.resolve(self._model)
        self._wants_logprobs = bodies.wants_logprobs(request.path, fields)
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._is_within_event = False

    async def run(self, drainer: Drainer) -> web.StreamResponse:
        """Relays the request.

        An error is raised if nothing was sent yet, and is otherwise sent as an event.
        """
        with contextlib.suppress(ClientDisconnectedError):
            try:
                async with until_shutdown(drainer):
                    await self._run_with_retries()
            except ApiError as error:
                if self.status == 200:  # the client already has the whole response
                    return self._response
                self.status = error.status
                if not self._response.prepared:
                    raise self._api.for_client(error) from None
                start = b"\n\n" if self._is_within_event else b""
                await self._write(start + self._api.failure_events(error), ending=error.status)
            finally:
                # The fields are views of the body, which an error's traceback would keep alive.
                self._fields.clear()
        return self._response

    async def _run_with_retries(self) -> None:
        timeout_s = self._pool.settings.request_timeout_secs
        try:
            async with asyncio.timeout(timeout_s):
                for tries_left in reversed(range(self._pool.settings.tries)):
                    pair = self._pool.choose_pair(self._scope)
                    try:
                        return await self._attempt(*pair)
                    except ApiError as error:
                        if not (tries_left and await self._may_retry(error, pair)):
                            raise
        except TimeoutError:
            raise ApiError(
                504, f"the request took longer than --request-timeout-secs {timeout_s:g}"
            ) from None

    async def _may_retry(self, error: ApiError, pair: tuple[Worker, Worker]) -> bool:
        if self._response.prepared:
            return False
        return isinstance(error, WorkerLostError) or await self._pool.is_caused_by_drain(error, *pair)

    async def _attempt(self, prefill: Worker, decode: Worker) -> None:
        """Calls both workers.

        If either call fails, the other is cancelled, which ends that worker's request.
        """
        body = self._body_for(prefill, decode)
        prefill_call = asyncio.create_task(self._read_prefill(prefill, body))
        decode_call = asyncio.create_task(self._relay_decode(decode, body, prefill_call))
        for worker, task in ((prefill, prefill_call), (decode, decode_call)):
            _count_load(worker, task)
        try:
            await asyncio.wait([prefill_call, decode_call], return_when=asyncio.FIRST_COMPLETED)
            if not decode_call.done():
                prefill_call.result()
            await decode_call
            await asyncio.wait([prefill_call], timeout=_PREFILL_GRACE_S)
        finally:
            prefill_call.cancel()
            decode_call.cancel()
            await asyncio.gather(prefill_call, decode_call, return_exceptions=True)
            for part in body:
                part.release()  # a failed call's traceback would keep the body until a garbage collection

    def _body_for(self, prefill: Worker, decode: Worker) -> bodies.BodyParts:
        fields = self._fields
        if self._pool.would_refuse_path(self._model, prefill, decode):
            fields = bodies.with_default_model(fields)
        return bodies.with_bootstrap(self._request.path, fields, prefill)

    async def _read_prefill(self, prefill: Worker, body: bodies.BodyParts) -> bodies.PromptLogprobs:
        async with self._post(prefill, "prefill", body) as reply:
            if reply.content_type != "text/event-stream":
                data = bodies.decoded_prefill_reply(await read_at_most(reply.content, MAX_REPLY_BYTES))
                _raise_failure_in(data)
                return bodies.prompt_logprobs_in(data if isinstance(data, list) else [data])
            prompt_logprobs: bodies.PromptLogprobs = {}
            async for events in _complete_events(reply):
                for event in map(bodies.decoded_unless_routine, events.split(b"\n\n")):
                    _raise_failure_in(event)
                    prompt_logprobs = bodies.prompt_logprobs_in([event]) | prompt_logprobs
            return prompt_logprobs

    async def _relay_decode(self, decode: Worker, body: bodies.BodyParts, prefill: _PrefillCall) -> None:
        async with self._post(decode, "decode", body) as reply:
            if reply.content_type == "text/event-stream":
                await self._relay_events(decode, reply, prefill)
                return
            data, is_all = await read_start(reply.content)
            if not (is_all or self._api.changes_replies or await self._logprobs_to_merge(prefill)):
                self._response = json_stream_response()
                await relay_large_reply(self._request, self._response, data, reply.content)
                self.status = 200
                return
            data += await read_at_most(reply.content, MAX_REPLY_BYTES)
        if prompt_logprobs := await self._logprobs_to_merge(prefill):
            answers = bodies.decoded(data)
            bodies.merge(answers if isinstance(answers, list) else [answers], prompt_logprobs)
            data = msgspec.json.encode(answers)
        data = await self._api.finish_reply(data)
        self._response = json_stream_response(len(data))
        await self._write(data, ending=200)

    async def _relay_events(
        self, decode: Worker, reply: aiohttp.ClientResponse, prefill: _PrefillCall
    ) -> None:
        async def may_split() -> bool:
            return not (self._api.changes_replies or await self._logprobs_to_merge(prefill))

        async for events in _complete_events(reply, may_split):
            if not self._response.prepared:
                _raise_failure_in(bodies.decoded_unless_routine(events.partition(b"\n\n")[0]))
            if self._wants_logprobs and (prompt_logprobs := await self._logprobs_to_merge(prefill)):
                events = b"\n\n".join(_merged(event, prompt_logprobs) for event in events.split(b"\n\n"))
            events, is_last = await self._api.pass_events(events)
            if is_last:
                await self._write(events, ending=200)
                await read_at_most(reply.content, MAX_REPLY_BYTES)  # lets the connection be reused
                return
            self._is_within_event = not events.endswith(b"\n\n")
            await self._write(events)
        raise WorkerLostError(decode, "its stream ended early")

    async def _logprobs_to_merge(self, prefill: _PrefillCall) -> bodies.PromptLogprobs:
        """Returns the prompt logprobs of an SGLang prefill worker.

        Our decode workers already include them.
        """
        return await asyncio.shield(prefill) if self._wants_logprobs else {}

    @contextlib.asynccontextmanager
    async def _post(
        self, worker: Worker, role: WorkerRole, body: bodies.BodyParts
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Posts the body.

        `role` tells a worker that has switched roles since it was chosen which one to play.
        """
        async with self._pool.call(worker, "POST", self._request.path, self._headers, body, role) as reply:
            if reply.status != 200:
                raise await error_from_reply(worker, reply)
            yield reply

    async def _write(self, data: bytes, *, ending: int | None = None) -> None:
        """Writes to the client, and meanwhile reads nothing from the worker. A status in `ending` ends it."""
        await write_to_client(self._request, self._response, data, is_last=bool(ending))
        self.status = ending or self.status


@contextlib.asynccontextmanager
async def until_shutdown(drainer: Drainer) -> AsyncIterator[None]:
    """Interrupts the block with an `ApiError` if the proxy has to stop first."""
    errors: list[ApiError] = []

    def end(error: ApiError) -> None:
        errors.append(error)
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            with drainer.on_abort(end):
                yield
    except TimeoutError:
        raise errors[0] from None


async def error_from_reply(worker: Worker, reply: aiohttp.ClientResponse) -> ApiError:
    """Converts a worker's error response into an `ApiError` with the same status and message."""
    body = await read_at_most(reply.content, MAX_REPLY_BYTES)
    status = reply.status if 400 <= reply.status <= 599 else 502
    words = f"{worker} answers with status {reply.status}: {body[:500].decode(errors='replace')}"
    return bodies.failure_in(bodies.decoded(body), status) or ApiError(status, words)


def _count_load(worker: Worker, call: asyncio.Task[object]) -> None:
    """Adds a call to the worker's load at once. Waiting for the task to start would hide a burst's load."""

    def release(_: object) -> None:
        worker.load -= 1

    worker.load += 1
    call.add_done_callback(release)


def _raise_failure_in(reply: object) -> None:
    if failure := bodies.failure_in(reply):
        raise failure


def _merged(event: bytes, prompt_logprobs: bodies.PromptLogprobs) -> bytes:
    if (fields := bodies.decoded_event(event)) is None:
        return event
    bodies.merge([fields], prompt_logprobs)
    return b"data: " + msgspec.json.encode(fields)


async def _complete_events(
    reply: aiohttp.ClientResponse, may_split: Callable[[], Awaitable[bool]] | None = None
) -> AsyncIterator[bytes]:
    """Yields runs of complete SSE events, so that an error from the proxy never follows half an event.

    Only an event larger than `MAX_BUFFERED_BYTES` is yielded in parts, and only if `may_split` returns True.
    """
    pending = bytearray()
    while chunk := await reply.content.readany():
        if not pending and chunk.endswith(b"\n\n"):
            yield chunk
            continue
        pending += chunk
        if (end := pending.rfind(b"\n\n", max(len(pending) - len(chunk) - 1, 0))) >= 0:
            yield bytes(pending[: end + 2])
            del pending[: end + 2]
        elif len(pending) > MAX_BUFFERED_BYTES and may_split and await may_split():
            yield bytes(pending[:-1])  # the last byte may be the first of the two newlines that end it
            del pending[:-1]
        elif len(pending) > MAX_REPLY_BYTES:
            raise SetupError(f"an event is larger than the limit of {MAX_REPLY_BYTES} bytes")
