"""Starts and ends the attempts of requests on workers, and keeps the workers' loads true.

Each attempt of a request as a span, and each one that fails as a line in the log.
"""

import itertools
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...common.api.http.request_log import Fields, RequestLog
from ...common.observability.request_timing import TraceMark
from ...common.protocol.engine import Cancel, Export, Failure, Import, Settle, Submit, ToEngine
from ..workers.worker import Worker
from .batches import OpenBatches
from .request_state import Attempt, Placement, RequestState

if TYPE_CHECKING:
    from ...common.observability.tracing import Span


class AttemptJournal:
    def __init__(self, journal: RequestLog) -> None:
        self._journal = journal
        self._spans: dict[RequestState, Span] = {}

    def begin(self, flight: RequestState) -> TraceMark | None:
        """Returns what the attempt's workers are to hand back with their stages."""
        if not (self._journal.tracer and flight.request.trace):
            return None
        span = self._spans[flight] = self._journal.tracer.begin_now("attempt", flight.request.trace)
        return span.mark()

    def end(self, flight: RequestState, attempt: Attempt, failure: Failure | None) -> None:
        span = self._spans.pop(flight, None)
        if not (span or failure):
            return
        fields: Fields = {"request_id": flight.request.rid, "attempt": flight.placements}
        fields["answering_worker"] = attempt.answering.name
        if attempt.exporting:
            fields["exporting_worker"] = attempt.exporting.name
        error = None
        if failure:  # the cause of a refusal may quote the request
            error = failure.message if failure.status >= 500 else f"status {failure.status}"
        if span:
            span.end({f"twostroke.{name}": value for name, value in fields.items()}, error)
            fields["trace_id"] = span.trace_id
        if error:
            self._journal.note("attempt failed", fields | {"error": error})


TOKENS_TO_PROVE = 16


class Attempts:
    def __init__(
        self, send: Callable[[Worker, ToEngine], None], random: Random, clock: Callable[[], float]
    ) -> None:
        self.by_name: dict[str, RequestState] = {}  # as workers know them
        self.open_batches = OpenBatches()
        self.unsplit = self.local_prefills = 0
        self.journal: AttemptJournal | None = None
        self._serials = itertools.count(1)
        self._send = send
        self._random = random
        self._clock = clock

    def launch(self, flight: RequestState, placement: Placement) -> None:
        answering, exporting, is_local = placement
        submits = list(flight.submits(answering))
        names = {sample: submit.request_id for samples, submit in submits for sample in samples}
        proven_at = {sample: len(output) + TOKENS_TO_PROVE for sample, output in flight.outputs.items()}
        flight.attempt = Attempt(
            answering,
            exporting,
            names,
            is_resumed=flight.has_begun,
            unanswered=set(names.values()),
            unexported=set(names.values() if exporting else ()),
            proven_at=proven_at if flight.moves else {},
            backlog=flight.lookup.lacking(exporting or answering),
        )
        if flight.batch:
            flight.batch.on_attempt_start(answering)
            self.open_batches.discard_prompt(flight.request.request_id)
        flight.placements += 1
        flight.placed_at, flight.stranded_at = self._clock(), None
        (exporting or answering).backlog += flight.attempt.backlog
        answering.load += 1
        if exporting:
            exporting.load += 1
        elif is_local:
            self.local_prefills += 1
        elif not flight.request.embed:
            self.unsplit += 1
        trace = self.journal and self.journal.begin(flight)
        for samples, submit in submits:
            self.by_name[submit.request_id] = flight
            self._send_submit(replace(submit, trace=trace) if trace else submit, placement)
            if not submit.resume and len(samples) < submit.sampling.samples:
                for sample in sorted(set(range(submit.sampling.samples)) - set(samples)):
                    self._send(answering, Cancel(submit.request_id, sample))

    def recall(self, flight: RequestState, failure: Failure | None = None) -> None:
        """A side that only seems dead is cancelled too, so that it keeps nothing if it comes back."""
        if attempt := flight.attempt:
            for name in dict.fromkeys(attempt.names.values()):
                self._tell_both(attempt, Cancel(name))
            self.close(flight, failure)

    def settle(self, worker: Worker) -> int:
        """Gives the serial to wait for. A worker that is lost is asked when it is back."""
        serial = next(self._serials)
        if not worker.problem:
            self._send(worker, Settle(serial))
        return serial

    def recall_sample(self, flight: RequestState, sample: int) -> None:
        if (attempt := flight.attempt) and attempt.is_resumed:
            self._tell_both(attempt, Cancel(attempt.names[sample]))
        elif attempt:  # prefill's work is shared by all samples, so it goes on
            self._send(attempt.answering, Cancel(attempt.names[sample], sample))

    def close(self, flight: RequestState, failure: Failure | None = None) -> None:
        attempt, flight.attempt = flight.attempt, None
        assert attempt
        if self.journal:
            self.journal.end(flight, attempt, failure)
        if flight.batch:
            flight.batch.on_attempt_end()
        attempt.answering.load -= 1
        attempt.note_read()
        for name in set(attempt.names.values()):
            del self.by_name[name]
            attempt.note_exported(name)

    def close_sample(self, flight: RequestState, sample: int) -> None:
        if (attempt := flight.attempt) and attempt.is_resumed:
            del self.by_name[name := attempt.names.pop(sample)]
            attempt.unanswered.discard(name)
            attempt.note_exported(name)

    def _send_submit(self, submit: Submit, placement: Placement) -> None:
        answering, exporting, is_local = placement
        if exporting is None:
            self._send(answering, replace(submit, paced=is_local))
            return
        assert exporting.bootstrap_port
        room, bootstrap = self._random.getrandbits(63), exporting.address(exporting.bootstrap_port)
        # Decode goes first, because prefill waits for its reservation.
        self._send(
            answering, replace(submit, handoff=Import(room, bootstrap, boot_id=exporting.info.boot_id))
        )
        self._send(exporting, replace(submit, handoff=Export(room)))

    def _tell_both(self, attempt: Attempt, cancel: Cancel) -> None:
        self._send(attempt.answering, cancel)
        if attempt.exporting:
            self._send(attempt.exporting, cancel)
