"""Moves tokens from their attention ranks to the experts, and the experts' outputs back.

With DP attention each rank computes attention for its own tokens only, while the routed experts are sharded
over all ranks of the worker. `FusedMoe` therefore runs its experts through a `TokenDispatcher`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..distributed.collectives import Collectives
from ..kernels.interface import MoeKernel
from ..models.sharding import Sharding
from ..scheduler.output import StepSize


class PassSizes(NamedTuple):
    """The agreed sizes of one forward pass, of the model or of its MTP head."""

    num_tokens: list[int]  # of each attention rank; an idle rank has 0, although it computes a padding token
    has_prefill: bool  # on any rank; such a pass never runs in a CUDA graph

    @classmethod
    def of(cls, rank_sizes: list[StepSize]) -> "PassSizes":
        return cls([size.num_tokens for size in rank_sizes], any(size.has_prefill for size in rank_sizes))


class TokenDispatcher(ABC):
    """The dispatch and combine of all MoE layers on one rank. All ranks make the same calls in one order."""

    def __init__(self, collectives: Collectives, sharding: Sharding) -> None:
        self.collectives = collectives  # among all ranks of the worker
        self.sharding = sharding
        # It is None during the warm-up and the capture of graphs, when all ranks have equally many tokens.
        self.sizes: PassSizes | None = None

    def begin_pass(self, sizes: PassSizes) -> None:
        """Sets the sizes for the MoE layers of the next forward pass."""
        self.sizes = sizes

    @abstractmethod
    def run_experts(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Tensor:
        """Runs the routed experts of all ranks on this attention rank's tokens, as `MoeKernel.forward` would.

        The ranks of an attention TP group all have the same `x`. Each returns a part of the output, and the
        decoder layer's all-reduce sums the parts. `shared` may be overwritten.
        """


class GatherDispatcher(TokenDispatcher):
    """All-gathers the tokens, runs this rank's experts on all of them, and reduce-scatters the outputs.

    Every rank sends the same number of rows, so the sizes depend only on the largest batch, and a CUDA graph
    can hold the collectives. A row is only ever added to the same row of other ranks, so NaN in a token or in
    padding reaches no other token.
    """

    def __init__(self, collectives: Collectives, sharding: Sharding) -> None:
        super().__init__(collectives, sharding)
        self._token_rows: Tensor | None = None

    def begin_pass(self, sizes: PassSizes) -> None:
        super().begin_pass(sizes)
        self._token_rows = None

    def run_experts(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Tensor:
        # Each rank of an attention TP group sends an equal part of the group's tokens.
        num_rows = -(-(max(self.sizes.num_tokens) if self.sizes else len(x)) // self.sharding.tp_size)
        own = slice(self.sharding.tp_rank * num_rows, (self.sharding.tp_rank + 1) * num_rows)
        token_rows = self._rows_without_padding(num_rows * self.sharding.tp_size, x.device)

        def gather(tokens: Tensor) -> Tensor:
            part = tokens[own]
            part = functional.pad(part, (0, 0, 0, num_rows - len(part))) if len(part) < num_rows else part
            gathered = self.collectives.all_gather_rows(part)
            return gathered if token_rows is None else gathered.index_select(0, token_rows)

        outputs = experts.forward(gather(x), None, None if router_input is None else gather(router_input))
        if token_rows is not None:
            padded = outputs.new_zeros(num_rows * self.collectives.size, outputs.shape[1])
            outputs = padded.index_copy_(0, token_rows, outputs)
        routed = self.collectives.reduce_scatter_rows(outputs)
        if shared is None and self.sharding.tp_size == 1:
            return routed[: len(x)]
        total = torch.zeros_like(x) if shared is None else shared
        total[own].add_(routed[: len(total[own])])
        return total

    def _rows_without_padding(self, rows_per_group: int, device: torch.device) -> Tensor | None:
        """Returns the gathered rows that hold tokens, or None if the experts are to compute all rows.

        When one rank has a long prefill chunk and the others only decode, most of the rows are padding.
        """
        if self.sizes is None or min(self.sizes.num_tokens) == rows_per_group:
            return None
        if self._token_rows is None:
            is_token = np.arange(rows_per_group) < np.array(self.sizes.num_tokens)[:, None]
            self._token_rows = torch.from_numpy(np.flatnonzero(is_token)).to(device, non_blocking=True)
        return self._token_rows
