"""Decides which steps use two-batch overlap, and where their batch is cut. `ModelRunner` calls it.

All ranks must decide alike, or their collectives would not match. So the decision reads only the agreed
sizes of a step, or the shape of a CUDA graph, which all ranks replay together.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..scheduler.output import StepSize


class OverlapRule(NamedTuple):
    """The fewest tokens on the busiest attention rank for which a step is cut into two halves.

    Each half reads all weights again. In a small batch that costs more than the hidden communication saves.
    """

    min_decode_tokens: int
    min_prefill_tokens: int
    # A cut may fall inside a request's draft, and recurrent layers must verify a draft in one piece.
    has_recurrent_state: bool

    def overlaps_step(self, sizes: Sequence[StepSize]) -> bool:
        """Whether a step that runs eagerly is cut. An image stays whole, as its tokens may see each other."""
        if any(size.has_images or (self.has_recurrent_state and size.draft_passes) for size in sizes):
            return False
        has_prefill = any(size.has_prefill for size in sizes)
        fewest = self.min_prefill_tokens if has_prefill else self.min_decode_tokens
        return any(size.num_tokens >= fewest for size in sizes)

    def overlaps_graph(self, num_tokens: int, has_drafts: bool) -> bool:
        """Whether the decode graph for this many tokens is cut."""
        return num_tokens >= self.min_decode_tokens and not (self.has_recurrent_state and has_drafts)


def halves_of(num_tokens: int) -> tuple[slice, slice]:
    """Returns the tokens of a batch's two halves. If their number is odd, the first half has one more."""
    cut = (num_tokens + 1) // 2
    return slice(0, cut), slice(cut, num_tokens)
