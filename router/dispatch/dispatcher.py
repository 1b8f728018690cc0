"""The router's `Backend`: sends each request to workers, and passes their tokens to the API.

`submit` asks the `Placer` for a prefill and a decode worker, and `Attempts` sends the prompt to both.
`on_events` records each token from the decode worker and calls the request's listener. When a worker fails,
`Failover` starts another attempt from the recorded tokens, so the client sees one unbroken stream.

The dispatcher does no I/O and reads no real clock. `workers/connections.py` feeds it the workers' messages,
and the simulator and the tests run it in virtual time.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from ...common.api.backend import Listener, ServedModel
from ...common.api.errors import ApiError
from ...common.config.router import RouterSettings
from ...common.protocol.engine import Duty, Failure, Refuse, Role, Status, Submit, ToEngine, TokenEvent
from ..routing.placement import Placer
from ..workers.worker import Worker
from .attempts import Attempts
from .batches import Batch
from .failover import CallLater, Failover, RetryCause
from .request_state import Attempt, RequestState

log = logging.getLogger(__name__)


class Dispatcher:
    """Implements the API's `Backend` over a cluster of workers.

    `send` delivers one message to a worker, and must not call back into the dispatcher. It is `Cluster._send`
    in `workers/connections.py`, which writes to the worker's token socket through an `EngineClient`. At the
    other end, the `EngineLoop` in `engine/event_loop.py` reads the message.
    """

    role: Role | None = None

    def __init__(
        self,
        workers: Sequence[Worker],
        settings: RouterSettings,
        send: Callable[[Worker, ToEngine], None],
        random: Random,
        clock: Callable[[], float],
        call_later: CallLater,
    ) -> None:
        self.placer = Placer(workers, settings, random, clock)
        self.attempts = Attempts(send, random, clock)
        self.failover = Failover(self.placer, self.attempts, settings, clock, call_later, self._fail)
        self._disables_retries = settings.disable_retries
        self._clock = clock
        self._call_later = call_later
        self._requests: dict[str, RequestState] = {}  # by the API's request id

    # The API calls the following methods, which `Backend` documents.

    def models(self) -> list[ServedModel]:
        return self.placer.models()

    def model(self, name: str | None = None) -> ServedModel:
        return self.placer.model(name)

    def choose_model(
        self,
        name: str | None = None,
        chosen: ServedModel | None = None,
        adapters: Collection[str] = (),
        has_images: bool = False,
    ) -> ServedModel:
        return self.placer.choose_model(name, chosen, adapters, has_images)

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        self.attempts.open_batches.add(Batch(requests, model))

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        model = model or self.choose_model()
        outputs: dict[int, list[int]] = {sample: [] for sample in range(request.sampling.samples)}
        state = RequestState(request, listener, outputs, model, self.placer.match_prefix(request, model))
        state.batch = self.attempts.open_batches.by_request_id.get(request.request_id)
        state.decode_needs_images = self._disables_retries  # a retry is how a decode worker would get them
        self._start(state)
        self._requests[request.request_id] = state

    def refuse(self, refusal: Refuse) -> None:
        """Does nothing, because a router's clients cannot set the bootstrap fields of a hand-off."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if sample is None:
            self.attempts.open_batches.discard_prompt(request_id)
        if (state := self._requests.get(request_id)) is None:
            return
        if sample is None or state.outputs.keys() == {sample}:
            self.attempts.cancel(state)
            self._finish(state)
        elif sample in state.outputs:
            self.attempts.cancel_sample(state, sample)
            self._finish_sample(state, sample)

    # The connections to the workers call the following methods.

    def on_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        """Handles the tokens and failures of one engine step. Its loop runs once for every token."""
        for event in events:
            state = self.attempts.by_engine_id.get(event.request_id)
            if state is None or (attempt := state.attempt) is None:
                continue  # the event belongs to an attempt that has ended
            if event.failure:
                if worker is attempt.decode_worker or event.request_id in attempt.awaiting_first_token:
                    self.failover.on_failure(state, attempt, worker, event.failure)
                else:  # the decode worker already has the KV, so the prefill worker's failure is harmless
                    attempt.on_prefill_done(event.request_id)
            elif worker is not attempt.decode_worker:  # the decode worker also sends the first token
                if event.finish:
                    attempt.on_prefill_done(event.request_id)
            elif (output := state.outputs.get(event.sample)) is None or event.position < len(output):
                continue  # the sample was cancelled, or the token is a duplicate
            elif event.position > len(output):
                message = f"{worker} sent token {event.position} in place of token {len(output)}"
                self.failover.on_failure(state, attempt, worker, Failure(502, message, worker.info.boot_id))
            else:  # this is the sample's next token
                if attempt.clears_failures_at or attempt.awaiting_first_token:
                    self._on_progress(state, attempt, event)
                # If the output has only filled this worker's context, it continues on another worker.
                if is_context_full := event.finish == "length" and state.outgrows(worker, len(output) + 1):
                    event.finish = None
                if event.finish or event.token is None:
                    self._finish_sample(state, event.sample)
                else:
                    output.append(event.token)
                event.request_id = state.request.request_id
                if attempt.is_resumed:
                    event.cached_tokens = 0  # the client is told the first attempt's count
                state.listener(event)
                if is_context_full and state.attempt and event.sample in state.outputs:
                    outgrown = Failure(503, f"the output has filled the context of {worker}")
                    self.failover.retry(state, outgrown, "worker_error", is_free=True)

    def on_health(self, worker: Worker, problem: str | None) -> None:
        """Records that a worker was lost, or with no `problem` that it is reachable again."""
        was_lost, worker.problem = bool(worker.problem), problem
        if was_lost == bool(problem):
            return
        self.placer.on_worker_change(worker)
        if problem:
            self._on_worker_lost(worker, Failure(503, f"{worker} was lost: {problem}"))
        elif self.failover.retrying:
            # An answer with the same boot id shows that the worker did not crash, so no request is to blame.
            self.attempts.send_settle(worker)

    def on_status(self, worker: Worker, status: Status) -> None:
        """Handles a worker's periodic `Status`.

        A restarted worker's first status arrives before the worker is used, so no old state survives.
        """
        worker.status, worker.status_at = status, self._clock()
        if status.draining != worker.is_draining:
            worker.is_draining = status.draining
            self.placer.on_worker_change(worker)
        if status.duty:
            self._on_role_report(worker, status.duty)
        if status.settled:
            for state in self.failover.retrying:
                state.on_worker_settled(worker, status.settled)

    def is_needed(self, worker: Worker) -> bool:
        """Returns whether any request still depends on the worker, so that the router must keep it listed.

        A request depends on the workers of its attempt. After a failed attempt, it also depends on those that
        have not answered its `Settle`: if one were lost now, `Failover` would suspect the request of crashing
        it.
        """
        return any(each.needs(worker) for each in self._requests.values()) or self.is_needed_by_batch(worker)

    def is_needed_by_batch(self, worker: Worker) -> bool:
        """Returns whether a batch's unplaced prompts depend on the worker, so that it must not stop yet."""
        names = self.placer.names
        for batch in self.attempts.open_batches.batches:
            workers = names.workers_of(names.current_scope(batch.scope))
            if batch.needs(worker, workers) and worker in workers:
                return True
        return False

    def count_unplaced(self) -> int:
        """Counts the requests that are waiting for a retry."""
        return sum(state.attempt is None for state in self.failover.retrying)

    def _start(self, state: RequestState) -> None:
        """Starts a request's first attempt, once its prompt has been matched against the prefix index.

        A long prompt is hashed over several iterations of the event loop, so that streams are not delayed.
        """
        if not state.prefix_match.advance():
            self._call_later(0, partial(self._continue_start, state))
        elif state.is_later_prompt:
            self.failover.place_later_prompt(state)
        else:
            self.attempts.launch(state, self.placer.place(state))

    def _continue_start(self, state: RequestState) -> None:
        try:
            if state.is_open:
                self._start(state)
        except ApiError as error:
            self._fail(state, Failure(error.status, str(error)))

    def _on_progress(self, state: RequestState, attempt: Attempt, event: TokenEvent) -> None:
        """Handles an attempt's first token, and the token that shows a retry to have succeeded."""
        decode_worker, prefill_worker = attempt.decode_worker, attempt.prefill_worker
        if not state.has_output:
            state.has_output, state.model = True, replace(decode_worker.model, scope=state.model.scope)
            if state.batch:
                state.batch.has_output = True
        if event.request_id in attempt.awaiting_first_token:
            attempt.awaiting_first_token.remove(event.request_id)
            attempt.on_prompt_computed()
            decode_worker.is_failing = False
            if prefill_worker:
                prefill_worker.is_failing = False
                self.placer.breaker.record_success(prefill_worker, decode_worker)
        if event.position + 1 == attempt.clears_failures_at.get(event.sample):
            attempt.clears_failures_at.clear()
            self.failover.clear_failures(state)

    def _on_role_report(self, worker: Worker, duty: Duty) -> None:
        """Applies the role and cordon that a worker reports as its `Duty`, whichever router changed them."""
        worker.found_bootstrap_port = duty.disaggregation_bootstrap_port
        worker.has_switched |= duty.role != worker.info.disaggregation_mode
        if (duty.role, duty.is_cordoned) != (worker.role, worker.is_cordoned):
            log.info("%s is now a %s%s worker", worker, "cordoned " * duty.is_cordoned, duty.role)
            worker.role, worker.is_cordoned = duty.role, duty.is_cordoned
            self.placer.on_worker_change(worker)

    def _on_worker_lost(self, worker: Worker, failure: Failure) -> None:
        """Retries every request that still needed the worker."""
        num_retried = 0
        cause: RetryCause = "worker_drained" if worker.is_draining else "worker_lost"
        for state in list(self._requests.values()):
            if (attempt := state.attempt) and attempt.needs(worker):
                num_retried += 1
                self.failover.retry(state, failure, cause)
            elif attempt and worker is attempt.prefill_worker:
                for engine_id in list(attempt.prefilling):
                    attempt.on_prefill_done(engine_id)
            state.on_worker_lost(worker)
        if num_retried:
            log.warning("%s was serving %d requests", worker, num_retried)

    def _finish_sample(self, state: RequestState, sample: int) -> None:
        del state.outputs[sample]
        if state.is_open:
            self.attempts.close_sample(state, sample)
        else:
            self.attempts.close(state)
            self._finish(state)

    def _finish(self, state: RequestState) -> None:
        del self._requests[state.request.request_id]
        state.outputs.clear()
        self.failover.clear_failures(state)

    def _fail(self, state: RequestState, failure: Failure) -> None:
        """Ends the request for good, and reports the failure to its listener."""
        if state.is_open:  # the listener of another prompt of its batch may just have cancelled it
            self.attempts.cancel(state, failure)
            self._finish(state)
            state.listener(TokenEvent(state.request.request_id, 0, 0, None, failure=failure))
