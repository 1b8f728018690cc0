"""Each attempt of a request as a span, and each one that fails as a line in the log."""

from typing import TYPE_CHECKING

from ...common.api.http.request_log import Fields, Journal
from ...common.observability.request_timing import TraceMark
from ...common.protocol.engine import Failure
from .request_state import Attempt, Flight

if TYPE_CHECKING:
    from ...common.observability.tracing import Span


class AttemptJournal:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._spans: dict[Flight, Span] = {}

    def begin(self, flight: Flight) -> TraceMark | None:
        """Returns what the attempt's workers are to hand back with their stages."""
        if not (self._journal.tracer and flight.request.trace):
            return None
        span = self._spans[flight] = self._journal.tracer.begin_now("attempt", flight.request.trace)
        return span.mark()

    def end(self, flight: Flight, attempt: Attempt, failure: Failure | None) -> None:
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
