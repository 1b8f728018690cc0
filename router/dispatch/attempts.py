"""Starts, cancels and closes attempts. An attempt is one submission of a request to its workers.

The dispatcher and `Failover` call `Attempts`, which also keeps each worker's load counters up to date.
`AttemptLog` records every attempt as a trace span, and every failed one as a log line.
"""

import itertools
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...common.api.http.request_log import Fields, RequestLog
from ...common.observability.request_timing import TraceMark
from ...common.protocol.engine import Cancel, Export, Failure, Import, Settle, Submit, ToEngine
from ...common.protocol.image_files import without_files
from ..workers.worker import Worker
from .batches import OpenBatches
from .request_state import Attempt, Placement, RequestState

if TYPE_CHECKING:
    from ...common.observability.tracing import Span


class AttemptLog:
    """Records attempts in the router's traces and request log."""

    def __init__(self, request_log: RequestLog) -> None:
        self._request_log = request_log
        self._spans: dict[RequestState, Span] = {}

    def begin(self, state: RequestState) -> TraceMark | None:
        """Opens the attempt's span, and returns the trace context for its workers' own spans."""
        if not (self._request_log.tracer and state.request.trace):
            return None
        span = self._spans[state] = self._request_log.tracer.begin_now("attempt", state.request.trace)
        return span.mark()

    def end(self, state: RequestState, attempt: Attempt, failure: Failure | None) -> None:
        span = self._spans.pop(state, None)
        if not (span or failure):
            return
        fields: Fields = {"request_id": state.request.rid, "attempt": state.num_attempts}
        fields["answering_worker"] = attempt.decode_worker.name
        if attempt.prefill_worker:
            fields["exporting_worker"] = attempt.prefill_worker.name
        error = None
        if failure:  # a 4xx message may quote the request, whose text is never logged
            error = failure.message if failure.status >= 500 else f"status {failure.status}"
        if span:
            span.end({f"twostroke.{name}": value for name, value in fields.items()}, error)
            fields["trace_id"] = span.trace_id
        if error:
            self._request_log.info("attempt failed", fields | {"error": error})


TOKENS_TO_CLEAR_FAILURES = 16  # a retry that yields this many tokens counts as progress


class Attempts:
    """Sends the `Submit` and `Cancel` messages of each attempt, and tracks the attempts that are running."""

    def __init__(
        self, send: Callable[[Worker, ToEngine], None], random: Random, clock: Callable[[], float]
    ) -> None:
        self.by_engine_id: dict[str, RequestState] = {}  # by the request ids that the engines know
        self.open_batches = OpenBatches()
        self.num_unsplit = self.num_local_prefills = 0
        self.attempt_log: AttemptLog | None = None
        self._serials = itertools.count(1)
        self._send = send
        self._random = random
        self._clock = clock

    def launch(self, state: RequestState, placement: Placement) -> None:
        """Submits the request to the placement's workers, and adds it to their loads."""
        decode_worker, prefill_worker, is_local = placement
        submits = list(state.submits(decode_worker))
        engine_ids = {sample: submit.request_id for samples, submit in submits for sample in samples}
        clears_failures_at = {
            sample: len(output) + TOKENS_TO_CLEAR_FAILURES for sample, output in state.outputs.items()
        }
        state.attempt = Attempt(
            decode_worker,
            prefill_worker,
            engine_ids,
            is_resumed=state.has_output,
            awaiting_first_token=set(engine_ids.values()),
            prefilling=set(engine_ids.values() if prefill_worker else ()),
            clears_failures_at=clears_failures_at if state.num_retries else {},
            pending_prompt_tokens=state.prefix_match.num_uncached_tokens(prefill_worker or decode_worker),
        )
        if state.batch:
            state.batch.on_attempt_start(decode_worker)
            self.open_batches.discard_prompt(state.request.request_id)
        state.num_attempts += 1
        state.placed_at, state.waiting_since = self._clock(), None
        (prefill_worker or decode_worker).pending_prompt_tokens += state.attempt.pending_prompt_tokens
        decode_worker.load += 1
        if prefill_worker:
            prefill_worker.load += 1
        elif is_local:
            self.num_local_prefills += 1
        elif not state.request.embed:
            self.num_unsplit += 1
        trace = self.attempt_log and self.attempt_log.begin(state)
        for samples, submit in submits:
            self.by_engine_id[submit.request_id] = state
            self._send_submit(replace(submit, trace=trace) if trace else submit, placement, state)
            if not submit.resume and len(samples) < submit.sampling.samples:  # some were cancelled earlier
                for sample in sorted(set(range(submit.sampling.samples)) - set(samples)):
                    self._send(decode_worker, Cancel(submit.request_id, sample))

    def cancel(self, state: RequestState, failure: Failure | None = None) -> None:
        """Cancels the current attempt on both workers, if there is one.

        A worker that seems to be lost is told too, so that it keeps nothing if it comes back.
        """
        if attempt := state.attempt:
            for engine_id in dict.fromkeys(attempt.engine_ids.values()):
                self._cancel_on_both(attempt, Cancel(engine_id))
            self.close(state, failure)

    def send_settle(self, worker: Worker) -> int:
        """Asks a worker to report when its launched steps have ended, and returns the serial to wait for.

        A lost worker is not asked now. The dispatcher asks it when it reconnects.
        """
        serial = next(self._serials)
        if not worker.problem:
            self._send(worker, Settle(serial))
        return serial

    def cancel_sample(self, state: RequestState, sample: int) -> None:
        if (attempt := state.attempt) and attempt.is_resumed:
            self._cancel_on_both(attempt, Cancel(attempt.engine_ids[sample]))
        elif attempt:  # all samples share the prefill, so only the decode worker is told
            self._send(attempt.decode_worker, Cancel(attempt.engine_ids[sample], sample))

    def close(self, state: RequestState, failure: Failure | None = None) -> None:
        """Forgets the current attempt and takes it off its workers' loads. It sends no message."""
        attempt, state.attempt = state.attempt, None
        assert attempt
        if self.attempt_log:
            self.attempt_log.end(state, attempt, failure)
        if state.batch:
            state.batch.on_attempt_end()
        attempt.decode_worker.load -= 1
        attempt.on_prompt_computed()
        for engine_id in set(attempt.engine_ids.values()):
            del self.by_engine_id[engine_id]
            attempt.on_prefill_done(engine_id)

    def close_sample(self, state: RequestState, sample: int) -> None:
        if (attempt := state.attempt) and attempt.is_resumed:
            del self.by_engine_id[engine_id := attempt.engine_ids.pop(sample)]
            attempt.awaiting_first_token.discard(engine_id)
            attempt.on_prefill_done(engine_id)

    def _send_submit(self, submit: Submit, placement: Placement, state: RequestState) -> None:
        decode_worker, prefill_worker, is_local = placement
        # A local prefill is chosen only if the decode worker has the pages of every image.
        needs_files = state.decode_needs_images or not (prefill_worker or is_local)
        for_decode = submit if needs_files else without_files(submit)
        if prefill_worker is None:
            self._send(decode_worker, replace(for_decode, paced=is_local))
            return
        assert prefill_worker.bootstrap_port
        room, bootstrap = self._random.getrandbits(63), prefill_worker.address(prefill_worker.bootstrap_port)
        # The decode worker is told first, because the prefill worker waits for its page reservation.
        handoff = Import(room, bootstrap, boot_id=prefill_worker.info.boot_id)
        self._send(decode_worker, replace(for_decode, handoff=handoff))
        self._send(prefill_worker, replace(submit, handoff=Export(room)))

    def _cancel_on_both(self, attempt: Attempt, cancel: Cancel) -> None:
        self._send(attempt.decode_worker, cancel)
        if attempt.prefill_worker:
            self._send(attempt.prefill_worker, cancel)
