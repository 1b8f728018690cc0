"""What the scheduler asks of one step. A runner reads the plain values and never the live requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..common.messages import Sampling

LAST_SAMPLED = -1  # in place of a token that only the device knows yet


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one request."""

    row: int
    start: int
    tokens: Sequence[int]
    sampling: Sampling | None  # None while more of the known tokens remain to be computed


@dataclass(slots=True)
class PageUpdate:
    """Entries of a row's page table, from index `first` on."""

    row: int
    first: int
    pages: Sequence[int]


@dataclass(slots=True)
class Plan:
    spans: list[Span] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
