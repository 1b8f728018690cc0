"""Decides what happens after an attempt fails: which worker is at fault, and whether and when to retry.

The dispatcher calls `Failover` for every failure. A request is retried with exponential backoff, up to
`--retry-max-retries` attempts without progress. Some requests crash the workers that run them, and retrying
those blindly would take down the whole cluster. So a request that was on two lost workers is isolated: only
one such request runs at a time, and never on the last worker. After a third loss it fails with a 500.
"""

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

FIRST_BACKOFF_S = 0.05  # gives the router time to hear of other workers that failed at the same moment
MAX_BACKOFF_S = 2.0
NO_WORKER_TIMEOUT_S = 2.0  # how long a request waits for any worker; a live worker reconnects within it
RESTART_TIMEOUT_S = 120.0  # how long it waits where `up` has a single worker, once that is being restarted
SPARE_WORKER_TIMEOUT_S = 30.0  # how long an isolated request waits for a second worker; most restart by then
QUARANTINE_TIMEOUT_S = 60.0  # how long a request may wait for quarantined KV pages without using a retry
_POLL_INTERVAL_S = 0.1

RetryCause = Literal["worker_lost", "worker_drained", "worker_error", "handoff_failed", "images_needed"]
CallLater = Callable[[float, Callable[[], None]], object]  # takes a delay in seconds, and a callback


class Failover:
    """Retries failed attempts. When it gives up on a request, it calls `fail` (`Dispatcher._fail`)."""

    def __init__(
        self,
        placer: Placer,
        attempts: Attempts,
        settings: RouterSettings,
        clock: Callable[[], float],
        call_later: CallLater,
        fail: Callable[[RequestState, Failure], None],
    ) -> None:
        self.retries: Counter[RetryCause] = Counter()
        self.retrying: dict[RequestState, None] = {}  # requests with no progress since their last failure
        # Of the requests that may crash workers, only this one runs, so that a crash points to it alone.
        self.isolated_request: RequestState | None = None
        self._placer = placer
        self._attempts = attempts
        self._settings = settings
        self._clock = clock
        self._call_later = call_later
        self._fail = fail

    def on_failure(self, state: RequestState, attempt: Attempt, reporter: Worker, failure: Failure) -> None:
        """Handles a failure that one of the attempt's workers has reported.

        Either worker may pass on the other's failure, so `failure.source` says which is at fault. A failure
        without a source means that the hand-off between the two broke.
        """
        prefill, decode = attempt.prefill_worker, attempt.decode_worker
        workers = [decode, prefill] if prefill else [decode]
        source = next((worker for worker in workers if worker.info.boot_id == failure.source), None)
        at_fault = source or reporter
        if failure.status == 429 and not state.num_retries:
            self._attempts.cancel(state, failure)
            state.refused_by.add(at_fault)
            if state.request.sampling.samples == 1:
                self._placer.on_queue_full(at_fault)
            self._place(state, failure)
        elif failure.needs_images and not state.decode_needs_images:
            state.decode_needs_images = True
            self.retry(state, failure, "images_needed", is_free=True)
        elif failure.is_nan and not state.had_nan:
            # A corrupt cached page or a transient hardware fault looks the same, so there is one retry.
            state.had_nan = True
            state.excluded_workers.add(at_fault)
            self.retry(state, failure, "worker_error", is_free=True)
        elif failure.status < 500:
            self._fail(state, failure)
        elif not source and any(worker.is_draining and attempt.needs(worker) for worker in workers):
            self.retry(state, failure, "worker_drained")  # its peer saw it stop before the router did
        else:
            cause: RetryCause = "worker_error"
            if prefill and not source and attempt.awaiting_first_token:
                self._placer.breaker.record_failure(prefill, decode, failure.message)
                at_fault, cause = prefill, "handoff_failed"
            else:
                at_fault.is_failing = True
            if failure.is_quarantine:
                state.on_quarantine_refusal(at_fault, self._clock())
            state.excluded_workers.add(at_fault)
            state.num_failed_handoffs += at_fault is prefill
            self.retry(state, failure, cause)

    def retry(self, state: RequestState, failure: Failure, cause: RetryCause, is_free: bool = False) -> None:
        """Cancels the current attempt and schedules the next, or fails a request that has no retries left.

        `--retry-max-retries` is the allowance for the cluster's faults. A retry that the request itself
        causes `is_free` and does not count against it, so the caller must limit how often it can occur.
        """
        state.num_retries += 1
        if cause != "worker_drained":
            state.num_failures += 1
            # Quarantined pages come back with their fence, so the wait for them has a time limit instead.
            if failure.is_quarantine and state.first_quarantine_refusal_at is not None:
                waited_s = self._clock() - state.first_quarantine_refusal_at
                is_free = waited_s < QUARANTINE_TIMEOUT_S
            state.num_free_failures += is_free
        if self._settings.disable_retries:
            self._fail(state, failure)
        elif state.num_failures - state.num_free_failures >= self._settings.retry_max_retries:
            message = f"{failure.message} (try {state.num_failures}, the last)"
            self._fail(state, replace(failure, message=message))
        else:
            self._cancel_attempt(state, failure)
            self.retries[cause] += 1
            backoff_s = min(FIRST_BACKOFF_S * 2 ** max(0, state.num_failures - 1), MAX_BACKOFF_S)
            self._call_later(backoff_s, partial(self._place, state, failure))

    def place_later_prompt(self, state: RequestState) -> None:
        """Places a later prompt of a batch. With no worker, it waits as long as a retried request would."""
        self._place(state, Failure(503, "no worker is left for the remaining prompts of this batch"))

    def clear_failures(self, state: RequestState) -> None:
        """Forgets the failures of a request that has made progress or has ended."""
        state.reset_retries()
        self.retrying.pop(state, None)
        if self.isolated_request is state:
            self.isolated_request = None

    def _cancel_attempt(self, state: RequestState, failure: Failure) -> None:
        """Cancels the attempt, and asks its workers to confirm that they survive its remaining steps."""
        attempt = state.attempt
        assert attempt
        self._attempts.cancel(state, failure)
        self.retrying[state] = None
        for worker in attempt.decode_worker, attempt.prefill_worker:
            if worker and attempt.needs(worker):
                serial, boot_id = self._attempts.send_settle(worker), worker.info.boot_id
                state.failed_attempts.append(FailedAttempt(worker, boot_id, state.num_attempts, serial))

    def _place(self, state: RequestState, failure: Failure) -> None:
        """Starts the request's next attempt, or polls until it can, or fails the request with `failure`."""
        if not state.is_settled:  # a crash must be counted before the request can cause another
            self._poll(state, failure)
            return
        if self.isolated_request is state:
            self.isolated_request = None
        if not state.is_open:
            return
        if state.num_crashes > CRASHES_BEFORE_ISOLATION:
            # The request waits briefly, because a lost worker may reconnect and show that it did not crash.
            if not self._keep_waiting(state, failure, NO_WORKER_TIMEOUT_S):
                reason = f"{state.num_crashes} workers were lost while they served this request"
                self._fail(state, Failure(500, f"{reason}, so it may be the cause; {failure.message}"))
        elif state.may_crash_workers and self.isolated_request:
            state.waiting_since = None
            self._poll(state, failure)
        elif state.may_crash_workers and not self._placer.can_spare_a_worker(state.model.scope):
            reason = "two workers were lost while they served it, so it may not run on the last usable one"
            timeout_s = SPARE_WORKER_TIMEOUT_S if self._can_serve(state) else NO_WORKER_TIMEOUT_S
            self._wait_or_fail(state, failure, timeout_s, reason)
        else:
            try:
                self._attempts.launch(state, self._placer.place(state))
                if state.may_crash_workers:
                    self.isolated_request = state
            except ApiError as error:
                if state.num_retries or (state.is_later_prompt and error.status == 503):
                    restart_s = self._settings.frozen_after_s + RESTART_TIMEOUT_S
                    timeout_s = restart_s if self._settings.unsplit else NO_WORKER_TIMEOUT_S
                    self._wait_or_fail(state, failure, timeout_s, str(error))
                else:  # every worker's queue was full
                    self._fail(state, failure)

    def _poll(self, state: RequestState, failure: Failure) -> None:
        self._call_later(_POLL_INTERVAL_S, partial(self._place, state, failure))

    def _keep_waiting(self, state: RequestState, failure: Failure, timeout_s: float) -> bool:
        """Schedules another try at placing the request. Returns False instead after `timeout_s` of that."""
        if state.waiting_since is None:
            state.waiting_since = self._clock()
        if has_time_left := self._clock() - state.waiting_since < timeout_s:
            self._poll(state, failure)
        return has_time_left

    def _wait_or_fail(self, state: RequestState, failure: Failure, timeout_s: float, reason: str) -> None:
        if not self._keep_waiting(state, failure, timeout_s):
            self._fail(state, Failure(503, f"{failure.message}; the request cannot be moved: {reason}"))

    def _can_serve(self, state: RequestState) -> bool:
        try:
            self._placer.model_of(state.model.scope)
        except ApiError:
            return False
        return True
