"""The two ends of a model: the token embedding on the first pipeline stage, and the LM head on the last."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ..quantization.online import int8_copy
from .base import Layer, LayerContext
from .linear import Linear
from .parameter import MatrixShard, Parameter, Parameters, ShardRange


class Embedding(Layer):
    """The token embedding. Every rank holds all of it, which saves an all-reduce in each step."""

    def __init__(self, ctx: LayerContext, module: str, scale: float) -> None:
        self.ctx, self._name = ctx, f"{module}.weight"
        self._shape = ctx.sharding.config.vocab_size, ctx.sharding.config.hidden_size
        self._scale = float(torch.tensor(scale, dtype=ctx.dtype))  # transformers rounds it in the same way

    def create(self) -> Parameters:
        self.weight = self.ctx.empty(*self._shape)
        return {self._name: Parameter(self.weight, tuple(map(ShardRange.whole, self._shape)))}

    def size_bytes(self) -> int:
        return self._shape[0] * self._shape[1] * self.ctx.dtype.itemsize

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.weight.index_select(0, tokens)
        return hidden if self._scale == 1 else hidden.mul_(self._scale)


class LmHead(Linear):
    """Computes logits. The ranks split the vocabulary, and all-gather their parts.

    An unquantised head that is `tied_to` an embedding on the same rank uses a view of that matrix.
    """

    is_lm_head = True

    def __init__(self, ctx: LayerContext, module: str, tied_to: Embedding | None) -> None:
        # An all-gather needs parts of equal size, so the last part may overlap the one before it.
        vocab_size, tp_size = ctx.sharding.config.vocab_size, ctx.sharding.tp_size
        size = -(-vocab_size // tp_size)
        starts = [min(rank * size, vocab_size - size) for rank in range(tp_size)]
        self._overlaps = [0, *(before + size - start for before, start in pairwise(starts))]
        self._rows = ShardRange(vocab_size, range(start := starts[ctx.sharding.tp_rank], start + size))
        super().__init__(ctx, MatrixShard({module: self._rows}, ctx.sharding.hidden))
        self.tied_to = None if self.method.is_quantized else tied_to

    def create(self) -> Parameters:
        return {} if self.tied_to else super().create()

    def finish(self) -> None:
        if self.tied_to:
            weight = self.tied_to.weight[self._rows.slice]
            self.method.kernel = self.ctx.kernels.linear(weight, None, shared=True)
        else:
            super().finish()

    def size_bytes(self) -> int:
        return 0 if self.tied_to else super().size_bytes()

    def forward(self, x: Tensor) -> Tensor:
        return self._gather(self.method.apply(x))

    def in_int8(self) -> Callable[[Tensor], Tensor]:
        """Returns a `forward` that reads a new INT8 copy of the loaded matrix, unless that is quantised."""
        weight = self.tied_to.weight[self._rows.slice] if self.tied_to else self.method.unquantized_weight
        if weight is None:
            return self.forward
        kernel = self.ctx.kernels.scaled_linear(int8_copy(weight), None, self.ctx.dtype)
        return lambda x: self._gather(kernel.forward(x))

    def _gather(self, logits: Tensor) -> Tensor:
        collectives = self.ctx.collectives
        if collectives.size == 1:
            return logits
        parts = zip(collectives.all_gather(logits), self._overlaps, strict=True)
        return torch.cat([part[:, overlap:] for part, overlap in parts], dim=1)
