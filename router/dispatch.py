"""Splits each request over a prefill and a decode worker, and follows it to its end. Does no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from ..common.api.backend import Listener, ServedModel
from ..common.messages import Cancel, Export, Failure, Import, Role, Submit, ToEngine, TokenEvent
from ..common.settings import Policy
from .pairing import line_up
from .policies import make_policy
from .workers import Worker


@dataclass(slots=True)
class _Flight:
    request_id: str
    prefill: Worker
    decode: Worker
    listener: Listener
    prefill_is_busy: bool = True  # it counts in the prefill worker's load
    delivered: int = 0

    def needs(self, worker: Worker) -> bool:
        """Prefill's pages may be on their way after its last event; only decode's token proves arrival."""
        return worker is self.decode or (worker is self.prefill and not self.delivered)

    def release_prefill(self) -> None:
        if self.prefill_is_busy:
            self.prefill_is_busy = False
            self.prefill.load -= 1


class Dispatcher:
    """The API's backend over a cluster. `send` must not call back."""

    role: Role | None = None

    def __init__(
        self,
        workers: Sequence[Worker],
        policy: Policy,
        send: Callable[[Worker, ToEngine], None],
        random: Random,
    ) -> None:
        self._workers = workers
        self._choose = make_policy(policy, random)
        self._send = send
        self._random = random
        self._flights: dict[str, _Flight] = {}

    def model(self) -> ServedModel:
        return line_up(self._workers).model

    def submit(self, request: Submit, listener: Listener) -> None:
        request_id = request.request_id
        partners = line_up(self._workers).partners
        prefill = self._choose(list(partners))
        decode = self._choose(partners[prefill])
        assert prefill.bootstrap_port
        bootstrap = prefill.address(prefill.bootstrap_port)
        room = self._random.getrandbits(63)
        self._flights[request_id] = _Flight(request_id, prefill, decode, listener)
        prefill.load += 1
        decode.load += 1
        # Decode goes first, because prefill waits for its reservation.
        self._send(decode, replace(request, handoff=Import(room, bootstrap)))
        self._send(prefill, replace(request, handoff=Export(room)))

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if flight := self._flights.get(request_id):
            self._end(flight)
            self._send(flight.decode, Cancel(request_id))
            self._send(flight.prefill, Cancel(request_id))

    def take_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            flight = self._flights.get(event.request_id)
            if flight is None:
                continue
            if event.failure:
                self._fail(flight, event.failure)
            elif worker is flight.decode:
                flight.delivered += 1
                if event.finish:
                    self._end(flight)
                flight.listener(event)
            elif event.finish:
                flight.release_prefill()

    def take_health(self, worker: Worker, problem: str | None) -> None:
        worker.problem = problem
        if not problem:
            return
        for flight in list(self._flights.values()):
            if flight.needs(worker):
                self._fail(flight, Failure(503, f"{worker} was lost: {problem}"))
            elif worker is flight.prefill:
                flight.release_prefill()

    def _fail(self, flight: _Flight, failure: Failure) -> None:
        # A side that only seems dead is cancelled too, so that it keeps nothing if it comes back.
        self.cancel(flight.request_id)
        flight.listener(TokenEvent(flight.request_id, 0, flight.delivered, None, failure=failure))

    def _end(self, flight: _Flight) -> None:
        del self._flights[flight.request_id]
        flight.release_prefill()
        flight.decode.load -= 1
