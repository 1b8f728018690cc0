"""What the scheduler asks of one step. A runner reads the plain values and never the live requests."""

from msgspec import Struct, field

from ..common.messages import Sampling

LAST_SAMPLED = -1  # in place of a token that only the device knows yet


class Span(Struct, array_like=True, gc=False):
    """Consecutive tokens of one request."""

    row: int
    start: int
    tokens: list[int]
    sampling: Sampling | None  # None while more of the known tokens remain to be computed


class PageUpdate(Struct, array_like=True, gc=False):
    """Entries of a row's page table, from index `first` on."""

    row: int
    first: int
    pages: list[int]


class Plan(Struct, array_like=True):
    spans: list[Span] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
    marks_blocks: bool = False  # somebody wants to know as each block of layers has written its KV
