"""Two-batch overlap: runs a model's layers on the two halves of a batch in turn. `Decoder.forward` calls it.

Each half is a generator, which yields after it has started a dispatch or a combine. The other half then
computes, while the collective runs on NCCL's own stream or on gloo's thread. In each MoE layer:

    compute:        attention A | attention B | experts A  | experts B | next attention A
    communication:   combine B  | dispatch A  | dispatch B | combine A | combine B

The second half never overtakes the first. So if the cut falls inside a prefill chunk, the chunk's second part
finds the KV or the recurrent state of its first part in every layer, as the next chunk would.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from ..data_parallel.dispatch import TokenDispatcher
from ..kernels.attention.interface import ForwardBatch
from ..layers.decoder_layer import ShortcutMoeLayer
from .heads.target_states import TargetStates

if TYPE_CHECKING:
    from .decoder import Decoder


def run_layers_overlapped(
    model: "Decoder",
    residual: Tensor,
    batch: ForwardBatch,
    kv: Sequence[Tensor],
    after_layer: Callable[[int], None],
    target_states: TargetStates | None,
) -> None:
    """Replaces the loop over the layers in `Decoder.forward`. `residual` ends as the last layer's output."""
    dispatcher, adapters, halves = model.ctx.dispatcher, model.adapters, []
    assert dispatcher
    if dispatcher.load:
        dispatcher.load.count_overlapped_step()
    for index, half in enumerate(batch.halves):
        tokens = half.tokens
        states = target_states and replace(target_states, tensor=target_states.tensor[tokens])
        own_dispatcher = dispatcher.for_half(index, tokens)
        halves.append(_Half(model, residual[tokens], batch.of_half(half), own_dispatcher, states, index > 0))
    first, second = halves
    # A layer's KV is complete only when the second half has written its part.
    phases = first.run(kv, lambda _: None), second.run(kv, after_layer)
    lora_work = [
        adapters.select(each.batch.rows) if adapters and each.has_tokens else None for each in halves
    ]
    is_running = True
    while is_running:  # Both halves yield equally often.
        for half_phases, work in zip(phases, lora_work, strict=True):
            if adapters and work is not None:
                adapters.resume(work)
            is_running = next(half_phases, True) is None


@dataclass
class _Half:
    """One half's pass through the layers. Its `residual` is a view of the whole batch's."""

    model: "Decoder"
    residual: Tensor
    batch: ForwardBatch
    dispatcher: TokenDispatcher
    target_states: TargetStates | None
    is_second: bool

    @property
    def has_tokens(self) -> bool:
        return len(self.residual) > 0

    def run(self, kv: Sequence[Tensor], after_layer: Callable[[int], None]) -> Generator[None, None, None]:
        return self._compute(kv, after_layer) if self.has_tokens else self._serve_other_ranks(after_layer)

    def _compute(
        self, kv: Sequence[Tensor], after_layer: Callable[[int], None]
    ) -> Generator[None, None, None]:
        config, residual = self.model.config, self.residual
        batches = self.batch.by_group(len(config.pattern))
        update: Tensor | None = None
        shortcut: Tensor | None = None
        for index, layer in self.model.layers.items():  # DP attention has only one pipeline stage.
            if self.is_second:
                # Attention may read earlier KV before its PDL wait, and the first half has just written some.
                # A kernel without PDL makes sure that those writes have ended.
                self.batch.rows.add_(0)
            attended = layer.attention.forward(update, residual, kv[index], batches[config.group_at(index)])
            if self.target_states:
                self.target_states.record_input(index, residual)
            update = layer.project_attention(attended, residual)
            after_layer(index)
            if moe := layer.moe_block:
                inputs = moe.expert_inputs(update, residual, shortcut)
                output = yield from self.dispatcher.run_in_phases(moe.method.kernel, *inputs)
                update, shortcut = layer.finish_moe(output, residual), None
            elif isinstance(layer, ShortcutMoeLayer):
                update, shortcut = layer.forward_with_shortcut(update, residual, shortcut)
            else:
                update = layer.forward_mlp(update, residual)
        # An update may be split-K partial sums, whose shape differs between the halves. So each adds its own.
        self.model.final_norm.forward(update, residual)

    def _serve_other_ranks(self, after_layer: Callable[[int], None]) -> Generator[None, None, None]:
        """Runs only the experts, for the empty second half of a rank that has one token or is idle."""
        for index, layer in self.model.layers.items():
            after_layer(index)
            if moe := layer.moe_block:
                router_input = self.residual if moe.router_norm else None
                yield from self.dispatcher.run_in_phases(moe.method.kernel, self.residual, None, router_input)
