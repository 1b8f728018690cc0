"""When a decode worker may set pages aside for a prompt that is computed elsewhere."""

from collections.abc import Mapping

from ..engine.handoff import SchedulerInterface
from ..engine.request import Request

_MAX_RESERVED_SHARE = 0.5  # of the pool; a reservation that is alone may exceed it


class Admission:
    """One round of decisions, given the reservations that are already open."""

    def __init__(self, scheduler: SchedulerInterface, reservations: Mapping[Request, int]) -> None:
        self._scheduler = scheduler
        self._reserved_pages = sum(reservations.values())
        promised = [*scheduler.admitted_requests(), *reservations]
        self._free_rows = scheduler.config.max_running - sum(map(_rows, promised))
        self._spare_pages = sum(map(scheduler.allocator.num_growth_pages, promised))

    def leaves_a_context(self, request: Request) -> bool:
        """Whether any one request would still fit beside the reservations, this one's included."""
        scheduler = self._scheduler
        pages = self._pages_of(request) + scheduler.config.pages_to_read(scheduler.config.context_length)
        return self._reserved_pages + pages + scheduler.stats.kv_pages_quarantined <= scheduler.pool.capacity

    def reserve(self, request: Request) -> int | None:
        """Gives the request its prompt's pages if it may have them. Returns how many positions were cached.

        One free row is enough for a request of many samples, which then take turns.
        """
        scheduler = self._scheduler
        pages = self._pages_of(request)
        over_cap = self._reserved_pages + pages > _MAX_RESERVED_SHARE * scheduler.pool.capacity
        if (
            self._free_rows <= 0
            or not scheduler.precedes_waiting(request)
            or (over_cap and self._reserved_pages)
        ):
            return None
        cached_pages = scheduler.allocator.allocate_import(request, self._spare_pages)
        if cached_pages is not None:
            self._free_rows -= _rows(request)
            self._reserved_pages += pages
            self._spare_pages += scheduler.allocator.num_growth_pages(request)
        return cached_pages

    def _pages_of(self, request: Request) -> int:
        return self._scheduler.config.kv_specs.num_held_pages(request.prompt_length)


def _rows(request: Request) -> int:
    return len(request.samples) if request.will_fork else 1
