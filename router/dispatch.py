"""Follows each request to its end, and moves it when a worker or a hand-off fails. Does no I/O."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Literal

from msgspec.structs import replace

from ..common.api.backend import Listener, ServedModel
from ..common.api.errors import ApiError
from ..common.messages import Cancel, Export, Failure, Import, Refuse, Role, Submit, ToEngine, TokenEvent
from ..common.settings import RouterSettings
from .flight import LOSSES_OF_A_SUSPECT, QUIET_S, Attempt, Flight, Placement
from .placement import Placer
from .workers import Worker

FIRST_PAUSE_S = 0.05  # lets the router hear of whatever else has failed with it
LONGEST_PAUSE_S = 2.0
PATIENCE_S = 2.0  # with no worker to move to; enough to connect again to one that lives
SUSPECTS_PATIENCE_S = 30.0  # with no worker to spare; enough for most to be restarted
TOKENS_TO_PROVE = 16
_LOOK_AGAIN_S = 0.1

Cause = Literal["worker_lost", "worker_drained", "worker_error", "handoff_failed"]

log = logging.getLogger(__name__)


class Dispatcher:
    """The API's backend over a cluster. `send` must not call back, and `later` takes a delay in seconds."""

    role: Role | None = None

    def __init__(
        self,
        workers: Sequence[Worker],
        settings: RouterSettings,
        send: Callable[[Worker, ToEngine], None],
        random: Random,
        clock: Callable[[], float],
        later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self.placer = Placer(workers, settings, random, clock)
        self.retries: Counter[Cause] = Counter()
        self.unsplit = 0
        self._settings = settings
        self._send = send
        self._random = random
        self._clock = clock
        self._later = later
        self._flights: dict[str, Flight] = {}  # by the API's request id
        self._by_name: dict[str, Flight] = {}  # as workers know them
        self._suspect: Flight | None = None  # runs with no other suspect, so that a loss is plainly its own

    def model(self) -> ServedModel:
        return self.placer.model()

    def submit(self, request: Submit, listener: Listener) -> None:
        flight = Flight(request, listener, {sample: [] for sample in range(request.sampling.samples)})
        self._launch(flight, self.placer.place(flight))
        self._flights[request.request_id] = flight

    def refuse(self, refusal: Refuse) -> None:
        """A router's clients name no hand-off."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if (flight := self._flights.get(request_id)) is None:
            return
        if sample is None or flight.outputs.keys() == {sample}:
            del self._flights[request_id]
            self._recall(flight)
        elif sample in flight.outputs:
            if (attempt := flight.attempt) and attempt.is_resumed:
                self._tell_both(attempt, Cancel(attempt.names[sample]))
            elif attempt:  # prefill's work is shared by all samples, so it goes on
                self._send(attempt.answering, Cancel(attempt.names[sample], sample))
            self._end_sample(flight, sample)

    def take_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            flight = self._by_name.get(event.request_id)
            if flight is None or (attempt := flight.attempt) is None:
                continue
            if event.failure:
                if worker is attempt.answering or event.request_id in attempt.unanswered:
                    self._take_failure(flight, attempt, worker, event.failure)
                else:
                    attempt.note_exported(event.request_id)
            elif worker is not attempt.answering:
                if event.finish:
                    attempt.note_exported(event.request_id)
            elif (output := flight.outputs.get(event.sample)) is None or event.position < len(output):
                continue  # of a cancelled sample, or a repeat
            elif event.position > len(output):
                gap = Failure(502, f"{worker} sent token {event.position} in place of token {len(output)}")
                self._take_failure(flight, attempt, worker, replace(gap, source=worker.info.boot_id))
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
                    self._retry(flight, Failure(503, f"the answer has outgrown {worker}"), "worker_error")

    def take_health(self, worker: Worker, problem: str | None) -> None:
        was_down, worker.problem = bool(worker.problem), problem
        if was_down == bool(problem):
            return
        self.placer.note_change(worker)
        if problem:
            self._take_loss(worker, Failure(503, f"{worker} was lost: {problem}"))

    def take_drain(self, worker: Worker, is_draining: bool) -> None:
        """Called for every `Status`."""
        worker.status_at = self._clock()
        if is_draining != worker.is_draining:
            worker.is_draining = is_draining
            self.placer.note_change(worker)

    def is_needed(self, worker: Worker) -> bool:
        """Whether losing the worker now would disturb a request."""
        return any(flight.attempt and flight.attempt.needs(worker) for flight in self._flights.values())

    def _launch(self, flight: Flight, placement: Placement) -> None:
        answering, exporting = placement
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
        )
        flight.placements += 1
        flight.last_placement, flight.placed_at, flight.stranded_at = placement, self._clock(), None
        flight.reference = flight.reference or answering.info
        answering.load += 1
        if exporting:
            exporting.load += 1
        elif not flight.request.embed:
            self.unsplit += 1
        if flight.is_suspect:
            self._suspect = flight
        for samples, submit in submits:
            self._by_name[submit.request_id] = flight
            self._send_submit(submit, placement)
            if not submit.resume and len(samples) < submit.sampling.samples:
                for sample in sorted(set(range(submit.sampling.samples)) - set(samples)):
                    self._send(answering, Cancel(submit.request_id, sample))

    def _send_submit(self, submit: Submit, placement: Placement) -> None:
        answering, exporting = placement
        if exporting is None:
            self._send(answering, submit)
            return
        assert exporting.bootstrap_port
        room, bootstrap = self._random.getrandbits(63), exporting.address(exporting.bootstrap_port)
        # Decode goes first, because prefill waits for its reservation.
        self._send(answering, replace(submit, handoff=Import(room, bootstrap)))
        self._send(exporting, replace(submit, handoff=Export(room)))

    def _note_progress(self, flight: Flight, attempt: Attempt, event: TokenEvent) -> None:
        if not flight.has_begun:
            flight.has_begun, flight.reference = True, attempt.answering.info
        if event.request_id in attempt.unanswered:
            attempt.unanswered.remove(event.request_id)
            if attempt.exporting:
                self.placer.bench.note_success(attempt.exporting, attempt.answering)
        if event.position + 1 == attempt.proven_at.get(event.sample):
            attempt.proven_at.clear()
            flight.forgive()
            self._release_suspect(flight)

    def _end_sample(self, flight: Flight, sample: int) -> None:
        del flight.outputs[sample]
        if not flight.outputs:
            del self._flights[flight.request.request_id]
            self._close_attempt(flight)
        elif (attempt := flight.attempt) and attempt.is_resumed:
            del self._by_name[name := attempt.names.pop(sample)]
            attempt.unanswered.discard(name)
            attempt.note_exported(name)

    def _take_failure(self, flight: Flight, attempt: Attempt, teller: Worker, failure: Failure) -> None:
        """Either side may pass on the other's verdict, so the blame goes by its source."""
        sides = attempt.answering, attempt.exporting
        culprit = next((side for side in sides if side and side.info.boot_id == failure.source), None)
        if failure.status == 429 and not flight.moves:
            self._recall(flight)
            flight.refused_by.add(culprit or teller)
            if flight.request.sampling.samples == 1:
                self.placer.note_full(culprit or teller)
            self._place_again(flight, failure)
        elif failure.status < 500:
            self._fail(flight, failure)
        elif not culprit and any(side and side.is_draining and attempt.needs(side) for side in sides):
            self._retry(flight, failure, "worker_drained")  # its partner has missed it before we did
        else:
            is_broken_pair = attempt.exporting and not culprit and bool(attempt.unanswered)
            if attempt.exporting and is_broken_pair:
                self.placer.bench.note_failure(attempt.exporting, attempt.answering, failure.message)
                culprit = attempt.exporting
            flight.shunned.add(culprit or teller)
            flight.failed_handoffs += (culprit or teller) is attempt.exporting
            self._retry(flight, failure, "handoff_failed" if is_broken_pair else "worker_error")

    def _take_loss(self, worker: Worker, failure: Failure) -> None:
        moved = 0
        for flight in list(self._flights.values()):
            if (attempt := flight.attempt) is None:
                # Its partner may have told of the broken hand-off before the worker was seen to be gone.
                if flight.last_placement and worker in flight.last_placement:
                    flight.note_loss(worker)
            elif attempt.needs(worker):
                moved += 1
                flight.note_loss(worker)
                self._retry(flight, failure, "worker_drained" if worker.is_draining else "worker_lost")
            elif worker is attempt.exporting:
                for name in list(attempt.unexported):
                    attempt.note_exported(name)
        if moved:
            log.warning("%s was serving %d requests", worker, moved)

    def _retry(self, flight: Flight, failure: Failure, cause: Cause) -> None:
        flight.moves += 1
        flight.failures += cause != "worker_drained"
        if self._settings.disable_retries:
            self._fail(flight, failure)
        elif flight.failures >= self._settings.retry_max_retries:
            self._fail(
                flight, Failure(failure.status, f"{failure.message} (try {flight.failures}, the last)")
            )
        else:
            self._recall(flight)
            self.retries[cause] += 1
            pause_s = min(FIRST_PAUSE_S * 2 ** max(0, flight.failures - 1), LONGEST_PAUSE_S)
            self._later(pause_s, partial(self._place_again, flight, failure))

    def _place_again(self, flight: Flight, failure: Failure) -> None:
        if flight.moves and self._is_open(flight) and any(map(self._is_quiet, flight.last_placement or ())):
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
            return
        # A loss in a suspect's pause was its own. A later one may be the next suspect's.
        if self._suspect is flight:
            self._suspect = flight.last_placement = None
        if not self._is_open(flight):
            return
        if flight.losses > LOSSES_OF_A_SUSPECT:
            verdict = (
                f"{flight.losses} workers were lost while they served this request, so it may be the cause"
            )
            self._fail(flight, Failure(500, f"{verdict}; {failure.message}"))
        elif flight.is_suspect and self._suspect:
            flight.stranded_at = None
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
        elif flight.is_suspect and not self.placer.can_spare_a_worker():
            cause = "it is not risked on the last usable worker, having been on two that were lost"
            self._wait(flight, failure, SUSPECTS_PATIENCE_S if self._can_serve() else PATIENCE_S, cause)
        else:
            try:
                self._launch(flight, self.placer.place(flight))
            except ApiError as error:
                if flight.moves:
                    self._wait(flight, failure, PATIENCE_S, str(error))
                else:
                    self._fail(flight, failure)

    def _wait(self, flight: Flight, failure: Failure, patience_s: float, cause: str) -> None:
        if flight.stranded_at is None:
            flight.stranded_at = self._clock()
        if self._clock() - flight.stranded_at < patience_s:
            self._later(_LOOK_AGAIN_S, partial(self._place_again, flight, failure))
        else:
            self._fail(flight, Failure(503, f"{failure.message}; the request cannot be moved: {cause}"))

    def _is_quiet(self, worker: Worker | None) -> bool:
        """It may have been lost unseen, and that must be counted before a request risks another."""
        return worker is not None and not worker.obstacle and self._clock() - worker.status_at > QUIET_S

    def _can_serve(self) -> bool:
        try:
            self.placer.model()
        except ApiError:
            return False
        return True

    def _is_open(self, flight: Flight) -> bool:
        return self._flights.get(flight.request.request_id) is flight

    def _fail(self, flight: Flight, failure: Failure) -> None:
        if self._is_open(flight):  # another request's listener may just have cancelled it
            self.cancel(flight.request.request_id)
            flight.listener(TokenEvent(flight.request.request_id, 0, 0, None, failure=failure))

    def _recall(self, flight: Flight) -> None:
        """A side that only seems dead is cancelled too, so that it keeps nothing if it comes back."""
        if attempt := flight.attempt:
            for name in dict.fromkeys(attempt.names.values()):
                self._tell_both(attempt, Cancel(name))
            self._close_attempt(flight)

    def _tell_both(self, attempt: Attempt, cancel: Cancel) -> None:
        self._send(attempt.answering, cancel)
        if attempt.exporting:
            self._send(attempt.exporting, cancel)

    def _close_attempt(self, flight: Flight) -> None:
        attempt, flight.attempt = flight.attempt, None
        assert attempt
        attempt.answering.load -= 1
        for name in set(attempt.names.values()):
            del self._by_name[name]
            attempt.note_exported(name)
        if not self._is_open(flight):
            self._release_suspect(flight)

    def _release_suspect(self, flight: Flight) -> None:
        if self._suspect is flight:
            self._suspect = None
