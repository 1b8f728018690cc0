"""From pages to the byte ranges that a transport moves."""

from collections.abc import Sequence
from itertools import pairwise

from .transports.interface import Range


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
