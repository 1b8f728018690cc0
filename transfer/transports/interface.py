"""What the hand-off needs from a transport. Transports see byte ranges, never pages."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

from ..messages import Endpoint

# The reason for a write that the peer had revoked. That is no fault of the transfer's own.
REVOKED = "the peer revoked the write"


class Range(NamedTuple):
    source: int
    target: int
    size: int


def page_ranges(sources: Sequence[int], targets: Sequence[int], page_bytes: int) -> list[Range]:
    """Pages adjacent on both sides merge, as each range has a cost."""
    starts = [
        index
        for index in range(len(sources))
        if index == 0 or sources[index] - sources[index - 1] != 1 or targets[index] - targets[index - 1] != 1
    ]
    return [
        Range(sources[start] * page_bytes, targets[start] * page_bytes, (end - start) * page_bytes)
        for start, end in pairwise([*starts, len(sources)])
    ]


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
