"""Decides when a decode worker may reserve pages for a prompt that a prefill worker will compute."""

from collections.abc import Mapping

from ..engine.handoff import SchedulerInterface
from ..engine.request import Request

_MAX_RESERVED_SHARE = 0.5  # all reservations together may take this share of the pool; one alone, more


class Admission:
    """The budget of rows and pages for one call of `Importer.admit`.

    A reservation needs a free row, must leave every admitted request the pages that it needs to grow, and
    must keep all reservations within half of the pool.
    """

    def __init__(self, scheduler: SchedulerInterface, reservations: Mapping[Request, int]) -> None:
        self._scheduler = scheduler
        self._reserved_pages = sum(reservations.values())
        admitted = [*scheduler.admitted_requests(), *reservations]
        self._free_rows = scheduler.config.max_running - sum(map(_num_rows, admitted))
        self._spare_pages = sum(map(scheduler.allocator.num_growth_pages, admitted))

    def leaves_room_for_any_request(self, request: Request) -> bool:
        """Whether a request of the full context length would fit if this one were reserved too."""
        scheduler = self._scheduler
        pages = self._num_pages(request) + scheduler.config.max_prefill_pages(scheduler.config.context_length)
        return self._reserved_pages + pages + scheduler.stats.kv_pages_quarantined <= scheduler.pool.capacity

    def reserve(self, request: Request) -> int | None:
        """Allocates the prompt's pages, and returns the number of cached page positions, or None.

        One free row is enough for a request with several samples, which then run one after another.
        """
        scheduler = self._scheduler
        pages = self._num_pages(request)
        limit = _MAX_RESERVED_SHARE * scheduler.pool.capacity
        over_cap = self._reserved_pages > 0 and self._reserved_pages + pages > limit
        if self._free_rows <= 0 or over_cap or not scheduler.precedes_waiting(request):
            return None
        cached_pages = scheduler.allocator.allocate_import(request, self._spare_pages)
        if cached_pages is not None:
            self._free_rows -= _num_rows(request)
            self._reserved_pages += pages
            self._spare_pages += scheduler.allocator.num_growth_pages(request)
        return cached_pages

    def _num_pages(self, request: Request) -> int:
        return self._scheduler.config.kv_specs.num_held_pages(request.prompt_length)


def _num_rows(request: Request) -> int:
    return len(request.samples) if request.will_fork else 1
