"""Posts one request to a prefill and a decode worker, and relays decode's reply."""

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
from .client_io import (
    ClientDisconnectedError,
    read_start,
    relay_large_reply,
    response_for,
    response_for_large,
    write_to_client,
)
from .pool import Pool, WorkerLostError

MAX_REPLY_BYTES = 2**28  # of a reply or an event that the proxy has to read whole
_PREFILL_GRACE_S = 1.0  # after decode's end; a reply that is read to its end leaves its connection usable
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


_PrefillCall = asyncio.Task[bodies.PromptLogprobs]


class Relay:
    """Sends no headers before decode's first event, so that a refusal has its status even when streaming."""

    def __init__(
        self, pool: Pool, request: web.Request, fields: bodies.Fields, trace_headers: dict[str, str]
    ) -> None:
        self.status = 499  # how it ended, which a stream's own status does not say
        self._pool, self._request, self._fields = pool, request, fields
        self._headers = request.headers.copy()
        self._headers.update(trace_headers)
        self._model = bodies.model_in(fields)
        self._scope = pool.names.resolve(self._model)
        self._wants_logprobs = bodies.wants_logprobs(request.path, fields)
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._is_within_event = False

    async def run(self, drainer: Drainer) -> web.StreamResponse:
        """Raises `ApiError` only while nothing has been sent."""
        with contextlib.suppress(ClientDisconnectedError):
            try:
                async with until_shutdown(drainer):
                    await self._run_in_time()
            except ApiError as error:
                if self.status == 200:  # the client has its whole answer
                    return self._response
                self.status = error.status
                if not self._response.prepared:
                    raise
                start = b"\n\ndata: " if self._is_within_event else b"data: "
                await self._write(start + error.body() + b"\n\n" + _DONE, ending=error.status)
            finally:
                self._fields.clear()  # they are views of the body, and an error's traceback leads to them
        return self._response

    async def _run_in_time(self) -> None:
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
        """Whichever side fails first ends the other's call, and so its work."""
        body = self._body_for(prefill, decode)
        prompts = asyncio.create_task(self._read_prefill(prefill, body))
        answer = asyncio.create_task(self._relay_decode(decode, body, prompts))
        for worker, task in ((prefill, prompts), (decode, answer)):
            _count_load(worker, task)
        try:
            await asyncio.wait([prompts, answer], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                prompts.result()
            await answer
            await asyncio.wait([prompts], timeout=_PREFILL_GRACE_S)
        finally:
            prompts.cancel()
            answer.cancel()
            await asyncio.gather(prompts, answer, return_exceptions=True)
            for part in body:
                part.release()  # a failed call's traceback would keep it until a garbage collection

    def _body_for(self, prefill: Worker, decode: Worker) -> bodies.BodyParts:
        fields = self._fields
        if self._pool.would_refuse_path(self._model, prefill, decode):
            fields = bodies.with_default_model(fields)
        return bodies.with_bootstrap(self._request.path, fields, prefill)

    async def _read_prefill(self, prefill: Worker, body: bodies.BodyParts) -> bodies.PromptLogprobs:
        async with self._post(prefill, "prefill", body) as reply:
            if reply.content_type != "text/event-stream":
                whole = bodies.decoded_prefill_reply(await read_at_most(reply.content, MAX_REPLY_BYTES))
                _raise_failure_in(whole)
                return bodies.prompt_logprobs_in(whole if isinstance(whole, list) else [whole])
            prompts: bodies.PromptLogprobs = {}
            async for events in _whole_events(reply):
                for event in map(bodies.decoded_event, events.split(b"\n\n")):
                    _raise_failure_in(event)
                    prompts = bodies.prompt_logprobs_in([event]) | prompts
            return prompts

    async def _relay_decode(self, decode: Worker, body: bodies.BodyParts, prefill: _PrefillCall) -> None:
        async with self._post(decode, "decode", body) as reply:
            if reply.content_type == "text/event-stream":
                await self._relay_events(decode, reply, prefill)
                return
            whole, is_all = await read_start(reply.content)
            if not (is_all or await self._logprobs_to_merge(prefill)):
                self._response = response_for_large()
                await relay_large_reply(self._request, self._response, whole, reply.content)
                self.status = 200
                return
            whole += await read_at_most(reply.content, MAX_REPLY_BYTES)
        if prompts := await self._logprobs_to_merge(prefill):
            answers = bodies.decoded(whole)
            bodies.merge(answers if isinstance(answers, list) else [answers], prompts)
            whole = msgspec.json.encode(answers)
        self._response = response_for(whole)
        await self._write(whole, ending=200)

    async def _relay_events(
        self, decode: Worker, reply: aiohttp.ClientResponse, prefill: _PrefillCall
    ) -> None:
        async def may_split() -> bool:
            return not await self._logprobs_to_merge(prefill)

        async for events in _whole_events(reply, may_split):
            if not self._response.prepared:
                _raise_failure_in(bodies.decoded_event(events.partition(b"\n\n")[0]))
            if self._wants_logprobs and (prompts := await self._logprobs_to_merge(prefill)):
                events = b"\n\n".join(_merged(event, prompts) for event in events.split(b"\n\n"))
            if events.endswith(_DONE):
                await self._write(events, ending=200)
                await read_at_most(reply.content, MAX_REPLY_BYTES)  # so that the connection is kept
                return
            self._is_within_event = not events.endswith(b"\n\n")
            await self._write(events)
        raise WorkerLostError(decode, "its stream ended early")

    async def _logprobs_to_merge(self, prefill: _PrefillCall) -> bodies.PromptLogprobs:
        """SGLang's prefill workers send the prompts' logprobs themselves. Ours leave that to decode."""
        return await asyncio.shield(prefill) if self._wants_logprobs else {}

    @contextlib.asynccontextmanager
    async def _post(
        self, worker: Worker, role: WorkerRole, body: bodies.BodyParts
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`role` is the one that it was chosen for, which it can still play if it has switched since."""
        async with self._pool.call(worker, "POST", self._request.path, self._headers, body, role) as reply:
            if reply.status != 200:
                raise await refusal_of(worker, reply)
            yield reply

    async def _write(self, data: bytes, *, ending: int | None = None) -> None:
        """Waits for a slow client, and the worker's reply is not read meanwhile."""
        await write_to_client(self._request, self._response, data, is_last=bool(ending))
        self.status = ending or self.status


@contextlib.asynccontextmanager
async def until_shutdown(drainer: Drainer) -> AsyncIterator[None]:
    """Ends the block with an `ApiError` if the proxy stops first."""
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


async def refusal_of(worker: Worker, reply: aiohttp.ClientResponse) -> ApiError:
    """The worker's own status and words, in the shape of our errors."""
    body = await read_at_most(reply.content, MAX_REPLY_BYTES)
    status = reply.status if 400 <= reply.status <= 599 else 502
    words = f"{worker} answers with status {reply.status}: {body[:500].decode(errors='replace')}"
    return bodies.failure_in(bodies.decoded(body), status) or ApiError(status, words)


def _count_load(worker: Worker, call: asyncio.Task[object]) -> None:
    """From now, and not from when the task first runs, or a burst would all see the same loads."""

    def release(_: object) -> None:
        worker.load -= 1

    worker.load += 1
    call.add_done_callback(release)


def _raise_failure_in(reply: object) -> None:
    if failure := bodies.failure_in(reply):
        raise failure


def _merged(event: bytes, prompts: bodies.PromptLogprobs) -> bytes:
    if (answer := bodies.decoded_event(event)) is None:
        return event
    bodies.merge([answer], prompts)
    return b"data: " + msgspec.json.encode(answer)


async def _whole_events(
    reply: aiohttp.ClientResponse, may_split: Callable[[], Awaitable[bool]] | None = None
) -> AsyncIterator[bytes]:
    """All the whole events that have arrived, so that an error of ours never follows half of one.

    Only an event of more than `MAX_BUFFERED_BYTES` comes in parts, and only if `may_split` agrees.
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
