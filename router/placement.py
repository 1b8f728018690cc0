"""Where a request is tried next: on a pair, or whole on one worker where no pair will do."""

import logging
from collections.abc import Callable, Sequence
from random import Random

from ..common.api.backend import ServedModel
from ..common.api.errors import ApiError
from ..common.settings import RouterSettings
from .bench import Bench
from .flight import Flight, Placement
from .pairing import Lineup, line_up
from .policies import Choose, Policies
from .workers import Worker

COLD_START_S = 30.0  # a role that has never been seen is taken to be starting, for this long
FULL_S = 0.25  # other routers' requests end unseen, so a refusal is soon out of date
HANDOFFS_BEFORE_GIVING_UP = 2

log = logging.getLogger(__name__)


class Placer:
    def __init__(
        self, workers: Sequence[Worker], settings: RouterSettings, random: Random, clock: Callable[[], float]
    ) -> None:
        self.bench = Bench(clock)
        self._workers = workers
        self._policies = Policies.of(settings, random)
        self._clock = clock
        self._may_fall_back = not settings.disable_single_role_fallback
        self._warm_at: float | None = None
        self._was_whole = True

    def model(self) -> ServedModel:
        return self._line_up(self._workers).model

    def degradation(self) -> str | None:
        """Why new requests are served unsplit, if they are. Raises as `model` does."""
        lineup = self._line_up(self._workers)
        if not lineup.partners:
            role = lineup.whole[0].role
            return f"only {role} workers are usable, so they serve whole requests"
        pairs = ((prefill, decode) for prefill, decodes in lineup.partners.items() for decode in decodes)
        if self._may_fall_back and all(self.bench.holds(*pair, may_try=True) for pair in pairs):
            return "the hand-off has failed for every pair, so decode workers serve whole requests"
        return None

    def note_change(self, worker: Worker) -> None:
        """The worker has become usable, or has ceased to be."""
        self.bench.forget(worker)
        worker.full_until = 0.0
        try:
            is_whole = bool(self._line_up(self._workers).partners)
        except ApiError:
            return
        if is_whole != self._was_whole:
            self._was_whole = is_whole
            log.warning("%s", "both roles are back" if is_whole else self.degradation())

    def note_full(self, worker: Worker) -> None:
        """With none of our requests on it, none can end to show that it has room, so one may always ask."""
        worker.full_at_load, worker.full_until = max(1, worker.load), self._clock() + FULL_S

    def can_spare_a_worker(self) -> bool:
        """Whether requests could still be served after the loss of any one, with all its replicas."""
        roles = list({worker.http: worker.role for worker in self._workers if not worker.obstacle}.values())
        if self._may_fall_back:
            return len(roles) > 1
        return min(roles.count("prefill"), roles.count("decode")) > 1

    def place(self, flight: Flight) -> Placement:
        """Raises a 503 if no worker can take it, and a 429 if those that can are full."""
        workers = self._workers
        if flight.placements:
            workers = [worker for worker in workers if worker.obstacle or flight.suits(worker.info)]
        lineup, now = self._line_up(workers), self._clock()

        def has_room(worker: Worker) -> bool:
            is_full = now < worker.full_until and worker.load >= worker.full_at_load
            return bool(flight.moves) or not (is_full or worker in flight.refused_by)

        if flight.request.embed:
            candidates = list(lineup.partners) or lineup.whole
        elif self._may_fall_back and lineup.partners and _has_worn_out(flight, lineup.whole):
            candidates = list(filter(flight.fits_in, lineup.partners)) or lineup.whole
        elif placement := self._pair(flight, lineup, has_room):
            return placement
        else:
            candidates = lineup.whole if self._may_fall_back else []
        if not (candidates := list(filter(flight.fits_in, candidates))):
            raise ApiError(503, "no usable worker has a context that is long enough for the request")
        policy = self._policies.prefill if candidates[0].role == "prefill" else self._policies.decode
        return Placement(_choose(policy, list(filter(has_room, candidates)), flight))

    def _pair(self, flight: Flight, lineup: Lineup, has_room: Callable[[Worker], bool]) -> Placement | None:
        if self._may_fall_back and flight.failed_handoffs >= HANDOFFS_BEFORE_GIVING_UP:
            return None

        def fits(prefill: Worker, decode: Worker) -> bool:
            return flight.fits_in(prefill) and flight.fits_in(decode)

        def is_sound(prefill: Worker, decode: Worker) -> bool:
            """Only a request that has not failed yet is risked on a trial."""
            return fits(prefill, decode) and not self.bench.holds(prefill, decode, may_try=not flight.moves)

        for test in (is_sound,) if self._may_fall_back else (is_sound, fits):
            partners = lineup.partners.items()
            if able := [each for each, decodes in partners if any(test(each, other) for other in decodes)]:
                free = [
                    each
                    for each in filter(has_room, able)
                    if any(has_room(other) and test(each, other) for other in lineup.partners[each])
                ]
                prefill = _choose(self._policies.prefill, free, flight)
                free = [each for each in lineup.partners[prefill] if has_room(each) and test(prefill, each)]
                decode = _choose(self._policies.decode, free, flight)
                self.bench.note_use(prefill, decode)
                return Placement(decode, prefill)
        return None

    def _line_up(self, workers: Sequence[Worker]) -> Lineup:
        now = self._clock()
        if self._warm_at is None or now < self._warm_at:
            seen = {worker.role for worker in workers if not worker.problem}  # draining ones too
            if len(seen) == 2:
                self._warm_at = now
            elif seen and self._warm_at is None:
                self._warm_at = now + COLD_START_S
        is_warm = self._warm_at is not None and now >= self._warm_at
        return line_up(workers, may_fall_back=self._may_fall_back and is_warm)


def _has_worn_out(flight: Flight, decodes: list[Worker]) -> bool:
    """Each has failed it, as one does whose pool is in quarantine. A single failure may be chance."""
    return flight.failures > 1 and flight.shunned.issuperset(decodes)


def _choose(policy: Choose, free: list[Worker], flight: Flight) -> Worker:
    if not free:
        raise ApiError(429, "the queue is full on every worker that could take the request; try again later")
    return policy([worker for worker in free if worker not in flight.shunned] or free)
