"""The interface between a draft head and the speculative round that calls it.

A draft head is one decoder layer. At position p it reads the target model's hidden state there, together with
the token at p + 1, and predicts the token at p + 2. Its own output then stands in for the target's hidden
state at p + 1, so it can draft a chain of tokens. `mtp.py` and `eagle3.py` implement the interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

from ...kernels.attention.interface import ForwardBatch
from ...layers.attention import Attention
from ...layers.base import Layer, LayerContext
from ...layers.decoder_layer import DecoderLayer
from .target_states import TargetStates

if TYPE_CHECKING:
    from ..causal_lm import CausalLM


class DraftHead(Layer, ABC):
    """One rank's part of a draft head. All tensor-parallel ranks make the same calls in the same order.

    No method waits for the device, so all of them can run in a CUDA graph.
    """

    layer: DecoderLayer
    target_layers: tuple[int, ...] = ()  # see `TargetStates.layers`

    def __init__(self, ctx: LayerContext, target: "CausalLM") -> None:
        self.ctx, self.hidden_size = ctx, ctx.sharding.config.hidden_size
        self._target = target

    def sublayers(self) -> Iterable[object]:
        """Leaves out the target model, which is loaded and counted by itself."""
        return (layer for layer in super().sublayers() if layer is not self._target)

    def new_target_states(self, num_tokens: int) -> TargetStates:
        """Returns the `target_states` argument for one forward pass of the target model."""
        config = self._target.config
        tensor = self.ctx.empty(num_tokens, len(self.target_layers) * config.hidden_size)
        return TargetStates(self.target_layers, config.layers, tensor)

    def read_target(self, states: TargetStates, indices: Tensor | None = None) -> Tensor:
        """Returns [tokens, `hidden_size`], the input of `forward` for the tokens at `indices`, or for all."""
        return states.tensor if indices is None else states.tensor.index_select(0, indices)

    def store_kv(self, next_tokens: Tensor, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> None:
        """Writes the head's KV at `batch.positions`, and computes no output. See `forward`."""
        attention_input, _ = self._combine(next_tokens, hidden)
        attention, batch = self.layer.attention, self._own_batch(batch)
        if isinstance(attention, Attention):
            attention.store_kv(attention_input, kv, batch)
        else:  # MLA's back ends have one call that both stores and attends
            attention.forward(None, attention_input, kv, batch)

    def forward(
        self,
        next_tokens: Tensor,
        hidden: Tensor,
        batch: ForwardBatch,
        kv: Tensor,
        logits_indices: Tensor | None = None,
    ) -> Tensor:
        """Writes the head's KV at `batch.positions`, and returns its output for `logits_indices`, or for all.

        `hidden` is from `read_target` or from an earlier call, and is left unchanged. `next_tokens` has the
        token that follows each position. `kv` is the view of the pool from `tensors.head_of`, and `batch` has
        the page table of all KV cache groups.
        """
        attention_input, residual = self._combine(next_tokens, hidden)
        attended = self.layer.attention.forward(None, attention_input, kv, self._own_batch(batch))
        if logits_indices is not None:
            attended, residual = (each.index_select(0, logits_indices) for each in (attended, residual))
        elif residual is hidden:
            residual = hidden.clone()
        if not len(residual):
            return residual
        update = self.layer.forward_mlp(self.layer.project_attention(attended, residual), residual)
        return self._output(update, residual)

    @abstractmethod
    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Maps the output of `forward` to [tokens, the target model's vocabulary], on every rank.

        A token that the head's own vocabulary lacks gets -inf.
        """

    @abstractmethod
    def _combine(self, next_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the input of the layer's attention block, and the start of its residual stream."""

    @abstractmethod
    def _output(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Returns the result of `forward`, given the layer's residual stream and its last update."""

    def _own_batch(self, batch: ForwardBatch) -> ForwardBatch:
        """Returns the batch with the page table of KV cache group 0, whose pages hold the head's KV."""
        return batch.by_group(len(self._target.config.pattern))[0]
