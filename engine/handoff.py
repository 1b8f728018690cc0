"""What each side of the hand-off tells the other, on a worker that has switched roles and so has both."""

from collections.abc import Collection
from dataclasses import dataclass

from ..common.protocol.engine import EngineStats
from .request import Request


@dataclass
class PoolClaims:
    """One side's claims on the pool. A side that does not exist has none."""

    quarantined_pages: int = 0
    overdue_pages: int = 0  # of those, the ones whose fence may never come; as of the last tick
    reserved_pages: int = 0  # as of the last tick
    exports: Collection[Request] = ()  # oldest first; only their own side may end them

    def oldest_export(self) -> Request | None:
        """Of those that still need pages here."""
        return next((request for request in self.exports if not request.finished), None)

    def note_quarantined(self, pages: int, stats: EngineStats) -> None:
        stats.kv_pages_quarantined += pages - self.quarantined_pages
        self.quarantined_pages = pages
