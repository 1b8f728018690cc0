"""Runs one validated request: submits its prompts to the backend, and writes its outputs to the client.

`routes.py` returns a `RequestHandler` as the response, and the HTTP server then calls it. The backend calls
`_on_event` for every token. That method detokenises and checks stop strings at once, so a finished request
frees the engine even if its client reads slowly. SSE events are encoded only as fast as the client reads. The
handler cancels all prompts when the client disconnects, when one prompt fails, or when the server stops.

The backend is a `Dispatcher` on a router (`router/dispatch/dispatcher.py`), and an `EngineBackend` on a
worker (`worker/backend.py`). The request's path continues in their `submit` methods.
"""

import asyncio
import functools
import logging
import time
from collections import deque

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..protocol.engine import Export, TokenEvent
from .backend import Backend
from .errors import ApiError, client_disconnected, internal_error
from .http.json_encoding import VALUES_PER_SLICE, Slices
from .http.request_log import RequestRecord
from .http.response import MAX_WRITE_BYTES, WRITE_TIMEOUT_S, ResponseWriter, StreamScheduler
from .inputs.batch_window import BatchWindow
from .inputs.request import ApiRequest, EventWriter
from .text.output_processor import Finish, PromptOutput, SampleOutput

_PROMPTS_PER_ITERATION = 16  # a larger batch is submitted over several iterations of the event loop
_MAX_INLINE_CHOICES = 64  # a response with more choices is encoded on a thread

log = logging.getLogger(__name__)


class RequestHandler(Response):
    """The ASGI response to one generation or embedding request.

    The handler sends no headers before the first token, so an early failure has its own HTTP status even if
    the request streams. While it runs, it is in the `running` set, where `/abort_request` finds it.
    """

    def __init__(
        self, backend: Backend, record: RequestRecord, running: set["RequestHandler"], request: ApiRequest
    ) -> None:
        super().__init__()
        self._backend = backend
        self._record = record
        self._running = running
        self._request = request
        self._log_extra = {"fields": {"request_id": request.id}}
        self._outputs: list[SampleOutput] = []  # one for each sample of each prompt
        self._outputs_by_prompt: list[list[SampleOutput]] = []
        for prompt in request.prompts:
            prompt_output, first = PromptOutput(), len(self._outputs)
            self._outputs += (
                SampleOutput(request.model.tokenizer, prompt, prompt_output, first + sample, sample)
                for sample in range(prompt.samples)
            )
            self._outputs_by_prompt.append(self._outputs[first:])
        self._num_unfinished = len(self._outputs)
        self._window = BatchWindow(request) if len(request.prompts) > 1 else None
        self._failure: ApiError | None = None
        self._wake = asyncio.Event()  # tells `__call__` that there is something to write

        # The remaining attributes serve streaming. A pending event is an output, the number of its tokens
        # at the event's end, and its finish reason if this is its last event.
        self._pending_events: deque[tuple[SampleOutput, int, Finish | None]] = deque()
        self._large_event: Slices | None = None  # is written before the pending events
        self._event_writers: dict[SampleOutput, EventWriter] = {}
        self._num_written_tokens = [0] * len(self._outputs)
        self._idle_writer: ResponseWriter | None = None  # is set while `_stream` waits for tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._stream_scheduler: StreamScheduler = scope["app"].state.stream_scheduler
        self._running.add(self)
        status, submitter = 499, None
        writer = ResponseWriter(scope, receive, send, lambda: self._fail(client_disconnected()))
        try:
            async with writer:
                with scope["app"].state.drainer.on_abort(self._fail):
                    if self._window and not self._failure:
                        submits = [prompt.submit for prompt in self._request.prompts]
                        self._backend.announce_batch(submits, self._request.model)
                    self._submit(self._outputs_by_prompt[0])
                    if self._window:
                        submitter = asyncio.create_task(self._submit_later_prompts(self._window))
                    await self._wake.wait()
                    path = scope["path"]
                    await (self._stream(writer) if self._pending_events else self._respond(writer, path))
            status = self._failure.status if self._failure else 499 if self._pending_events else 200
        except TimeoutError:
            message = "dropped a client that has read nothing for %g s"
            log.warning(message, WRITE_TIMEOUT_S, extra=self._log_extra)
        finally:
            if submitter:
                submitter.cancel()
            self._idle_writer = None
            self._running.remove(self)
            self._cancel_prompts()
            self._record.end(status, self._failure, self._outputs)

    def abort(self, rid: str | None) -> None:
        """Finishes outputs early, with the text that they have so far.

        `rid` may name the request, one of its prompts or one sample. None aborts every output.
        """
        for outputs in self._outputs_by_prompt:
            prompt = outputs[0].prompt
            aborts_prompt = rid in (None, self._request.id, prompt.rid)
            if self._failure or (isinstance(prompt.submit.handoff, Export) and not aborts_prompt):
                continue  # the decode worker needs every first token for as long as it runs any sample
            if aborts_prompt:
                self._backend.cancel(prompt.submit.request_id)
            for output in outputs:
                if not output.finish and (aborts_prompt or rid == self._request.output_id(output)):
                    self._backend.cancel(prompt.submit.request_id, output.sample)
                    output.finish = Finish("abort")
                    self._on_finish(output)
            if self._window and all(output.finish for output in outputs):
                self._window.remove(prompt)

    def write_pending(self) -> None:
        """Writes the pending events without waking `_stream`. The `StreamScheduler` calls this method.

        `_stream` takes over if the client is behind, or if one write does not hold all the events.
        """
        if self._idle_writer is None or self._wake.is_set():
            return
        try:
            is_sent = self._idle_writer.begin_write(self._encode_events())
            if not is_sent or self._pending_events or self._large_event:
                self._wake.set()
        except Exception as error:
            log.exception("cannot write a stream", extra=self._log_extra)
            self._fail(internal_error(error))

    def _submit(self, outputs: list[SampleOutput], batch_age_s: float | None = None) -> None:
        """Submits the prompt whose samples are `outputs`."""
        prompt = outputs[0].prompt
        aborted = [output.sample for output in outputs if output.finish]
        # An aborted prompt with a hand-off is still submitted. The other worker is waiting for it, and learns
        # from the cancellation that it will not come.
        if self._failure or (len(aborted) == len(outputs) and not prompt.submit.handoff):
            return
        submit = self._record.submit_for(prompt, batch_age_s)
        try:
            self._backend.submit(submit, functools.partial(self._on_event, outputs), self._request.model)
        except ApiError as error:
            self._fail(error)
        if self._window and len(aborted) < len(outputs):
            self._window.add(prompt)
        for sample in aborted:
            self._backend.cancel(submit.request_id, sample)

    async def _submit_later_prompts(self, window: BatchWindow) -> None:
        """Submits a batch's prompts after the first, each when the window has space for it."""
        started_at = time.monotonic()
        try:
            for count, outputs in enumerate(self._outputs_by_prompt[1:], 1):
                await window.wait_for_capacity(outputs[0].prompt)
                self._submit(outputs, time.monotonic() - started_at)
                if count % _PROMPTS_PER_ITERATION == 0:
                    await asyncio.sleep(0)
        except Exception as error:
            log.exception("cannot submit a prompt", extra=self._log_extra)
            self._fail(internal_error(error))

    def _on_event(self, outputs: list[SampleOutput], token_event: TokenEvent) -> None:
        """Handles one token, embedding or failure of the prompt whose samples are `outputs`."""
        if token_event.failure:
            self._fail(ApiError(token_event.failure.status, token_event.failure.message))
            return
        output = outputs[token_event.sample]
        position = len(output.tokens)
        if position == 0:
            output.first_token_s = time.monotonic() - self._record.arrived_at
            if self._window:
                self._window.remove(output.prompt)
        try:
            output.add(token_event)
        except ApiError as error:
            self._fail(error)
            return
        if output.finish:
            if not token_event.finish:  # a stop string has matched, which the engine cannot know
                self._backend.cancel(output.prompt.submit.request_id, output.sample)
            self._on_finish(output)
        elif self._request.stream and position % output.prompt.stream_interval == 0:
            self._pending_events.append((output, position + 1, None))
            if position == 0:
                self._wake.set()
            else:
                self._stream_scheduler.enqueue(self)

    def _on_finish(self, output: SampleOutput) -> None:
        output.latency_s = time.monotonic() - self._record.arrived_at
        self._num_unfinished -= 1
        if self._request.stream:
            self._pending_events.append((output, len(output.tokens), output.finish))
        if self._request.stream or not self._num_unfinished:
            self._wake.set()

    def _fail(self, error: ApiError) -> None:
        """Fails the whole request, unless it has already finished or failed."""
        if self._num_unfinished and not self._failure:
            self._failure = error.with_traceback(None)  # the traceback's frames would make a reference cycle
            self._cancel_prompts()
            self._wake.set()

    def _cancel_prompts(self) -> None:
        for prompt in self._request.prompts:
            self._backend.cancel(prompt.submit.request_id)

    async def _respond(self, writer: ResponseWriter, path: str) -> None:
        """Writes a response that is not streamed, or the error of a request that failed before any token."""
        await self._before_end()
        if not self._failure:
            try:
                slices = self._request.full_response(self._outputs)
            except ApiError as error:
                self._failure = error
        if self._failure:
            await writer.write_json(self._failure.status, self._failure.body(path))
        elif self._is_response_small():
            await writer.write_json(200, b"".join(slices))
        else:
            await writer.write_large_json(slices)

    def _is_response_small(self) -> bool:
        """Returns whether the response is small enough to encode on the event loop."""
        values = (
            output.count_values(0, len(output.tokens)) + len(output.prompt_output.embedding or ())
            for output in self._outputs
        )
        return len(self._outputs) <= _MAX_INLINE_CHOICES and sum(values) <= VALUES_PER_SLICE

    async def _stream(self, writer: ResponseWriter) -> None:
        """Writes SSE events until the request has ended or the client has disconnected."""
        await writer.start_stream()
        while not writer.is_disconnected:
            if self._large_event:
                await writer.write_slices(self._large_event)
                self._large_event = None
            events = self._encode_events()
            if not self._has_unwritten_events() and (self._failure or not self._num_unfinished):
                await self._end_stream(writer, events)
                return
            self._wake.clear()
            await writer.write(events)
            if self._has_unwritten_events():
                await asyncio.sleep(0)  # a write that need not wait does not yield to other streams
            else:
                self._idle_writer = writer
                await self._wake.wait()
                self._idle_writer = None

    async def _end_stream(self, writer: ResponseWriter, last_events: bytes) -> None:
        """Writes the last events of the outputs, and then those that end the stream."""
        await self._before_end()
        request, failure = self._request, self._failure
        ending = request.failure_events(failure) if failure else request.final_events(self._outputs)
        if isinstance(ending, bytes):
            await writer.write(last_events + ending, more=False)
            return
        await writer.write(last_events)
        await writer.write_slices(ending)
        await writer.write(b"", more=False)

    async def _before_end(self) -> None:
        if not self._failure:
            try:
                await self._request.before_end(self._outputs)
            except ApiError as error:
                self._failure = error.with_traceback(None)

    def _has_unwritten_events(self) -> bool:
        return bool(self._pending_events or self._large_event)

    def _encode_events(self) -> bytes:
        """Encodes pending events until they fill one write, or until one is too large to encode here."""
        pending, writers, events = self._pending_events, self._event_writers, b""
        while pending and len(events) < MAX_WRITE_BYTES:
            output, end, finish = pending.popleft()
            if not (start := self._num_written_tokens[output.index]):
                writers[output] = self._request.event_writer(output)
            encoded = (writers.pop(output) if finish else writers[output])(start, end, finish)
            self._num_written_tokens[output.index] = end
            if not isinstance(encoded, bytes):
                self._large_event = encoded
                break
            events += encoded
        return events
