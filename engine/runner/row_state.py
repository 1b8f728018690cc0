"""Keeps on the device what a step passes to the next, so that the next can be launched before the host knows.

Without speculation that is each row's last sampled token. With speculation it is also the row's draft, and
how many tokens of its latest span were kept, from which the next span learns its true position.
"""

import numpy as np
import torch
from torch import Tensor

from ..distributed.collectives import Collectives
from ..kernels.attention.interface import ForwardBatch
from ..kernels.interface import Kernels
from ..scheduler.output import LAST_SAMPLED
from .input_batch import upload

NO_DRAFT = -2  # in `drafts`, where a drafter has found no token


class RowState:
    """A few int32 values for each row, all in the one tensor `shared`. The last row is scratch."""

    def __init__(self, num_rows: int, max_drafts: int, kernels: Kernels, device: torch.device) -> None:
        self._kernels = kernels
        self.max_drafts, self.scratch_row, self.device = max_drafts, num_rows - 1, device
        width = -(-num_rows // 4) * 4  # Triton recompiles for a pointer that is not aligned to 16 bytes
        self.shared = torch.zeros(
            max_drafts + 2 if max_drafts else 1, width, dtype=torch.int32, device=device
        )
        self.last_sampled = self.shared[0, :num_rows]
        # These two exist only with speculation. `drafts` is [max_drafts, rows]. `num_kept` is 1 plus the
        # accepted draft tokens of the row's latest span, and 0 if that span was not speculative.
        self.drafts = self.shared[1:-1, :num_rows]
        self.num_kept = self.shared[-1, :num_rows]

    def resolve(self, batch: ForwardBatch, rows: Tensor) -> Tensor:
        """Corrects the batch's positions, and returns its tokens with every placeholder replaced.

        `rows` has each token's row here. Only for a draft model does that differ from `batch.rows`.
        """
        if not self.max_drafts:
            return torch.where(
                batch.tokens == LAST_SAMPLED, self.last_sampled.index_select(0, rows), batch.tokens
            )
        batch.num_accepted = self.num_kept
        return self._kernels.resolve_spans(batch.tokens, batch.positions, rows, self.shared, self.scratch_row)

    def clear_kept(self, rows: list[int]) -> None:
        self.num_kept.index_fill_(0, upload(np.array(rows, np.int32), self.device).long(), 0)

    def keep_first_tokens(self, rows: Tensor) -> None:
        """Records that each of these rows keeps one token of its span, unless it then accepts more."""
        self.num_kept.index_fill_(0, rows.long(), 1)

    def share(self, collectives: Collectives) -> None:
        """Gives rank 0's values to the other ranks of its stage, by an all-reduce to which they add zeros."""
        if collectives.rank:
            self.shared.zero_()
        collectives.all_reduce(self.shared)
