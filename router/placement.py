"""Where a request is tried next: on a pair, or whole on one worker where no pair will do."""

import logging
from collections.abc import Callable, Collection, Sequence
from random import Random

from ..common.api.backend import ServedModel
from ..common.api.errors import ApiError
from ..common.messages import Submit
from ..common.registration import WorkerRole
from ..common.settings import RouterSettings
from .bench import Bench
from .cache_index import CacheIndex
from .flight import Flight, Placement
from .lookup import Lookup
from .pairing import Lineup, PairingKey, Version, line_up, misfit, pairing_key
from .policies import CacheAware, Chooser, Policies
from .workers import Worker

COLD_START_S = 30.0  # a role that has never been seen is taken to be starting, for this long
FULL_S = 0.25  # other routers' requests end unseen, so a refusal is soon out of date
HANDOFFS_BEFORE_GIVING_UP = 2
LOCAL_BACKLOG = 8  # times --local-prefill-tokens; a worker that lags further would hold its imports up

log = logging.getLogger(__name__)


class Placer:
    def __init__(
        self, workers: Sequence[Worker], settings: RouterSettings, random: Random, clock: Callable[[], float]
    ) -> None:
        self.bench = Bench(clock)
        self.index = CacheIndex(self._needs_index)
        self._workers = workers
        self._policies = Policies.of(settings, random)
        self._clock = clock
        self._may_fall_back = not settings.disable_single_role_fallback
        self._local_tokens = settings.local_prefill_tokens or 0
        self._latest: tuple[object, Lineup] | None = None  # with what it was made from
        self._had_pairs: set[PairingKey] = set()  # in the last line-up that had any
        self._is_unsplit = settings.unsplit
        self._warm_at = clock() if settings.unsplit else None
        self._was_whole = not settings.unsplit

    def model(self) -> ServedModel:
        return next(iter(self._line_up().versions.values())).model

    def choose_model(self, chosen: ServedModel | None, adapters: Collection[str] = ()) -> ServedModel:
        lineup = self._line_up()
        if chosen and adapters:
            able = {name: each for name, each in lineup.versions.items() if each.has_adapters(adapters)}
            if able and chosen.fingerprint not in able:
                return max(able.values(), key=lambda each: len(each.decodes)).model
        if chosen and (
            chosen.fingerprint in lineup.versions
            or any(each.model.reads_as(chosen) for each in lineup.versions.values())
        ):
            return chosen
        return lineup.next_version().model

    def look_up(self, request: Submit, model: ServedModel) -> Lookup:
        """Only among workers whose caches could change where it goes."""
        among: dict[WorkerRole, int] = {}
        if (version := self._line_up().versions.get(model.fingerprint)) is None:
            return Lookup(self.index, request, 1, among)
        if isinstance(self._policies.prefill, CacheAware) and len(version.prefills) > 1:
            among["prefill"] = version.prefills.cache_bits
        if (isinstance(self._policies.decode, CacheAware) and len(version.decodes) > 1) or self._local_tokens:
            among["decode"] = version.decodes.cache_bits
        return Lookup(self.index, request, version.page_size, among)

    def degradation(self) -> str | None:
        """Why new requests are served unsplit, if they are. Raises as `model` does."""
        lineup = self._line_up()
        if self._is_unsplit:
            return None
        if not lineup.partners:
            role = lineup.whole[0].role
            if cause := misfit(lineup.whole[0], self._workers):
                return f"the {role} workers that had partners serve whole requests, since {cause}"
            return f"only {role} workers are usable, so they serve whole requests"
        pairs = ((prefill, decode) for prefill, decodes in lineup.partners.items() for decode in decodes)
        if self._may_fall_back and all(self.bench.holds(*pair, may_try=True) for pair in pairs):
            return "the hand-off has failed for every pair, so decode workers serve whole requests"
        return None

    def outage(self, workers: Sequence[Worker]) -> str | None:
        """Why nothing could be served if these were the workers."""
        try:
            line_up(workers, self._may_fall_back, self._had_pairs, self._is_unsplit)
        except ApiError as error:
            return str(error)
        return None

    def note_change(self, worker: Worker) -> None:
        """The worker has become usable, or has ceased to be."""
        self.bench.forget(worker)
        worker.full_until, worker.is_failing = 0.0, False
        try:
            is_whole = bool(self._line_up().partners)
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
        now = self._clock()

        def has_room(worker: Worker) -> bool:
            is_full = now < worker.full_until and worker.load >= worker.full_at_load
            return bool(flight.moves) or not (is_full or worker in flight.refused_by)

        version = None if flight.placements else self._line_up().versions.get(flight.model.fingerprint)
        if version and (placement := self._place_quickly(flight, version, has_room)):
            return placement
        lineup = self._line_up_for(flight)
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

    def _place_quickly(
        self, flight: Flight, version: Version, has_room: Callable[[Worker], bool]
    ) -> Placement | None:
        """A new request, among a few workers. None if those will not do, although others may."""
        lookup, policies = flight.lookup, self._policies

        def will_do(worker: Worker) -> bool:
            return has_room(worker) and flight.finds_adapter_in(worker.model)

        prefills = list(filter(will_do, policies.prefill.shortlist(version.prefills, lookup)))
        if flight.request.embed:
            return Placement(policies.prefill.choose(prefills, lookup)) if prefills else None
        decodes = list(filter(will_do, policies.decode.shortlist(version.decodes, lookup)))
        if not (version.prefills and decodes):
            return None
        decode = policies.decode.choose(decodes, lookup)
        if (
            lookup.lacking(decode) <= self._local_tokens
            and decode.backlog < LOCAL_BACKLOG * self._local_tokens
            and not (decode.is_pressed or flight.request.is_probe)
        ):
            return Placement(decode, is_local=True)
        if version.has_mixed_backends:
            prefills = [each for each in prefills if pairing_key(each) == pairing_key(decode)]
        if self.bench:
            prefills = [each for each in prefills if not self.bench.holds(each, decode, may_try=True)]
        if not prefills:
            return None
        prefill = policies.prefill.choose(prefills, lookup)
        self.bench.note_use(prefill, decode)
        return Placement(decode, prefill)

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

    def _needs_index(self) -> bool:
        policies = self._policies.prefill, self._policies.decode
        has_choice = len(self._workers) > 2 and any(isinstance(each, CacheAware) for each in policies)
        return has_choice or self._local_tokens > 0

    def _line_up(self) -> Lineup:
        """Of all workers. It is kept until one of them changes."""
        may_fall_back = self._may_fall_back_now()
        state = Worker.changes, len(self._workers), may_fall_back
        if self._latest is None or self._latest[0] != state:
            lineup = line_up(self._workers, may_fall_back, self._had_pairs, self._is_unsplit)
            if self._latest:
                lineup.inherit_credit(self._latest[1])
            self._latest = state, lineup
            self._had_pairs = set(map(pairing_key, lineup.partners)) or self._had_pairs
        return self._latest[1]

    def _line_up_for(self, flight: Flight) -> Lineup:
        workers = [worker for worker in self._workers if worker.obstacle or flight.suits(worker.model)]
        try:
            return line_up(workers, self._may_fall_back_now(), self._had_pairs, self._is_unsplit)
        except ApiError as error:
            if len(workers) == len(self._workers):
                raise
            raise ApiError(
                503, f"the request keeps to {flight.describe_weights()}, of which {error}"
            ) from None

    def _may_fall_back_now(self) -> bool:
        now = self._clock()
        if self._warm_at is None or now < self._warm_at:
            answering = [worker for worker in self._workers if not worker.problem]  # draining ones too
            seen = {role for each in answering for role in (each.role, each.info.disaggregation_mode)}
            if len(seen) == 2:
                self._warm_at = now
            elif seen and self._warm_at is None:
                self._warm_at = now + COLD_START_S
        return self._may_fall_back and self._warm_at is not None and now >= self._warm_at


def _has_worn_out(flight: Flight, decodes: list[Worker]) -> bool:
    """Each has failed it, as one does whose pool is in quarantine. A single failure may be chance."""
    return flight.failures > 1 and flight.shunned.issuperset(decodes)


def _choose(policy: Chooser, free: list[Worker], flight: Flight) -> Worker:
    if not free:
        raise ApiError(429, "the queue is full on every worker that could take the request; try again later")
    return policy.choose([worker for worker in free if worker not in flight.shunned] or free, flight.lookup)
