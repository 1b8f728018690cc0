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
from .failover import Cause, Later, Recovery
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
        later: Later,
    ) -> None:
        self.placer = Placer(workers, settings, random, clock)
        self.attempts = Attempts(send, random, clock)
        self.recovery = Recovery(self.placer, self.attempts, settings, clock, later, self._fail)
        self._clock = clock
        self._later = later
        self._flights: dict[str, RequestState] = {}  # by the API's request id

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
        flight = RequestState(request, listener, outputs, model, self.placer.look_up(request, model))
        flight.batch = self.attempts.open_batches.by_request_id.get(request.request_id)
        self._begin(flight)
        self._flights[request.request_id] = flight

    def refuse(self, refusal: Refuse) -> None:
        """A router's clients name no hand-off."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if sample is None:
            self.attempts.open_batches.discard_prompt(request_id)
        if (flight := self._flights.get(request_id)) is None:
            return
        if sample is None or flight.outputs.keys() == {sample}:
            self.attempts.recall(flight)
            self._end(flight)
        elif sample in flight.outputs:
            self.attempts.recall_sample(flight, sample)
            self._end_sample(flight, sample)

    def take_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            flight = self.attempts.by_name.get(event.request_id)
            if flight is None or (attempt := flight.attempt) is None:
                continue
            if event.failure:
                if worker is attempt.answering or event.request_id in attempt.unanswered:
                    self.recovery.take_failure(flight, attempt, worker, event.failure)
                else:
                    attempt.note_exported(event.request_id)
            elif worker is not attempt.answering:
                if event.finish:
                    attempt.note_exported(event.request_id)
            elif (output := flight.outputs.get(event.sample)) is None or event.position < len(output):
                continue  # of a cancelled sample, or a repeat
            elif event.position > len(output):
                gap = f"{worker} sent token {event.position} in place of token {len(output)}"
                self.recovery.take_failure(flight, attempt, worker, Failure(502, gap, worker.info.boot_id))
            else:
                if attempt.proven_at or attempt.unanswered:
                    self._note_progress(flight, attempt, event)
                if is_cut_short := event.finish == "length" and flight.outgrows(worker, len(output) + 1):
                    event.finish = None
                if event.finish or event.token is None:
                    self._end_sample(flight, event.sample)
                else:
                    output.append(event.token)
                event.request_id = flight.request.request_id
                if attempt.is_resumed:
                    event.cached_tokens = 0  # the first attempt's count stands
                flight.listener(event)
                if is_cut_short and flight.attempt and event.sample in flight.outputs:
                    outgrown = Failure(503, f"the answer has outgrown {worker}")
                    self.recovery.retry(flight, outgrown, "worker_error")

    def take_health(self, worker: Worker, problem: str | None) -> None:
        was_down, worker.problem = bool(worker.problem), problem
        if was_down == bool(problem):
            return
        self.placer.note_change(worker)
        if problem:
            self._take_loss(worker, Failure(503, f"{worker} was lost: {problem}"))
        elif self.recovery.moved:
            self.attempts.settle(worker)

    def take_status(self, worker: Worker, status: Status) -> None:
        """A new life's first comes here before the worker is used, so nothing of the last life's stays."""
        worker.status, worker.status_at = status, self._clock()
        if status.draining != worker.is_draining:
            worker.is_draining = status.draining
            self.placer.note_change(worker)
        if status.duty:
            self._take_duty(worker, status.duty)
        if status.settled:
            for flight in self.recovery.moved:
                flight.note_settled(worker, status.settled)

    def is_needed(self, worker: Worker) -> bool:
        """Whether losing the worker now would disturb a request, or be held against one."""
        return any(each.needs(worker) for each in self._flights.values()) or self.is_needed_by_batch(worker)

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
        return sum(flight.attempt is None for flight in self.recovery.moved)

    def _take_duty(self, worker: Worker, duty: Duty) -> None:
        worker.found_bootstrap_port = duty.disaggregation_bootstrap_port
        worker.has_switched |= duty.role != worker.info.disaggregation_mode
        if (duty.role, duty.is_cordoned) != (worker.role, worker.is_cordoned):
            log.info("%s is now a %s%s worker", worker, "cordoned " * duty.is_cordoned, duty.role)
            worker.role, worker.is_cordoned = duty.role, duty.is_cordoned
            self.placer.note_change(worker)

    def _begin(self, flight: RequestState) -> None:
        """A long prompt is hashed over several turns of the loop, between which streams are written."""
        if not flight.lookup.advance():
            self._later(0, partial(self._begin_later, flight))
        elif flight.is_later_prompt:
            self.recovery.place_later_prompt(flight)
        else:
            self.attempts.launch(flight, self.placer.place(flight))

    def _begin_later(self, flight: RequestState) -> None:
        try:
            if flight.is_open:
                self._begin(flight)
        except ApiError as error:
            self._fail(flight, Failure(error.status, str(error)))

    def _note_progress(self, flight: RequestState, attempt: Attempt, event: TokenEvent) -> None:
        if not flight.has_begun:
            flight.has_begun, flight.model = True, replace(attempt.answering.model, scope=flight.model.scope)
            if flight.batch:
                flight.batch.has_output = True
        if event.request_id in attempt.unanswered:
            attempt.unanswered.remove(event.request_id)
            attempt.note_read()
            attempt.answering.is_failing = False
            if attempt.exporting:
                attempt.exporting.is_failing = False
                self.placer.bench.note_success(attempt.exporting, attempt.answering)
        if event.position + 1 == attempt.proven_at.get(event.sample):
            attempt.proven_at.clear()
            self.recovery.acquit(flight)

    def _take_loss(self, worker: Worker, failure: Failure) -> None:
        moved = 0
        cause: Cause = "worker_drained" if worker.is_draining else "worker_lost"
        for flight in list(self._flights.values()):
            if (attempt := flight.attempt) and attempt.needs(worker):
                moved += 1
                self.recovery.retry(flight, failure, cause)
            elif attempt and worker is attempt.exporting:
                for name in list(attempt.unexported):
                    attempt.note_exported(name)
            flight.note_loss(worker)
        if moved:
            log.warning("%s was serving %d requests", worker, moved)

    def _end_sample(self, flight: RequestState, sample: int) -> None:
        del flight.outputs[sample]
        if flight.is_open:
            self.attempts.close_sample(flight, sample)
        else:
            self.attempts.close(flight)
            self._end(flight)

    def _end(self, flight: RequestState) -> None:
        del self._flights[flight.request.request_id]
        flight.outputs.clear()
        self.recovery.acquit(flight)

    def _fail(self, flight: RequestState, failure: Failure) -> None:
        if flight.is_open:  # another request's listener may just have cancelled it
            self.attempts.recall(flight, failure)
            self._end(flight)
            flight.listener(TokenEvent(flight.request.request_id, 0, 0, None, failure=failure))
