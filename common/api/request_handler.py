"""Carries one job to the backend and its answers to the client, for as long as the client stays."""

import asyncio
import functools
import logging
import time
from collections import deque

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..protocol.engine import Export, TokenEvent
from .backend import Backend
from .errors import ApiError, client_left, internal_error
from .http.json_encoding import DONE, VALUES_PER_SLICE, Slices, event
from .http.request_log import RequestRecord
from .http.response import MAX_WRITE_BYTES, SERVER_SEND, WRITE_TIMEOUT_S, ResponseWriter, StreamScheduler
from .inputs.batch_window import BatchWindow
from .inputs.request import ApiRequest, EventWriter
from .text.output_processor import Finish, PromptOutput, SampleOutput

_PROMPTS_PER_TURN = 16  # a larger batch is submitted over several turns of the event loop
_MAX_INLINE_CHOICES = 64  # a reply with more is encoded on a thread

log = logging.getLogger(__name__)


class RequestHandler(Response):
    """Sends no headers before the first token, so that a refusal has its status even when streaming."""

    def __init__(
        self, backend: Backend, entry: RequestRecord, running: set["RequestHandler"], job: ApiRequest
    ) -> None:
        super().__init__()
        self._backend = backend
        self._entry = entry
        self._running = running
        self._job = job
        self._arrived_at = entry.arrived_at
        self._answers: list[SampleOutput] = []
        self._samples: list[list[SampleOutput]] = []  # of each prompt
        for prompt in job.prompts:
            prompt_output, first = PromptOutput(), len(self._answers)
            self._answers += (
                SampleOutput(job.model.tokenizer, prompt, prompt_output, first + sample, sample)
                for sample in range(prompt.samples)
            )
            self._samples.append(self._answers[first:])
        self._unfinished = len(self._answers)
        self._window: BatchWindow | None = None
        if len(job.prompts) > 1:
            has_handoffs = any(prompt.submit.handoff for prompt in job.prompts)
            self._window = BatchWindow(job.model.max_queued_requests, has_handoffs)
        self._failure: ApiError | None = None
        self._due: deque[tuple[SampleOutput, int, Finish | None]] = (
            deque()
        )  # each with the tokens it had by then
        self._writers: dict[SampleOutput, EventWriter] = {}
        self._written = [0] * len(self._answers)
        self._long_event: Slices | None = None  # to be written before those in `_due`
        self._news = asyncio.Event()
        self._idle: ResponseWriter | None = None  # while `_stream` waits for news

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._turns: StreamScheduler = scope["app"].state.turns
        self._running.add(self)
        status, submitter = 499, None
        try:
            async with ResponseWriter(
                receive, scope[SERVER_SEND], lambda: self._fail(client_left())
            ) as delivery:
                with scope["app"].state.drainer.on_abort(self._fail):
                    if self._window and not self._failure:
                        submits = [prompt.submit for prompt in self._job.prompts]
                        self._backend.announce_batch(submits, self._job.model)
                    self._submit(self._samples[0])
                    if self._window:
                        submitter = asyncio.create_task(self._submit_later_prompts(self._window))
                    await self._news.wait()
                    await (self._stream(delivery) if self._due else self._reply(delivery))
            status = self._failure.status if self._failure else 499 if self._due else 200
        except TimeoutError:
            log.warning(
                "dropped a client that has read nothing for %g s", WRITE_TIMEOUT_S, extra=self._named()
            )
        finally:
            if submitter:
                submitter.cancel()
            self._idle = None
            self._running.remove(self)
            self._cancel()
            self._entry.end(status, self._failure, self._answers)

    def abort(self, rid: str | None) -> None:
        """Ends the answers of that name, or all for None, with the text that they have."""
        for samples in self._samples:
            submit = samples[0].prompt.submit
            is_whole = rid in (None, self._job.id, samples[0].prompt.rid)
            if self._failure or (isinstance(submit.handoff, Export) and not is_whole):
                continue  # decode needs every first token for as long as it has any sample
            if is_whole:
                self._backend.cancel(submit.request_id)
            for output in samples:
                if not output.finish and (is_whole or rid == self._job.output_id(output)):
                    self._backend.cancel(submit.request_id, output.sample)
                    output.finish = Finish("abort")
                    self._finished(output)
            if self._window and all(output.finish for output in samples):
                self._window.remove(samples[0].prompt)

    def write_pending(self) -> None:
        """Writes in place of an idle `_stream`, since waking a task costs more than making an event."""
        if self._idle is None or self._news.is_set():
            return
        try:
            if not self._idle.begin_write(self._next_events()) or self._due or self._long_event:
                self._news.set()
        except Exception as error:
            log.exception("cannot write a stream", extra=self._named())
            self._fail(internal_error(error))

    def _named(self) -> dict[str, object]:
        return {"fields": {"request_id": self._job.id}}

    def _submit(self, samples: list[SampleOutput], batch_age_s: float | None = None) -> None:
        prompt = samples[0].prompt
        aborted = [each.sample for each in samples if each.finish]
        # The other side of a hand-off waits for this one, and learns from the cancel that it will not come.
        if self._failure or (len(aborted) == len(samples) and not prompt.submit.handoff):
            return
        submit = self._entry.submit_for(prompt, batch_age_s)
        try:
            self._backend.submit(submit, functools.partial(self._take, samples), self._job.model)
        except ApiError as error:
            self._fail(error)
        if self._window and len(aborted) < len(samples):
            self._window.add(prompt)
        for sample in aborted:
            self._backend.cancel(submit.request_id, sample)

    async def _submit_later_prompts(self, window: BatchWindow) -> None:
        began_at = time.monotonic()
        try:
            for count, samples in enumerate(self._samples[1:], 1):
                await window.wait_for_capacity(samples[0].prompt)
                self._submit(samples, time.monotonic() - began_at)
                if count % _PROMPTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except Exception as error:
            log.exception("cannot submit a prompt", extra=self._named())
            self._fail(internal_error(error))

    def _take(self, samples: list[SampleOutput], token_event: TokenEvent) -> None:
        """Runs as events arrive, so that a stop string frees the engine however slowly the client reads."""
        if token_event.failure:
            self._fail(ApiError(token_event.failure.status, token_event.failure.message))
            return
        output = samples[token_event.sample]
        before = len(output.tokens)
        if not before:
            output.first_token_s = time.monotonic() - self._arrived_at
            if self._window:
                self._window.remove(output.prompt)
        try:
            output.add(token_event)
        except ApiError as error:
            self._fail(error)
            return
        if output.finish:
            if not token_event.finish:
                self._backend.cancel(output.prompt.submit.request_id, output.sample)
            self._finished(output)
        elif self._job.stream and before % output.prompt.stream_interval == 0:
            self._due.append((output, before + 1, None))
            if before:
                self._turns.enqueue(self)
            else:
                self._news.set()

    def _finished(self, output: SampleOutput) -> None:
        output.latency_s = time.monotonic() - self._arrived_at
        self._unfinished -= 1
        if self._job.stream:
            self._due.append((output, len(output.tokens), output.finish))
        if self._job.stream or not self._unfinished:
            self._news.set()

    def _fail(self, error: ApiError) -> None:
        if self._unfinished and not self._failure:
            self._failure = error.with_traceback(None)  # whose frames would make a cycle
            self._cancel()
            self._news.set()

    def _cancel(self) -> None:
        for prompt in self._job.prompts:
            self._backend.cancel(prompt.submit.request_id)

    async def _reply(self, delivery: ResponseWriter) -> None:
        if not self._failure:
            try:
                slices = self._job.full_response(self._answers)
            except ApiError as error:
                self._failure = error
        if self._failure:
            await delivery.whole(self._failure.status, self._failure.body())
        elif self._is_reply_small():
            await delivery.whole(200, b"".join(slices))
        else:
            await delivery.whole_in_slices(slices)

    def _is_reply_small(self) -> bool:
        """Says whether the reply can be encoded on the event loop."""
        values = (
            output.count_values(0, len(output.tokens)) + len(output.prompt_output.embedding or ())
            for output in self._answers
        )
        return len(self._answers) <= _MAX_INLINE_CHOICES and sum(values) <= VALUES_PER_SLICE

    async def _stream(self, delivery: ResponseWriter) -> None:
        """Events are made only as fast as the client reads them."""
        await delivery.start_stream()
        while not delivery.client_left:
            if self._long_event:
                await delivery.write_slices(self._long_event)
                self._long_event = None
            events = self._next_events()
            if not (self._due or self._long_event) and (self._failure or not self._unfinished):
                ending = (
                    event(self._failure.body()) if self._failure else self._job.final_events(self._answers)
                )
                await delivery.write(events + ending + DONE, more=False)
                return
            self._news.clear()
            await delivery.write(events)
            # A send that finds room does not yield, and a backlog must not keep others waiting.
            if self._due or self._long_event:
                await asyncio.sleep(0)
            else:
                self._idle = delivery
                await self._news.wait()
                self._idle = None

    def _next_events(self) -> bytes:
        """Makes the events that are due, until they fill a write or a long one is next."""
        due, written, events = self._due, self._written, b""
        while due and len(events) < MAX_WRITE_BYTES:
            output, end, finish = due.popleft()
            if not (start := written[output.index]):
                self._writers[output] = self._job.event_writer(output)
            made = (self._writers.pop(output) if finish else self._writers[output])(start, end, finish)
            written[output.index] = end
            if not isinstance(made, bytes):
                self._long_event = made
                break
            events += made
        return events
