"""How both sides account for a hand-off that did not complete."""

import logging

from ..common.protocol.engine import EngineStats, Failure
from .protocol import Room

log = logging.getLogger(__name__)

CANCELLED = Failure(503, "the hand-off was cancelled by the other side")


def stuck(problem: str, pages: int, side: str) -> Failure:
    """For a request that would wait for pages whose fence is overdue."""
    return Failure(
        503,
        f"{problem} while {pages} KV pages on the {side} worker wait for writes that may never end; "
        "if that lasts, restart the worker at the other end of those writes",
        is_quarantine=True,
    )


def record_failure(stats: EngineStats, room: Room, rid: str, failure: Failure) -> None:
    """A request that was refused, for its size or for a full queue, is no fault of the hand-off."""
    if failure.status >= 500:
        stats.kv_transfers_failed_total += 1
        fields = {"fields": {"request_id": rid}} if rid else None
        log.warning("the hand-off in room %d failed: %r", room.number, failure.message, extra=fields)
