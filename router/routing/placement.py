"""Chooses the workers for each attempt of a request. The dispatcher and `Failover` call `Placer.place`.

A request normally goes to a pair of a prefill and a decode worker, which the policies in `policies.py`
choose. It runs whole on one worker in three cases: the decode worker already caches nearly all of its prompt
(`--local-prefill-tokens`) and all of its images, only one role is usable, or its hand-offs keep failing. An
embedding always runs on one worker. The placer also tells the API which models can be served, and why one
cannot.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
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
from .model_names import ModelNames, Scope, combined_degradation
from .pairing import ModelVersion, PairingKey, ServingSet, build_serving_set, pairing_key, pairing_mismatch
from .policies import CacheAware, Policies, RoutingPolicy
from .prefix_index import PrefixIndex
from .prefix_match import CheckpointMatch, PrefixMatch

COLD_START_S = 30.0  # for this long, a role that was never seen is assumed to be starting up
# A worker that answers 429 is avoided for this long. The time is short, because this router does not see when
# other routers' requests leave the worker's queue.
QUEUE_FULL_S = 0.25
MAX_FAILED_HANDOFFS = 2  # after this many, a request runs whole on one worker
# A decode worker prefills locally only while its pending prompt tokens are below this many times
# --local-prefill-tokens. More would delay its KV imports.
LOCAL_PREFILL_QUEUE_FACTOR = 8

log = logging.getLogger(__name__)


@dataclass
class _ScopeState:
    """What the placer remembers about the workers of one model (a `Scope`; see `model_names.py`)."""

    fallback_from: float | None  # the time from which a single role may serve whole requests
    had_both_roles: bool
    paired_before: set[PairingKey] = field(default_factory=set)  # the pairing keys when there last were pairs
    serving: ServingSet | None = None  # the last serving set that could be built
    outage: str | None = None  # why none can be built now
    built_from: object = None  # the state of the workers that `serving` and `outage` were built from


class Placer:
    """Chooses model versions and workers, with the help of the prefix index and the circuit breaker."""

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
        """Returns one model for each served name that is available. Raises a 503 if there is none."""
        found = []
        for name in self.names.listed():
            with contextlib.suppress(ApiError):
                serving = self._serving_set(name)
                # A pair whose two workers have different default names is listed under the prefill worker's.
                if any(each.model.name == name for each in serving.partners or serving.unsplit_workers):
                    found.append(_oldest_model(serving))
        if found:
            return found
        self.degradation()  # raises a 503 with the causes for every model
        return [self.model_of(None)]

    def model(self, name: str | None = None) -> ServedModel:
        return self.model_of(self.names.resolve(name))

    def model_of(self, scope: Scope) -> ServedModel:
        """Returns the oldest version that can serve the scope. Raises a 503 if there is none."""
        return _oldest_model(self._serving_set(self.names.current_scope(scope)))

    def choose_model(
        self,
        name: str | None = None,
        chosen: ServedModel | None = None,
        adapters: Collection[str] = (),
        has_images: bool = False,
    ) -> ServedModel:
        """Implements `Backend.choose_model`."""
        serving = self._serving_set(self.names.resolve(name))
        if chosen and chosen.scope != serving.scope:
            chosen = None
        if chosen and (adapters or has_images):
            versions = (each for each in serving.versions.values() if each.model.images or not has_images)
            capable = {each.model.version: each for each in versions if each.has_adapters(adapters)}
            if capable and (chosen.version not in capable or (has_images and not chosen.images)):
                return max(capable.values(), key=lambda each: len(each.decodes)).model
        if chosen and any(each.model.has_same_text_handling(chosen) for each in serving.versions.values()):
            return chosen
        return serving.next_version().model

    def match_prefix(self, request: Submit, model: ServedModel) -> PrefixMatch:
        """Prepares the prompt's match against the prefix index, for the roles whose choice it can affect."""
        among: dict[WorkerRole, int] = {}
        if (version := self._version_for(request, model)) is None:
            return PrefixMatch(self.index, request, 1, among)
        if isinstance(self._policies.prefill, CacheAware) and len(version.prefills) > 1:
            among["prefill"] = version.prefills.cache_bits
        if (isinstance(self._policies.decode, CacheAware) and len(version.decodes) > 1) or self._local_tokens:
            among["decode"] = version.decodes.cache_bits
        if interval := version.checkpoint_interval:
            return CheckpointMatch(self.index, request, version.page_size, among, interval)
        return PrefixMatch(self.index, request, version.page_size, among)

    def degradation(self) -> str | None:
        """Returns why some model is not served by pairs, or None. Raises a 503 if no model can be served."""
        return combined_degradation(self.names.groups(), self.degradation_of)

    def degradation_of(self, scope: Scope) -> str | None:
        """Returns why one model is not served by pairs, or None. Raises a 503 if it cannot be served."""
        serving, cause = self._serving_set(scope), None
        if self._is_unsplit:
            return None
        pairs = ((prefill, decode) for prefill, decodes in serving.partners.items() for decode in decodes)
        if not serving.partners:
            role = serving.unsplit_workers[0].role
            cause = f"only {role} workers are usable, so they serve whole requests"
            if mismatch := pairing_mismatch(serving.unsplit_workers[0], serving.listed):
                cause = f"the {role} workers that had partners serve whole requests, since {mismatch}"
        elif self._may_fall_back and all(self.breaker.is_open(*pair, allow_half_open=True) for pair in pairs):
            cause = "the hand-off has failed for every pair, so decode workers serve whole requests"
        return cause and self.names.with_model_name(scope, cause)

    def group_of(self, worker: Worker) -> Scope:
        """Returns the worker's model: its `--served-model-name`, or None if it has no such name."""
        return self.names.group_of(worker.served.name if worker.served else None)

    def outage(self, group: Scope, workers: Sequence[Worker]) -> str | None:
        """Returns why the group could not be served if these were its workers, or None if it could."""
        try:
            self._build(group, workers, self._may_fall_back)
        except ApiError as error:
            return self.names.with_model_name(group, str(error))
        return None

    def on_worker_change(self, worker: Worker) -> None:
        """Resets what is known of a worker that has become usable or unusable, and logs a change of mode."""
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
            recovered = self.names.with_model_name(group, "both roles are back")
            log.warning("%s", recovered if has_both_roles else self.degradation_of(group))

    def on_queue_full(self, worker: Worker) -> None:
        """Makes new requests avoid a worker that has answered 429.

        That lasts for `QUEUE_FULL_S`, or until one of this router's requests ends on the worker. A worker
        with none of this router's requests is never avoided, because no request could end to clear that.
        """
        worker.full_at_load, worker.full_until = max(1, worker.load), self._clock() + QUEUE_FULL_S

    def can_spare_a_worker(self, scope: Scope) -> bool:
        """Returns whether the model could still be served without any one worker and its replicas."""
        workers = self.names.workers_of(self.names.current_scope(scope))
        usable = {worker.http: worker.role for worker in workers if not worker.unavailable_reason}
        roles = list(usable.values())
        if self._may_fall_back:
            return len(roles) > 1
        return min(roles.count("prefill"), roles.count("decode")) > 1

    def place(self, state: RequestState) -> Placement:
        """Chooses the workers for the request's next attempt.

        Raises a 503 if no worker can take the request, and a 429 if every suitable worker's queue is full.
        """
        now = self._clock()

        def has_queue_space(worker: Worker) -> bool:
            is_full = now < worker.full_until and worker.load >= worker.full_at_load
            is_full = is_full and not state.is_later_prompt  # its batch was already accepted
            return bool(state.num_retries) or not (is_full or worker in state.refused_by)

        version = None if state.num_attempts else self._version_for(state.request, state.model)
        if version and (placement := self._place_from_shortlist(state, version, has_queue_space)):
            return placement
        serving = self._serving_set_for(state)
        if state.request.embed:
            candidates = list(serving.partners) or serving.unsplit_workers
        elif self._may_fall_back and serving.partners and _has_failed_on_all(state, serving.unsplit_workers):
            candidates = list(filter(state.fits_in, serving.partners)) or serving.unsplit_workers
        elif placement := self._place_on_pair(state, serving, has_queue_space):
            return placement
        else:
            candidates = serving.unsplit_workers if self._may_fall_back else []
        if not (candidates := list(filter(state.fits_in, candidates))):
            raise ApiError(503, "no usable worker has a context that is long enough for the request")
        policy = self._policies.prefill if candidates[0].role == "prefill" else self._policies.decode
        return Placement(_choose_worker(policy, list(filter(has_queue_space, candidates)), state))

    def _place_from_shortlist(
        self, state: RequestState, version: ModelVersion, has_queue_space: Callable[[Worker], bool]
    ) -> Placement | None:
        """Places a first attempt by comparing only a few workers, which stays cheap in a large cluster.

        Returns None if none of those is suitable, and `place` then considers all workers.
        """
        match, policies = state.prefix_match, self._policies

        def is_eligible(worker: Worker) -> bool:
            can_run = state.can_run_on(worker) if state.batch else state.is_supported_by(worker.model)
            return can_run and has_queue_space(worker)

        prefills = list(filter(is_eligible, policies.prefill.shortlist(version.prefills, match)))
        if state.request.embed:
            return Placement(policies.prefill.choose(prefills, match)) if prefills else None
        decodes = list(filter(is_eligible, policies.decode.shortlist(version.decodes, match)))
        if not (version.prefills and decodes):
            return None
        decode = policies.decode.choose(decodes, match)
        num_uncached, images = match.num_uncached_tokens(decode), state.request.images
        if (
            num_uncached <= self._local_tokens
            and not (images and images[-1].end > match.length - num_uncached)  # it would run the encoder
            and decode.pending_prompt_tokens < LOCAL_PREFILL_QUEUE_FACTOR * self._local_tokens
            and not (decode.is_at_itl_limit or state.request.is_probe)
            and decode.model.has_same_text_handling(version.model)
        ):
            return Placement(decode, is_local=True)
        if version.has_mixed_backends:
            prefills = [each for each in prefills if pairing_key(each) == pairing_key(decode)]
        if self.breaker:
            prefills = [
                each for each in prefills if not self.breaker.is_open(each, decode, allow_half_open=True)
            ]
        if not prefills:
            return None
        prefill = policies.prefill.choose(prefills, match)
        self.breaker.record_use(prefill, decode)
        return Placement(decode, prefill)

    def _place_on_pair(
        self, state: RequestState, serving: ServingSet, has_queue_space: Callable[[Worker], bool]
    ) -> Placement | None:
        """Chooses among all pairs. Returns None if the request should run whole on one worker instead."""
        if self._may_fall_back and state.num_failed_handoffs >= MAX_FAILED_HANDOFFS:
            return None

        # Only a request that has not failed yet may test a pair whose circuit is open.
        allow_half_open = not state.num_retries

        def partners(prefill: Worker, avoid_open: bool) -> Iterator[Worker]:
            """Yields suitable decode workers lazily, because a large cluster has very many pairs."""
            for decode in filter(state.fits_in, serving.partners[prefill]):
                if not (avoid_open and self.breaker.is_open(prefill, decode, allow_half_open)):
                    yield decode

        # If the request may not run on one worker, a pair with an open circuit is better than none.
        for avoid_open in (True,) if self._may_fall_back else (True, False):
            if prefills := [p for p in serving.partners if state.fits_in(p) and any(partners(p, avoid_open))]:
                prefills = list(filter(has_queue_space, prefills))
                prefills = [p for p in prefills if any(map(has_queue_space, partners(p, avoid_open)))]
                prefill = _choose_worker(self._policies.prefill, prefills, state)
                decodes = list(filter(has_queue_space, partners(prefill, avoid_open)))
                decode = _choose_worker(self._policies.decode, decodes, state)
                self.breaker.record_use(prefill, decode)
                return Placement(decode, prefill)
        return None

    def _needs_index(self) -> bool:
        """Returns whether prefix matches can affect any choice. If not, the workers send no cache events."""
        policies = self._policies.prefill, self._policies.decode
        has_choice = len(self._workers) > 2 and any(isinstance(each, CacheAware) for each in policies)
        return has_choice or self._local_tokens > 0

    def _version_for(self, request: Submit, model: ServedModel) -> ModelVersion | None:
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
            fallback_from = self._clock() if self._is_unsplit else None
            self._scopes[scope] = _ScopeState(fallback_from, had_both_roles=not self._is_unsplit)
        return self._scopes[scope]

    def _serving_set(self, scope: Scope) -> ServingSet:
        """Returns the scope's serving set, or raises a 503. The result is cached until a worker changes."""
        state, may_fall_back = self._state_of(scope), self._may_fall_back_now(scope)
        if state.built_from != (built_from := (Worker.changes, len(self._workers), may_fall_back)):
            state.built_from, state.outage = built_from, None
            try:
                serving = self._build(scope, self.names.workers_of(scope), may_fall_back)
            except ApiError as error:
                state.outage = self.names.with_model_name(scope, str(error))
            else:
                aliases = self.names.default_names() if self.names.group_of(scope) is None else frozenset()
                serving = replace(serving, scope=scope, aliases=aliases)
                if state.serving:
                    serving.inherit_credit(state.serving)
                state.serving = serving
                state.paired_before = set(map(pairing_key, serving.partners)) or state.paired_before
        if state.outage:
            raise ApiError(503, state.outage)
        assert state.serving
        return state.serving

    def _serving_set_for(self, state: RequestState) -> ServingSet:
        """Builds the serving set of only those workers that may run this request."""
        scope = self.names.current_scope(state.model.scope)
        listed, batch = self.names.workers_of(scope), state.pinned_batch
        workers = [worker for worker in listed if worker.unavailable_reason or state.can_run_on(worker)]
        unavailable = (worker for worker in workers if worker.unavailable_reason)
        held = [
            each for each in unavailable if batch and batch.needs(each, listed) and state.can_run_on(each)
        ]
        try:
            serving = self._build(scope, workers, self._may_fall_back_now(scope), held)
        except ApiError as error:
            kept = f"the request keeps to {state.describe_weights()}, of which " * (workers != listed)
            raise ApiError(503, self.names.with_model_name(scope, f"{kept}{error}")) from None
        return serving if state.has_output else serving.narrowed_to(state.model.version)

    def _build(
        self, scope: Scope, workers: Sequence[Worker], fall_back: bool, held: Sequence[Worker] = ()
    ) -> ServingSet:
        paired_before = self._state_of(scope).paired_before
        return build_serving_set(workers, fall_back, paired_before, self._is_unsplit, held)

    def _may_fall_back_now(self, scope: Scope) -> bool:
        """Returns whether the workers of a single role may serve whole requests.

        At start-up they may not until `COLD_START_S` has passed, since the other role may still be loading.
        """
        group = self.names.group_of(scope)
        state, now = self._state_of(group), self._clock()
        if state.fallback_from is None or now < state.fallback_from:
            # Draining workers count too.
            reachable = [each for each in self.names.workers_of(group) if not each.problem]
            seen = {role for each in reachable for role in (each.role, each.info.disaggregation_mode)}
            if len(seen) == 2:
                state.fallback_from = now
            elif seen and state.fallback_from is None:
                state.fallback_from = now + COLD_START_S
        return self._may_fall_back and state.fallback_from is not None and now >= state.fallback_from


def _oldest_model(serving: ServingSet) -> ServedModel:
    return next(iter(serving.versions.values())).model


def _has_failed_on_all(state: RequestState, decodes: list[Worker]) -> bool:
    """Returns whether every decode worker has failed the request, as those with quarantined pools do.

    A single failure may be chance, so it is not enough.
    """
    return state.num_failures > 1 and state.excluded_workers.issuperset(decodes)


def _choose_worker(policy: RoutingPolicy, free: list[Worker], state: RequestState) -> Worker:
    """Applies the policy to the workers with queue space.

    It prefers those that have not failed the request. Among them, it prefers those that are not attention
    ranks of a worker that has, because the ranks of a worker share their experts and often their link.
    """
    if not free:
        raise ApiError(429, "the queue is full on every worker that could take the request; try again later")
    preferred = [worker for worker in free if worker not in state.excluded_workers]
    elsewhere = [worker for worker in preferred if state.excluded_workers.isdisjoint(worker.attention_ranks)]
    return policy.choose(elsewhere or preferred or free, state.prefix_match)
