"""Works out which prefill and decode workers can serve together, and explains why if none can.

Two workers can pair if they have the same fingerprint and the same transfer backend. `build_serving_set`
groups the usable workers into pairs and model versions, and the `Placer` chooses among them. The `*_mismatch`
functions describe, for errors and the log, why a worker has no partner.
"""

from collections import Counter
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_

from ...common.api.backend import ServedModel, TextHandling, VersionKey
from ...common.api.errors import ApiError
from ..workers.worker import Worker

_MAX_CAUSES = 16

PairingKey = tuple[str, str | None]  # the fingerprint and the transfer backend


class WorkerGroup(list[Worker]):
    """The workers of one role in one model version."""

    @cached_property
    def cache_bits(self) -> int:
        return reduce(or_, (worker.cache_bit for worker in self), 0)


@dataclass(eq=False)
class ModelVersion:
    """The usable workers that have the same weights and the same `TextHandling`."""

    model: ServedModel
    prefills: WorkerGroup = field(default_factory=WorkerGroup)
    decodes: WorkerGroup = field(default_factory=WorkerGroup)
    credit: float = 0.0  # how many requests this version is behind its share of the traffic

    @cached_property
    def has_mixed_backends(self) -> bool:
        return len(set(map(pairing_key, self.prefills + self.decodes))) > 1

    @cached_property
    def page_size(self) -> int:
        return (self.prefills or self.decodes)[0].info.page_size

    @cached_property
    def checkpoint_interval(self) -> int:
        return (self.prefills or self.decodes)[0].info.checkpoint_interval

    @cached_property
    def own_adapters(self) -> dict[str, str]:
        return _adapters_of(self.prefills + self.decodes)

    def has_adapters(self, names: Collection[str]) -> bool:
        return all(name in self.own_adapters for name in names)


@dataclass(frozen=True)
class ServingSet:
    """The workers that can serve one model (a `Scope`; see `model_names.py`) right now."""

    partners: dict[Worker, list[Worker]]  # each prefill worker, with the decode workers that it can pair with
    # These workers run both phases of a request if no pair can be used. They are the decode workers of the
    # pairs, or the workers of the only role that is left.
    unsplit_workers: list[Worker]
    listed: Sequence[Worker]  # all of the scope's workers, usable or not
    scope: str | None = None  # see `model_names.py`
    aliases: frozenset[str] = frozenset()

    @cached_property
    def versions(self) -> dict[VersionKey, ModelVersion]:
        """The model versions, oldest first. A pair belongs to the version of its prefill worker."""
        # Only these workers hold the whole sequence. A prefill worker refuses a prompt over its own limit
        # itself.
        context_length = min(worker.model.context_length for worker in self.unsplit_workers)
        versions: dict[VersionKey, ModelVersion] = {}
        for worker in self.partners or self.unsplit_workers:
            if (key := worker.model.version) not in versions:
                model = replace(
                    worker.model,
                    name=self.scope or worker.model.name,
                    context_length=context_length,
                    scope=self.scope,
                    aliases=self.aliases,
                )
                versions[key] = ModelVersion(model)
            (versions[key].prefills if worker.role == "prefill" else versions[key].decodes).append(worker)
        for version in versions.values() if self.partners else ():
            one_for_each_backend = {pairing_key(each): each for each in version.prefills}
            for prefill in one_for_each_backend.values():
                version.decodes += self.partners[prefill]
        # An adapter keeps its name while all its workers are down, or the name would select the base model.
        known = _adapters_of([each for each in self.listed if each.boot])
        known |= _adapters_of([*self.partners, *self.unsplit_workers])
        for version in versions.values():
            # Workers of an older release, or without a vision tower, pair with the others for text.
            alike = (
                each.model
                for each in self.listed
                if each.boot and each.model.version == version.model.version
            )
            specs = (*(each.model.images for each in version.prefills), *(each.images for each in alike))
            images = next(filter(None, specs), None)
            version.model = replace(version.model, adapters=known | version.own_adapters, images=images)
        return versions

    def narrowed_to(self, version: VersionKey) -> "ServingSet":
        """Returns a copy with only that version's workers, or this set if the version has none."""
        if (own := self.versions.get(version)) is None:
            return self
        if not self.partners:
            return replace(self, unsplit_workers=own.prefills + own.decodes)
        return replace(
            self, partners={each: self.partners[each] for each in own.prefills}, unsplit_workers=own.decodes
        )

    def inherit_credit(self, earlier: "ServingSet") -> None:
        """Copies each version's `credit` from the set that this one replaces.

        Otherwise a version with few workers would get no request while workers keep joining and leaving.
        """
        for name in self.versions.keys() & earlier.versions.keys():
            self.versions[name].credit = earlier.versions[name].credit

    def next_version(self) -> ModelVersion:
        """Returns the version for the next request. During a rollout, traffic follows capacity.

        A version's capacity is the smaller of its two shares. With 1 of 4 prefill workers and 3 of 4 decode
        workers, its capacity is 1/4. Requests are divided in proportion to the versions' capacities.
        """
        versions = list(self.versions.values())
        if len(versions) == 1:
            return versions[0]
        sizes = [(len(version.prefills), len(version.decodes)) for version in versions]
        totals = list(map(sum, zip(*sizes, strict=True)))
        shares = [min(n / total for n, total in zip(size, totals, strict=True) if total) for size in sizes]
        for version, share in zip(versions, shares, strict=True):
            version.credit += share / sum(shares)
        chosen = max(versions, key=lambda version: version.credit)
        chosen.credit -= 1
        return chosen


def build_serving_set(
    workers: Sequence[Worker],
    may_fall_back: bool,
    paired_before: Container[PairingKey],
    unsplit: bool,
    held: Container[Worker] = (),
) -> ServingSet:
    """Pairs up the usable workers. Raises a 503 that says what is missing if nothing can serve.

    With `may_fall_back`, workers of a single role serve whole requests. If both roles are there but do not
    match, that is a configuration error, unless a rollout has replaced a worker's partners; `paired_before`
    tells the two cases apart. The `held` workers count as usable although they take no new requests.
    """
    usable = [worker for worker in workers if not worker.unavailable_reason or worker in held]
    if partners := _find_partners(usable):
        distinct = {id(decodes): decodes for decodes in partners.values()}
        return ServingSet(partners, [worker for decodes in distinct.values() for worker in decodes], workers)
    cause = pairing_mismatch(usable[0], workers) if usable else None
    orphans = [worker for worker in usable if pairing_key(worker) in paired_before]
    if cause and may_fall_back and orphans:
        return ServingSet({}, [worker for worker in orphans if worker.role == orphans[0].role], workers)
    if cause or not (usable and may_fall_back):
        raise no_pair_error(workers, *([cause] if cause else []), unsplit=unsplit)
    return ServingSet({}, usable, workers)


def _find_partners(usable: Sequence[Worker]) -> dict[Worker, list[Worker]]:
    """Pairs the workers that can exchange KV pages and have the same text handling.

    Workers that differ in text handling pair only if their fingerprint has no other pair. That keeps a
    cluster serving when, for example, all its prefill workers are replaced before any decode worker.
    """
    decodes: dict[PairingKey, list[Worker]] = {}
    same_text: dict[tuple[PairingKey, TextHandling], list[Worker]] = {}
    for worker in usable:
        if worker.role == "decode":
            decodes.setdefault(pairing_key(worker), []).append(worker)
            same_text.setdefault((pairing_key(worker), worker.model.text_handling), []).append(worker)
    prefills = [worker for worker in usable if worker.role == "prefill" and pairing_key(worker) in decodes]
    matches = {
        worker: same_text.get((pairing_key(worker), worker.model.text_handling)) for worker in prefills
    }
    matched = {pairing_key(worker) for worker, match in matches.items() if match}
    return {
        worker: match or decodes[pairing_key(worker)]
        for worker, match in matches.items()
        if match or pairing_key(worker) not in matched
    }


def pairing_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """Returns why a worker can pair with none of the other role's usable workers, if that is the case."""
    others = [other for other in workers if other.role != worker.role and not other.unavailable_reason]
    if not others or any(pairing_key(other) == pairing_key(worker) for other in others):
        return None
    return _mismatch(worker, others[0]) if worker.role == "prefill" else _mismatch(others[0], worker)


def text_handling_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """Returns how a worker's text handling differs, if none of its possible partners has the same."""
    others = [
        other
        for other in workers
        if other.role != worker.role
        and not other.unavailable_reason
        and pairing_key(other) == pairing_key(worker)
    ]
    ours = worker.model.text_handling
    if not others or any(other.model.text_handling == ours for other in others):
        return None
    return f"it differs from {others[0]} in {', '.join(ours.differences(others[0].model.text_handling))}"


def pairing_key(worker: Worker) -> PairingKey:
    return worker.info.fingerprint, worker.info.disaggregation_transfer_backend


def no_pair_error(workers: Sequence[Worker], *first_causes: str, unsplit: bool = False) -> ApiError:
    """Returns a 503 that lists why each worker is unavailable, and which role is missing."""
    causes = list(first_causes)
    causes += (f"{worker}: {worker.unavailable_reason}" for worker in workers if worker.unavailable_reason)
    causes[_MAX_CAUSES:] = ["and more (see GET /workers)"] if len(causes) > _MAX_CAUSES else []
    if unsplit:
        listed = "; ".join(causes) or "the router has none (see POST /workers)"
        return ApiError(503, f"no worker can serve: {listed}")
    for role in ("prefill", "decode"):
        if not any(worker.role == role for worker in workers):
            causes.append(f"the router has no {role} worker (see --{role} and POST /workers)")
    return ApiError(503, "no pair of workers can serve: " + "; ".join(causes))


def adapter_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """Returns how a worker's LoRA adapters differ from those of a usable worker with the same weights."""
    for other in workers:
        if not other.unavailable_reason and other.info.fingerprint == worker.info.fingerprint:
            ours, theirs = worker.info.adapters, other.info.adapters
            if name := min((name for name, _ in ours.items() ^ theirs.items()), default=None):
                own, others = (each.get(name, "missing") for each in (ours, theirs))
                return f"{name!r} is {own} on it, and {others} on {other}"
    return None


def _adapters_of(workers: Sequence[Worker]) -> dict[str, str]:
    """Maps adapter names to digests. If workers disagree on a name, the digest with the most pairs wins."""
    prefills, decodes = (
        Counter(each for worker in workers if worker.role == role for each in worker.info.adapters.items())
        for role in ("prefill", "decode")
    )
    ranked = sorted(prefills | decodes, key=lambda each: (min(prefills[each], decodes[each]), decodes[each]))
    return dict(sorted(dict(ranked).items()))


def _mismatch(prefill: Worker, decode: Worker) -> str:
    if prefill.info.fingerprint == decode.info.fingerprint:
        sides = (f"{side} uses {side.info.disaggregation_transfer_backend}" for side in (prefill, decode))
        return "the transfer backends differ: " + " and ".join(sides)
    sides = (
        f"{side} has {side.info.fingerprint} "
        f"({side.info.model_path}, {side.info.precision}, page size {side.info.page_size})"
        for side in (prefill, decode)
    )
    return "the fingerprints differ: " + " and ".join(sides)
