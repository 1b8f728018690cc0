"""What the hand-off needs from a transport. Transports see byte ranges, never pages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ..messages import Endpoint

# The reason for a write that the peer had revoked. That is no fault of the transfer's own.
REVOKED = "the peer revoked the write"


class Range(NamedTuple):
    source: int
    target: int
    size: int


def page_ranges(pages: Iterable[tuple[int, int]], page_bytes: int) -> list[Range]:
    """From (source page, target page) pairs. Pages adjacent on both sides merge, as each range has a cost."""
    ranges: list[Range] = []
    for source_page, target_page in pages:
        source, target = source_page * page_bytes, target_page * page_bytes
        if ranges and (last := ranges[-1]).source + last.size == source and last.target + last.size == target:
            ranges[-1] = last._replace(size=last.size + page_bytes)
        else:
            ranges.append(Range(source, target, page_bytes))
    return ranges


class Channel(Protocol):
    """Writes from our pool into one peer's. No call blocks, and a slow peer delays no other."""

    def write(self, ticket: int, ranges: list[Range], settled: Callable[[str | None], None]) -> None:
        """Calls `settled` once, on any thread, with None if every byte landed or else with the reason.

        From then on the source is not read, and nothing lands after a `revoke` of the ticket.
        """

    def close(self) -> None:
        """Settles what is left as soon as it safely can, and then lets go of the peer's resources."""


OpenChannel = Callable[[Endpoint], Channel]


class Target(Protocol):
    """Lets peers write into our pool."""

    endpoint: Endpoint

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """Takes (offset, size) pairs in rising order."""

    def revoke(self, ticket: int) -> bool:
        """True if nothing under this ticket can land once the call has returned."""
