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
from .request_state import CRASHES_BEFORE_ISOLATION, Attempt, FailedAttempt, RequestState

FIRST_BACKOFF_S = 0.05  # lets the router hear of whatever else has failed with it
MAX_BACKOFF_S = 2.0
NO_WORKER_TIMEOUT_S = 2.0  # with no worker to move to; enough to connect again to one that lives
RESTART_TIMEOUT_S = 120.0  # where `up` has a single worker, from when it is sure to restart that
SPARE_WORKER_TIMEOUT_S = 30.0  # with no worker to spare; enough for most to be restarted
QUARANTINE_TIMEOUT_S = 60.0  # how long a request may wait for quarantined KV pages without using a try
_LOOK_AGAIN_S = 0.1

RetryCause = Literal["worker_lost", "worker_drained", "worker_error", "handoff_failed"]
CallLater = Callable[[float, Callable[[], None]], object]  # takes a delay in seconds


class Failover:
    def __init__(
        self,
        placer: Placer,
        attempts: Attempts,
        settings: RouterSettings,
        clock: Callable[[], float],
        later: CallLater,
        fail: Callable[[RequestState, Failure], None],
    ) -> None:
        self.retries: Counter[RetryCause] = Counter()
        self.isolated_request: RequestState | None = (
            None  # runs with no other suspect, so that a loss is plainly its own
        )
        self.retrying: dict[RequestState, None] = {}  # that have got no further since
        self._placer = placer
        self._attempts = attempts
        self._settings = settings
        self._clock = clock
        self._later = later
        self._fail = fail

    def take_failure(self, state: RequestState, attempt: Attempt, reporter: Worker, failure: Failure) -> None:
        """Either side may pass on the other's verdict, so the blame goes by its source."""
        sides = attempt.decode_worker, attempt.prefill_worker
        at_fault = next((side for side in sides if side and side.info.boot_id == failure.source), None)
        if failure.status == 429 and not state.num_retries:
            self._attempts.recall(state, failure)
            state.refused_by.add(at_fault or reporter)
            if state.request.sampling.samples == 1:
                self._placer.on_queue_full(at_fault or reporter)
            self._place_again(state, failure)
        elif failure.is_nan and not state.had_nan:
            # A damaged cached page or a passing hardware fault looks the same, so it gets one more try.
            state.had_nan = True
            state.excluded_workers.add(at_fault or reporter)
            self.retry(state, failure, "worker_error")
        elif failure.status < 500:
            self._fail(state, failure)
        elif not at_fault and any(side and side.is_draining and attempt.needs(side) for side in sides):
            self.retry(state, failure, "worker_drained")  # its partner has missed it before we did
        else:
            is_broken_pair = attempt.prefill_worker and not at_fault and bool(attempt.awaiting_first_token)
            if attempt.prefill_worker and is_broken_pair:
                self._placer.breaker.record_failure(
                    attempt.prefill_worker, attempt.decode_worker, failure.message
                )
                at_fault = attempt.prefill_worker
            else:
                (at_fault or reporter).is_failing = True
            if failure.is_quarantine:
                state.on_quarantine_refusal(at_fault or reporter, self._clock())
            state.excluded_workers.add(at_fault or reporter)
            state.num_failed_handoffs += (at_fault or reporter) is attempt.prefill_worker
            self.retry(state, failure, "handoff_failed" if is_broken_pair else "worker_error")

    def retry(self, state: RequestState, failure: Failure, cause: RetryCause) -> None:
        tries = self._settings.retry_max_retries
        state.num_retries += 1
        if cause != "worker_drained":
            state.num_failures += 1
            # Quarantined pages come back with their fence, so time bounds the wait for them, not tries.
            if failure.is_quarantine and state.first_quarantine_refusal_at is not None:
                waited_s = self._clock() - state.first_quarantine_refusal_at
                state.free_failures += waited_s < QUARANTINE_TIMEOUT_S
        if self._settings.disable_retries:
            self._fail(state, failure)
        elif state.num_failures - state.free_failures >= tries:
            message = f"{failure.message} (try {state.num_failures}, the last)"
            self._fail(state, replace(failure, message=message))
        else:
            self._withdraw(state, failure)
            self.retries[cause] += 1
            pause_s = min(FIRST_BACKOFF_S * 2 ** max(0, state.num_failures - 1), MAX_BACKOFF_S)
            self._later(pause_s, partial(self._place_again, state, failure))

    def place_later_prompt(self, state: RequestState) -> None:
        """Places a later prompt of a batch. With no worker, it waits as long as a moved request would."""
        self._place_again(state, Failure(503, "the batch has lost its workers"))

    def clear_failures(self, state: RequestState) -> None:
        """It has got further, or has ended."""
        state.reset_retries()
        self.retrying.pop(state, None)
        if self.isolated_request is state:
            self.isolated_request = None

    def _withdraw(self, state: RequestState, failure: Failure) -> None:
        attempt = state.attempt
        assert attempt
        self._attempts.recall(state, failure)
        self.retrying[state] = None
        for side in attempt.decode_worker, attempt.prefill_worker:
            if side and attempt.needs(side):
                serial = self._attempts.settle(side)
                state.failed_attempts.append(
                    FailedAttempt(side, side.info.boot_id, state.num_attempts, serial)
                )

    def _place_again(self, state: RequestState, failure: Failure) -> None:
        if not state.is_settled:  # a loss must be counted before it risks another
            self._later(_LOOK_AGAIN_S, partial(self._place_again, state, failure))
            return
        if self.isolated_request is state:
            self.isolated_request = None
        if not state.is_open:
            return
        if state.num_crashes > CRASHES_BEFORE_ISOLATION:
            if not self._waits(state, failure, NO_WORKER_TIMEOUT_S):  # for one of them to be back
                verdict = f"{state.num_crashes} workers were lost while they served this request"
                self._fail(state, Failure(500, f"{verdict}, so it may be the cause; {failure.message}"))
        elif state.may_crash_workers and self.isolated_request:
            state.waiting_since = None
            self._later(_LOOK_AGAIN_S, partial(self._place_again, state, failure))
        elif state.may_crash_workers and not self._placer.can_spare_a_worker(state.model.scope):
            cause = "it is not risked on the last usable worker, having been on two that were lost"
            self._wait(
                state,
                failure,
                SPARE_WORKER_TIMEOUT_S if self._can_serve(state) else NO_WORKER_TIMEOUT_S,
                cause,
            )
        else:
            try:
                self._attempts.launch(state, self._placer.place(state))
                if state.may_crash_workers:
                    self.isolated_request = state
            except ApiError as error:
                if state.num_retries or (state.is_later_prompt and error.status == 503):
                    restart_s = self._settings.frozen_after_s + RESTART_TIMEOUT_S
                    timeout_s = restart_s if self._settings.unsplit else NO_WORKER_TIMEOUT_S
                    self._wait(state, failure, timeout_s, str(error))
                else:
                    self._fail(state, failure)

    def _wait(self, state: RequestState, failure: Failure, timeout_s: float, cause: str) -> None:
        if not self._waits(state, failure, timeout_s):
            self._fail(state, Failure(503, f"{failure.message}; the request cannot be moved: {cause}"))

    def _waits(self, state: RequestState, failure: Failure, timeout_s: float) -> bool:
        """Has it looked at again soon, unless it has been stranded for too long."""
        if state.waiting_since is None:
            state.waiting_since = self._clock()
        if is_patient := self._clock() - state.waiting_since < timeout_s:
            self._later(_LOOK_AGAIN_S, partial(self._place_again, state, failure))
        return is_patient

    def _can_serve(self, state: RequestState) -> bool:
        try:
            self._placer.model_of(state.model.scope)
        except ApiError:
            return False
        return True
