"""Follows each request to its end, over as many attempts as that takes. Does no I/O."""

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
    """The API's backend over a cluster. `send` must not call back."""

    role: Role | None = None

    def __init__(
        self,
        workers: Sequence[Worker],
        settings: RouterSettings,
        send: Callable[[Worker, ToEngine], None],
        random: Random,
        clock: Callable[[], float],
        later: CallLater,
    ) -> None:
        self.placer = Placer(workers, settings, random, clock)
        self.attempts = Attempts(send, random, clock)
        self.failover = Failover(self.placer, self.attempts, settings, clock, later, self._fail)
        self._clock = clock
        self._later = later
        self._requests: dict[str, RequestState] = {}  # by the API's request id

    def models(self) -> list[ServedModel]:
        return self.placer.models()

    def model(self, name: str | None = None) -> ServedModel:
        return self.placer.model(name)

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        return self.placer.choose_model(name, chosen, adapters)

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        self.attempts.open_batches.add(Batch(requests, model))

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        model = model or self.choose_model()
        outputs: dict[int, list[int]] = {sample: [] for sample in range(request.sampling.samples)}
        state = RequestState(request, listener, outputs, model, self.placer.match_prefix(request, model))
        state.batch = self.attempts.open_batches.by_request_id.get(request.request_id)
        self._begin(state)
        self._requests[request.request_id] = state

    def refuse(self, refusal: Refuse) -> None:
        """A router's clients name no hand-off."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if sample is None:
            self.attempts.open_batches.discard_prompt(request_id)
        if (state := self._requests.get(request_id)) is None:
            return
        if sample is None or state.outputs.keys() == {sample}:
            self.attempts.recall(state)
            self._end(state)
        elif sample in state.outputs:
            self.attempts.recall_sample(state, sample)
            self._end_sample(state, sample)

    def on_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            state = self.attempts.by_engine_id.get(event.request_id)
            if state is None or (attempt := state.attempt) is None:
                continue
            if event.failure:
                if worker is attempt.decode_worker or event.request_id in attempt.awaiting_first_token:
                    self.failover.take_failure(state, attempt, worker, event.failure)
                else:
                    attempt.on_prefill_done(event.request_id)
            elif worker is not attempt.decode_worker:
                if event.finish:
                    attempt.on_prefill_done(event.request_id)
            elif (output := state.outputs.get(event.sample)) is None or event.position < len(output):
                continue  # of a cancelled sample, or a repeat
            elif event.position > len(output):
                gap = f"{worker} sent token {event.position} in place of token {len(output)}"
                self.failover.take_failure(state, attempt, worker, Failure(502, gap, worker.info.boot_id))
            else:
                if attempt.proven_at or attempt.awaiting_first_token:
                    self._note_progress(state, attempt, event)
                if is_cut_short := event.finish == "length" and state.outgrows(worker, len(output) + 1):
                    event.finish = None
                if event.finish or event.token is None:
                    self._end_sample(state, event.sample)
                else:
                    output.append(event.token)
                event.request_id = state.request.request_id
                if attempt.is_resumed:
                    event.cached_tokens = 0  # the first attempt's count stands
                state.listener(event)
                if is_cut_short and state.attempt and event.sample in state.outputs:
                    outgrown = Failure(503, f"the answer has outgrown {worker}")
                    self.failover.retry(state, outgrown, "worker_error")

    def on_health(self, worker: Worker, problem: str | None) -> None:
        was_down, worker.problem = bool(worker.problem), problem
        if was_down == bool(problem):
            return
        self.placer.on_worker_change(worker)
        if problem:
            self._take_loss(worker, Failure(503, f"{worker} was lost: {problem}"))
        elif self.failover.retrying:
            self.attempts.settle(worker)

    def on_status(self, worker: Worker, status: Status) -> None:
        """A new life's first comes here before the worker is used, so nothing of the last life's stays."""
        worker.status, worker.status_at = status, self._clock()
        if status.draining != worker.is_draining:
            worker.is_draining = status.draining
            self.placer.on_worker_change(worker)
        if status.duty:
            self._take_duty(worker, status.duty)
        if status.settled:
            for state in self.failover.retrying:
                state.on_worker_settled(worker, status.settled)

    def is_needed(self, worker: Worker) -> bool:
        """Whether losing the worker now would disturb a request, or be held against one."""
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
        """Requests that wait for their next attempt."""
        return sum(state.attempt is None for state in self.failover.retrying)

    def _take_duty(self, worker: Worker, duty: Duty) -> None:
        worker.found_bootstrap_port = duty.disaggregation_bootstrap_port
        worker.has_switched |= duty.role != worker.info.disaggregation_mode
        if (duty.role, duty.is_cordoned) != (worker.role, worker.is_cordoned):
            log.info("%s is now a %s%s worker", worker, "cordoned " * duty.is_cordoned, duty.role)
            worker.role, worker.is_cordoned = duty.role, duty.is_cordoned
            self.placer.on_worker_change(worker)

    def _begin(self, state: RequestState) -> None:
        """A long prompt is hashed over several turns of the loop, between which streams are written."""
        if not state.prefix_match.advance():
            self._later(0, partial(self._begin_later, state))
        elif state.is_later_prompt:
            self.failover.place_later_prompt(state)
        else:
            self.attempts.launch(state, self.placer.place(state))

    def _begin_later(self, state: RequestState) -> None:
        try:
            if state.is_open:
                self._begin(state)
        except ApiError as error:
            self._fail(state, Failure(error.status, str(error)))

    def _note_progress(self, state: RequestState, attempt: Attempt, event: TokenEvent) -> None:
        if not state.has_output:
            state.has_output, state.model = (
                True,
                replace(attempt.decode_worker.model, scope=state.model.scope),
            )
            if state.batch:
                state.batch.has_output = True
        if event.request_id in attempt.awaiting_first_token:
            attempt.awaiting_first_token.remove(event.request_id)
            attempt.on_prompt_computed()
            attempt.decode_worker.is_failing = False
            if attempt.prefill_worker:
                attempt.prefill_worker.is_failing = False
                self.placer.breaker.record_success(attempt.prefill_worker, attempt.decode_worker)
        if event.position + 1 == attempt.proven_at.get(event.sample):
            attempt.proven_at.clear()
            self.failover.clear_failures(state)

    def _take_loss(self, worker: Worker, failure: Failure) -> None:
        moved = 0
        cause: RetryCause = "worker_drained" if worker.is_draining else "worker_lost"
        for state in list(self._requests.values()):
            if (attempt := state.attempt) and attempt.needs(worker):
                moved += 1
                self.failover.retry(state, failure, cause)
            elif attempt and worker is attempt.prefill_worker:
                for name in list(attempt.unexported):
                    attempt.on_prefill_done(name)
            state.on_worker_lost(worker)
        if moved:
            log.warning("%s was serving %d requests", worker, moved)

    def _end_sample(self, state: RequestState, sample: int) -> None:
        del state.outputs[sample]
        if state.is_open:
            self.attempts.close_sample(state, sample)
        else:
            self.attempts.close(state)
            self._end(state)

    def _end(self, state: RequestState) -> None:
        del self._requests[state.request.request_id]
        state.outputs.clear()
        self.failover.clear_failures(state)

    def _fail(self, state: RequestState, failure: Failure) -> None:
        if state.is_open:  # another request's listener may just have cancelled it
            self.attempts.recall(state, failure)
            self._end(state)
            state.listener(TokenEvent(state.request.request_id, 0, 0, None, failure=failure))
