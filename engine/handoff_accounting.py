"""Counts the KV pages that hand-offs keep from the scheduler, and fails requests that would wait for ever.

Hand-offs hold pages in two ways. A *reservation* is the pages that the importer has set aside for a prompt
that another worker is prefilling. *Quarantine* is the pages of a failed hand-off, which cannot be reused
until a fence proves that no write to or from them is in flight. A quarantine is *overdue* when that fence may
never come.

A worker has one `HandoffAccounting`. After a role switch its exporter and its importer share it, because they
share one page pool.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol

from ..common.protocol.engine import Failure, WorkerRole
from .handoff import KvConnector, SchedulerInterface
from .request import Request

log = logging.getLogger(__name__)

# The failure that one worker reports to its client when the other worker has cancelled the request.
CANCELLED = Failure(503, "the hand-off was cancelled by the other worker")
# No hand-off with a peer starts while more than this share of the pool is in quarantine for that peer.
MAX_QUARANTINED_SHARE = 0.25


class FailedHandoff(Protocol):
    """An export or an import whose pages are in quarantine."""

    @property
    def peer(self) -> Hashable:
        """The worker at the other end of the hand-off."""

    def is_overdue(self, cutoff: float) -> bool:
        """Whether its fence may never come. `cutoff` is the time one `--disaggregation-timeout` ago."""


def quarantine_failure(problem: str, num_pages: int, role: WorkerRole) -> Failure:
    """Builds the failure of a request that would have to wait for pages whose fence is overdue."""
    return Failure(
        503,
        f"{problem} while {num_pages} KV pages on the {role} worker wait for writes that may never end; "
        "if that lasts, restart the worker at the other end of those writes",
        is_quarantine=True,
    )


class HandoffAccounting:
    """One worker's reservations, open exports and quarantine. It counts pages, and owns none."""

    def __init__(self, scheduler: SchedulerInterface, clock: Callable[[], float], timeout_s: float) -> None:
        self.reservations: dict[Request, int] = {}  # the number of pages of each; the importer writes it
        self.exports: dict[Request, None] = {}  # oldest first; the exporter writes it
        self._scheduler = scheduler
        self._clock = clock
        self._timeout_s = timeout_s
        self._quarantine: dict[FailedHandoff, int] = {}  # the number of pages of each
        self._unblocked_at = clock()  # when the next waiting request last fitted beside the reservations

    def oldest_export(self) -> Request | None:
        """Returns the oldest request that this worker still has to prefill for a peer."""
        return next((request for request in self.exports if not request.finished), None)

    def record_failure(self, room_number: int, rid: str, failure: Failure) -> None:
        """Counts and logs a failed hand-off. A status below 500, such as a full queue, does not count."""
        if failure.status >= 500:
            self._scheduler.stats.kv_transfers_failed_total += 1
            fields = {"fields": {"request_id": rid}} if rid else None
            log.warning(
                "the hand-off with bootstrap_room %d failed: %r", room_number, failure.message, extra=fields
            )

    def set_quarantined(self, handoff: FailedHandoff, num_pages: int) -> None:
        """Records how many pages a hand-off has in quarantine now. 0 ends its quarantine."""
        self._scheduler.stats.kv_pages_quarantined += num_pages - self._quarantine.pop(handoff, 0)
        if num_pages:
            self._quarantine[handoff] = num_pages

    def overdue(self) -> dict[FailedHandoff, int]:
        """Returns the hand-offs whose quarantine is overdue, with the number of pages of each."""
        cutoff = self._clock() - self._timeout_s
        return {handoff: pages for handoff, pages in self._quarantine.items() if handoff.is_overdue(cutoff)}

    def suspended_peers(self) -> dict[Hashable, int]:
        """Returns the peers that exceed `MAX_QUARANTINED_SHARE`, with the number of overdue pages of each.

        The requests of a suspended peer wait while that number is 0. Otherwise their connector fails them.
        """
        limit, overdue = MAX_QUARANTINED_SHARE * self._scheduler.pool.capacity, _pages_by_peer(self.overdue())
        return {peer: overdue[peer] for peer, n in _pages_by_peer(self._quarantine).items() if n > limit}

    def fail_oversized(self, connector: KvConnector, role: WorkerRole, queued: Iterable[Request]) -> None:
        """Fails the requests that do not fit beside the overdue pages, since each would block its queue.

        It checks the scheduler's waiting requests, and those that the connector has `queued` itself. It fails
        an export only when the exporter calls, because the exporter must tell the peer.
        """
        if num_pages := sum(self.overdue().values()):
            requests = [*self._scheduler.waiting_requests(), *queued]
            own = [request for request in requests if role == "prefill" or request not in self.exports]
            failure = quarantine_failure("the request does not fit", num_pages, role)
            self._fail_unless_fits(connector, own, num_pages, failure)

    def break_deadlock(self, exporter: KvConnector) -> None:
        """Fails the waiting requests that reservations have kept out of the pool for a whole time-out.

        Two workers that export to each other may each have reserved pages before their own export arrived,
        so that neither export fits. The export need not be first in its queue, so every waiting request that
        does not fit fails, and the router retries it elsewhere.
        """
        reserved = sum(self.reservations.values())
        first = self._scheduler.next_waiting() if reserved and self.oldest_export() else None
        if first is None or self._fits_beside(first, reserved):
            self._unblocked_at = self._clock()
        elif self._clock() - self._unblocked_at > self._timeout_s:
            message = (
                f"the request does not fit beside {reserved} pages that are reserved for incoming hand-offs; "
                "send it again, or to another worker"
            )
            failure = Failure(503, message, is_quarantine=True)
            self._fail_unless_fits(exporter, self._scheduler.waiting_requests(), reserved, failure)
            self._unblocked_at = self._clock()

    def _fits_beside(self, request: Request, num_pages: int) -> bool:
        needed = self._scheduler.config.max_prefill_pages(len(request.tokens))
        return needed + num_pages <= self._scheduler.pool.capacity

    def _fail_unless_fits(
        self, connector: KvConnector, requests: list[Request], num_pages: int, failure: Failure
    ) -> None:
        for request in requests:
            if not self._fits_beside(request, num_pages):
                self._scheduler.abort(request, failure)
                connector.cancel(request, failure)


def _pages_by_peer(handoffs: dict[FailedHandoff, int]) -> Counter[Hashable]:
    pages: Counter[Hashable] = Counter()
    for handoff, num_pages in handoffs.items():
        pages[handoff.peer] += num_pages
    return pages
