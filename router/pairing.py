"""Which workers can serve together now, and why none can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..common.api.backend import ServedModel
from ..common.api.errors import ApiError
from .workers import Worker

_MAX_CAUSES = 16


@dataclass(frozen=True)
class Lineup:
    model: ServedModel
    partners: dict[Worker, list[Worker]]  # each usable prefill worker, with the decode workers that it fits
    whole: list[Worker]  # would serve whole requests: those decode workers, or else the one role that is left


def line_up(workers: Sequence[Worker], may_fall_back: bool) -> Lineup:
    """Raises a 503 that says what is missing if nothing can serve."""
    groups: dict[tuple[str, str | None], list[Worker]] = {}
    for worker in workers:
        if worker.role == "decode" and not worker.obstacle:
            groups.setdefault(_pairing_key(worker), []).append(worker)
    partners = {
        worker: groups[_pairing_key(worker)]
        for worker in workers
        if worker.role == "prefill" and not worker.obstacle and _pairing_key(worker) in groups
    }
    # A prompt is tokenised and checked before its workers are chosen, so it must suit all of them.
    if partners:
        model = next(iter(partners)).model
        partners = {prefill: decodes for prefill, decodes in partners.items() if _reads_as(prefill, model)}
        whole = [worker for key in dict.fromkeys(map(_pairing_key, partners)) for worker in groups[key]]
    else:
        usable = [worker for worker in workers if not worker.obstacle]
        cause = misfit(usable[0], workers) if usable else None
        if cause or not (usable and may_fall_back):
            raise no_pair(workers, *([cause] if cause else []))
        model = usable[0].model
        whole = [worker for worker in usable if _reads_as(worker, model)]
    # Only these hold the answer. A prefill worker refuses a prompt beyond its own limit itself.
    context_length = min(worker.model.context_length for worker in whole)
    return Lineup(replace(model, context_length=context_length), partners, whole)


def _reads_as(worker: Worker, model: ServedModel) -> bool:
    return (worker.model.vocab_size, worker.model.eos_token_ids) == (model.vocab_size, model.eos_token_ids)


def misfit(worker: Worker, workers: Sequence[Worker]) -> str | None:
    """Why a usable worker pairs with none of the other role's usable workers, if there are any."""
    others = [other for other in workers if other.role != worker.role and not other.obstacle]
    if not others or any(_pairing_key(other) == _pairing_key(worker) for other in others):
        return None
    return _mismatch(worker, others[0]) if worker.role == "prefill" else _mismatch(others[0], worker)


def _pairing_key(worker: Worker) -> tuple[str, str | None]:
    return worker.info.fingerprint, worker.info.disaggregation_transfer_backend


def no_pair(workers: Sequence[Worker], *first_causes: str) -> ApiError:
    causes = [*first_causes, *(f"{worker}: {worker.obstacle}" for worker in workers if worker.obstacle)]
    causes[_MAX_CAUSES:] = ["and more (see GET /workers)"] if len(causes) > _MAX_CAUSES else []
    for role in ("prefill", "decode"):
        if not any(worker.role == role for worker in workers):
            causes.append(f"the router has no {role} worker (see --{role} and POST /workers)")
    return ApiError(503, "no pair of workers can serve: " + "; ".join(causes))


def _mismatch(prefill: Worker, decode: Worker) -> str:
    if prefill.info.fingerprint == decode.info.fingerprint:
        sides = (f"{side} uses {side.info.disaggregation_transfer_backend}" for side in (prefill, decode))
        return "the transfer backends differ: " + " and ".join(sides)
    sides = (
        f"{side} has {side.info.fingerprint} "
        f"({side.info.model_path}, {side.info.dtype}, page size {side.info.page_size})"
        for side in (prefill, decode)
    )
    return "the fingerprints differ: " + " and ".join(sides)
