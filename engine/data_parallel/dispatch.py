"""Moves tokens from their attention ranks to the experts, and the experts' outputs back.

With DP attention each rank computes attention for its own tokens only, while the routed experts are sharded
over all ranks of the worker. `FusedMoe` therefore runs its experts through a `TokenDispatcher`.
`all_to_all.py` has the dispatcher of `--moe-a2a-backend`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..distributed.collectives import Collectives, InFlight
from ..kernels.interface import MoeKernel
from ..models.sharding import Sharding
from ..scheduler.output import StepSize
from .expert_load import ExpertLoad
from .overlap_rule import halves_of

# One MoE layer's dispatch, experts and combine. It returns the layer's output. With two-batch overlap it
# yields twice, when it has started the dispatch and when it has started the combine.
Phases = Generator[None, None, Tensor]


class PassSizes(NamedTuple):
    """The agreed sizes of one forward pass, of the model or of its MTP head."""

    num_tokens: list[int]  # of each attention rank; an idle rank has 0, although it computes a padding token
    has_prefill: bool  # on any rank; such a pass never runs in a CUDA graph

    @classmethod
    def of(cls, rank_sizes: list[StepSize]) -> "PassSizes":
        return cls([size.num_tokens for size in rank_sizes], any(size.has_prefill for size in rank_sizes))


class TokenDispatcher(ABC):
    """The dispatch and combine of all MoE layers on one rank. All ranks make the same calls in one order."""

    def __init__(self, collectives: Collectives, sharding: Sharding, load: ExpertLoad | None = None) -> None:
        self.collectives = collectives  # among all ranks of the worker
        self.sharding = sharding
        self.load = load
        # Which of the pass's tokens `load` counts, [tokens]. It is None in the passes of an MTP head.
        self.is_counted: Tensor | None = None
        self._in_flight: InFlight | None = None  # set for a half of a batch
        # It is None during the warm-up and the capture of graphs, when all ranks have equally many tokens.
        self.sizes: PassSizes | None = None

    def begin_pass(self, sizes: PassSizes) -> None:
        """Sets the sizes for the MoE layers of the next forward pass."""
        self.sizes = sizes

    def has_host_sync(self, sizes: PassSizes) -> bool:
        """Whether the host waits for the device in each MoE layer of a pass with these sizes."""
        return False

    def warm_up(self, experts: MoeKernel, x: Tensor) -> None:
        """Launches the kernels that this dispatcher needs besides `experts.forward`, without a collective."""
        if self.load:
            experts.choose_experts(x)

    def for_half(self, index: int, tokens: slice) -> "TokenDispatcher":
        """Returns a dispatcher for one half of this pass, whose collectives run in the background."""
        half = copy.copy(self)
        half._in_flight = InFlight()
        half.is_counted = None if self.is_counted is None else self.is_counted[tokens]
        if self.sizes:
            parts = [halves_of(count)[index] for count in self.sizes.num_tokens]
            half.begin_pass(self.sizes._replace(num_tokens=[part.stop - part.start for part in parts]))
        return half

    def run_experts(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Tensor:
        """Runs the routed experts of all ranks on this attention rank's tokens, as `MoeKernel.forward` would.

        The ranks of an attention TP group all have the same `x`. Each returns a part of the output, and the
        decoder layer's all-reduce sums the parts. `shared` may be overwritten.
        """
        phases = self.run_in_phases(experts, x, shared, router_input)
        try:
            while True:
                next(phases)
        except StopIteration as end:
            output: Tensor = end.value
            return output

    def run_in_phases(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Phases:
        """Does the work of `run_experts`, and lets the other half of a batch compute in between."""
        if self.load and self.is_counted is not None and len(x):
            chosen = experts.choose_experts(x if router_input is None else router_input)
            self.load.count_tokens(chosen.experts, self.is_counted)
        return self._exchange(experts, x, shared, router_input)

    @abstractmethod
    def _exchange(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Phases:
        """Gives `_in_flight` to its collectives, and reads their results after `_await_collectives`."""

    def _await_collectives(self) -> Generator[None, None, None]:
        if self._in_flight:
            yield
            self._in_flight.wait()


class GatherDispatcher(TokenDispatcher):
    """All-gathers the tokens, runs this rank's experts on all of them, and reduce-scatters the outputs.

    Every rank sends the same number of rows, so the sizes depend only on the largest batch, and a CUDA graph
    can hold the collectives. A row is only ever added to the same row of other ranks, so NaN in a token or in
    padding reaches no other token.
    """

    def __init__(self, collectives: Collectives, sharding: Sharding, load: ExpertLoad | None = None) -> None:
        super().__init__(collectives, sharding, load)
        self._token_rows: Tensor | None = None

    def begin_pass(self, sizes: PassSizes) -> None:
        super().begin_pass(sizes)
        self._token_rows = None

    def _exchange(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Phases:
        # Each rank of an attention TP group sends an equal part of the group's tokens.
        num_rows = -(-(max(self.sizes.num_tokens) if self.sizes else len(x)) // self.sharding.tp_size)
        own = slice(self.sharding.tp_rank * num_rows, (self.sharding.tp_rank + 1) * num_rows)
        token_rows = self._rows_without_padding(num_rows * self.sharding.tp_size, x.device)

        def gather(tokens: Tensor) -> Tensor:
            part = tokens[own]
            part = functional.pad(part, (0, 0, 0, num_rows - len(part))) if len(part) < num_rows else part
            return self.collectives.all_gather_rows(part, self._in_flight)

        inputs = [gather(each) for each in (x, router_input) if each is not None]
        yield from self._await_collectives()
        if token_rows is not None:
            inputs = [each.index_select(0, token_rows) for each in inputs]
        outputs = experts.forward(inputs[0], None, *inputs[1:])
        if token_rows is not None:
            padded = outputs.new_zeros(num_rows * self.collectives.size, outputs.shape[1])
            outputs = padded.index_copy_(0, token_rows, outputs)
        routed = self.collectives.reduce_scatter_rows(outputs, self._in_flight)
        if self.load:  # In each of these collectives a rank sends `num_rows` rows for every other rank.
            self.load.count_bytes("gather", (len(inputs) + 1) * (self.collectives.size - 1) * routed.nbytes)
        yield from self._await_collectives()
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
