"""Which workers can serve together now, and why none can."""

from collections import Counter
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_

from ...common.api.backend import ServedModel, TextHandling, VersionKey
from ...common.api.errors import ApiError
from ..workers.worker import Worker

_MAX_CAUSES = 16

PairingKey = tuple[str, str | None]


class WorkerGroup(list[Worker]):
    """Workers of one role."""

    @cached_property
    def cache_bits(self) -> int:
        return reduce(or_, (worker.cache_bit for worker in self), 0)


@dataclass(eq=False)
class Version:
    """The workers of one fingerprint and one `TextHandling` that take new requests."""

    model: ServedModel
    prefills: WorkerGroup = field(default_factory=WorkerGroup)
    decodes: WorkerGroup = field(default_factory=WorkerGroup)
    credit: float = 0.0  # requests that it is owed

    @cached_property
    def has_mixed_backends(self) -> bool:
        return len(set(map(pairing_key, self.prefills + self.decodes))) > 1

    @cached_property
    def page_size(self) -> int:
        return (self.prefills or self.decodes)[0].info.page_size

    @cached_property
    def own_adapters(self) -> dict[str, str]:
        return _adapters_of(self.prefills + self.decodes)

    def has_adapters(self, names: Collection[str]) -> bool:
        return all(name in self.own_adapters for name in names)


@dataclass(frozen=True)
class ServingSet:
    partners: dict[Worker, list[Worker]]  # each usable prefill worker, with the decode workers that it fits
    unsplit_workers: list[
        Worker
    ]  # would serve whole requests: those decode workers, or else the one role that is left
    listed: Sequence[Worker]  # usable or not
    scope: str | None = None  # see `model_names.py`
    aliases: frozenset[str] = frozenset()

    @cached_property
    def versions(self) -> dict[VersionKey, Version]:
        """The oldest comes first. A pair has the text handling of its prefill worker."""
        # Only these hold the answer. A prefill worker refuses a prompt beyond its own limit itself.
        context_length = min(worker.model.context_length for worker in self.unsplit_workers)
        versions: dict[VersionKey, Version] = {}
        for worker in self.partners or self.unsplit_workers:
            if (key := worker.model.version) not in versions:
                model = replace(
                    worker.model,
                    name=self.scope or worker.model.name,
                    context_length=context_length,
                    scope=self.scope,
                    aliases=self.aliases,
                )
                versions[key] = Version(model)
            (versions[key].prefills if worker.role == "prefill" else versions[key].decodes).append(worker)
        for version in versions.values() if self.partners else ():
            one_for_each_backend = {pairing_key(each): each for each in version.prefills}
            for prefill in one_for_each_backend.values():
                version.decodes += self.partners[prefill]
        # An adapter whose workers are all away keeps its name, which would otherwise mean the base model.
        known = _adapters_of([each for each in self.listed if each.boot])
        known |= _adapters_of([*self.partners, *self.unsplit_workers])
        for version in versions.values():
            version.model = replace(version.model, adapters=known | version.own_adapters)
        return versions

    def narrowed_to(self, version: VersionKey) -> "ServingSet":
        """Keeps only the workers of that version, if it has any."""
        if (own := self.versions.get(version)) is None:
            return self
        if not self.partners:
            return replace(self, unsplit_workers=own.prefills + own.decodes)
        return replace(
            self, partners={each: self.partners[each] for each in own.prefills}, unsplit_workers=own.decodes
        )

    def inherit_credit(self, earlier: "ServingSet") -> None:
        """Or a small version would get no request while workers come and go, as they do in a rollout."""
        for name in self.versions.keys() & earlier.versions.keys():
            self.versions[name].credit = earlier.versions[name].credit

    def next_version(self) -> Version:
        """Each gets requests by its share of the role of which it has less."""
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
    had_pairs: Container[PairingKey],
    unsplit: bool,
    held: Container[Worker] = (),
) -> ServingSet:
    """Raises a 503 that says what is missing if nothing can serve.

    Roles that do not fit are a mistake, unless one of them had a partner until a rollout replaced that.
    The `held` workers count as usable although they take no new requests.
    """
    usable = [worker for worker in workers if not worker.unavailable_reason or worker in held]
    if partners := _find_partners(usable):
        distinct = {id(decodes): decodes for decodes in partners.values()}
        return ServingSet(partners, [worker for decodes in distinct.values() for worker in decodes], workers)
    cause = pairing_mismatch(usable[0], workers) if usable else None
    if cause and may_fall_back and (left := [each for each in usable if pairing_key(each) in had_pairs]):
        return ServingSet({}, [worker for worker in left if worker.role == left[0].role], workers)
    if cause or not (usable and may_fall_back):
        raise no_pair_error(workers, *([cause] if cause else []), unsplit=unsplit)
    return ServingSet({}, usable, workers)


def _find_partners(usable: Sequence[Worker]) -> dict[Worker, list[Worker]]:
    """Pairs the workers that can exchange KV pages and have the same text handling.

    Workers that differ in text handling pair only if their fingerprint has no other pair. That keeps a
    cluster serving when, for example, all its prefill workers are replaced before any decode worker.
    """
    decodes: dict[PairingKey, list[Worker]] = {}
    alike: dict[tuple[PairingKey, TextHandling], list[Worker]] = {}
    for worker in usable:
        if worker.role == "decode":
            decodes.setdefault(pairing_key(worker), []).append(worker)
            alike.setdefault((pairing_key(worker), worker.model.text_handling), []).append(worker)
    prefills = [worker for worker in usable if worker.role == "prefill" and pairing_key(worker) in decodes]
    matches = {worker: alike.get((pairing_key(worker), worker.model.text_handling)) for worker in prefills}
    matched = {pairing_key(worker) for worker, match in matches.items() if match}
    return {
        worker: match or decodes[pairing_key(worker)]
        for worker, match in matches.items()
        if match or pairing_key(worker) not in matched
    }


def pairing_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """Why a usable worker pairs with none of the other role's usable workers, if there are any."""
    others = [other for other in workers if other.role != worker.role and not other.unavailable_reason]
    if not others or any(pairing_key(other) == pairing_key(worker) for other in others):
        return None
    return _mismatch(worker, others[0]) if worker.role == "prefill" else _mismatch(others[0], worker)


def text_handling_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """How a worker's text handling differs, if no usable worker that it could pair with has the same."""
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
    causes = [
        *first_causes,
        *(f"{worker}: {worker.unavailable_reason}" for worker in workers if worker.unavailable_reason),
    ]
    causes[_MAX_CAUSES:] = ["and more (see GET /workers)"] if len(causes) > _MAX_CAUSES else []
    if unsplit:
        listed = "; ".join(causes) or "the router has none (see POST /workers)"
        return ApiError(503, f"no worker can serve: {listed}")
    for role in ("prefill", "decode"):
        if not any(worker.role == role for worker in workers):
            causes.append(f"the router has no {role} worker (see --{role} and POST /workers)")
    return ApiError(503, "no pair of workers can serve: " + "; ".join(causes))


def adapter_mismatch(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """How a worker's adapters differ from those of another usable one with the same weights."""
    for other in workers:
        if not other.unavailable_reason and other.info.fingerprint == worker.info.fingerprint:
            ours, theirs = worker.info.adapters, other.info.adapters
            if name := min((name for name, _ in ours.items() ^ theirs.items()), default=None):
                own, others = (each.get(name, "missing") for each in (ours, theirs))
                return f"{name!r} is {own} on it, and {others} on {other}"
    return None


def _adapters_of(workers: Sequence[Worker]) -> dict[str, str]:
    """Where workers give one name to different contents, it means those that the most pairs can serve."""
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
