"""The all-to-all dispatch and combine of `--moe-a2a-backend torch`, on torch.distributed's collectives.

Every rank holds whole experts. A token's own rank routes it, and sends it once to each rank that holds any
of its experts. That rank returns one row: the weighted sum of the outputs of its experts. The buffers are
sized from the ranks' exchanged counts, so there is no capacity beyond which a token would be dropped.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..distributed.collectives import Collectives
from ..kernels.interface import ChosenExperts, MoeKernel
from ..layers.parameter import ShardRange
from ..models.sharding import Sharding
from .dispatch import GatherDispatcher, PassSizes, Phases
from .expert_load import ExpertLoad


class AllToAllDispatcher(GatherDispatcher):
    """Uses all-to-all in steps with prefill, and with `in_decode` in all steps.

    The host must read the counts before it can size the buffers, which a CUDA graph does not allow. So decode
    steps normally keep the base class's all-gather and reduce-scatter, whose sizes are fixed.
    """

    def __init__(
        self, collectives: Collectives, sharding: Sharding, load: ExpertLoad | None, in_decode: bool
    ) -> None:
        super().__init__(collectives, sharding, load)
        arch = sharding.config.arch
        assert arch.moe and sharding.ep_size == collectives.size
        self._in_decode, self._top_k = in_decode, arch.moe.routing.top_k
        self._has_zero_experts = arch.zero_experts > 0
        self._num_experts = arch.moe.routing.num_experts - arch.zero_experts  # those that have weights

    def has_host_sync(self, sizes: PassSizes) -> bool:
        return sizes.has_prefill or self._in_decode

    def warm_up(self, experts: MoeKernel, x: Tensor) -> None:
        experts.forward_chosen(x, experts.choose_experts(x))

    def _exchange(
        self, experts: MoeKernel, x: Tensor, shared: Tensor | None, router_input: Tensor | None
    ) -> Phases:
        if self.sizes is None or not self.has_host_sync(self.sizes):
            return (yield from super()._exchange(experts, x, shared, router_input))
        sharding, collectives = self.sharding, self.collectives
        # Each rank of an attention TP group sends an equal part of the group's tokens.
        num_tokens = self.sizes.num_tokens[sharding.attn_dp_rank]
        own = ShardRange.part(num_tokens, sharding.tp_rank, sharding.tp_size).slice
        chosen = self._choose_experts(experts, (x if router_input is None else router_input)[own])
        is_sent = self._destinations(chosen.experts)
        send_counts, receive_counts = collectives.exchange_counts(is_sent.sum(1), self._in_flight)
        sent_tokens = is_sent.nonzero()[:, 1]  # ordered by destination

        # A token's routing travels with it. If the receiver ran the router again, a different rounding could
        # pick an expert on a rank that has not got the token.
        routing = torch.cat((chosen.experts, chosen.weights.view(torch.int32)), 1)
        payloads = [each.index_select(0, sent_tokens) for each in (x[own], routing)]
        received, routing = (
            collectives.all_to_all_rows(each, send_counts, receive_counts, self._in_flight)
            for each in payloads
        )
        yield from self._await_collectives()

        outputs = received
        if len(received):
            # `contiguous` would not copy a single row, and Triton recompiles for an unaligned pointer.
            ids, weights = (each.clone(memory_format=torch.contiguous_format) for each in routing.chunk(2, 1))
            outputs = experts.forward_chosen(received, ChosenExperts(ids, weights.view(torch.float32)))
        returned = collectives.all_to_all_rows(outputs, receive_counts, send_counts, self._in_flight)
        if self.load:
            num_out = sum(send_counts) - send_counts[collectives.rank]
            num_in = sum(receive_counts) - receive_counts[collectives.rank]
            num_bytes = (num_out + num_in) * x.shape[1] * x.itemsize + num_out * routing.shape[1] * 4
            self.load.count_bytes("all_to_all", num_bytes)
        yield from self._await_collectives()

        total = torch.zeros_like(x) if shared is None else shared
        if len(returned):
            total[own].add_(_sum_by_token(returned, sent_tokens, is_sent.sum(0)))
        if self._has_zero_experts:  # They return their input, so the token's own rank applies them.
            identity = (chosen.weights * (chosen.experts >= self._num_experts)).sum(1, keepdim=True)
            total[own].addcmul_(x[own], identity)
        return total

    def _choose_experts(self, experts: MoeKernel, router_input: Tensor) -> ChosenExperts:
        if len(router_input):
            return experts.choose_experts(router_input)
        none = router_input.new_empty(0, self._top_k, dtype=torch.int32)
        return ChosenExperts(none, none.float())

    def _destinations(self, chosen: Tensor) -> Tensor:
        """Maps each token's experts to [ranks, tokens], which is true where a rank holds one of them."""
        ranks = self.collectives.size
        # This inverts `ShardRange.part`. The zero-computation experts go to a spare row.
        owners = (((chosen.T.long() + 1) * ranks - 1) // self._num_experts).clamp_(max=ranks)
        return chosen.new_zeros(ranks + 1, len(chosen), dtype=torch.bool).scatter_(0, owners, True)[:ranks]


def _sum_by_token(rows: Tensor, token_of_row: Tensor, rows_per_token: Tensor) -> Tensor:
    """Sums each token's rows in a fixed order, which `index_add_` with its atomics would not on a GPU."""
    offsets = rows_per_token.cumsum(0) - rows_per_token
    return functional.embedding_bag(token_of_row.argsort(stable=True), rows, offsets, mode="sum")
