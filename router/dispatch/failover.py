"""Who is to blame when an attempt fails, and whether and when its request is tried again."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec.structs import replace

from ...common.api.errors import ApiError
from ...common.config.router import RouterSettings
from ...common.protocol.engine import Failure
from ..routing.placement import Placer
from ..workers.worker import Worker
from .attempts import Attempts
from .request_state import LOSSES_OF_A_SUSPECT, Attempt, FailedAttempt, RequestState

FIRST_PAUSE_S = 0.05  # lets the router hear of whatever else has failed with it
LONGEST_PAUSE_S = 2.0
PATIENCE_S = 2.0  # with no worker to move to; enough to connect again to one that lives
RESTART_PATIENCE_S = 120.0  # where `up` has a single worker, from when it is sure to restart that
SUSPECTS_PATIENCE_S = 30.0  # with no worker to spare; enough for most to be restarted
QUARANTINE_PATIENCE_S = 60.0  # how long a request may wait for quarantined KV pages without using a try
_LOOK_AGAIN_S = 0.1

Cause = Literal["worker_lost", "worker_drained", "worker_error", "handoff_failed"]
Later = Callable[[float, Callable[[], None]], object]  # takes a delay in seconds


class Recovery:
    def __init__(
        self,
        placer: Placer,
        attempts: Attempts,
        settings: RouterSettings,
        clock: Callable[[], float],
        later: Later,
        fail: Callable[[RequestState, Failure], None],
    ) -> None:
        self.retries: Counter[Cause] = Counter()
        self.suspect: RequestState | None = (
            None  # runs with no other suspect, so that a loss is plainly its own
        )
        self.moved: dict[RequestState, None] = {}  # that have got no further since
        self._placer = placer
        self._attempts = attempts
        self._settings = settings
        self._clock = clock
        self._later = later
        self._fail = fail

    def take_failure(self, flight: RequestState, attempt: Attempt, teller: Worker, failure: Failure) -> None:
        """Either side may pass on the other's verdict, so the blame goes by its source."""
        sides = attempt.answering, attempt.exporting
        culprit = next((side for side in sides if side and side.info.boot_id == failure.source), None)
        if failure.status == 429 and not flight.moves:
            self._attempts.recall(flight, failure)
            flight.refused_by.add(culprit or teller)
            if flight.request.sampling.samples == 1:
                self._placer.note_full(culprit or teller)
            self._place_again(flight, failure)
        elif failure.is_nan and not flight.has_turned_nan:
            # A damaged cached page or a passing hardware fault looks the same, so it gets one more try.
            flight.has_turned_nan = True
            flight.shunned.add(culprit or teller)
            self.retry(flight, failure, "worker_error")
        elif failure.status < 500:
            self._fail(flight, failure)
        elif not culprit and any(side and side.is_draining and attempt.needs(side) for side in sides):
            self.retry(flight, failure, "worker_drained")  # its partner has missed it before we did
        else:
            is_broken_pair = attempt.exporting and not culprit and bool(attempt.unanswered)
            if attempt.exporting and is_broken_pair:
                self._placer.bench.note_failure(attempt.exporting, attempt.answering, failure.message)
                culprit = attempt.exporting
            else:
                (culprit or teller).is_failing = True
            if failure.is_quarantine:
                flight.note_quarantine_refusal(culprit or teller, self._clock())
            flight.shunned.add(culprit or teller)
            flight.failed_handoffs += (culprit or teller) is attempt.exporting
            self.retry(flight, failure, "handoff_failed" if is_broken_pair else "worker_error")

    def retry(self, flight: RequestState, failure: Failure, cause: Cause) -> None:
        tries = self._settings.retry_max_retries
        flight.moves += 1
        if cause != "worker_drained":
            flight.failures += 1
            # Quarantined pages come back with their fence, so time bounds the wait for them, not tries.
            if failure.is_quarantine and flight.first_quarantine_refusal_at is not None:
                waited_s = self._clock() - flight.first_quarantine_refusal_at
                flight.free_failures += waited_s < QUARANTINE_PATIENCE_S
        if self._settings.disable_retries:
            self._fail(flight, failure)
        elif flight.failures - flight.free_failures >= tries:
            message = f"{failure.message} (try {flight.failures}, the last)"
            self._fail(flight, replace(failure, message=message))
        else:
            self._withdraw(flight, failure)
            self.retries[cause] += 1
            pause_s = min(FIRST_PAUSE_S * 2 ** max(0, flight.failures - 1), LONGEST_PAUSE_S)
            self._later(pause_s, partial(self._place_again, flight, failure))

    def place_later_prompt(self, flight: RequestState) -> None:
        """Places a later prompt of a batch. With no worker, it waits as long as a moved request would."""
        self._place_again(flight, Failure(503, "the batch has lost its workers"))

    def acquit(self, flight: RequestState) -> None:
        """It has got further, or has ended."""
        flight.forgive()
        self.moved.pop(flight, None)
        if self.suspect is flight:
            self.suspect = None

    def _withdraw(self, flight: RequestState, failure: Failure) -> None:
        attempt = flight.attempt
        assert attempt
        self._attempts.recall(flight, failure)
        self.moved[flight] = None
        for side in attempt.answering, attempt.exporting:
            if side and attempt.needs(side):
                serial = self._attempts.settle(side)
                flight.trails.append(FailedAttempt(side, side.info.boot_id, flight.placements, serial))

    def _place_again(self, flight: RequestState, failure: Failure) -> None:
        if not flight.is_settled:  # a loss must be counted before it risks another
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
            return
        if self.suspect is flight:
            self.suspect = None
        if not flight.is_open:
            return
        if flight.losses > LOSSES_OF_A_SUSPECT:
            if not self._waits(flight, failure, PATIENCE_S):  # for one of them to be back
                verdict = f"{flight.losses} workers were lost while they served this request"
                self._fail(flight, Failure(500, f"{verdict}, so it may be the cause; {failure.message}"))
        elif flight.is_suspect and self.suspect:
            flight.stranded_at = None
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
        elif flight.is_suspect and not self._placer.can_spare_a_worker(flight.model.scope):
            cause = "it is not risked on the last usable worker, having been on two that were lost"
            self._wait(flight, failure, SUSPECTS_PATIENCE_S if self._can_serve(flight) else PATIENCE_S, cause)
        else:
            try:
                self._attempts.launch(flight, self._placer.place(flight))
                if flight.is_suspect:
                    self.suspect = flight
            except ApiError as error:
                if flight.moves or (flight.is_later_prompt and error.status == 503):
                    restart_s = self._settings.frozen_after_s + RESTART_PATIENCE_S
                    patience_s = restart_s if self._settings.unsplit else PATIENCE_S
                    self._wait(flight, failure, patience_s, str(error))
                else:
                    self._fail(flight, failure)

    def _wait(self, flight: RequestState, failure: Failure, patience_s: float, cause: str) -> None:
        if not self._waits(flight, failure, patience_s):
            self._fail(flight, Failure(503, f"{failure.message}; the request cannot be moved: {cause}"))

    def _waits(self, flight: RequestState, failure: Failure, patience_s: float) -> bool:
        """Has it looked at again soon, unless it has been stranded for too long."""
        if flight.stranded_at is None:
            flight.stranded_at = self._clock()
        if is_patient := self._clock() - flight.stranded_at < patience_s:
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
        return is_patient

    def _can_serve(self, flight: RequestState) -> bool:
        try:
            self._placer.model_of(flight.model.scope)
        except ApiError:
            return False
        return True
