"""Where a request is tried next: on a pair, or whole on one worker where no pair will do."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from ...common.api.backend import ServedModel
from ...common.api.errors import ApiError
from ...common.config.router import RouterSettings
from ...common.protocol.engine import Submit
from ...common.protocol.registration import WorkerRole
from ..dispatch.request_state import Placement, RequestState
from ..workers.worker import Worker
from .circuit_breaker import CircuitBreaker
from .model_names import ModelNames, Scope
from .pairing import PairingKey, ServingSet, Version, line_up, misfit, pairing_key
from .policies import CacheAware, Chooser, Policies
from .prefix_index import CacheIndex
from .prefix_match import Lookup

COLD_START_S = 30.0  # a role that has never been seen is taken to be starting, for this long
FULL_S = 0.25  # other routers' requests end unseen, so a refusal is soon out of date
HANDOFFS_BEFORE_GIVING_UP = 2
LOCAL_BACKLOG = 8  # times --local-prefill-tokens; a worker that lags further would hold its imports up

log = logging.getLogger(__name__)


@dataclass
class _ScopeState:
    """What the placer remembers of the workers that may serve one name."""

    warm_at: float | None  # from when one role may serve whole requests
    had_both_roles: bool
    had_pairs: set[PairingKey] = field(default_factory=set)  # in the last line-up that had any
    lineup: ServingSet | None = None  # the last that could serve
    outage: str | None = None  # why that one cannot serve now
    made_from: object = None  # the state of the workers that `lineup` and `outage` stand for


class Placer:
    def __init__(
        self, workers: Sequence[Worker], settings: RouterSettings, random: Random, clock: Callable[[], float]
    ) -> None:
        self.bench = CircuitBreaker(clock)
        self.index = CacheIndex(self._needs_index)
        self.names = ModelNames(workers, self._servable_fingerprints)
        self._workers = workers
        self._policies = Policies.of(settings, random)
        self._clock = clock
        self._may_fall_back = not settings.disable_single_role_fallback
        self._local_tokens = settings.local_prefill_tokens or 0
        self._is_unsplit = settings.unsplit
        self._scopes: dict[Scope, _ScopeState] = {}

    def models(self) -> list[ServedModel]:
        """One for each name that can be served. Raises a 503 if there is none."""
        found = []
        for name in self.names.listed():
            with contextlib.suppress(ApiError):
                lineup = self._line_up(name)
                # A pair whose two workers have different default names is listed under the prefill worker's.
                if any(each.model.name == name for each in lineup.partners or lineup.whole):
                    found.append(_oldest_model(lineup))
        if found:
            return found
        self.degradation()  # raises the 503 that has the causes of every model
        return [self.model_of(None)]

    def model(self, name: str | None = None) -> ServedModel:
        return self.model_of(self.names.resolve(name))

    def model_of(self, scope: Scope) -> ServedModel:
        """The oldest version that can serve. Raises a 503 if there is none."""
        return _oldest_model(self._line_up(self.names.current_scope(scope)))

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        lineup = self._line_up(self.names.resolve(name))
        if chosen and chosen.scope != lineup.scope:
            chosen = None
        if chosen and adapters:
            able = {key: each for key, each in lineup.versions.items() if each.has_adapters(adapters)}
            if able and chosen.version not in able:
                return max(able.values(), key=lambda each: len(each.decodes)).model
        if chosen and any(each.model.reads_as(chosen) for each in lineup.versions.values()):
            return chosen
        return lineup.next_version().model

    def look_up(self, request: Submit, model: ServedModel) -> Lookup:
        """Only among workers whose caches could change where it goes."""
        among: dict[WorkerRole, int] = {}
        if (version := self._version_for(request, model)) is None:
            return Lookup(self.index, request, 1, among)
        if isinstance(self._policies.prefill, CacheAware) and len(version.prefills) > 1:
            among["prefill"] = version.prefills.cache_bits
        if (isinstance(self._policies.decode, CacheAware) and len(version.decodes) > 1) or self._local_tokens:
            among["decode"] = version.decodes.cache_bits
        return Lookup(self.index, request, version.page_size, among)

    def degradation(self) -> str | None:
        """Why some model is not served by pairs, if one is not. Raises a 503 if no model can be served."""
        groups = self.names.groups()
        causes, outages = [], 0
        for group in groups:
            try:
                if cause := self.degradation_of(group):
                    causes.append(cause)
            except ApiError as error:
                causes.append(str(error))
                outages += 1
        if outages == len(groups):
            raise ApiError(503, "; ".join(causes))
        return "; ".join(causes) or None

    def degradation_of(self, scope: Scope) -> str | None:
        """Why the new requests of one model are served unsplit, if they are. Raises as `model_of` does."""
        lineup, cause = self._line_up(scope), None
        if self._is_unsplit:
            return None
        pairs = ((prefill, decode) for prefill, decodes in lineup.partners.items() for decode in decodes)
        if not lineup.partners:
            role = lineup.whole[0].role
            cause = f"only {role} workers are usable, so they serve whole requests"
            if mismatch := misfit(lineup.whole[0], lineup.listed):
                cause = f"the {role} workers that had partners serve whole requests, since {mismatch}"
        elif self._may_fall_back and all(self.bench.holds(*pair, may_try=True) for pair in pairs):
            cause = "the hand-off has failed for every pair, so decode workers serve whole requests"
        return cause and self.names.about(scope, cause)

    def group_of(self, worker: Worker) -> Scope:
        return self.names.group_of(worker.served.name if worker.served else None)

    def outage(self, group: Scope, workers: Sequence[Worker]) -> str | None:
        """Why the group could not be served if these were its workers."""
        try:
            line_up(workers, self._may_fall_back, self._state_of(group).had_pairs, self._is_unsplit)
        except ApiError as error:
            return self.names.about(group, str(error))
        return None

    def note_change(self, worker: Worker) -> None:
        """The worker has become usable, or has ceased to be."""
        self.bench.forget(worker)
        worker.full_until, worker.is_failing = 0.0, False
        self.names.note_change()
        group = self.group_of(worker)
        try:
            has_both_roles = bool(self._line_up(group).partners)
        except ApiError:
            return
        if has_both_roles != (state := self._state_of(group)).had_both_roles:
            state.had_both_roles = has_both_roles
            recovered = self.names.about(group, "both roles are back")
            log.warning("%s", recovered if has_both_roles else self.degradation_of(group))

    def note_full(self, worker: Worker) -> None:
        """With none of our requests on it, none can end to show that it has room, so one may always ask."""
        worker.full_at_load, worker.full_until = max(1, worker.load), self._clock() + FULL_S

    def can_spare_a_worker(self, scope: Scope) -> bool:
        """Whether the model could still be served after the loss of any one worker, with all its replicas."""
        workers = self.names.workers_of(self.names.current_scope(scope))
        roles = list({worker.http: worker.role for worker in workers if not worker.obstacle}.values())
        if self._may_fall_back:
            return len(roles) > 1
        return min(roles.count("prefill"), roles.count("decode")) > 1

    def place(self, flight: RequestState) -> Placement:
        """Raises a 503 if no worker can take it, and a 429 if those that can are full."""
        now = self._clock()

        def has_room(worker: Worker) -> bool:
            is_full = now < worker.full_until and worker.load >= worker.full_at_load
            is_full = is_full and not flight.is_later_prompt  # its batch has been admitted
            return bool(flight.moves) or not (is_full or worker in flight.refused_by)

        version = None if flight.placements else self._version_for(flight.request, flight.model)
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
        self, flight: RequestState, version: Version, has_room: Callable[[Worker], bool]
    ) -> Placement | None:
        """A new request, among a few workers. None if those will not do, although others may."""
        lookup, policies = flight.lookup, self._policies

        def will_do(worker: Worker) -> bool:
            can_run = flight.suits(worker) if flight.batch else flight.finds_adapter_in(worker.model)
            return can_run and has_room(worker)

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
            and decode.model.reads_as(version.model)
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

    def _pair(
        self, flight: RequestState, lineup: ServingSet, has_room: Callable[[Worker], bool]
    ) -> Placement | None:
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

    def _version_for(self, request: Submit, model: ServedModel) -> Version | None:
        try:
            return self._line_up(self.names.current_scope(model.scope)).versions.get(model.version)
        except ApiError:
            if request.batch_age_s is None:
                raise
            return None  # a later prompt of a batch may still use draining workers

    def _servable_fingerprints(self, name: str) -> set[str]:
        try:
            return {version.model.fingerprint for version in self._line_up(name).versions.values()}
        except ApiError:
            return set()

    def _state_of(self, scope: Scope) -> _ScopeState:
        if scope not in self._scopes:
            self._scopes[scope] = _ScopeState(
                self._clock() if self._is_unsplit else None, not self._is_unsplit
            )
        return self._scopes[scope]

    def _line_up(self, scope: Scope) -> ServingSet:
        """Lines up all the workers of a scope, or raises a 503. The result is kept until a worker changes."""
        state, may_fall_back = self._state_of(scope), self._may_fall_back_now(scope)
        if state.made_from != (made_from := (Worker.changes, len(self._workers), may_fall_back)):
            state.made_from, state.outage = made_from, None
            try:
                lineup = line_up(
                    self.names.workers_of(scope), may_fall_back, state.had_pairs, self._is_unsplit
                )
            except ApiError as error:
                state.outage = self.names.about(scope, str(error))
            else:
                aliases = self.names.default_names() if self.names.group_of(scope) is None else frozenset()
                lineup = replace(lineup, scope=scope, aliases=aliases)
                if state.lineup:
                    lineup.inherit_credit(state.lineup)
                state.lineup = lineup
                state.had_pairs = set(map(pairing_key, lineup.partners)) or state.had_pairs
        if state.outage:
            raise ApiError(503, state.outage)
        assert state.lineup
        return state.lineup

    def _line_up_for(self, flight: RequestState) -> ServingSet:
        scope = self.names.current_scope(flight.model.scope)
        listed, had_pairs = self.names.workers_of(scope), self._state_of(scope).had_pairs
        workers = [worker for worker in listed if worker.obstacle or flight.suits(worker)]
        batch = flight.pinned_batch
        held = [w for w in workers if batch and w.obstacle and batch.needs(w, listed) and flight.suits(w)]
        try:
            lineup = line_up(workers, self._may_fall_back_now(scope), had_pairs, self._is_unsplit, held)
        except ApiError as error:
            kept = f"the request keeps to {flight.describe_weights()}, of which " * (workers != listed)
            raise ApiError(503, self.names.about(scope, f"{kept}{error}")) from None
        return lineup if flight.has_begun else lineup.narrowed_to(flight.model.version)

    def _may_fall_back_now(self, scope: Scope) -> bool:
        group = self.names.group_of(scope)
        state, now = self._state_of(group), self._clock()
        if state.warm_at is None or now < state.warm_at:
            answering = [each for each in self.names.workers_of(group) if not each.problem]  # or draining
            seen = {role for each in answering for role in (each.role, each.info.disaggregation_mode)}
            if len(seen) == 2:
                state.warm_at = now
            elif seen and state.warm_at is None:
                state.warm_at = now + COLD_START_S
        return self._may_fall_back and state.warm_at is not None and now >= state.warm_at


def _oldest_model(lineup: ServingSet) -> ServedModel:
    return next(iter(lineup.versions.values())).model


def _has_worn_out(flight: RequestState, decodes: list[Worker]) -> bool:
    """Each has failed it, as one does whose pool is in quarantine. A single failure may be chance."""
    return flight.failures > 1 and flight.shunned.issuperset(decodes)


def _choose(policy: Chooser, free: list[Worker], flight: RequestState) -> Worker:
    if not free:
        raise ApiError(429, "the queue is full on every worker that could take the request; try again later")
    return policy.choose([worker for worker in free if worker not in flight.shunned] or free, flight.lookup)
