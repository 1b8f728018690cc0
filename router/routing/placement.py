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
from .pairing import PairingKey, ServingSet, Version, build_serving_set, pairing_key, pairing_mismatch
from .policies import CacheAware, Policies, RoutingPolicy
from .prefix_index import PrefixIndex
from .prefix_match import PrefixMatch

COLD_START_S = 30.0  # a role that has never been seen is taken to be starting, for this long
QUEUE_FULL_S = 0.25  # other routers' requests end unseen, so a refusal is soon out of date
MAX_FAILED_HANDOFFS = 2
LOCAL_PREFILL_QUEUE_FACTOR = (
    8  # times --local-prefill-tokens; a worker that lags further would hold its imports up
)

log = logging.getLogger(__name__)


@dataclass
class _ScopeState:
    """What the placer remembers of the workers that may serve one name."""

    fallback_from: float | None  # from when one role may serve whole requests
    had_both_roles: bool
    had_pairs: set[PairingKey] = field(default_factory=set)  # in the last line-up that had any
    serving: ServingSet | None = None  # the last that could serve
    outage: str | None = None  # why that one cannot serve now
    built_from: object = None  # the state of the workers that `lineup` and `outage` stand for


class Placer:
    def __init__(
        self, workers: Sequence[Worker], settings: RouterSettings, random: Random, clock: Callable[[], float]
    ) -> None:
        self.breaker = CircuitBreaker(clock)
        self.index = PrefixIndex(self._needs_index)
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
                serving = self._serving_set(name)
                # A pair whose two workers have different default names is listed under the prefill worker's.
                if any(each.model.name == name for each in serving.partners or serving.unsplit_workers):
                    found.append(_oldest_model(serving))
        if found:
            return found
        self.degradation()  # raises the 503 that has the causes of every model
        return [self.model_of(None)]

    def model(self, name: str | None = None) -> ServedModel:
        return self.model_of(self.names.resolve(name))

    def model_of(self, scope: Scope) -> ServedModel:
        """The oldest version that can serve. Raises a 503 if there is none."""
        return _oldest_model(self._serving_set(self.names.current_scope(scope)))

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        serving = self._serving_set(self.names.resolve(name))
        if chosen and chosen.scope != serving.scope:
            chosen = None
        if chosen and adapters:
            able = {key: each for key, each in serving.versions.items() if each.has_adapters(adapters)}
            if able and chosen.version not in able:
                return max(able.values(), key=lambda each: len(each.decodes)).model
        if chosen and any(each.model.has_same_text_handling(chosen) for each in serving.versions.values()):
            return chosen
        return serving.next_version().model

    def match_prefix(self, request: Submit, model: ServedModel) -> PrefixMatch:
        """Only among workers whose caches could change where it goes."""
        among: dict[WorkerRole, int] = {}
        if (version := self._version_for(request, model)) is None:
            return PrefixMatch(self.index, request, 1, among)
        if isinstance(self._policies.prefill, CacheAware) and len(version.prefills) > 1:
            among["prefill"] = version.prefills.cache_bits
        if (isinstance(self._policies.decode, CacheAware) and len(version.decodes) > 1) or self._local_tokens:
            among["decode"] = version.decodes.cache_bits
        return PrefixMatch(self.index, request, version.page_size, among)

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
        serving, cause = self._serving_set(scope), None
        if self._is_unsplit:
            return None
        pairs = ((prefill, decode) for prefill, decodes in serving.partners.items() for decode in decodes)
        if not serving.partners:
            role = serving.unsplit_workers[0].role
            cause = f"only {role} workers are usable, so they serve whole requests"
            if mismatch := pairing_mismatch(serving.unsplit_workers[0], serving.listed):
                cause = f"the {role} workers that had partners serve whole requests, since {mismatch}"
        elif self._may_fall_back and all(self.breaker.is_open(*pair, allow_trial=True) for pair in pairs):
            cause = "the hand-off has failed for every pair, so decode workers serve whole requests"
        return cause and self.names.about(scope, cause)

    def group_of(self, worker: Worker) -> Scope:
        return self.names.group_of(worker.served.name if worker.served else None)

    def outage(self, group: Scope, workers: Sequence[Worker]) -> str | None:
        """Why the group could not be served if these were its workers."""
        try:
            build_serving_set(workers, self._may_fall_back, self._state_of(group).had_pairs, self._is_unsplit)
        except ApiError as error:
            return self.names.about(group, str(error))
        return None

    def on_worker_change(self, worker: Worker) -> None:
        """The worker has become usable, or has ceased to be."""
        self.breaker.forget(worker)
        worker.full_until, worker.is_failing = 0.0, False
        self.names.on_worker_change()
        group = self.group_of(worker)
        try:
            has_both_roles = bool(self._serving_set(group).partners)
        except ApiError:
            return
        if has_both_roles != (state := self._state_of(group)).had_both_roles:
            state.had_both_roles = has_both_roles
            recovered = self.names.about(group, "both roles are back")
            log.warning("%s", recovered if has_both_roles else self.degradation_of(group))

    def on_queue_full(self, worker: Worker) -> None:
        """With none of our requests on it, none can end to show that it has room, so one may always ask."""
        worker.full_at_load, worker.full_until = max(1, worker.load), self._clock() + QUEUE_FULL_S

    def can_spare_a_worker(self, scope: Scope) -> bool:
        """Whether the model could still be served after the loss of any one worker, with all its replicas."""
        workers = self.names.workers_of(self.names.current_scope(scope))
        roles = list(
            {worker.http: worker.role for worker in workers if not worker.unavailable_reason}.values()
        )
        if self._may_fall_back:
            return len(roles) > 1
        return min(roles.count("prefill"), roles.count("decode")) > 1

    def place(self, state: RequestState) -> Placement:
        """Raises a 503 if no worker can take it, and a 429 if those that can are full."""
        now = self._clock()

        def has_room(worker: Worker) -> bool:
            is_full = now < worker.full_until and worker.load >= worker.full_at_load
            is_full = is_full and not state.is_later_prompt  # its batch has been admitted
            return bool(state.num_retries) or not (is_full or worker in state.refused_by)

        version = None if state.num_attempts else self._version_for(state.request, state.model)
        if version and (placement := self._place_from_shortlist(state, version, has_room)):
            return placement
        serving = self._serving_set_for(state)
        if state.request.embed:
            candidates = list(serving.partners) or serving.unsplit_workers
        elif self._may_fall_back and serving.partners and _has_failed_on_all(state, serving.unsplit_workers):
            candidates = list(filter(state.fits_in, serving.partners)) or serving.unsplit_workers
        elif placement := self._place_on_pair(state, serving, has_room):
            return placement
        else:
            candidates = serving.unsplit_workers if self._may_fall_back else []
        if not (candidates := list(filter(state.fits_in, candidates))):
            raise ApiError(503, "no usable worker has a context that is long enough for the request")
        policy = self._policies.prefill if candidates[0].role == "prefill" else self._policies.decode
        return Placement(_choose(policy, list(filter(has_room, candidates)), state))

    def _place_from_shortlist(
        self, state: RequestState, version: Version, has_room: Callable[[Worker], bool]
    ) -> Placement | None:
        """A new request, among a few workers. None if those will not do, although others may."""
        match, policies = state.prefix_match, self._policies

        def is_eligible(worker: Worker) -> bool:
            can_run = state.can_run_on(worker) if state.batch else state.adapter_is_in(worker.model)
            return can_run and has_room(worker)

        prefills = list(filter(is_eligible, policies.prefill.shortlist(version.prefills, match)))
        if state.request.embed:
            return Placement(policies.prefill.choose(prefills, match)) if prefills else None
        decodes = list(filter(is_eligible, policies.decode.shortlist(version.decodes, match)))
        if not (version.prefills and decodes):
            return None
        decode = policies.decode.choose(decodes, match)
        if (
            match.num_uncached_tokens(decode) <= self._local_tokens
            and decode.pending_prompt_tokens < LOCAL_PREFILL_QUEUE_FACTOR * self._local_tokens
            and not (decode.is_at_itl_limit or state.request.is_probe)
            and decode.model.has_same_text_handling(version.model)
        ):
            return Placement(decode, is_local=True)
        if version.has_mixed_backends:
            prefills = [each for each in prefills if pairing_key(each) == pairing_key(decode)]
        if self.breaker:
            prefills = [each for each in prefills if not self.breaker.is_open(each, decode, allow_trial=True)]
        if not prefills:
            return None
        prefill = policies.prefill.choose(prefills, match)
        self.breaker.record_use(prefill, decode)
        return Placement(decode, prefill)

    def _place_on_pair(
        self, state: RequestState, serving: ServingSet, has_room: Callable[[Worker], bool]
    ) -> Placement | None:
        if self._may_fall_back and state.num_failed_handoffs >= MAX_FAILED_HANDOFFS:
            return None

        def fits(prefill: Worker, decode: Worker) -> bool:
            return state.fits_in(prefill) and state.fits_in(decode)

        def is_healthy_pair(prefill: Worker, decode: Worker) -> bool:
            """Only a request that has not failed yet is risked on a trial."""
            return fits(prefill, decode) and not self.breaker.is_open(
                prefill, decode, allow_trial=not state.num_retries
            )

        for test in (is_healthy_pair,) if self._may_fall_back else (is_healthy_pair, fits):
            partners = serving.partners.items()
            if able := [each for each, decodes in partners if any(test(each, other) for other in decodes)]:
                free = [
                    each
                    for each in filter(has_room, able)
                    if any(has_room(other) and test(each, other) for other in serving.partners[each])
                ]
                prefill = _choose(self._policies.prefill, free, state)
                free = [each for each in serving.partners[prefill] if has_room(each) and test(prefill, each)]
                decode = _choose(self._policies.decode, free, state)
                self.breaker.record_use(prefill, decode)
                return Placement(decode, prefill)
        return None

    def _needs_index(self) -> bool:
        policies = self._policies.prefill, self._policies.decode
        has_choice = len(self._workers) > 2 and any(isinstance(each, CacheAware) for each in policies)
        return has_choice or self._local_tokens > 0

    def _version_for(self, request: Submit, model: ServedModel) -> Version | None:
        try:
            return self._serving_set(self.names.current_scope(model.scope)).versions.get(model.version)
        except ApiError:
            if request.batch_age_s is None:
                raise
            return None  # a later prompt of a batch may still use draining workers

    def _servable_fingerprints(self, name: str) -> set[str]:
        try:
            return {version.model.fingerprint for version in self._serving_set(name).versions.values()}
        except ApiError:
            return set()

    def _state_of(self, scope: Scope) -> _ScopeState:
        if scope not in self._scopes:
            self._scopes[scope] = _ScopeState(
                self._clock() if self._is_unsplit else None, not self._is_unsplit
            )
        return self._scopes[scope]

    def _serving_set(self, scope: Scope) -> ServingSet:
        """Lines up all the workers of a scope, or raises a 503. The result is kept until a worker changes."""
        state, may_fall_back = self._state_of(scope), self._may_fall_back_now(scope)
        if state.built_from != (built_from := (Worker.changes, len(self._workers), may_fall_back)):
            state.built_from, state.outage = built_from, None
            try:
                serving = build_serving_set(
                    self.names.workers_of(scope), may_fall_back, state.had_pairs, self._is_unsplit
                )
            except ApiError as error:
                state.outage = self.names.about(scope, str(error))
            else:
                aliases = self.names.default_names() if self.names.group_of(scope) is None else frozenset()
                serving = replace(serving, scope=scope, aliases=aliases)
                if state.serving:
                    serving.inherit_credit(state.serving)
                state.serving = serving
                state.had_pairs = set(map(pairing_key, serving.partners)) or state.had_pairs
        if state.outage:
            raise ApiError(503, state.outage)
        assert state.serving
        return state.serving

    def _serving_set_for(self, state: RequestState) -> ServingSet:
        scope = self.names.current_scope(state.model.scope)
        listed, had_pairs = self.names.workers_of(scope), self._state_of(scope).had_pairs
        workers = [worker for worker in listed if worker.unavailable_reason or state.can_run_on(worker)]
        batch = state.pinned_batch
        held = [
            w
            for w in workers
            if batch and w.unavailable_reason and batch.needs(w, listed) and state.can_run_on(w)
        ]
        try:
            serving = build_serving_set(
                workers, self._may_fall_back_now(scope), had_pairs, self._is_unsplit, held
            )
        except ApiError as error:
            kept = f"the request keeps to {state.describe_weights()}, of which " * (workers != listed)
            raise ApiError(503, self.names.about(scope, f"{kept}{error}")) from None
        return serving if state.has_output else serving.narrowed_to(state.model.version)

    def _may_fall_back_now(self, scope: Scope) -> bool:
        group = self.names.group_of(scope)
        state, now = self._state_of(group), self._clock()
        if state.fallback_from is None or now < state.fallback_from:
            decode_worker = [each for each in self.names.workers_of(group) if not each.problem]  # or draining
            seen = {role for each in decode_worker for role in (each.role, each.info.disaggregation_mode)}
            if len(seen) == 2:
                state.fallback_from = now
            elif seen and state.fallback_from is None:
                state.fallback_from = now + COLD_START_S
        return self._may_fall_back and state.fallback_from is not None and now >= state.fallback_from


def _oldest_model(serving: ServingSet) -> ServedModel:
    return next(iter(serving.versions.values())).model


def _has_failed_on_all(state: RequestState, decodes: list[Worker]) -> bool:
    """Each has failed it, as one does whose pool is in quarantine. A single failure may be chance."""
    return state.num_failures > 1 and state.excluded_workers.issuperset(decodes)


def _choose(policy: RoutingPolicy, free: list[Worker], state: RequestState) -> Worker:
    if not free:
        raise ApiError(429, "the queue is full on every worker that could take the request; try again later")
    return policy.choose(
        [worker for worker in free if worker not in state.excluded_workers] or free, state.prefix_match
    )
