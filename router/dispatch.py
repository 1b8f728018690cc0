"""Splits each request over a prefill and a decode worker, and follows it to its end. Does no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from ..common.api.backend import Listener, ServedModel
from ..common.api.open_request import OpenRequest
from ..common.messages import Cancel, Export, Failure, Import, Refuse, Role, Submit, ToEngine, TokenEvent
from .pairing import line_up
from .policies import Policies
from .workers import Worker


@dataclass(slots=True)
class _Flight:
    request_id: str
    request: OpenRequest
    answering: Worker  # the decode worker; for an embedding, the one prefill worker
    exporting: Worker | None = None
    export_is_counted: bool = False  # in the exporting worker's load
    has_begun: bool = False

    def needs(self, worker: Worker) -> bool:
        """Prefill's pages may be on their way after its last event; only decode's token proves arrival."""
        return worker is self.answering or (worker is self.exporting and not self.has_begun)

    def release_export(self) -> None:
        if self.exporting and self.export_is_counted:
            self.export_is_counted = False
            self.exporting.load -= 1


class Dispatcher:
    """The API's backend over a cluster. `send` must not call back."""

    role: Role | None = None

    def __init__(
        self,
        workers: Sequence[Worker],
        policies: Policies,
        send: Callable[[Worker, ToEngine], None],
        random: Random,
    ) -> None:
        self._workers = workers
        self._policies = policies
        self._send = send
        self._random = random
        self._flights: dict[str, _Flight] = {}

    def model(self) -> ServedModel:
        return line_up(self._workers).model

    def submit(self, request: Submit, listener: Listener) -> None:
        request_id, record = request.request_id, OpenRequest(request, listener)
        partners = line_up(self._workers).partners
        prefill = self._policies.prefill(list(partners))
        prefill.load += 1
        if request.embed:
            self._flights[request_id] = _Flight(request_id, record, prefill)
            self._send(prefill, request)
            return
        decode = self._policies.decode(partners[prefill])
        decode.load += 1
        assert prefill.bootstrap_port
        bootstrap = prefill.address(prefill.bootstrap_port)
        room = self._random.getrandbits(63)
        self._flights[request_id] = _Flight(request_id, record, decode, prefill, export_is_counted=True)
        # Decode goes first, because prefill waits for its reservation.
        self._send(decode, replace(request, handoff=Import(room, bootstrap)))
        self._send(prefill, replace(request, handoff=Export(room)))

    def refuse(self, refusal: Refuse) -> None:
        """A router's clients name no hand-off."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if (flight := self._flights.get(request_id)) is None:
            return
        if flight.request.ends_with(sample):
            self._end(flight)
            self._send(flight.answering, Cancel(request_id))
            if flight.exporting:
                self._send(flight.exporting, Cancel(request_id))
        elif sample in flight.request.samples:  # prefill's work is shared by all samples, so it goes on
            flight.request.samples.remove(sample)
            self._send(flight.answering, Cancel(request_id, sample))

    def take_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            flight = self._flights.get(event.request_id)
            if flight is None:
                continue
            if event.failure:
                self._fail(flight, event.failure)
            elif worker is not flight.answering:
                if event.finish:
                    flight.release_export()
            elif flight.request.note(event):
                flight.has_begun = True
                if not flight.request.samples:
                    self._end(flight)
                flight.request.listener(event)

    def take_health(self, worker: Worker, problem: str | None) -> None:
        worker.problem = problem
        if not problem:
            return
        for flight in list(self._flights.values()):
            if flight.needs(worker):
                self._fail(flight, Failure(503, f"{worker} was lost: {problem}"))
            elif worker is flight.exporting:
                flight.release_export()

    def is_needed(self, worker: Worker) -> bool:
        """Whether losing the worker now would fail a request."""
        return any(flight.needs(worker) for flight in self._flights.values())

    def _fail(self, flight: _Flight, failure: Failure) -> None:
        if flight.request_id not in self._flights:  # another request's listener has just cancelled it
            return
        # A side that only seems dead is cancelled too, so that it keeps nothing if it comes back.
        self.cancel(flight.request_id)
        flight.request.listener(TokenEvent(flight.request_id, 0, 0, None, failure=failure))

    def _end(self, flight: _Flight) -> None:
        del self._flights[flight.request_id]
        flight.release_export()
        flight.answering.load -= 1
